"""Every parallel layer, given bad settings, ranks that disagree or a rank that is missing."""

import dataclasses
import datetime
import math
import os
import time

import pytest
import torch
import torch.distributed as dist

from narrowgauge.parallel import ExpertParallelMoE, ShardedLMHead, TensorParallelMoE
from support.calls import random_call, random_experts, random_weight
from support.checks import refused
from support.parallel import (
    HOST,
    MODES,
    head_weight,
    inputs,
    own_call,
    own_experts,
    own_tokens,
    sharded_head,
)
from support.ranks import Cases, place, run_world
from support.settings import with_setting

cases = Cases()
test_on_the_cpu, test_on_one_gpu = cases.tests()


@cases.add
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


@cases.add
def settings_that_need_a_token_for_each_expert_are_refused(device):
    call = random_call(device, tokens=3, experts=2, hidden=32, intermediate=16, dtype=torch.float16)
    experts = with_setting(call, "weight on input, static scales").experts
    with refused("weight_on_input", "quantised once"):
        ExpertParallelMoE(experts, None)
    with refused("weight_on_input", "quantised once"):
        TensorParallelMoE(experts, None)(*inputs(call, device))
    with refused("weight_on_input", "low_latency"):
        ExpertParallelMoE(with_setting(call, "weight on input").experts, None, "low_latency")


@cases.add
def each_experts_own_token_scale_gives_way_to_dynamic_ones(device):
    call = random_call(device, tokens=3, experts=2, hidden=32, intermediate=16, dtype=torch.float16)
    own = with_setting(call, "own static scales").experts
    dynamic = dataclasses.replace(own, input_scales=(None, own.input_scales[1]))
    for layer, *mode in [
        (ExpertParallelMoE, "normal"),
        (ExpertParallelMoE, "low_latency"),
        (TensorParallelMoE,),
    ]:
        with pytest.warns(UserWarning, match="dynamic scales"):
            out = layer(own, None, *mode)(*inputs(call, device))
        assert torch.equal(out, layer(dynamic, None, *mode)(*inputs(call, device)))


@cases.add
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

    def with_settings(**settings):
        usual = dataclasses.replace(experts(), activation="swiglu_oai", limit=7)
        return ExpertParallelMoE(dataclasses.replace(usual, **settings) if odd else usual, None)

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
        ("quantize_inputs", lambda: with_settings(quantize_inputs=False)),
        ("alpha", lambda: with_settings(alpha=1)),
        ("limit_after", lambda: with_settings(limit_after=True)),
        ("weight_on_input", lambda: with_settings(weight_on_input=True)),
        ("bias", lambda: with_settings(biases=(None, torch.ones(2, 32, device=device)))),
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
