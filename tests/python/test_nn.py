"""`nn.MoE` is `moe` as a module, and `nn.Linear` is `linear`."""

import copy
import dataclasses
import io

import pytest
import torch

import narrowgauge as ng
from support.calls import Call, random_call, random_weight, static_scales
from support.checks import assert_same_bits, refused
from support.gemms import random_operation
from support.memory import tensors_in
from support.settings import with_setting

MOE_SCHEMES = ["block", "row_tensor", "int4g64", "int4g32", "mxfp4"]
LINEAR_PAIRS = ["group_block", "tensor_row", "tensor_int4", "tensor_mxfp4", "tensor_mxfp8b32"]
every_module = pytest.mark.parametrize("name", [*MOE_SCHEMES, *LINEAR_PAIRS])


def call_with_every_setting(device, name):
    if name in LINEAR_PAIRS:
        return random_operation(device, "linear", name, 9, 136, 272, data="normal")
    call = random_call(device, tokens=9, scheme=name)
    call = call.with_experts(activation="gelu", limit=2.0, input_scales=static_scales(device, 0.02, 0.01))
    if name == "mxfp4":
        call = with_setting(call, "gpt-oss").with_experts(alpha=1.5, beta=0.5).with_a_scale_for_each_expert()
    if name == "int4g32":
        call = call.without_gate().with_experts(limit_after=True, weight_on_input=True)
    return call


def module_of(call):
    return (
        ng.nn.MoE(call.experts)
        if isinstance(call, Call)
        else ng.nn.Linear(call.b, call.bias, call.input_scale)
    )


def parameters_of(call):
    if isinstance(call, Call):
        return tensors_in(
            call.experts.gate_up, call.experts.down, *call.experts.biases, *call.experts.input_scales
        )
    return tensors_in(call.b, call.bias, call.input_scale)


def forward(module, call):
    return module(call.x, call.weights, call.ids) if isinstance(call, Call) else module(call.a)


@pytest.mark.parametrize("scheme", MOE_SCHEMES)
def test_forward_takes_every_argument_of_moe(device, scheme):
    call = call_with_every_setting(device, scheme).with_options(batch_invariant=True)
    call = call.but(
        add=torch.randn_like(call.x), routed_scale=2.5, expert_map=torch.randperm(6, device=device)
    )
    out = call.poisoned_out()
    module = ng.nn.MoE(call.experts)
    assert module(call.x, call.weights, call.ids, **call.keywords, out=out, options=call.options) is out
    assert_same_bits(out, call.run())


def test_linear_takes_packed_weights_leading_axes_and_options(device):
    call = call_with_every_setting(device, "tensor_int4").but(bias=None, input_scale=None)
    module = ng.nn.Linear(ng.pack_int4(call.b.data, call.b.scale))
    assert (module.in_features, module.out_features) == (384, 136)
    assert_same_bits(module(call.a.view(3, 3, 384)), call.run().view(3, 3, 136))
    with refused("plan", "no such plan"):
        module(call.a, options=ng.Options(plan="no such plan"))


@every_module
def test_it_holds_no_copy_of_the_weights(device, name):
    call = call_with_every_setting(device, name)
    held = {tensor.data_ptr() for tensor in module_of(call).state_dict().values()}
    assert held == {tensor.data_ptr() for tensor in parameters_of(call)}


@every_module
@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_round_trip(device, assign, name):
    saved, other = call_with_every_setting(device, name), call_with_every_setting(device, name)
    parameters_of(other)[-1].mul_(0.1)
    file = io.BytesIO()
    torch.save(module_of(saved).state_dict(), file)
    file.seek(0)
    module = module_of(other)
    module.load_state_dict(torch.load(file), assign=assign)
    assert_same_bits(forward(module, saved), saved.run())
    if not assign:  # loaded in place, where a captured graph would see it
        assert_same_bits(forward(module_of(other), saved), saved.run())


@every_module
def test_weights_of_another_dtype_are_not_loaded(name):
    module = module_of(call_with_every_setting("cpu", name))
    widened = {key: value.float() for key, value in module.state_dict().items()}
    with refused("(gate_up|weight)", "float32"):
        module.load_state_dict(widened)


@every_module
@pytest.mark.parametrize("assign", [False, True])
def test_scales_of_another_dtype_are_loaded_only_if_exact(assign, name):
    saved = call_with_every_setting("cpu", name)
    module = module_of(call_with_every_setting("cpu", name))
    state, before = module_of(saved).state_dict(), copy.deepcopy(module.state_dict())
    wide = {key: value.double() for key, value in state.items() if key.endswith(("scale", "bias"))}
    for key, value in wide.items():
        with refused(key, "float64"):
            module.load_state_dict(state | {key: value * (1 + 2**-40)}, assign=assign)
    for key in wide:
        assert_same_bits(module.state_dict()[key], before[key])
    module.load_state_dict(state | wide, assign=assign)
    assert_same_bits(forward(module, saved), saved.run())


@every_module
def test_to_a_device(device, name):
    call = call_with_every_setting(device, name)
    module = copy.deepcopy(module_of(call)).to("cpu")
    assert {tensor.device.type for tensor in module.state_dict().values()} == {"cpu"}
    assert_same_bits(forward(module.to(device), call), call.run())


@every_module
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_casting_a_model_rounds_no_weight_or_scale(device, dtype, name):
    call = call_with_every_setting(device, name)
    expected = call.run()
    model = torch.nn.ModuleDict({"layer": module_of(call)}).to(device, dtype)
    assert_same_bits(forward(model.layer, call), expected)


@pytest.mark.parametrize("name", ["block", "group_block"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_it_runs_in_any_grad_mode(device, mode, name):
    call = call_with_every_setting(device, name)
    expected = call.run()
    call.args[0].requires_grad_()
    with mode():
        out = forward(module_of(call), call)
    assert not out.requires_grad
    assert_same_bits(out, expected)


def test_the_state_dict_has_only_the_tensors_that_were_given():
    call = random_call(torch.device("cpu"), scheme="mxfp4")
    weights = ["gate_up", "gate_up_scale", "down", "down_scale"]
    assert list(module_of(call).state_dict()) == weights
    module = module_of(with_setting(call, "gpt-oss"))
    assert list(module.state_dict()) == [*weights, "gate_up_bias", "down_bias"]
    assert "activation=swiglu_oai, limit=1.5, interleaved=True)" in repr(module)
    assert_same_bits(call.but(experts=module.experts).run(), forward(module, call))


@pytest.mark.parametrize("held", [torch.uint8, torch.float4_e2m1fn_x2], ids=str)
def test_mxfp4_loads_from_either_dtype_but_its_scales_not_from_bytes(device, held):
    saved, other = (call_with_every_setting(device, "tensor_mxfp4") for _ in range(2))
    module = module_of(other.but(b=dataclasses.replace(other.b, data=other.b.data.view(held))))
    state = module_of(saved).state_dict()
    module.load_state_dict(state | {"weight": state["weight"].view(torch.float4_e2m1fn_x2)})
    module.load_state_dict(state)
    assert module.weight.dtype == held
    assert_same_bits(forward(module, saved), saved.run())
    with refused("weight_scale", "uint8.*float8_e8m0fnu"):
        module.load_state_dict(state | {"weight_scale": state["weight_scale"].view(torch.uint8)})


def test_it_needs_experts():
    with refused("experts", "Tensor"):
        ng.nn.MoE(torch.ones(2))


@pytest.mark.parametrize(
    ("argument", "value", "change"),
    [
        ("w", "Tensor", {"w": torch.ones(24, 32)}),
        ("w", "2, 24, 32", {"w": random_weight((2, 24, 32), "cpu")}),
        ("bias", "23", {"bias": torch.ones(23)}),
        ("input_scale", "float", {"input_scale": 0.5}),
    ],
)
def test_refusals_of_linear(argument, value, change):
    with refused(argument, value):
        ng.nn.Linear(**{"w": random_weight((24, 32), "cpu")} | change)
