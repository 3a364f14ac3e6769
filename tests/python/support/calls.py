"""`narrowgauge selftest`'s operands and calls of `ng.moe` and `ng.masked_moe`, and the tests' own."""

import os

import torch

import narrowgauge as ng
from narrowgauge.selftest.calls import AnyCall
from narrowgauge.selftest.layers import *  # noqa: F403
from narrowgauge.selftest.layers import BatchedCall, Call, random_call, random_masked_call, rows_for
from narrowgauge.selftest.operands import *  # noqa: F403
from narrowgauge.selftest.operands import MX_LAYOUTS, layouts_of, stored
from support import reference
from support.memory import poisoned
from support.reference import E4M3

SCHEMES_OF_32 = ["int4g32", "mxfp4", "mxfp8"]
WEIGHT_ONLY_SCHEMES = ["int4g32z", "nvfp4", "int8"]
MAIN_SCHEMES = ["block", "row", "int4", "int4g64", *SCHEMES_OF_32]

AnyCall.most_plans = int(os.environ.get("NARROWGAUGE_TEST_PLANS", AnyCall.most_plans))


def poisoned_qtensor(shape, block, device):
    scale = poisoned(reference.scale_shape(shape, block), torch.float32, device)
    return ng.QTensor(poisoned(shape, E4M3, device), scale, block)


def layers_of_each_kind(device, scheme, batches, *, experts=6, **sizes):
    """`moe` on each number of tokens at a time, then `masked_moe`. All have enough rows for a median."""
    for batch in batches if device.type == "cuda" else [64]:  # the CPU has one path for all
        call = random_call(device, tokens=rows_for(batch), experts=experts, scheme=scheme, **sizes)
        yield BatchedCall(**vars(call), batch=batch)
    yield random_masked_call(device, [70, 0, 9, 1][:experts], scheme=scheme, **sizes)


def unit_call(device, ids=((0, 1),), *, repeat=1, hidden=128, intermediate=128, scheme="block"):
    """Four experts on tokens and weights of 1. Gate and up are 16, and expert e returns e + 1 in every column.

    Router weights are 0.5, so the default ids give exactly 1.5.
    """
    first, second = layouts_of(scheme)
    returned = torch.arange(1, 5, device=device).view(4, 1, 1)
    gate_up = stored(torch.ones(4, 2 * intermediate, hidden, device=device), 16 / hidden, first)
    ones = torch.ones(4, hidden, intermediate, device=device)
    # An MX scale is a power of two, as H and I must then be.
    values, scale = (returned, 1) if second in MX_LAYOUTS else (1, returned)
    down = stored(ones * values, scale / (256 * intermediate), second)
    ids = torch.tensor(ids, dtype=torch.int32, device=device).repeat(repeat, 1)
    x = torch.ones(len(ids), hidden, dtype=torch.bfloat16, device=device)
    return Call(x, ng.Experts(gate_up, down), torch.full(ids.shape, 0.5, device=device), ids)
