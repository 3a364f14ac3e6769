"""`nn.MoE` is `moe` as a module."""

import copy
import io

import pytest
import torch

import narrowgauge as ng
from support.calls import random_call, static_scales
from support.checks import assert_same_bits, refused


def call_with_every_setting(device):
    call = random_call(device, tokens=9)
    return call.with_experts(activation="gelu", limit=2.0, input_scales=static_scales(device, 0.02, 0.01))


def forward(module, call):
    return module(call.x, call.weights, call.ids)


def test_forward_takes_every_argument_of_moe(device):
    call = call_with_every_setting(device).with_options(batch_invariant=True)
    call = call.but(
        add=torch.randn_like(call.x), routed_scale=2.5, expert_map=torch.randperm(6, device=device)
    )
    out = call.poisoned_out()
    module = ng.nn.MoE(call.experts)
    assert module(call.x, call.weights, call.ids, **call.keywords, out=out, options=call.options) is out
    assert_same_bits(out, call.run())


def test_it_holds_no_copy_of_the_weights(device):
    experts = random_call(device).experts
    held = {tensor.data_ptr() for tensor in ng.nn.MoE(experts).state_dict().values()}
    assert held == {t.data_ptr() for w in (experts.gate_up, experts.down) for t in (w.data, w.scale)}


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_round_trip(device, assign):
    saved, other = call_with_every_setting(device), call_with_every_setting(device)
    other.experts.input_scales[1].mul_(0.1)
    file = io.BytesIO()
    torch.save(ng.nn.MoE(saved.experts).state_dict(), file)
    file.seek(0)
    module = ng.nn.MoE(other.experts)
    module.load_state_dict(torch.load(file), assign=assign)
    assert_same_bits(forward(module, saved), saved.run())
    if not assign:  # loaded in place, where a captured graph would see it
        assert_same_bits(saved.but(experts=other.experts).run(), saved.run())


def test_to_a_device(device):
    call = call_with_every_setting(device)
    module = copy.deepcopy(ng.nn.MoE(call.experts)).to("cpu")
    assert {tensor.device.type for tensor in module.state_dict().values()} == {"cpu"}
    assert_same_bits(forward(module.to(device), call), call.run())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_casting_a_model_rounds_no_weight_or_scale(device, dtype):
    call = call_with_every_setting(device)
    expected = call.run()
    model = torch.nn.ModuleDict({"layer": ng.nn.MoE(call.experts)}).to(device, dtype)
    assert_same_bits(forward(model.layer, call), expected)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_it_runs_in_any_grad_mode(device, mode):
    call = random_call(device, tokens=3)
    expected = call.run()
    call.x.requires_grad_()
    with mode():
        assert_same_bits(forward(ng.nn.MoE(call.experts), call).detach(), expected)


def test_it_needs_experts():
    with refused("experts", "Tensor"):
        ng.nn.MoE(torch.ones(2))
