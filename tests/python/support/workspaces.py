"""What holds for the workspace of every GEMM and layer."""

import pytest
import torch

import narrowgauge as ng
from support import c_abi
from support.calls import INT4_LAYOUTS, LAYOUTS
from support.checks import assert_result_is_right, assert_same_bits
from support.memory import Guarded, is_poison, poison
from support.reference import E4M3, scale_shape
from support.streams import wait_for

# What a workspace may hold on entry. The last leaves what the call before it wrote.
FILLS = [
    poison,
    torch.Tensor.zero_,
    torch.Tensor.random_,
    lambda bytes_: bytes_.fill_(0x7F),
    lambda _: None,
]


def without_data(shape, layout):
    """The C ABI's queries read no data, so these tensors have none."""
    scale = torch.empty(scale_shape(shape, LAYOUTS[layout]), device="meta")
    if layout in INT4_LAYOUTS:
        nibbles = torch.empty((*shape[:-1], shape[-1] // 2), dtype=torch.int8, device="meta")
        return ng.QTensor(nibbles, scale, LAYOUTS[layout], "int4")
    return ng.QTensor(torch.empty(shape, dtype=E4M3, device="meta"), scale, LAYOUTS[layout])


def sizes_by_plan(call, device):
    """The bytes that each of the device's plans asks for. The call's tensors may be on the meta device."""
    name, args = c_abi.operation_of(call, call.poisoned_out())
    sizes = {}
    for plan in c_abi.plans(name, args, device):
        args.contents.options = c_abi.new_options(plan=plan.encode())
        sizes[plan] = c_abi.workspace_bytes(name, args, device)
    assert sizes
    return sizes


def assert_any_bytes_will_do(call, *, offset):
    """Under every plan, in a guarded workspace that starts `offset` bytes into an aligned buffer."""
    for _, forced in call.under_every_plan():
        out, results = call.poisoned_out(), []
        name, args = c_abi.operation_of(forced, out)
        guarded = Guarded(
            (c_abi.workspace_bytes(name, args, call.device) + offset,), torch.uint8, call.device
        )
        for fill in FILLS:
            fill(guarded.tensor[offset:])
            poison(out)
            c_abi.run(name, args, guarded.tensor[offset:])
            wait_for(forced)
            results.append(out.clone())
        assert guarded.intact() and is_poison(guarded.tensor[:offset]), (
            f"{forced} wrote outside its workspace"
        )
        assert_result_is_right(forced, out)
        assert_same_bits(torch.stack(results), out.expand(len(results), *out.shape), forced)


def assert_a_byte_too_few_is_refused(call):
    out = call.poisoned_out()
    name, args = c_abi.operation_of(call, out)
    workspace = Guarded((c_abi.workspace_bytes(name, args, call.device),), torch.uint8, call.device).tensor
    with pytest.raises(ValueError, match="workspace"):
        c_abi.run(name, args, workspace[:-1])
    assert is_poison(out) and is_poison(workspace)


def assert_nothing_else_is_allocated(call):
    """On a GPU, under every plan. `linear` has no `out`, so it also allocates its result."""
    out = call.poisoned_out()
    for _, forced in call.under_every_plan():
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        forced.run(out)
        # The allocator does not split a cached block to save less than 1 MiB.
        allowed = forced.workspace_bytes() + 2**21 + (out.nbytes if call.function is ng.linear else 0)
        assert torch.cuda.max_memory_allocated() - before <= allowed, forced
        assert torch.cuda.memory_allocated() <= before, f"{forced} kept memory"
