"""int4 weights: `QTensor`'s two int4 formats, `pack_int4` and `quantize_int4`."""

import functools
import math
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import narrowgauge as ng
from support import reference
from support.calls import INT4_LAYOUTS, random_call, random_values, random_weight, unit_call
from support.checks import assert_rows_equal, assert_same_bits, assert_same_numbers, refused, run_into_poison
from support.gemms import OPERATIONS, random_operation
from support.memory import Guarded, column_major, is_poison, misaligned, padded, poisoned, relocated
from support.streams import captured, synchronize

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
every_group = pytest.mark.parametrize("group", [128, 64, 32])


def packed(weight):
    return ng.pack_int4(weight.data, weight.scale)


def every_byte(shape, device):
    return torch.arange(math.prod(shape), device=device).mul_(37).to(torch.int8).view(shape)


def test_the_even_column_is_the_low_nibble_in_twos_complement(device):
    data = torch.tensor([[0x78, 0x0F, 0x80 - 256, 0xE1 - 256] * 8], dtype=torch.int8, device=device)
    scale = torch.full((1, 1), 0.5, device=device)
    for q in (ng.QTensor(data, scale, (1, 64), "int4"), ng.pack_int4(data, scale)):
        assert q.dequantize()[0, :8].tolist() == [-4, 3.5, -0.5, 0, 0, -4, 0.5, -1]
    assert reference.from_nibbles(data)[0, :8].tolist() == [-8, 7, -1, 0, 0, -8, 1, -2]


@pytest.mark.parametrize("layout", INT4_LAYOUTS)
def test_a_qtensor_wraps_nibbles_without_copying(device, layout):
    weight = random_weight((3, 5, 256), "cpu", layout)
    q = ng.QTensor(weight.data, weight.scale, weight.block, format="int4")
    assert (q.data.data_ptr(), q.scale.data_ptr()) == (weight.data.data_ptr(), weight.scale.data_ptr())
    assert (q.shape, q.data.shape, q.format) == ((3, 5, 256), (3, 5, 128), "int4")
    for original in (q, packed(q)):
        moved = original.to(device)
        assert (moved.format, moved.block, moved.data.device.type) == (original.format, q.block, device.type)
        assert_same_bits(moved.dequantize().cpu(), q.dequantize())


@every_group
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("leading", [(7,), (3, 5), (2, 2, 3)], ids=str)
def test_packing_keeps_every_value_and_scale(device, leading, dtype, group):
    nibbles = every_byte((*leading, 192), device)
    scale = torch.randn(*leading, 384 // group, device=device).to(dtype)
    before = nibbles.clone()
    q = ng.pack_int4(nibbles, scale)
    assert (q.format, q.block, q.shape) == ("int4-packed", (1, group), (*leading, 384))
    assert (q.data.shape, q.data.dtype, q.scale.dtype) == (nibbles.shape, torch.int8, dtype)
    assert q.scale.data_ptr() == scale.data_ptr()
    assert_same_bits(nibbles, before)
    nibbles.zero_()  # without `out`, the result is a copy
    exact = reference.dequantize(before, scale.float(), (1, group))
    assert_same_bits(q.dequantize(torch.float64), exact)
    assert_same_bits(q.dequantize(), exact.float())
    assert_same_bits(q.dequantize(torch.bfloat16), exact.float().bfloat16())


@pytest.mark.parametrize("layout", [padded, misaligned, column_major])
def test_strided_nibbles_are_packed_into_weights_that_a_gemm_takes(device, layout):
    call = random_operation(device, "dense", "row_int4", 5, 24, 256)
    b = ng.pack_int4(layout(call.b.data), layout(call.b.scale))
    assert_same_bits(call.but(b=b).run(), call.run())


def test_packing_in_place_or_into_a_buffer(device):
    weight = random_weight((3, 5, 256), device, "int4")
    values, buffer = weight.dequantize(), Guarded(weight.data.shape, torch.int8, device)
    for out in (buffer.tensor, weight.data):
        q = ng.pack_int4(weight.data, weight.scale, out=out)
        assert q.data.data_ptr() == out.data_ptr()
        assert_same_bits(q.dequantize(), values)
    assert buffer.intact()


def test_each_packed_expert_stands_alone(device):
    weight = random_weight((3, 5, 256), device, "int4g64")
    assert_same_bits(packed(weight).data[1], ng.pack_int4(weight.data[1], weight.scale[1]).data)


@pytest.mark.parametrize("layout", INT4_LAYOUTS)
@pytest.mark.parametrize("operation", [*OPERATIONS, "moe"])
def test_both_formats_give_the_same_results(device, operation, layout):
    for rows in (5, 70):
        if operation == "moe":
            call = random_call(device, tokens=rows, scheme=layout)
        else:
            call = random_operation(device, operation, f"group_{layout}", rows, 72, 192)
        if operation.endswith("moe"):
            other = call.with_experts(gate_up=packed(call.experts.gate_up), down=packed(call.experts.down))
        else:
            other = call.but(b=packed(call.b))
        assert_same_bits(run_into_poison(other), run_into_poison(call))


def test_a_graph_sees_weights_repacked_into_the_same_buffer(device):
    call = unit_call(device, scheme="int4")
    stored = call.experts.down
    call = call.with_experts(gate_up=packed(call.experts.gate_up), down=packed(stored))
    out, down = call.poisoned_out(), call.experts.down
    replay = captured(device, functools.partial(call.run, out))
    changes = [
        (lambda: None, 1.5),
        (lambda: down.scale.mul_(2), 3),
        (lambda: ng.pack_int4(torch.full_like(stored.data, 0x88 - 256), down.scale, out=down.data), -24),
    ]
    for change, value in changes:
        change()
        replay()
        assert_rows_equal(out, value)


@pytest.mark.usefixtures("release_memory")
def test_packing_32_large_experts_takes_under_a_second(gpu):
    shapes = [(32, 4096, 7168), (32, 7168, 2048)]
    nibbles = [torch.ones(e, n, k // 2, dtype=torch.int8, device=gpu) for e, n, k in shapes]
    scales = [torch.ones(e, n, k // 128, dtype=torch.bfloat16, device=gpu) for e, n, k in shapes]
    synchronize(gpu)
    start = time.monotonic()
    for data, scale in zip(nibbles, scales, strict=True):
        ng.pack_int4(data, scale)
    synchronize(gpu)
    assert time.monotonic() - start < 1


def assert_follows_the_formula(w, group):
    q = ng.quantize_int4(w, group)
    values, scale = reference.quantize_int4(w, group)
    assert (q.format, q.block, q.shape, q.data.dtype) == ("int4", (1, group), w.shape, torch.int8)
    assert_same_numbers(q.scale, scale)
    finite = scale.isfinite().repeat_interleave(group, dim=-1)
    assert_same_bits(*(torch.where(finite, v, 0).int() for v in (reference.from_nibbles(q.data), values)))
    return q


@every_group
@pytest.mark.sanitize
def test_quantize_int4(device, group):
    for dtype, shape in zip(DTYPES, [(2, 130, 384), (257, 128), (3, 5, 1152)], strict=True):
        assert_follows_the_formula(random_values(shape, device, dtype), group)


def test_the_default_group_is_128(device):
    assert ng.quantize_int4(torch.ones(2, 256, device=device)).block == (1, 128)


@settings(max_examples=60)
@given(
    leading=st.sampled_from([(), (), (1,), (3,), (2, 2)]),
    rows=st.integers(1, 8) | st.integers(1, 300),
    groups=st.integers(1, 19),
    group=st.sampled_from([128, 64]),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from([torch.clone, padded, misaligned, column_major]),
    size=st.sampled_from([1.0, 1e-6, 3e3]),
)
def test_any_shape_and_strides(device, leading, rows, groups, group, dtype, layout, size):
    torch.manual_seed(rows * groups)
    w = random_values((*leading, rows, groups * group), device, dtype) * size
    assert_follows_the_formula(layout(w), group)


@every_group
def test_ties_go_to_the_even_value(device, group):
    w = torch.tensor([[7, -7, 0.5, 1.5, 2.5, -0.5, -1.5, 6.5] * (group // 8)], device=device)
    assert assert_follows_the_formula(w, group).dequantize()[0, :8].tolist() == [7, -7, 0, 2, 2, 0, -2, 6]


def test_every_bf16_amax(device):
    amax = torch.arange(0x7F80, device=device).to(torch.int16).view(torch.bfloat16)
    assert_follows_the_formula((amax[:, None] * torch.linspace(-1, 0.9, 64, device=device)).bfloat16(), 64)


@every_group
@pytest.mark.parametrize("garbage", [math.nan, math.inf])
def test_zeros_stay_zeros_and_nan_stays_in_its_group(device, garbage, group):
    w = random_values((3, 256), device)
    w[0], w[1, 130] = 0, garbage
    values = assert_follows_the_formula(w, group).dequantize()
    assert (values[0] == 0).all()
    assert not values[1, 130].isfinite()
    assert values[1, :128].isfinite().all() and values[2].isfinite().all()


def test_rows_past_2_31_and_no_rows(device):
    assert_follows_the_formula(relocated(random_values((3, 128), device), (2**30, 1)), 128)
    assert ng.quantize_int4(torch.empty(0, 128, device=device)).dequantize().shape == (0, 128)


@pytest.mark.parametrize(
    ("argument", "value", "change"),
    [
        ("w", "list", lambda w: {"w": [1.0]}),
        ("w", "64", lambda w: {"w": w.double()}),
        ("w", "int8", lambda w: {"w": w.to(torch.int8)}),
        ("w", "256", lambda w: {"w": w[0]}),
        ("(w|K)", "192", lambda w: {"w": w[:, :192]}),
        ("group", "16", lambda w: {"group": 16}),
        ("group", "256", lambda w: {"group": 256}),
        ("group", "-1", lambda w: {"group": -1}),
        ("group", "128.0", lambda w: {"group": 128.0}),
    ],
)
def test_refusals_of_quantize_int4(device, argument, value, change):
    w = torch.ones(4, 256, device=device)
    with refused(argument, value):
        ng.quantize_int4(**{"w": w} | change(w))


@pytest.mark.parametrize(
    ("argument", "value", "change"),
    [
        ("nibbles", "None", lambda nibbles, scale: {"nibbles": None}),
        ("nibbles", "int32", lambda nibbles, scale: {"nibbles": nibbles.view(torch.int32)}),
        ("nibbles", "128", lambda nibbles, scale: {"nibbles": nibbles[0], "scale": scale[0]}),
        ("scale", "4, 16", lambda nibbles, scale: {"scale": scale.repeat(1, 8)}),
        ("scale", "4, 1", lambda nibbles, scale: {"scale": scale[:, :1]}),
        ("scale", "4, 3", lambda nibbles, scale: {"scale": scale.new_ones(4, 3)}),
        ("scale", "4, 0", lambda nibbles, scale: {"scale": scale[:, :0]}),
        ("scale", "2, 4", lambda nibbles, scale: {"scale": scale.T}),
        ("scale", "float64", lambda nibbles, scale: {"scale": scale.double()}),
        ("scale", "e4m3", lambda nibbles, scale: {"scale": scale.to(torch.float8_e4m3fn)}),
        ("scale", "meta", lambda nibbles, scale: {"scale": scale.to("meta")}),
        ("scale", "float", lambda nibbles, scale: {"scale": 1.0}),
        ("out", "4, 64", lambda nibbles, scale: {"out": nibbles.new_zeros(4, 64)}),
        ("out", "float32", lambda nibbles, scale: {"out": nibbles.float()}),
        ("out", "meta", lambda nibbles, scale: {"out": nibbles.to("meta")}),
    ],
)
def test_refusals_of_pack_int4(device, argument, value, change):
    nibbles, scale = every_byte((4, 128), device), torch.ones(4, 2, device=device)
    out = poisoned(nibbles.shape, torch.int8, device)
    with refused(argument, value):
        ng.pack_int4(**{"nibbles": nibbles, "scale": scale, "out": out} | change(nibbles, scale))
    assert is_poison(out)


def test_out_may_not_partly_overlap_the_nibbles(device):
    memory = every_byte((5, 128), device)
    with refused("out", "nibbles"):
        ng.pack_int4(memory[:4], torch.ones(4, 2, device=device), out=memory[1:])
    assert_same_bits(memory, every_byte((5, 128), device))


@pytest.mark.parametrize("name", ["int4", "int4-packed"])
@pytest.mark.parametrize(
    ("argument", "value", "change"),
    [
        ("data", "e4m3", {"data": torch.ones(4, 128).to(torch.float8_e4m3fn)}),
        ("data", "96|192", {"data": torch.ones(4, 96, dtype=torch.int8)}),
        ("block", "16", {"block": (1, 16), "scale": torch.ones(4, 16)}),
        ("block", "128, 128", {"block": ng.PER_BLOCK, "scale": torch.ones(1, 2)}),
        ("block", "-1", {"block": ng.PER_ROW, "scale": torch.ones(4, 1)}),
        ("scale", "4, 1", {"scale": torch.ones(4, 1)}),
        ("scale", "float64", {"scale": torch.ones(4, 2).double()}),
    ],
)
def test_refusals_of_a_qtensor(argument, value, change, name):
    valid = {"data": torch.ones(4, 128, dtype=torch.int8), "scale": torch.ones(4, 2), "block": (1, 128)}
    with refused(argument, value):
        ng.QTensor(**valid | change, format=name)
