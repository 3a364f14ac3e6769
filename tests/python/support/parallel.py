"""A rank's part of a layer and of its tokens.

Each rank makes the whole layer and everyone's tokens on the CPU, and checks its own results against float64.
"""

import dataclasses

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map

import narrowgauge as ng
from narrowgauge.parallel import ShardedLMHead
from support.calls import random_call, random_values, random_weight
from support.checks import assert_accurate
from support.memory import poison, sliced
from support.ranks import place

MODES = ["normal", "low_latency"]
SCHEMES = ["block", "row", "tensor", "int4", "int4g64", "mxfp4"]
WEIGHT_ONLY = ["block", "int4g32z", "nvfp4r"]
EXPERTS = 12
MAX_TOKENS = 70
HOST = torch.device("cpu")
VOCABULARY, PADDED_VOCABULARY, HIDDEN = 1001, 1536, 256  # the last of four ranks holds only padding


def own_experts(experts, device):
    rank, size = place()
    length = experts.down.shape[0] // size
    run = slice(rank * length, (rank + 1) * length)
    own = dataclasses.replace(
        experts,
        gate_up=tree_map(lambda part: part[run], experts.gate_up),
        down=tree_map(lambda part: part[run], experts.down),
        biases=[sliced(bias, run) for bias in experts.biases],
        input_scales=[s if s is None or s.numel() == 1 else s[run] for s in experts.input_scales],
    )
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


def assert_layer_output(out, call, expected, note):
    assert (out.dtype, out.shape) == (call.x.dtype, call.x.shape), note
    if len(out):
        assert_accurate(out.cpu(), expected(), note)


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
        own = tree_map(lambda part: part.chunk(size)[rank] if len(part) > 1 else part, weight)
    else:
        own = weight.chunk(size)[rank]
    return ShardedLMHead(own.to(device), group, VOCABULARY, **settings)


def own_tokens(counts, owner):
    return random_values((sum(counts) + 1, HIDDEN), HOST)[1:].split(counts)[owner]
