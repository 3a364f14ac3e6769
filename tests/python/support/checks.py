"""Assertions about results, with the tolerances of docs/numerics.md."""

import functools
import math
from collections.abc import Iterable

import pytest
import torch

from narrowgauge.selftest.checks import *  # noqa: F403
from narrowgauge.selftest.checks import first_fault, locate, moe_checks
from narrowgauge.selftest.rival import holding_sms
from narrowgauge.selftest.sweep import report
from support.memory import Guarded, bits, poison, poison_the_next_workspace, surroundings_are_poison
from support.streams import captured, wait_for

FAULTS_WORTH_REPORTING = 12


def moe_fault(out, expected):
    """What breaks promise 2, or None."""
    assert out.shape == expected.shape
    return first_fault(moe_checks(out, expected))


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


def run_guarded(call, batch=None):
    """Runs a call of `moe`, `batch` tokens at a time, into a poisoned and guarded output."""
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
        yield plan, run_guarded(call.with_options(plan=plan), batch)


def assert_accurate_under_every_plan(call, batch=None):
    expected = call.expected()
    faults = [(plan, moe_fault(out, expected)) for plan, out in outputs_by_plan(call, batch)]
    if any(fault for _, fault in faults):
        pytest.fail(report(f"{call}, {batch or 'all'} tokens at a time", faults), pytrace=False)


def assert_rows_under_every_plan(call, values):
    for plan, out in outputs_by_plan(call):
        assert_rows_equal(out, values, plan)


def run_into_poison(call, out=None):
    """Runs a GEMM or a masked layer with poison in its output and workspace."""
    out = call.poisoned_out() if out is None else poison(out)
    poison_the_next_workspace(call.workspace_bytes(), call.device)
    try:
        assert call.run(out) is out
    except (ValueError, RuntimeError) as error:
        error.add_note(str(call))
        raise
    wait_for(call)
    return out


def run_beside_a_rival(call, sms):
    """The call must finish while a rival still holds so many SMs."""
    # A first allocation or a first launch may wait for the whole device, whoever makes it.
    out = poison(run_into_poison(call))
    with holding_sms(sms) as still_held:
        call.run(out)
        wait_for(call)
        assert still_held(), f"{call} waited for the rival's {sms} SMs"
    return out


def judge_of(call):
    """Returns a function that says what is wrong with a once poisoned output, or returns None."""
    checker = call.checker()
    return lambda out: first_fault(checker(out))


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
    """Runs each GEMM or masked layer under every plan. Goes on after a wrong result, to show the pattern."""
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


def assert_a_graph_survives(small, large, value):
    """Captures `small`, runs `large`, and replays beside new tensors that may have taken any freed workspace.

    Every element of both results must be `value`.
    """
    out = small.poisoned_out()
    replay = captured(small.device, functools.partial(small.run, out))
    assert_rows_equal(large.run(), value)
    bystanders = [torch.full((size,), 7.0, device=small.device) for size in (2**10, 2**14, 2**18, 2**22) * 4]
    poison(out)
    replay()
    assert_rows_equal(out, value)
    assert all((buffer == 7).all() for buffer in bystanders)


def refused(argument, value=""):
    """A ValueError or TypeError whose message has the argument's name and its value, both regular expressions."""
    return pytest.raises((ValueError, TypeError), match=rf"(?s)(?=.*\b{argument}\b)(?=.*(?:{value}))")
