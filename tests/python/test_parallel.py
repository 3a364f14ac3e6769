"""narrowgauge.parallel in real processes. Starting them is the slow part, so a world runs every case in turn.

Each rank makes the whole layer and everyone's tokens on the CPU, and checks its own results against float64.
"""

import dataclasses
import datetime
import functools
import math
import os
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import narrowgauge as ng
from narrowgauge.parallel import ExpertParallelMoE, ShardedLMHead, TensorParallelMoE, _expert
from support import reference
from support.calls import random_call, random_experts, random_values, random_weight, static_scales
from support.checks import PRODUCT_ROW_ERROR, assert_accurate, assert_same_bits, refused, row_errors
from support.memory import column_major, poison, sliced
from support.ranks import run_world
from support.streams import captured

MODES = ["normal", "low_latency"]
SCHEMES = ["block", "row", "tensor", "int4", "int4g64"]
EXPERTS = 12
MAX_TOKENS = 70
HOST = torch.device("cpu")
CASES = []


def case(function):
    CASES.append(function)
    return function


def run_cases(device):
    for function in CASES:
        function(device)
    dist.barrier()


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_on_the_cpu(tmp_path, size):
    run_world(tmp_path, size, run_cases)


@pytest.mark.parametrize(("backend", "size"), [("nccl", 1), ("gloo", 2)])
def test_on_one_gpu(tmp_path, gpu, backend, size):
    run_world(tmp_path, size, run_cases, device=gpu, backend=backend)


def place():
    return dist.get_rank(), dist.get_world_size()


def can_capture(device):
    return device.type == "cpu" or dist.get_backend() == "nccl"


def own_part(value):
    rank, size = place()
    length = value.shape[0] // size
    return slice(rank * length, (rank + 1) * length)


def own_experts(experts, device):
    run = own_part(experts.down)
    own = dataclasses.replace(experts, gate_up=sliced(experts.gate_up, run), down=sliced(experts.down, run))
    return own.to(device)


def inputs(call, device):
    return [tensor.to(device) for tensor in (call.x, call.weights, call.ids)]


def own_call(counts=(MAX_TOKENS, 0, 64, 1), *, top_k=4, hidden=144, intermediate=48, **settings):
    """This rank's tokens, with all the experts."""
    rank, _ = place()
    start = sum(counts[:rank])
    call = random_call(
        HOST,
        tokens=sum(counts) + 1,
        experts=EXPERTS,
        top_k=top_k,
        hidden=hidden,
        intermediate=intermediate,
        **settings,
    )
    return call.rows(start, start + counts[rank])


def expert_layers(call, device):
    return [ExpertParallelMoE(own_experts(call.experts, device), None, mode, MAX_TOKENS) for mode in MODES]


def assert_layer_output(out, call, expected, note):
    assert (out.dtype, out.shape) == (call.x.dtype, call.x.shape), note
    if len(out):
        assert_accurate(out.cpu(), expected(), note)


def check_both_modes(call, device, note):
    expected = functools.cache(call.expected)
    for layer in expert_layers(call, device):
        out = layer(*inputs(call, device))
        assert_layer_output(out, call, expected, f"{layer.mode}, {note}")
        assert_same_bits(layer(*inputs(call, device)), out)


@case
def expert_parallel_in_every_format(device):
    for scheme in SCHEMES:
        check_both_modes(own_call(scheme=scheme), device, scheme)
    for scheme in ("tensor", "int4"):
        call = own_call((3, 66, 0, 0), scheme=scheme, dtype=torch.float16, top_k=1)
        scales = static_scales(HOST, 0.02, 0.05)
        check_both_modes(call.with_experts(input_scales=scales, activation="gelu", limit=2), device, "static")


@case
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


@case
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


@case
def expert_parallel_is_built_empty_and_loaded_later(device):
    call = own_call((9, 9, 9, 9))
    for layer, late in zip(expert_layers(call, device), expert_layers(call, "meta"), strict=True):
        expected = layer(*inputs(call, device))
        late.to_empty(device=device).load_state_dict(layer.state_dict())
        assert_same_bits(late(*inputs(call, device)), expected)
        assert_same_bits(layer.type(torch.bfloat16)(*inputs(call, device)), expected)


@case
def normal_mode_sends_a_token_once_to_each_rank_that_needs_it(device):
    _, size = place()
    call = own_call(hidden=1024, intermediate=16)
    layer = ExpertParallelMoE(own_experts(call.experts, device), dist.group.WORLD)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        layer(*inputs(call, device))
    _, messages, _, sent, _ = spy.call_args_list[1].args
    assert sent == [(call.ids // (EXPERTS // size) == rank).any(dim=1).sum() for rank in range(size)]
    assert messages.shape[1] * messages.element_size() == 1024 + 128  # FP8, and one line for the rest


@case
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


@case
def low_latency_mode_compiles_whole(device):
    if dist.get_world_size() > 1:  # tracing is slow, and the same on every rank
        return
    call = own_call((9,))
    layer = expert_layers(call, device)[1]
    out = torch.compile(layer, fullgraph=True, backend="aot_eager")(*inputs(call, device))
    assert_same_bits(out, layer(*inputs(call, device)))


@case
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


@case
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


@case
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


@case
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


@case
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


def check_tensor_parallel(call, device, note, options=None, **settings):
    rank, size = place()
    shards = [call.experts.shard(other, size) for other in range(size)]
    layer = TensorParallelMoE(shards[rank], None, **settings).to(device)
    out = layer(*inputs(call, device), options=options)
    assert_layer_output(out, call, lambda: sum(call.but(experts=shard).expected() for shard in shards), note)
    # The model that is not split rounds its hidden activations in other groups.
    assert row_errors(out.cpu(), call.expected()).max() < 0.1, note
    return layer, out


@case
def tensor_parallel_with_shards_that_cut_scale_blocks(device):
    for scheme in SCHEMES:
        intermediate = 384 if scheme.startswith("int4") else 144
        call = random_call(HOST, experts=3, hidden=128, intermediate=intermediate, scheme=scheme)
        check_tensor_parallel(call, device, scheme)
    call = random_call(HOST, experts=3, hidden=144, dtype=torch.float16)
    check_tensor_parallel(call, device, "a narrow all-reduce", sum_in_fp32=False)

    options = ng.Options(batch_invariant=True)
    layer, out = check_tensor_parallel(call, device, "batch invariant", options)
    assert_same_bits(layer(*inputs(call.rows(5, 8), device), options=options), out[5:8])
    assert layer(*inputs(call.rows(0, 0), device)).shape == (0, call.x.shape[1])


@case
def tensor_parallel_parts_may_exceed_fp16(device):
    """Each rank's part is 2^17 or more in size, and their sum is 2^14."""
    rank, size = place()
    if size == 1:
        return

    def filled(shape, scale):
        data = torch.ones(shape).to(torch.float8_e4m3fn)
        return ng.QTensor(data, torch.tensor(scale), ng.PER_TENSOR)

    # Gate and up are 32, so each of the 16 hidden activations is 2^10, and a part is 2^14 times this.
    share = 1.0 + 8 * (size - 1) if rank == 0 else -8.0
    x, weights = torch.ones(3, 32, dtype=torch.float16), torch.ones(3, 1)
    arguments = [tensor.to(device) for tensor in (x, weights, torch.zeros(3, 1, dtype=torch.int32))]
    for scales in ((None, None), static_scales(HOST, 1.0, 4.0)):
        experts = ng.Experts(filled((1, 32, 32), 1.0), filled((1, 32, 16), share), input_scales=scales)
        for in_fp32, invariant in [(True, False), (False, False), (True, True)]:
            layer = TensorParallelMoE(experts.to(device), None, sum_in_fp32=in_fp32)
            out = layer(*arguments, options=ng.Options(batch_invariant=invariant))
            assert_same_bits(out.cpu(), torch.full_like(x, 2**14))
    assert layer(*(tensor[:0] for tensor in arguments)).dtype == torch.float16


VOCABULARY, PADDED_VOCABULARY, HIDDEN = 1001, 1536, 256  # the last of four ranks holds only padding


def head_weight(layout):
    shape = (PADDED_VOCABULARY, HIDDEN)
    if layout == "bfloat16":
        weight = (torch.randn(shape) / 16).bfloat16()
        poison(weight[VOCABULARY:])
        return weight
    weight = random_weight(shape, HOST, layout)
    if weight.format == "e4m3":
        poison(weight.data[VOCABULARY:])
    return weight


def sharded_head(weight, device, group=None, **settings):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    if isinstance(weight, ng.QTensor):
        own = dataclasses.replace(
            weight, data=weight.data.chunk(size)[rank], scale=weight.scale.chunk(size)[rank]
        )
    else:
        own = weight.chunk(size)[rank]
    return ShardedLMHead(own.to(device), group, VOCABULARY, **settings)


def assert_logits(out, x, weight, logit_scale=1, softcap=None):
    assert (out.dtype, out.shape) == (torch.float32, (len(x), VOCABULARY)) and out.is_contiguous()
    if len(x) == 0:
        return
    bound = 1e-4  # so no 16-bit number lay on the way
    if isinstance(weight, ng.QTensor):
        bound = PRODUCT_ROW_ERROR
        x, weight = (
            reference.activations(x, weight, None),
            reference.dequantize(weight.data, weight.scale, weight.block),
        )
    expected = logit_scale * x.double() @ weight[:VOCABULARY].double().T
    if softcap is not None:
        expected = softcap * (expected / softcap).tanh()
    assert row_errors(out.cpu(), expected).max() <= bound


def own_tokens(counts, owner):
    return random_values((sum(counts) + 1, HIDDEN), HOST)[1:].split(counts)[owner]


@case
def lm_head_with_shared_tokens_and_with_own(device):
    rank, _ = place()
    for layout in ("block", "row", "int4", "bfloat16"):
        weight = head_weight(layout)
        for owner, settings in [(0, {"same_tokens": True}), (rank, {}), (rank, {"max_tokens": 9})]:
            head = sharded_head(weight, device, **settings)
            for counts in ([5, 0, 9, 1], [0, 0, 0, 0]):
                x = own_tokens(counts, owner)
                assert_logits(head(x.to(device)), x, weight)
        x = own_tokens([3, 3, 2, 0], rank)
        head = sharded_head(weight, device, logit_scale=3, softcap=2.5)
        assert_logits(head(x.to(device)), x, weight, 3, 2.5)
    with refused("max_tokens", "10.*9"):
        sharded_head(weight, device, max_tokens=9)(own_tokens([10], 0).to(device))


@case
def lm_head_ignores_gradients_and_autocast(device):
    x = own_tokens([3], 0)
    for layout in ("block", "bfloat16"):
        weight = head_weight(layout)
        for settings in ({"same_tokens": True}, {}, {"max_tokens": 9}):
            head = sharded_head(weight, device, **settings)
            with torch.autocast(device.type, torch.bfloat16):
                out = head(x.to(device, copy=True).requires_grad_())
            assert not out.requires_grad
            assert_logits(out, x, weight)


@case
def lm_head_in_attention_sub_groups(device):
    rank, size = place()
    groups = (
        [dist.new_group(range(first, min(first + 2, size))) for first in range(0, size, 2)]
        if size > 2
        else [None]
    )
    weight, x = head_weight("block"), own_tokens([4, 7], rank // 2)
    assert_logits(sharded_head(weight, device, groups[rank // 2], same_tokens=True)(x.to(device)), x, weight)


@case
def lm_head_and_tensor_parallel_are_replayed(device):
    if not can_capture(device):
        return
    rank, size = place()
    call, weight, results = random_call(HOST, hidden=HIDDEN, intermediate=48), head_weight("block"), []
    layer = TensorParallelMoE(call.experts.shard(rank, size).to(device), None)
    head = sharded_head(weight, device, max_tokens=64)
    x, weights, ids = inputs(call, device)
    replay = captured(device, lambda: results.append(head(layer(x, weights, ids))))
    x.copy_(random_values(x.shape, HOST))
    replay()
    assert_logits(results[-1], layer(x, weights, ids).cpu(), weight)


@case
def bad_settings_are_refused(device):
    experts, weight = random_experts(HOST, 2, 32, 16).to(device), torch.zeros(8, 16, device=device).bfloat16()
    for argument, value, build in [
        ("mode", "fast", lambda: ExpertParallelMoE(experts, None, "fast")),
        ("max_tokens", "0", lambda: ExpertParallelMoE(experts, None, max_tokens=0)),
        ("max_top_k", "33", lambda: ExpertParallelMoE(experts, None, max_top_k=33)),
        ("experts", "QTensor", lambda: TensorParallelMoE(experts.down, None)),
        ("group", "int", lambda: TensorParallelMoE(experts, 2)),
        ("vocab_size", "33", lambda: ShardedLMHead(weight, None, 33)),
        ("weight", "float32", lambda: ShardedLMHead(weight.float(), None, 8)),
        ("softcap", "0", lambda: ShardedLMHead(weight, None, 8, softcap=0)),
        ("logit_scale", "nan", lambda: ShardedLMHead(weight, None, 8, math.nan)),
    ]:
        with refused(argument, value):
            build()


@case
def ranks_that_disagree_are_all_told(device):
    rank, size = place()
    if size == 1:
        return
    odd = rank == size - 1

    def experts(count=2, hidden=32, intermediate=16, scheme="block"):
        return random_experts(HOST, count, hidden, intermediate, scheme).to(device)

    def slices(usual, other):
        return TensorParallelMoE(experts(2, 128, 128, other if odd else usual), None)

    def with_scales(*scales):
        scales = [torch.tensor(1.0, device=device) if odd and static else None for static in scales]
        return TensorParallelMoE(dataclasses.replace(experts(), input_scales=scales), None)

    def head(layout):
        return ShardedLMHead(random_weight((128, 128), device, layout), None, 8)

    def weight(rows):
        return torch.zeros(rows, 16, dtype=torch.bfloat16, device=device)

    for name, build in [
        ("experts", lambda: ExpertParallelMoE(experts(count=2 + odd), None)),
        ("H", lambda: ExpertParallelMoE(experts(hidden=32 << odd), None)),
        ("I", lambda: ExpertParallelMoE(experts(intermediate=16 << odd), None)),
        ("block", lambda: ExpertParallelMoE(experts(scheme="row" if odd else "block"), None)),
        ("mode", lambda: ExpertParallelMoE(experts(), None, MODES[odd])),
        ("max_tokens", lambda: ExpertParallelMoE(experts(), None, "low_latency", 0 if odd else 8)),
        ("H", lambda: TensorParallelMoE(experts(hidden=32 << odd), None)),
        ("max_top_k", lambda: ExpertParallelMoE(experts(), None, max_top_k=4 + odd)),
        ("format", lambda: slices("block", "int4")),
        ("block", lambda: slices("block", "row")),
        ("block", lambda: slices("int4", "int4g64")),
        ("tokens", lambda: with_scales(True, False)),
        ("hidden", lambda: with_scales(False, True)),
        ("block", lambda: head("row" if odd else "block")),
        ("layer", lambda: ShardedLMHead(weight(8), None, 8) if odd else TensorParallelMoE(experts(), None)),
        ("shape", lambda: ShardedLMHead(weight(8 + odd), None, 8)),
        ("vocab_size", lambda: ShardedLMHead(weight(8), None, 8 + odd)),
    ]:
        with refused(name, f"on rank {size - 1}"):
            build()


TIMEOUT = 1


def call_without_the_last_rank(device):
    """It first stays away, and then dies. Each attempt has a group of its own, since a failure ruins one."""
    rank, size = place()
    call = own_call((4, 4, 4, 4))
    experts, arguments = own_experts(call.experts, device), inputs(call, device)
    groups = [dist.new_group() for _ in range(5)]
    layers = [ExpertParallelMoE(experts, group, mode) for group, mode in zip(groups, MODES, strict=False)]
    layers.append(TensorParallelMoE(call.experts.shard(rank, size), groups[2]))
    head = sharded_head(head_weight("block"), device, groups[3])
    for group in groups:
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=TIMEOUT), group)

    def assert_fails_in_time(function, *args):
        start = time.monotonic()
        with pytest.raises(RuntimeError):
            function(*args)
        assert time.monotonic() - start < 20 * TIMEOUT  # a loaded machine is late, but a hang is later

    if rank < size - 1:
        assert_fails_in_time(ExpertParallelMoE, experts, groups[4])
    dist.barrier()
    if rank == size - 1:
        os._exit(0)
    for layer in layers:
        assert_fails_in_time(layer, *arguments)
    assert_fails_in_time(head, own_tokens([2], 0))


@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_missing_rank_is_an_error_and_not_a_hang(tmp_path, size):
    run_world(tmp_path, size, call_without_the_last_rank)


def test_a_layer_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        TensorParallelMoE(random_experts(HOST, 2, 32, 16), None)
