"""Assertions about results, with the tolerances of docs/numerics.md."""

import math

import pytest
import torch

from support.memory import Guarded, bits, poisoned

MEDIAN_ROW_ERROR = 6e-3
WORST_ROW_ERROR = 1e-1
ROWS_FOR_A_MEDIAN = 64


def assert_accurate(out, expected, plan=None):
    """A row that should be zero must be exactly zero. Such rows do not flatter the median if enough others remain."""
    assert out.shape == expected.shape
    distances, sizes = (out.double() - expected).norm(dim=1), expected.norm(dim=1)
    errors = torch.where(distances == 0, 0.0, distances / sizes).nan_to_num(nan=math.inf, posinf=math.inf)
    errors, sizes = torch.stack([errors, sizes]).cpu()
    bad = (errors > WORST_ROW_ERROR).nonzero().flatten()
    if len(bad):
        raise AssertionError(
            f"plan {plan!r}: {len(bad)} of {len(errors)} rows are further than {WORST_ROW_ERROR}: "
            f"rows {bad[:8].tolist()} by {errors[bad[:8]].tolist()}"
        )
    if (sizes > 0).sum() >= ROWS_FOR_A_MEDIAN:
        errors = errors[sizes > 0]
    if len(errors) >= ROWS_FOR_A_MEDIAN:
        median = errors.median().item()
        assert median <= MEDIAN_ROW_ERROR, f"plan {plan!r}: the median row is off by {median:.2e}"


def assert_same_bits(actual, expected, plan=None):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if not torch.equal(bits(actual), bits(expected)):
        places = (bits(actual) != bits(expected)).nonzero()
        first = tuple(places[0].tolist())
        raise AssertionError(
            f"plan {plan!r}: {len(places)} of {actual.numel()} elements differ; "
            f"at {first}, {actual.float()[first].item()} should be {expected.float()[first].item()}"
        )


def assert_rows_equal(out, values, plan=None):
    """Every element of row t is exactly values[t]. One number stands for every row."""
    wrong = (out != torch.as_tensor(values, dtype=torch.float32, device=out.device).reshape(-1, 1)).any(dim=1)
    if wrong.any():
        row = wrong.nonzero()[0].item()
        raise AssertionError(
            f"plan {plan!r}: {wrong.sum()} rows are wrong; row {row} holds {out[row].float().unique()}"
        )


def run_in_poison(call, batch=None):
    """Runs the call, `batch` tokens at a time, into a poisoned and guarded output."""
    out = Guarded(call.x.shape, call.out_dtype, call.device)
    batch = batch or len(call.ids)
    scratch_bytes = call.rows(0, batch).workspace_bytes()
    for start in range(0, len(call.ids), batch):
        # The allocator hands this block straight back as the workspace. Otherwise the previous plan's correct
        # intermediate results would still be there, and would hide a read that comes too early.
        poisoned((scratch_bytes,), torch.uint8, call.device)
        call.rows(start, start + batch).run(out.tensor[start : start + batch])
    assert out.intact(), f"plan {call.options.plan!r} wrote outside its output"
    return out.tensor


def outputs_by_plan(call, batch=None):
    """Yields each plan with its output."""
    for plan in call.rows(0, batch or len(call.ids)).plans():
        yield plan, run_in_poison(call.with_options(plan=plan), batch)


def assert_accurate_under_every_plan(call, batch=None):
    expected = call.expected()
    for plan, out in outputs_by_plan(call, batch):
        assert_accurate(out, expected, plan)


def assert_rows_under_every_plan(call, values):
    for plan, out in outputs_by_plan(call):
        assert_rows_equal(out, values, plan)


def refused(argument, value=""):
    """A ValueError or TypeError whose message has the argument's name and its value, both regular expressions."""
    return pytest.raises((ValueError, TypeError), match=rf"(?s)(?=.*\b{argument}\b)(?=.*{value})")
