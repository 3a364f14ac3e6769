"""Comparing results with float64, row by row."""

import torch

import narrowgauge as ng
from narrowgauge.selftest.green import runnable
from narrowgauge.selftest.memory import tensors_in
from support.adapters import eager_and_replayed
from support.checks import assert_same_bits


def row_errors(out, expected):
    """Relative, in L2. A row that should be zero has an error of 0 or infinity."""
    difference = (out.double() - expected).norm(dim=-1)
    return torch.where(difference == 0, 0, difference / expected.norm(dim=-1))


def assert_rows_within(out, expected, tolerance, note=""):
    assert out.shape == expected.shape
    errors = row_errors(out, expected)
    wrong = ~(errors <= tolerance)
    assert not wrong.any(), (
        f"{note}: {int(wrong.sum())} of {wrong.numel()} rows, from {wrong.flatten().nonzero()[0].item()}, "
        f"are up to {errors.max().item():.3g} from float64"
    )


def each_plan(call, *args, **kwargs):
    """Options that force each plan. Of the CPU's, one for each instruction set."""
    plans = runnable(ng.plans(call, *args, **kwargs), tensors_in(args[0])[0].device)
    return [ng.Options(plan=plan) for plan in plans if "short-passes" not in plan]


def repeatably(device, work):
    """What work() returns, which a second call and a graph's replay must match to the bit."""
    first = work()
    for again in eager_and_replayed(device, work):
        assert_same_bits(again, first)
    return first
