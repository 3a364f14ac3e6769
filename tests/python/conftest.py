"""Runs each test that takes `device` on the CPU and on the GPU, and reports a missing GPU honestly."""

import collections
import contextlib
import functools
import os
import re

import hypothesis
import pytest
import torch

import narrowgauge as ng
from narrowgauge.selftest.green import green_stream

pytest.register_assert_rewrite("support")

from support import streams  # noqa: E402

hypothesis.settings.register_profile(
    "narrowgauge",
    derandomize=True,
    database=None,
    deadline=None,
    # Shrinking reruns a failure hundreds of times, and after a GPU fault every rerun fails.
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
    report_multiple_bugs=False,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture, hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("narrowgauge")


@functools.cache
def reason_for_no_gpu() -> str | None:
    if not torch.cuda.is_available():
        return "torch sees no GPU"
    try:
        ng.init("cuda")
    except RuntimeError as error:
        return str(error)
    return None


def green_share():
    """The SMs of the green context in which the GPU tests run, or None."""
    given = os.environ.get("NARROWGAUGE_TEST_GREEN", "")
    if not re.fullmatch(r"|left-over|[1-9]\d*", given):
        raise pytest.UsageError(
            f"NARROWGAUGE_TEST_GREEN is {given!r}; it must be a number of SMs, or left-over"
        )
    return int(given) if given.isdecimal() else given or None


def pytest_report_header():
    if share := green_share():
        return f"GPU tests run in a green context of {share} SMs, but for those marked whole_gpu"
    return None


def pytest_collection_modifyitems(config, items):
    left_out = set() if os.environ.get("NARROWGAUGE_TEST_FORMATS") == "all" else out_of_turn(items)
    if green_share():
        left_out |= {item for item in items if item.get_closest_marker("whole_gpu")}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def out_of_turn(items):
    """In a sweep, the formats in groups of 32 take turns at the values of its other parameters."""
    sweeps = collections.defaultdict(lambda: collections.defaultdict(list))
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        for name in given.keys() & {"pair", "scheme", "b_layout"}:
            if re.search("int4g32|mxfp", str(given[name])) and not item.get_closest_marker("sanitize"):
                others = repr([value for key, value in given.items() if key != name])
                sweeps[item.path, item.originalname, given.get("device")][others].append(item)
    left_out = set()
    for cases in sweeps.values():
        for turn, formats in enumerate(cases.values()):
            period = min(len(cases), 2 * len(formats))  # a long sweep has them in half of its cases
            left_out |= {item for place, item in enumerate(formats) if (place - turn) % period}
    return left_out


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := reason_for_no_gpu()):
        pytest.skip(reason)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    # Changing the report, not the exit status, also works in xdist's workers.
    report = yield
    if streams.gpu_is_lost:
        item.session.shouldstop = "a kernel faulted or hung"
    if report.skipped and item.get_closest_marker("gpu") and os.environ.get("NARROWGAUGE_REQUIRE_GPU") == "1":
        report.outcome = "failed"
        report.longrepr = f"NARROWGAUGE_REQUIRE_GPU=1, but this test was skipped: {report.longrepr}"
    return report


def seeded_device(name):
    torch.manual_seed(0)
    share = green_share() if name == "cuda" else None
    with torch.cuda.stream(green_stream(share)) if share else contextlib.nullcontext():
        yield torch.device(name)
    if name == "cuda" and not streams.gpu_is_lost:
        torch.cuda.synchronize()  # so that a kernel's fault is blamed on the test that launched it


@pytest.fixture
def release_memory():
    """For tests of gigabytes, so that several processes can share a GPU."""
    yield
    if not streams.gpu_is_lost:
        torch.cuda.empty_cache()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    yield from seeded_device(request.param)


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    """For tests that have no meaning on the CPU, or are too large for it."""
    yield from seeded_device(request.param)
