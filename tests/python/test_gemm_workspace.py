"""Promises 1, 4 and 7 for GEMMs and the masked layer: extra memory is small, and may hold any bytes."""

import pytest
import torch

from support.gemms import (
    KINDS,
    MAIN_PAIRS,
    OPERATIONS,
    PAIRS,
    WEIGHT_ONLY_PAIRS,
    Gemm,
    random_operation,
    thinned,
)
from support.workspaces import (
    assert_a_byte_too_few_is_refused,
    assert_any_bytes_will_do,
    assert_nothing_else_is_allocated,
    sizes_by_plan,
    without_data,
)


def gemm_without_data(kind, pair, rows, n, k):
    a_layout, b_layout, *_ = pair.split("_")
    entries = {"grouped": 257, "banded": -(-rows // 128), "masked": 256}.get(kind)
    a = without_data((256, rows, k) if kind == "masked" else (rows, k), a_layout)
    if kind == "linear":
        a = torch.empty(a.shape, dtype=torch.bfloat16, device="meta")
    if entries is None:
        return Gemm(kind, a, without_data((n, k), b_layout))
    groups = torch.empty(entries, dtype=torch.int32, device="meta")
    return Gemm(kind, a, without_data((256, n, k), b_layout), groups)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pair", PAIRS)
def test_size_is_at_most_the_quantised_activations_and_32_mb(device, pair, kind):
    for n, k in [(1, 128), (576, 7168), (7168, 16384), (128_256, 4096)]:
        for rows in (1, 16, 100, 512, 4096, 10**6):
            call = gemm_without_data(kind, pair, rows, n, k)
            bound = 32e6 + (rows * (k + 4 * k // 128) if kind == "linear" else 0)
            for plan, size in sizes_by_plan(call, device).items():
                assert size <= bound, f"plan {plan!r} takes {size} bytes for {call}"


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    "pair", [pytest.param("group_block", marks=pytest.mark.sanitize), *MAIN_PAIRS[1:], *WEIGHT_ONLY_PAIRS]
)
def test_it_may_hold_any_bytes_at_any_16_byte_boundary_and_is_not_overrun(device, pair, operation):
    for shape in thinned(device, [(2, 48, 2064), (140, 144, 272)], 1):
        call = random_operation(device, operation, pair, *shape).with_unused_parts_poisoned()
        assert_any_bytes_will_do(call, offset=16)


@pytest.mark.parametrize("operation", ["linear", "masked_moe"])
def test_a_short_one_is_refused(device, operation):
    assert_a_byte_too_few_is_refused(random_operation(device, operation, "group_block", 300, 48, 144))


@pytest.mark.parametrize("operation", OPERATIONS[2:])
def test_plans_and_the_workspace_depend_on_shapes_alone(device, operation):
    call = random_operation(device, operation, "group_block", 140, 48, 144)
    before = call.plans(), call.workspace_bytes()
    call.args[2].zero_()
    assert (call.plans(), call.workspace_bytes()) == before


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("pair", ["group_block", "row_int4", *WEIGHT_ONLY_PAIRS])
@pytest.mark.parametrize("rows", [1, 256])
def test_a_call_allocates_its_workspace_and_nothing_else(gpu, rows, pair, operation):
    call = random_operation(gpu, operation, pair, rows, 2048, 8192)  # 8 MB or more of weights
    assert_nothing_else_is_allocated(call)
