"""`quantize` follows its formula bit for bit."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import narrowgauge as ng
from support import c_abi, reference
from support.calls import BLOCKS, poisoned_qtensor, random_values
from support.checks import assert_same_bits, assert_same_numbers, refused
from support.memory import (
    Guarded,
    bits,
    column_major,
    is_poison,
    laid_out,
    misaligned,
    padded,
    poisoned,
    relocated,
    surroundings_are_poison,
)
from support.reference import E4M3, scale_shape
from support.streams import captured

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ALL_BLOCKS = [(rows, cols) for rows in (1, 128, -1) for cols in (1, 128, -1)]
named_blocks = pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)


def assert_follows_the_formula(x, block, **settings):
    quantized = ng.quantize(x, block, **settings)
    data, scale = reference.quantize(x, block, **settings)
    assert (quantized.block, quantized.format, quantized.data.dtype) == (block, "e4m3", E4M3)
    assert quantized.scale.dtype == torch.float32
    assert_same_numbers(quantized.scale, scale.expand(scale_shape(x.shape, block)))
    assert_same_numbers(quantized.data, data)
    return quantized


@pytest.mark.sanitize
@pytest.mark.parametrize("block", ALL_BLOCKS, ids=str)
def test_dynamic_and_static_scales_in_every_layout(device, block):
    for dtype, shape in zip(DTYPES, [(2, 130, 272), (257, 384), (3, 5, 131)], strict=True):
        x = random_values(shape, device, dtype)
        scale = assert_follows_the_formula(x, block).scale
        assert_follows_the_formula(x, block, scale=scale * (torch.rand_like(scale) + 0.25))


@settings(max_examples=150)
@given(
    groups=st.sampled_from([(), (), (1,), (3,), (2, 2)]),
    rows=st.integers(1, 8) | st.integers(1, 300),
    cols=st.integers(1, 300) | st.integers(1, 80).map(lambda n: 16 * n),
    block=st.sampled_from([*BLOCKS.values(), *ALL_BLOCKS]),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from([torch.clone, padded, misaligned, column_major]),
    size=st.sampled_from([1.0, 1e-6, 3e3]),
    amax_limit=st.sampled_from([None, 1.3]),
    pow2=st.booleans(),
)
def test_any_shape_and_strides(device, groups, rows, cols, block, dtype, layout, size, amax_limit, pow2):
    torch.manual_seed(rows * cols)
    x = layout(random_values((*groups, rows, cols), device, dtype) * size)
    assert_follows_the_formula(x, block, amax_limit=amax_limit, pow2=pow2)


@named_blocks
@pytest.mark.parametrize("shape", [(3, 70_000), (70_000, 16), (1030, 2064), (70_000, 1, 16)], ids=str)
def test_long_axes(device, block, shape):
    x = random_values(shape, device)
    x.view(-1)[-1] = 1000
    assert_follows_the_formula(x, block)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("scale", [1.0, 0.3, 2.0**-126, 1e-40, 0.0, 1e36])
def test_every_16_bit_value(device, dtype, scale):
    # Ties, subnormals, saturation, both zeros, both infinities and NaN.
    x = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype).view(512, 128)
    assert_follows_the_formula(x, ng.PER_TENSOR, scale=torch.tensor(scale, device=device))


@pytest.mark.parametrize("pow2", [False, True])
def test_every_bf16_amax(device, pow2):
    amax = torch.arange(0x7F80, device=device).to(torch.int16).view(torch.bfloat16)
    x = (amax[:, None].float() * torch.linspace(-1, 0.9, 16, device=device)).bfloat16()
    assert_follows_the_formula(x, ng.PER_GROUP, pow2=pow2)


@pytest.mark.parametrize(("pow2", "scale", "element"), [(True, 2.0**-7, 384), (False, 3 / 448, 448)])
def test_threes(device, pow2, scale, element):
    quantized = ng.quantize(torch.full((1, 128), 3.0, device=device), ng.PER_GROUP, pow2=pow2)
    assert quantized.scale.item() == torch.tensor(scale).item()
    assert (quantized.data.float() == element).all()


@named_blocks
def test_zeros_get_the_smallest_scale(device, block):
    quantized = ng.quantize(torch.zeros(130, 144, device=device), block)
    assert (quantized.scale == 2.0**-126).all()
    assert (bits(quantized.data) == 0).all()


@named_blocks
@pytest.mark.parametrize("garbage", [math.nan, math.inf])
@pytest.mark.parametrize("settings", [{}, {"amax_limit": 1.0}, {"pow2": True}], ids=str)
def test_nan_and_inf_stay_in_their_block(device, block, garbage, settings):
    x = random_values((2, 130, 272), device)
    x[1, 129, 130] = garbage
    values = assert_follows_the_formula(x, block, **settings).dequantize()
    assert values[0].isfinite().all()
    assert values[1, 129, 130].isnan() or (garbage == math.inf and "amax_limit" in settings)


@pytest.mark.sanitize
@pytest.mark.parametrize("block", [*BLOCKS.values(), (-1, 1)], ids=str)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_rows_past_a_count_are_neither_read_nor_written(device, block, dtype):
    counts = [0, 1, 128, 129, 200, 201, -1, 2**31 - 1 if dtype == torch.int32 else 2**32]
    live = [min(max(count, 0), 200) for count in counts]
    counts = torch.tensor(counts, dtype=dtype, device=device)
    x = random_values((len(live), 200, 272), device)
    for group, rows in enumerate(live):
        x[group, rows:] = math.nan

    # Python allocates its own result, so only the C ABI can show what is left unwritten.
    data, scale = Guarded(x.shape, E4M3, device), Guarded(scale_shape(x.shape, block), torch.float32, device)
    in_poison = ng.QTensor(data.tensor, scale.tensor, block)
    args = c_abi.quantize_args(x, in_poison, counts)
    workspace = Guarded((c_abi.workspace_bytes("quantize", args, device),), torch.uint8, device)
    c_abi.run("quantize", args, workspace.tensor)
    assert data.intact() and scale.intact() and workspace.intact()

    from_python = ng.quantize(x, block, counts=counts)
    for group, rows in enumerate(live):
        assert is_poison(in_poison.data[group, rows:])
        if block[0] == 1:
            assert is_poison(in_poison.scale[group, rows:])
        if rows:
            expected_data, expected_scale = reference.quantize(x[group, :rows], block)
            for quantized in (in_poison, from_python):
                assert_same_bits(quantized.data[group, :rows], expected_data)
                assert_same_bits(quantized.scale[group, : len(expected_scale)], expected_scale)


@named_blocks
@pytest.mark.parametrize("layout", [padded, misaligned, column_major])
@pytest.mark.parametrize("static", [False, True])
def test_into_the_callers_tensors(device, block, layout, static):
    x, counts = random_values((2, 130, 272), device), torch.tensor([130, 128], device=device)
    data, scale = reference.quantize(x, block, scale=torch.tensor(0.01, device=device) if static else None)
    out = laid_out(poisoned_qtensor(x.shape, block, device), layout)
    assert (
        ng.quantize(x, block, scale=scale.expand_as(out.scale) if static else None, counts=counts, out=out)
        is out
    )
    assert_same_bits(out.data[0], data[0])
    assert_same_bits(out.scale[0], scale.expand_as(out.scale)[0])
    assert (
        is_poison(out.data[1, 128:])
        and surroundings_are_poison(out.data)
        and surroundings_are_poison(out.scale)
    )


@pytest.mark.parametrize("layout", [torch.clone, column_major])
def test_out_may_have_been_made_in_inference_mode(device, layout):
    x, scale = random_values((4, 256), device), torch.full((4, 1), 0.5, device=device)
    with torch.inference_mode():
        out = laid_out(poisoned_qtensor(x.shape, ng.PER_ROW, device), layout)
    ng.quantize(x, ng.PER_ROW, scale=scale, out=out)
    assert_same_bits(out.data, reference.quantize(x, ng.PER_ROW, scale=scale)[0])
    assert_same_bits(out.scale, scale)


@pytest.mark.parametrize("layout", [torch.clone, column_major])
@pytest.mark.parametrize("victim", ["x", "out.data", "counts", "scale"])
def test_static_scales_are_not_copied_over_another_argument(device, victim, layout):
    x, data = layout(random_values((2, 4, 256), device, torch.float32)), poisoned((2, 4, 256), E4M3, device)
    counts = torch.full((8,), 4, dtype=torch.int32, device=device)
    scales = torch.full((9,), 0.5, device=device)
    shared = {
        "x": x[..., :1],
        "out.data": data.view(torch.float32)[..., :1],
        "counts": counts.view(torch.float32).view(2, 4, 1),
        "scale": scales[1:].view(2, 4, 1),
    }[victim]
    before, out = shared.clone(), ng.QTensor(data, shared, ng.PER_ROW)
    with refused("out.scale", f"overlaps {victim}"):
        ng.quantize(x, ng.PER_ROW, scale=scales[:8].view(2, 4), counts=counts[:2], out=out)
    assert is_poison(data)
    assert_same_bits(shared, before)


@pytest.mark.parametrize("shape", [(4, 256), (2, 3, 4, 256)], ids=str)
@pytest.mark.parametrize("compiled", [False, True])
def test_static_scales_are_copied_into_out(device, shape, compiled):
    x, out = random_values(shape, device), poisoned_qtensor(shape, ng.PER_ROW, device)
    scale = torch.rand_like(out.scale) + 0.25
    torch.compiler.reset()
    quantize = torch.compile(ng.quantize, backend="aot_eager", fullgraph=True) if compiled else ng.quantize
    quantize(x, ng.PER_ROW, scale=scale, out=out)
    assert_same_bits(out.data, reference.quantize(x, ng.PER_ROW, scale=scale)[0])
    assert_same_bits(out.scale, scale)


@pytest.mark.parametrize("shape", [(4, 256), (2, 3, 4, 256)], ids=str)
def test_only_what_is_written_gets_a_new_version(device, shape):
    x, out = random_values(shape, device), poisoned_qtensor(shape, ng.PER_ROW, device)

    def changed_by(**settings):
        before = [(tensor, tensor._version) for tensor in (x, out.data, out.scale)]
        ng.quantize(x, ng.PER_ROW, out=out, **settings)
        return [tensor._version > version for tensor, version in before]

    assert changed_by() == [False, True, True]
    assert changed_by(scale=out.scale.clone()) == [False, True, True]
    assert changed_by(scale=out.scale) == [False, True, False]


@named_blocks
def test_a_graph_replays_with_smaller_values(device, block):
    # A maximum left over from the previous replay would show.
    x = random_values((300, 400), device)
    data, scale = (
        poisoned(x.shape, torch.uint8, device),
        poisoned(scale_shape(x.shape, block), torch.float32, device),
    )

    def work():
        quantized = ng.quantize(x, block)
        data.copy_(bits(quantized.data))
        scale.copy_(quantized.scale)

    replay = captured(device, work)
    for _ in range(2):
        x.div_(3)
        replay()
        expected_data, expected_scale = reference.quantize(x, block)
        assert_same_bits(data.view(E4M3), expected_data)
        assert_same_bits(scale, expected_scale)


@named_blocks
def test_rows_past_2_31(device, block):
    x = random_values((3, 144), device)
    quantized = ng.quantize(relocated(x, (2**30, 1)), block)
    assert_same_bits(quantized.data, reference.quantize(x, block)[0])


@named_blocks
@pytest.mark.parametrize("shape", [(0, 128), (0, 4, 128), (2, 0, 128)], ids=str)
def test_empty(device, block, shape):
    quantized = ng.quantize(torch.empty(shape, device=device), block)
    assert quantized.shape == quantized.dequantize().shape == shape


@pytest.mark.parametrize(
    ("argument", "value", "change"),
    [
        ("x", "list", lambda x: {"x": [1.0]}),
        ("x", "64", lambda x: {"x": x.double()}),
        ("x", "int32", lambda x: {"x": x.int()}),
        ("x", "256", lambda x: {"x": x[0, 0]}),
        ("block", "64", lambda x: {"block": (1, 64)}),
        ("block", "0", lambda x: {"block": (0, 128)}),
        ("block", "128", lambda x: {"block": 128}),
        ("scale", "3", lambda x: {"scale": x.new_ones(2, 4, 3)}),
        ("scale", "float16", lambda x: {"scale": x.new_ones(2, 4, 2).half()}),
        ("scale", "meta", lambda x: {"scale": torch.ones(2, 4, 2, device="meta")}),
        ("amax_limit", "0", lambda x: {"amax_limit": 0.0}),
        ("amax_limit", "-1", lambda x: {"amax_limit": -1.0}),
        ("amax_limit", "nan", lambda x: {"amax_limit": math.nan}),
        ("amax_limit", "static", lambda x: {"amax_limit": 2.0, "scale": x.new_ones(2, 4, 2)}),
        ("pow2", "static", lambda x: {"pow2": True, "scale": x.new_ones(2, 4, 2)}),
        ("counts", "3", lambda x: {"counts": x.new_ones(3).int()}),
        ("counts", "32", lambda x: {"counts": x.new_ones(2)}),
    ],
)
def test_refusals(device, argument, value, change):
    x = torch.ones(2, 4, 256, device=device)
    with refused(argument, value):
        ng.quantize(**{"x": x, "block": ng.PER_GROUP} | change(x))
