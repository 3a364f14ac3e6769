"""Runs each test that takes `device` on the CPU and on the GPU, and reports a missing GPU honestly."""

import functools
import os

import hypothesis
import pytest
import torch

import narrowgauge as ng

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
