"""Promises 1, 4 and 7 for products and the masked layer: extra memory is small, and may hold any bytes."""

import pytest
import torch

import narrowgauge as ng
from support import c_abi
from support.calls import INT4_LAYOUTS, LAYOUTS
from support.checks import assert_result_is_right, assert_same_bits
from support.memory import WORKSPACE_FILLS, Guarded, is_poison, poison
from support.products import KINDS, MAIN_PAIRS, OPERATIONS, PAIRS, Product, random_operation, thinned
from support.reference import E4M3, scale_shape
from support.streams import wait_for


def c_call(operation, call, out):
    """The C ABI's name for the call, and its arguments."""
    if operation == "masked_moe":
        return "masked_moe", c_abi.masked_moe_args(call, out)
    return "gemm", c_abi.gemm_args(call, out)


def without_data(shape, layout):
    """The C ABI's queries read no data, so these tensors have none."""
    scale = torch.empty(scale_shape(shape, LAYOUTS[layout]), device="meta")
    if layout in INT4_LAYOUTS:
        nibbles = torch.empty((*shape[:-1], shape[-1] // 2), dtype=torch.int8, device="meta")
        return ng.QTensor(nibbles, scale, LAYOUTS[layout], "int4")
    return ng.QTensor(torch.empty(shape, dtype=E4M3, device="meta"), scale, LAYOUTS[layout])


def product_without_data(kind, pair, rows, n, k):
    a_layout, b_layout, *_ = pair.split("_")
    entries = {"grouped": 257, "banded": -(-rows // 128), "masked": 256}.get(kind)
    a = without_data((256, rows, k) if kind == "masked" else (rows, k), a_layout)
    if kind == "linear":
        a = torch.empty(a.shape, dtype=torch.bfloat16, device="meta")
    if entries is None:
        return Product(kind, a, without_data((n, k), b_layout))
    groups = torch.empty(entries, dtype=torch.int32, device="meta")
    return Product(kind, a, without_data((256, n, k), b_layout), groups)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pair", PAIRS)
def test_size_is_at_most_the_quantised_activations_and_32_mb(device, pair, kind):
    for n, k in [(1, 128), (576, 7168), (7168, 16384), (128_256, 4096)]:
        for rows in (1, 16, 100, 512, 4096, 10**6):
            call = product_without_data(kind, pair, rows, n, k)
            bound = 32e6 + (rows * (k + 4 * k // 128) if kind == "linear" else 0)
            args = c_abi.gemm_args(call, call.poisoned_out())
            for plan in c_abi.plans("gemm", args, device):
                args.contents.options = c_abi.new_options(plan=plan.encode())
                size = c_abi.workspace_bytes("gemm", args, device)
                assert size <= bound, f"plan {plan!r} takes {size} bytes for {call}"


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("pair", [pytest.param("group_block", marks=pytest.mark.sanitize), *MAIN_PAIRS[1:]])
def test_it_may_hold_any_bytes_at_any_16_byte_boundary_and_is_not_overrun(device, pair, operation):
    for shape in thinned(device, [(2, 48, 2064), (140, 144, 272)], 1):
        call = random_operation(device, operation, pair, *shape).with_unused_parts_poisoned()
        for _, forced in call.under_every_plan():
            out, results = call.poisoned_out(), []
            name, args = c_call(operation, forced, out)
            guarded = Guarded((c_abi.workspace_bytes(name, args, device) + 16,), torch.uint8, device)
            for fill in WORKSPACE_FILLS:
                fill(guarded.tensor[16:])
                poison(out)
                c_abi.run(name, args, guarded.tensor[16:])
                wait_for(forced)
                results.append(out.clone())
            assert guarded.intact() and is_poison(guarded.tensor[:16]), (
                f"{forced} wrote outside its workspace"
            )
            assert_result_is_right(forced, out)
            assert_same_bits(torch.stack(results), out.expand(len(results), *out.shape), forced)


@pytest.mark.parametrize("operation", ["linear", "masked_moe"])
def test_a_short_one_is_refused(device, operation):
    call = random_operation(device, operation, "group_block", 300, 48, 144)
    out = call.poisoned_out()
    name, args = c_call(operation, call, out)
    workspace = Guarded((c_abi.workspace_bytes(name, args, device),), torch.uint8, device).tensor
    with pytest.raises(ValueError, match="workspace"):
        c_abi.run(name, args, workspace[:-1])
    assert is_poison(out) and is_poison(workspace)


@pytest.mark.parametrize("operation", OPERATIONS[2:])
def test_plans_and_the_workspace_depend_on_shapes_alone(device, operation):
    call = random_operation(device, operation, "group_block", 140, 48, 144)
    before = call.plans(), call.workspace_bytes()
    call.args[2].zero_()
    assert (call.plans(), call.workspace_bytes()) == before


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("pair", ["group_block", "row_int4"])
@pytest.mark.parametrize("rows", [1, 256])
def test_a_call_allocates_its_workspace_and_nothing_else(gpu, rows, pair, operation):
    call = random_operation(gpu, operation, pair, rows, 2048, 8192)  # 8 MB or more of weights
    out = call.poisoned_out()
    for _, forced in call.under_every_plan():
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        forced.run(out)
        # The allocator does not split a cached block to save less than 1 MiB.
        allowed = forced.workspace_bytes() + 2**21 + (out.nbytes if operation == "linear" else 0)
        assert torch.cuda.max_memory_allocated() - before <= allowed, forced
        assert torch.cuda.memory_allocated() <= before, f"{forced} kept memory"
