"""`narrowgauge selftest`'s operands and calls of `ng.moe` and `ng.masked_moe`, and the tests' own."""

import os

import torch

import narrowgauge as ng
from narrowgauge.selftest.calls import AnyCall
from narrowgauge.selftest.layers import *  # noqa: F403
from narrowgauge.selftest.layers import Call
from narrowgauge.selftest.operands import *  # noqa: F403
from narrowgauge.selftest.operands import layouts_of, stored
from support import reference
from support.memory import poisoned
from support.reference import E4M3

MAIN_SCHEMES = ["block", "row", "int4", "int4g64"]

AnyCall.most_plans = int(os.environ.get("NARROWGAUGE_TEST_PLANS", AnyCall.most_plans))


def poisoned_qtensor(shape, block, device):
    scale = poisoned(reference.scale_shape(shape, block), torch.float32, device)
    return ng.QTensor(poisoned(shape, E4M3, device), scale, block)


def unit_call(device, ids=((0, 1),), *, repeat=1, hidden=128, intermediate=128, scheme="block"):
    """Four experts on tokens and weights of 1. Gate and up are 16, and expert e returns e + 1 in every column.

    Router weights are 0.5, so the default ids give exactly 1.5.
    """
    first, second = layouts_of(scheme)
    returned = torch.arange(1, 5, device=device).view(4, 1, 1)
    gate_up = stored(torch.ones(4, 2 * intermediate, hidden, device=device), 16 / hidden, first)
    down = stored(torch.ones(4, hidden, intermediate, device=device), returned / (256 * intermediate), second)
    ids = torch.tensor(ids, dtype=torch.int32, device=device).repeat(repeat, 1)
    x = torch.ones(len(ids), hidden, dtype=torch.bfloat16, device=device)
    return Call(x, ng.Experts(gate_up, down), torch.full(ids.shape, 0.5, device=device), ids)
