"""`Options`, `plans` and `init`."""

import dataclasses

import pytest
import torch

import narrowgauge as ng
from support.calls import random_call, unit_call
from support.checks import assert_accurate_under_every_plan, assert_rows_equal, assert_same_bits, refused
from support.memory import is_poison


def test_options_have_their_defaults_and_are_frozen():
    options = ng.Options()
    assert dataclasses.astuple(options) == (False, False, None, None, None)
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.max_sms = 1


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("batch_invariant", "yes"),
        ("fast_accumulate", None),
        ("max_sms", 0),
        ("max_sms", -1),
        ("max_sms", 2**32),
        ("max_sms", 1.5),
        ("expected_rows", -1),
        ("plan", ""),
        ("plan", 3),
    ],
)
def test_bad_options_are_refused(argument, value):
    with refused(argument):
        ng.Options(**{argument: value})


@pytest.mark.parametrize("tokens", [1, 300])
def test_plans_are_distinct_printable_lines(device, tokens):
    plans = random_call(device, tokens=tokens).plans()
    assert isinstance(plans, list)
    assert len(set(plans)) == len(plans) > 0
    assert all(plan and plan.isprintable() for plan in plans)


def test_plans_and_the_workspace_depend_on_shapes_alone(device):
    call, other = random_call(device, tokens=300), random_call(device, tokens=300)
    other.ids.fill_(0)
    assert (call.plans(), call.workspace_bytes()) == (other.plans(), other.workspace_bytes())


def test_a_forced_plan_comes_first(device):
    for plan, forced in random_call(device).under_every_plan():
        assert forced.plans()[0] == plan


def test_plans_runs_nothing(device):
    call = unit_call(device)
    out = call.poisoned_out()
    assert ng.plans(ng.moe, *call.args, out=out)
    assert is_poison(out)


def test_plans_of_another_function_are_refused():
    with refused("call", "matmul"):
        ng.plans(torch.matmul, torch.ones(2, 2), torch.ones(2, 2))


@pytest.mark.parametrize("tokens", [64, 700])
@pytest.mark.parametrize("expected_rows", [1, 50, 10**6])
def test_a_wrong_hint_never_changes_what_is_computed(device, expected_rows, tokens):
    call = random_call(device, tokens=tokens)
    assert_accurate_under_every_plan(call.with_options(expected_rows=expected_rows))
    invariant = call.with_options(batch_invariant=True)
    assert_same_bits(invariant.with_options(expected_rows=expected_rows).run(), invariant.run())


def test_init_may_be_repeated(device):
    for name in (device, device.type, device):
        assert ng.init(name) is None
    assert_rows_equal(unit_call(device).run(), 1.5)


@pytest.mark.parametrize("name", ["meta", "nowhere", 1.5])
def test_init_refuses_what_is_not_a_cpu_or_a_gpu(name):
    with refused("device", str(name)):
        ng.init(name)


def test_init_on_a_missing_gpu_says_so_and_does_no_harm(device):
    with pytest.raises((RuntimeError, ValueError), match=r"(?i)cuda|device"):
        ng.init("cuda:99")
    assert_rows_equal(unit_call(device).run(), 1.5)
