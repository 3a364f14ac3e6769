"""Assertions about results, with the tolerances of docs/numerics.md."""

import itertools
import math
from collections.abc import Iterable

import pytest
import torch

from support.memory import Guarded, bits, poison, poisoned, surroundings_are_poison, written
from support.streams import wait_for

MEDIAN_ROW_ERROR = 6e-3
WORST_ROW_ERROR = 1e-1
ROWS_FOR_A_MEDIAN = 64
PRODUCT_ROUNDING = 2.0**-8
PRODUCT_SUM_ERROR = 2e-2
PRODUCT_ROW_ERROR = 5e-3
COLUMNS_FOR_A_ROW_ERROR = 16
FAULTS_WORTH_REPORTING = 12


def ranges(flags):
    """Where a vector is true, as in "0-7, 64, 128-191"."""
    places = flags.nonzero().flatten().tolist()
    runs = [
        [place for _, place in run] for _, run in itertools.groupby(enumerate(places), lambda p: p[1] - p[0])
    ]
    names = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return ", ".join(
        names if len(names) <= 10 else [*names[:8], f"... ({len(places)} in all) ...", names[-1]]
    )


def locate(wrong, actual=None, expected=None):
    """Says where `wrong` is true, and how the first such element differs."""
    axes = ["groups", "rows", "columns"][-wrong.dim() :]
    others = [
        [other for other in range(wrong.dim()) if other != axis]
        for axis in range(-len(axes) % wrong.dim(), wrong.dim())
    ]
    places = [
        f"{name} {ranges(wrong.any(dims) if dims else wrong)}"
        for name, dims in zip(axes, others, strict=True)
    ]
    text = f"{wrong.sum().item()} of {wrong.numel()} elements, in {'; '.join(places)}"
    if actual is not None:
        first = tuple(
            index.item() for index in torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape)
        )
        nans, unwritten = (
            (wrong & flags).sum().item() for flags in (actual.float().isnan(), ~written(actual))
        )
        text += f" ({nans} NaN, {unwritten} unwritten); at {first}, {actual[first].item():.8g} should be {expected[first].item():.8g}"
    return text


def row_errors(out, expected):
    """Relative L2. A row that should be zero must be exactly zero."""
    distances = (out.double() - expected).norm(dim=-1)
    errors = torch.where(distances == 0, 0.0, distances / expected.norm(dim=-1))
    return errors.nan_to_num(nan=math.inf, posinf=math.inf)


def rows_too_far(out, expected, bad_rows, errors, bound):
    """Points at the elements that are to blame: those that take more than their share of a bad row's error."""
    distances = (out.double() - expected).abs().nan_to_num(nan=math.inf, posinf=math.inf)
    to_blame = bad_rows[..., None] & (distances >= distances.amax(dim=-1, keepdim=True) / 8)
    worst = errors[bad_rows].max().item()
    return f"rows are further than {bound}, up to {worst:.2e}: {locate(to_blame, out, expected)}"


def moe_fault(out, expected, live=None):
    """What breaks promise 2, or None. Rows of zeros do not flatter the median if enough others remain."""
    assert out.shape == expected.shape
    errors = row_errors(out, expected)
    if live is not None:
        errors.masked_fill_(~live, -1)
    counted, sizes = torch.stack([errors, expected.norm(dim=-1)]).flatten(1).cpu()
    if (counted > WORST_ROW_ERROR).any():
        return rows_too_far(out, expected, errors > WORST_ROW_ERROR, errors, WORST_ROW_ERROR)
    counted = counted[sizes > 0] if (sizes > 0).sum() >= ROWS_FOR_A_MEDIAN else counted[counted >= 0]
    if len(counted) >= ROWS_FOR_A_MEDIAN and (median := counted.median().item()) > MEDIAN_ROW_ERROR:
        where = rows_too_far(out, expected, errors > MEDIAN_ROW_ERROR, errors, MEDIAN_ROW_ERROR)
        return f"the median row is off by {median:.2e}; {where}"
    return None


def product_fault(out, expected, magnitudes, live):
    """What breaks promise 2, or None. `magnitudes` is each element's sum of |a b|."""
    allowed = PRODUCT_ROUNDING * expected.abs() + PRODUCT_SUM_ERROR * magnitudes
    wrong = ~((out.double() - expected).abs() <= allowed) & live[..., None]
    if wrong.any():
        return f"outside the bound on elements: {locate(wrong, out, expected)}"
    errors = row_errors(out, expected)
    bad_rows = (errors > PRODUCT_ROW_ERROR) & live
    if out.shape[-1] >= COLUMNS_FOR_A_ROW_ERROR and bad_rows.any():
        return rows_too_far(out, expected, bad_rows, errors, PRODUCT_ROW_ERROR)
    return None


def exact_fault(out, expected, live):
    wrong = (out != expected) & live[..., None]
    return f"not the exact result: {locate(wrong, out, expected)}" if wrong.any() else None


def assert_accurate(out, expected, plan=None):
    if fault := moe_fault(out, expected):
        raise AssertionError(f"plan {plan!r}: {fault}")


def assert_same_bits(actual, expected, plan=None):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if not torch.equal(bits(actual), bits(expected)):
        actual, expected = torch.atleast_1d(actual, expected)
        raise AssertionError(
            f"plan {plan!r}: bits differ in {locate(bits(actual) != bits(expected), actual, expected)}"
        )


def assert_same_numbers(actual, expected):
    """The same bits, except that any NaN will do for a NaN."""
    assert_same_bits(
        *(t.float().nan_to_num(nan=-1234.5, posinf=math.inf, neginf=-math.inf) for t in (actual, expected))
    )


def assert_rows_equal(out, values, plan=None):
    """Every element of row t is exactly values[t]. One number stands for every row."""
    expected = torch.as_tensor(values, dtype=torch.float32, device=out.device).reshape(-1, 1).expand_as(out)
    if (wrong := out != expected).any():
        raise AssertionError(f"plan {plan!r}: {locate(wrong, out, expected)}")


def poison_the_next_workspace(size, device):
    """The allocator hands this block straight back as the workspace.

    Otherwise the previous plan's correct intermediate results would still be there, and would hide a read that
    comes too early.
    """
    poisoned((size,), torch.uint8, device)


def run_in_poison(call, batch=None):
    """Runs the call, `batch` tokens at a time, into a poisoned and guarded output."""
    out = Guarded(call.x.shape, call.out_dtype, call.device)
    batch = batch or len(call.ids)
    scratch_bytes = call.rows(0, batch).workspace_bytes()
    for start in range(0, len(call.ids), batch):
        poison_the_next_workspace(scratch_bytes, call.device)
        call.rows(start, start + batch).run(out.tensor[start : start + batch])
    wait_for(call)
    assert out.intact(), f"{call} wrote outside its output"
    return out.tensor


def outputs_by_plan(call, batch=None):
    """Yields each plan with its output."""
    for plan in call.rows(0, batch or len(call.ids)).plans_to_test():
        yield plan, run_in_poison(call.with_options(plan=plan), batch)


def report(call, faults):
    """Plans that fail alike are listed together, and so are those that pass."""
    plans_by_fault = {}
    for plan, fault in faults:
        plans_by_fault.setdefault(fault or "right", []).append(plan)
    return "\n    ".join([str(call), *(f"{plans}: {fault}" for fault, plans in plans_by_fault.items())])


def assert_accurate_under_every_plan(call, batch=None):
    expected = call.expected()
    faults = [(plan, moe_fault(out, expected)) for plan, out in outputs_by_plan(call, batch)]
    if any(fault for _, fault in faults):
        pytest.fail(report(f"{call}, {batch or 'all'} tokens at a time", faults), pytrace=False)


def assert_rows_under_every_plan(call, values):
    for plan, out in outputs_by_plan(call):
        assert_rows_equal(out, values, plan)


def run_into_poison(call, out=None):
    """Runs a product or a masked layer with poison in its output and workspace."""
    out = call.poisoned_out() if out is None else poison(out)
    poison_the_next_workspace(call.workspace_bytes(), call.device)
    try:
        assert call.run(out) is out
    except (ValueError, RuntimeError) as error:
        error.add_note(str(call))
        raise
    wait_for(call)
    return out


def judge_of(call):
    """Returns a function that says what is wrong with a once poisoned output, or returns None."""
    judge, unused = call.judge(), ~call.live_rows()[..., None]
    if not unused.any():
        return judge

    def judge_every_row(out):
        stray = written(out) & unused
        return f"wrote rows of no group: {locate(stray)}" if stray.any() else judge(out)

    return judge_every_row


def faults_by_plan(call, plans, out_layout):
    judge, guarded = judge_of(call), Guarded(call.out_shape, call.out_dtype, call.device)
    for plan in plans:
        forced = call.with_options(plan=plan)
        out = run_into_poison(forced, out_layout(call.poisoned_out()) if out_layout else guarded.tensor)
        if surroundings_are_poison(out) if out_layout else guarded.intact():
            yield plan, judge(out)
        else:
            yield plan, f"wrote outside its output, within which: {judge(out) or 'right'}"
            guarded = Guarded(call.out_shape, call.out_dtype, call.device)


def assert_right(calls, out_layout=None, plans=lambda call: call.plans_to_test()):
    """Runs each product or masked layer under every plan. Goes on after a wrong result, to show the pattern."""
    reports, tried = [], 0
    for call in calls if isinstance(calls, Iterable) else [calls]:
        tried += 1
        faults = list(faults_by_plan(call, plans(call), out_layout))
        if any(fault for _, fault in faults):
            reports.append(report(call, faults))
        if len(reports) == FAULTS_WORTH_REPORTING:
            break
    assert tried
    if reports:
        pytest.fail(
            "\n".join([f"{len(reports)} of the first {tried} calls are wrong", *reports]), pytrace=False
        )


def assert_result_is_right(call, out):
    if fault := judge_of(call)(out):
        raise AssertionError(f"{call}: {fault}")


def refused(argument, value=""):
    """A ValueError or TypeError whose message has the argument's name and its value, both regular expressions."""
    return pytest.raises((ValueError, TypeError), match=rf"(?s)(?=.*\b{argument}\b)(?=.*(?:{value}))")
