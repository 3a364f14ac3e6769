"""`ExpertParallelMoE` in real processes, in both modes."""

import functools
import math
import weakref
from unittest import mock

import torch
import torch.distributed as dist

import narrowgauge as ng
from narrowgauge.parallel import ExpertParallelMoE, _expert
from support.calls import static_scales
from support.checks import assert_same_bits, refused
from support.exact import assert_rows_within
from support.memory import column_major
from support.parallel import (
    EXPERTS,
    HOST,
    MAX_TOKENS,
    MODES,
    SCHEMES,
    WEIGHT_ONLY,
    assert_layer_output,
    inputs,
    own_call,
    own_experts,
)
from support.ranks import Cases, can_capture, place
from support.settings import with_setting
from support.streams import captured

cases = Cases()
test_on_the_cpu, test_on_one_gpu = cases.tests()


def expert_layers(call, device):
    return [ExpertParallelMoE(own_experts(call.experts, device), None, mode, MAX_TOKENS) for mode in MODES]


def check_both_modes(call, device, note):
    expected = functools.cache(call.expected)
    for layer in expert_layers(call, device):
        out = layer(*inputs(call, device))
        assert_layer_output(out, call, expected, f"{layer.mode}, {note}")
        assert_same_bits(layer(*inputs(call, device)), out)


@cases.add
def expert_parallel_in_every_format(device):
    for scheme in SCHEMES:
        check_both_modes(own_call(scheme=scheme), device, scheme)
    for scheme in ("tensor", "int4"):
        call = own_call((3, 66, 0, 0), scheme=scheme, dtype=torch.float16, top_k=1)
        scales = static_scales(HOST, 0.02, 0.05)
        check_both_modes(call.with_experts(input_scales=scales, activation="gelu", limit=2), device, "static")


@cases.add
def expert_parallel_with_16_bit_inputs(device):
    for scheme, dtype in zip(WEIGHT_ONLY, (torch.bfloat16, torch.float16, torch.bfloat16), strict=True):
        call = own_call((9, 0, 5, 1), scheme=scheme, dtype=dtype).with_experts(quantize_inputs=False)
        x, weights, ids = inputs(call, device)
        for layer in expert_layers(call, device):
            out = layer(column_major(x), weights, ids)
            assert out.dtype == dtype
            assert_rows_within(out.cpu(), call.expected(), 1e-2, f"{layer.mode}, {scheme}")


@cases.add
def expert_parallel_with_more_settings(device):
    call = own_call(scheme="mxfp4", intermediate=192)
    check_both_modes(with_setting(call, "gpt-oss"), device, "gpt-oss")
    scaled = call.with_experts(input_scales=static_scales(HOST, None, 0.02)).with_a_scale_for_each_expert()
    check_both_modes(scaled.without_gate(), device, "each expert's own hidden scale")
    call = with_setting(call.with_biases(), "weight on input")
    layer = ExpertParallelMoE(own_experts(call.experts, device), None)
    assert_layer_output(layer(*inputs(call, device)), call, call.expected, "weight on input")


@cases.add
def expert_parallel_with_any_routing(device):
    _, size = place()
    call = own_call((MAX_TOKENS,) * 4)
    check_both_modes(call.but(ids=EXPERTS - 1 - call.ids % (EXPERTS // size)), device, "all on the last rank")
    check_both_modes(call.but(ids=torch.zeros_like(call.ids)), device, "every slot on one expert")
    check_both_modes(own_call((0,) * 4), device, "no tokens anywhere")

    ids = call.ids.long()
    ids[::2, 1], ids[::3, 2], ids[::5, 3], ids[7] = -1, EXPERTS, 2**32 + 1, -1
    weights = call.weights.bfloat16().masked_fill((ids < 0) | (ids >= EXPERTS), math.nan)
    check_both_modes(call.but(ids=ids, weights=weights), device, "ids that name no expert")


@cases.add
def expert_parallel_rows_do_not_touch(device):
    call = own_call((9, 9, 9, 9))
    options = ng.Options(batch_invariant=True)
    for layer in expert_layers(call, device):
        x, weights, ids = inputs(call, device)
        clean = layer(x, weights, ids, options=options)
        assert_same_bits(layer(x[2:5], weights[2:5], ids[2:5], options=options), clean[2:5])
        x = column_major(x)
        x[0, 3] = math.nan
        out = layer(x, column_major(weights), column_major(ids), options=options)
        assert out[0].isnan().all()
        assert_same_bits(out[1:], clean[1:])


@cases.add
def expert_parallel_is_built_empty_and_loaded_later(device):
    call = own_call((9, 9, 9, 9))
    for layer, late in zip(expert_layers(call, device), expert_layers(call, "meta"), strict=True):
        expected = layer(*inputs(call, device))
        late.to_empty(device=device).load_state_dict(layer.state_dict())
        assert_same_bits(late(*inputs(call, device)), expected)
        assert_same_bits(layer.type(torch.bfloat16)(*inputs(call, device)), expected)


@cases.add
def normal_mode_sends_a_token_once_to_each_rank_that_needs_it(device):
    _, size = place()
    call = own_call(hidden=1024, intermediate=16)
    layer = ExpertParallelMoE(own_experts(call.experts, device), dist.group.WORLD)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        layer(*inputs(call, device))
    _, messages, _, sent, _ = spy.call_args_list[1].args
    assert sent == [(call.ids // (EXPERTS // size) == rank).any(dim=1).sum() for rank in range(size)]
    assert messages.shape[1] * messages.element_size() == 1024 + 128  # FP8, and one line for the rest


@cases.add
def low_latency_mode_is_replayed_with_other_routing(device):
    if not can_capture(device):
        return
    call, results = own_call((64, 5, 0, 1)), []
    layer = expert_layers(call, device)[1]
    buffers = inputs(call, device)
    layer(*buffers)
    replay = captured(device, lambda: results.append(layer(*buffers)))
    for _ in range(2):
        call = own_call((64, 5, 0, 1)).but(experts=call.experts)
        for buffer, values in zip(buffers, inputs(call, device), strict=True):
            buffer.copy_(values)
        replay()
        assert_layer_output(results[-1], call, call.expected, "replayed")


@cases.add
def low_latency_mode_compiles_whole(device):
    if dist.get_world_size() > 1:  # tracing is slow, and the same on every rank
        return
    for call in (own_call((9,)), own_call((9,), scheme="nvfp4")):
        layer = expert_layers(call, device)[1]
        out = torch.compile(layer, fullgraph=True, backend="aot_eager")(*inputs(call, device))
        assert_same_bits(out, layer(*inputs(call, device)))


@cases.add
def low_latency_mode_takes_each_ranks_own_top_k(device):
    rank, _ = place()
    for top_ks, settings in [((3, 4, 1, 2), {"max_top_k": 4}), ((32, 2, 13, 8), {})]:
        call = own_call((9, 9, 5, 9), top_k=1)
        ids, weights = torch.randint(EXPERTS, (9, 32)), torch.rand(9, 32)
        call = call.but(
            ids=ids[: len(call.x), : top_ks[rank]], weights=weights[: len(call.x), : top_ks[rank]]
        )
        layer = ExpertParallelMoE(own_experts(call.experts, device), None, "low_latency", 9, **settings)
        assert_layer_output(layer(*inputs(call, device)), call, call.expected, f"top-{top_ks}")


@cases.add
def expert_parallel_keeps_its_experts_until_they_are_replaced(device):
    call, other = own_call((4,) * 4), own_call((4,) * 4).experts
    for layer, source in zip(
        expert_layers(call, device), expert_layers(call.but(experts=other), device), strict=True
    ):
        layer.load_state_dict({name: t.clone() for name, t in layer.state_dict().items()}, assign=True)
        first = layer(*inputs(call, device))
        with mock.patch.object(ng.Experts, "__post_init__", side_effect=AssertionError):
            assert_same_bits(layer(*inputs(call, device)), first)
        expected, state = source(*inputs(call, device)), source.state_dict()
        assert_same_bits(torch.func.functional_call(layer, state, tuple(inputs(call, device))), expected)
        assert_same_bits(layer(*inputs(call, device)), first)

        old = weakref.ref(layer.local.down)
        layer.load_state_dict(state, assign=True)
        assert old() is None
        assert_same_bits(layer(*inputs(call, device)), expected)
        old = weakref.ref(layer.local.down)
        del state
        layer.to("meta")
        assert old() is None


def plans_of(layer, call, device):
    experts, (x, weights, ids) = layer.local.experts, inputs(call, device)
    if layer.mode == "normal":
        return ng.plans(ng.moe, x, experts, weights, ids, options=ng.Options(batch_invariant=True))
    count = experts.down.shape[0]
    x = x.new_empty(count, dist.get_world_size() * MAX_TOKENS, x.shape[1])
    return ng.plans(ng.masked_moe, x, experts, ids.new_zeros(count))


@cases.add
def bad_plans_and_weights_are_refused_before_anything_is_sent(device):
    rank, _ = place()
    call = own_call((9,) * 4)
    for layer in expert_layers(call, device):
        options = None
        if rank == 0:
            with refused("plan", "no such plan"):
                layer(*inputs(call, device), options=ng.Options(plan="no such plan"))
            down, layer.local.down = layer.local.down, layer.local.down.mT.contiguous().mT
            with refused("down", "stride"):
                layer(*inputs(call, device))
            layer.local.down = down
            options = ng.Options(plan=plans_of(layer, call, device)[0])
        assert_layer_output(layer(*inputs(call, device), options=options), call, call.expected, "tried again")


@cases.add
def a_plan_that_cannot_serve_the_rows_that_arrive_is_refused_on_all_ranks(device):
    rank, size = place()
    call = own_call((9,) * 4)
    layer = expert_layers(call, device)[0]
    options = ng.Options(plan=plans_of(layer, call, device)[0]) if rank == size - 1 else None

    def only_for_few_rows(function, tokens, *args, **kwargs):  # as the GPU's plans for decoding are
        if tokens.shape[0] > 1:
            raise ValueError("plan takes one token")

    with (
        mock.patch.object(_expert, "workspace_bytes", only_for_few_rows),
        refused("plan", f"on rank {size - 1}"),
    ):
        layer(*inputs(call, device), options=options)
    assert_layer_output(layer(*inputs(call, device)), call, call.expected, "after a refusal")


@cases.add
def refused_calls_leave_the_ranks_in_step(device):
    rank, size = place()
    call = own_call((MAX_TOKENS + 1,) * 4)
    x, weights, ids = inputs(call, device)
    normal, low_latency = expert_layers(call, device)
    top_two = ExpertParallelMoE(normal.local.experts, None, "low_latency", max_top_k=2)
    if rank == 0:
        with refused("max_top_k", r"\[71, 4\].*is 2"):
            top_two(x, weights, ids)
        with refused("max_tokens", "71.*70"):
            low_latency(x, weights, ids)
        with refused("x", "float32"):
            normal(x.float(), weights, ids)
        with refused("x", r"\[71, 16\]"):
            normal(x[:, :16], weights, ids)
        with refused("ids", r"\[3, 4\]"):
            normal(x, weights, ids[:3])
        with refused("weights", r"\[71, 2\]"):
            normal(x, weights[:, :2], ids)
    if size > 1:
        top_k = 3 if rank == 1 else 4
        with refused("top_k", "4 on rank 0 and 3 on rank 1"):
            normal(x, weights[:, :top_k], ids[:, :top_k])
    assert_layer_output(normal(x, weights, ids), call, call.expected, "normal mode has no limit")
    call = call.rows(0, 8)
    assert_layer_output(low_latency(*inputs(call, device)), call, call.expected, "after a refusal")
