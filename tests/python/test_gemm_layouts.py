"""Promise 6 for products and the masked layer: strides are honoured, and offsets are 64-bit."""

import dataclasses

import pytest
import torch

from support.checks import assert_result_is_right, assert_right, assert_same_bits, run_into_poison
from support.memory import (
    Guarded,
    bits,
    column_major,
    framed,
    laid_out,
    misaligned,
    padded,
    relocated,
    sliced,
    transposed,
    unchanged,
)
from support.products import (
    KINDS,
    MAIN_PAIRS,
    OPERATIONS,
    OUT_DTYPES,
    QUANTIZED_KINDS,
    random_operation,
    random_product,
    thinned,
    with_bias,
)

main_pairs = pytest.mark.parametrize("pair", MAIN_PAIRS)


def few_and_many_rows(device):
    return thinned(device, [11, 141], 1)


def eight_byte_aligned(tensor):
    return framed(tensor, 8 // tensor.element_size())


def four_byte_aligned(tensor):
    return framed(tensor, 4 // tensor.element_size())


def only_its_start_misaligned(tensor):
    """Strides that TMA could take, at an address that it cannot."""
    view = Guarded((tensor.numel() + 1,), tensor.dtype, tensor.device).tensor[1:].view(tensor.shape)
    return view.copy_(tensor)


def as_deep_gemm_aligns_them(scale):
    """Column-major, with each column padded to 16 bytes."""
    return (
        torch.nn.functional.pad(scale.mT, (0, -scale.shape[-2] % 4), value=torch.nan)
        .contiguous()
        .mT[..., : scale.shape[-2], :]
    )


def groups_innermost(tensor):
    return tensor.movedim(0, -1).contiguous().movedim(-1, 0)


@main_pairs
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("layout", [padded, misaligned, column_major])
def test_views_into_poison(device, layout, operation, pair):
    calls = (random_operation(device, operation, pair, rows, 80, 144) for rows in few_and_many_rows(device))
    assert_right((call.with_unused_parts_poisoned().with_layouts(layout) for call in calls), layout)


@pytest.mark.parametrize("kind", QUANTIZED_KINDS)
@pytest.mark.parametrize("out_dtype", OUT_DTYPES, ids=str)
@pytest.mark.parametrize(
    "layout", [padded, eight_byte_aligned, four_byte_aligned, misaligned, only_its_start_misaligned]
)
def test_out_at_any_alignment(device, layout, out_dtype, kind):
    cases = [
        (pair, rows, n) for pair in ("group_block", "row_int4") for rows in (11, 141) for n in (135, 264)
    ]
    calls = (
        with_bias(random_product(device, kind, pair, rows, n, 128, out_dtype=out_dtype, spare=1))
        for pair, rows, n in thinned(device, cases, 1)
    )
    assert_right(calls, layout)


@pytest.mark.parametrize("kind", QUANTIZED_KINDS)
@pytest.mark.parametrize("pair", [*MAIN_PAIRS, "row_int4"])
@pytest.mark.parametrize(
    "layout", [transposed, as_deep_gemm_aligns_them, only_its_start_misaligned, groups_innermost]
)
def test_scales_in_any_order(device, layout, pair, kind):
    # Some of these have scale strides that are multiples of 16 bytes, and some have not.
    shapes = thinned(device, [(11, 136, 400), (16, 128, 1024), (141, 136, 400), (256, 256, 512)], 1)
    calls = (random_product(device, kind, pair, *shape).with_unused_parts_poisoned() for shape in shapes)
    assert_right(
        call.but(a=laid_out(call.a, unchanged, layout), b=laid_out(call.b, unchanged, layout))
        for call in calls
    )


def broadcast(tensor, axis):
    return tensor.narrow(axis, 0, 1).expand_as(tensor)


@main_pairs
@pytest.mark.parametrize("kind", ["dense", "grouped", "masked"])
def test_broadcast_scales_rows_and_bias(device, kind, pair):
    def variants(call):
        for name in ("a", "b"):
            value = getattr(call, name)
            for axis in range(value.scale.dim()):
                yield call.but(**{name: dataclasses.replace(value, scale=broadcast(value.scale, axis))})
        for axis in range(call.a.data.dim() - 1):
            yield call.but(a=dataclasses.replace(call.a, data=broadcast(call.a.data, axis)))
        if kind == "dense":
            yield call.but(bias=broadcast(with_bias(call).bias, 0))

    for rows in few_and_many_rows(device):
        assert_right(variants(random_product(device, kind, pair, rows, 136, 272)))


@main_pairs
@pytest.mark.parametrize("kind", ["grouped", "masked"])
def test_every_other_group_of_a_larger_tensor(device, kind, pair):
    for rows in few_and_many_rows(device):
        call, larger = (random_product(device, kind, pair, counts, 72, 144) for counts in (rows, [rows] * 8))
        every_other = slice(1, None, 2)
        call = call.but(b=sliced(larger.b, every_other))
        assert_right(call.but(a=sliced(larger.a, every_other)) if kind == "masked" else call)


def groups_interleaved(tensor):
    """[G, R, C] stored as [R, G, C]."""
    return relocated(tensor, (tensor.shape[2], tensor.shape[0] * tensor.shape[2], 1))


@main_pairs
def test_groups_closer_together_than_rows(device, pair):
    for rows in few_and_many_rows(device):
        call = random_product(device, "masked", pair, rows, 72, 144)
        call = call.but(a=laid_out(call.a, groups_interleaved), b=laid_out(call.b, groups_interleaved))
        assert_right(call, groups_interleaved)


@main_pairs
@pytest.mark.parametrize("operation", OPERATIONS)
def test_inputs_are_left_alone(device, operation, pair):
    for rows in few_and_many_rows(device):
        call = random_operation(device, operation, pair, rows, 80, 144)
        before = [tensor.clone() for tensor in call.tensors()]
        for plan, forced in call.under_every_plan():
            run_into_poison(forced)
            for tensor, copy in zip(call.tensors(), before, strict=True):
                assert_same_bits(tensor, copy, plan)


@pytest.mark.parametrize("operation", [operation for operation in OPERATIONS if operation != "linear"])
@pytest.mark.parametrize("layout", [unchanged, column_major])
def test_autograd_notices_a_write_to_out(device, layout, operation):
    call = random_operation(device, operation, "group_block", 11, 80, 144)
    out = layout(call.poisoned_out())
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    call.run(out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def far_apart(tensor):
    """Neighbours on the first axis lie 2^31 bytes apart."""
    return relocated(tensor, (2**31 // tensor.element_size(), *tensor.stride()[1:]))


@pytest.mark.usefixtures("release_memory")
@pytest.mark.parametrize("pair", ["row_row", "group_int4"])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "banded"])
@pytest.mark.parametrize("argument", ["a", "b", "out"])
def test_offsets_past_2_32(device, argument, kind, pair):
    call = random_product(device, kind, pair, 3 if kind in ("dense", "linear") else [1, 1, 1], 3, 256)
    out = far_apart(call.poisoned_out()) if argument == "out" else None
    if out is None:
        call = call.but(**{argument: laid_out(getattr(call, argument), far_apart, far_apart)})
    for _, forced in call.under_every_plan():
        assert_result_is_right(forced, run_into_poison(forced, out))


@pytest.mark.usefixtures("release_memory")
def test_rows_2_30_bytes_apart(device):
    call = random_product(device, "dense", "group_block", 3, 128, 128, data="ones")
    bits(call.a.data).copy_(bits(torch.tensor([[1.0], [2.0], [3.0]]).to(call.a.data.dtype)))
    call = call.but(a=laid_out(call.a, lambda data: relocated(data, (2**30, 1))))
    assert call.expected()[:, 0].tolist() == [128, 256, 384]
    assert_right(call)
