"""`act_and_mul` works in FP32, and rounds or quantises once."""

import functools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import narrowgauge as ng
from narrowgauge.selftest.conversions import activation_checks
from support.calls import ACTIVATIONS, BLOCKS, FP8_LAYOUTS, poisoned_qtensor, random_values
from support.checks import assert_same_bits, first_fault, refused
from support.memory import (
    column_major,
    is_poison,
    laid_out,
    misaligned,
    padded,
    poisoned,
    relocated,
    surroundings_are_poison,
    tensors_in,
)
from support.reference import scale_shape
from support.streams import captured

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
any_result = pytest.mark.parametrize("block", [None, *BLOCKS.values()], ids=["unquantised", *BLOCKS])


def assert_is_the_activation(result, gate_up, block=None, **settings):
    assert result.shape == (*gate_up.shape[:-1], gate_up.shape[-1] // 2)
    if block is None:
        assert result.dtype == gate_up.dtype
    else:
        assert (result.block, result.format) == (block, "e4m3")
    live = torch.ones(gate_up.shape[:-1], dtype=torch.bool, device=gate_up.device)
    assert not (fault := first_fault(activation_checks(result, gate_up, live, **settings))), fault


def assert_accurate(gate_up, **arguments):
    result = ng.act_and_mul(gate_up, **arguments)
    assert_is_the_activation(result, gate_up, **arguments)
    return result


@pytest.mark.parametrize("block", [None, *FP8_LAYOUTS.values()], ids=str)
@pytest.mark.sanitize
def test_every_activation_and_dtype(device, block):
    shapes = [(2, 130, 2 * 272), (257, 2 * 128), (3, 5, 2 * 131)]
    for dtype, shape in zip(DTYPES, shapes, strict=True):
        gate_up = random_values(shape, device, dtype) * 3
        for activation, limit in zip(ACTIVATIONS * 2, [None] * 6 + [1.5] * 6, strict=True):
            assert_accurate(gate_up, activation=activation, limit=limit, block=block)


@settings(max_examples=80)
@given(
    leading=st.sampled_from([(), (), (1,), (3,), (2, 2)]),
    rows=st.integers(1, 8) | st.integers(1, 200),
    width=st.integers(1, 300) | st.integers(1, 80).map(lambda n: 16 * n),
    block=st.sampled_from([None, None, *BLOCKS.values()]),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from([torch.clone, padded, misaligned, column_major]),
)
def test_any_shape_and_strides(device, leading, rows, width, block, dtype, layout):
    torch.manual_seed(rows * width)
    assert_accurate(layout(random_values((*leading, rows, 2 * width), device, dtype)), block=block)


@any_result
@pytest.mark.parametrize("shape", [(3, 2 * 28_672), (70_000, 16), (70_000, 1, 16)], ids=str)
def test_long_axes(device, block, shape):
    assert_accurate(random_values(shape, device), block=block)


def test_one_axis(device):
    assert ng.act_and_mul(torch.tensor([32.0, 0.0, -3.0, 5.0], device=device)).tolist() == [-96, 0]


def test_limit_caps_the_gate_above_and_up_on_both_sides(device):
    gate_up = torch.tensor([[64.0, 64.0, 24.0, 64.0, -64.0, 2.0]], device=device)
    assert ng.act_and_mul(gate_up, limit=32.0).tolist() == [[1024, -1024, 48]]


@pytest.mark.parametrize("block", [None, ng.PER_GROUP, ng.PER_ROW], ids=str)
@pytest.mark.parametrize(
    "settings",
    [
        *({"activation": name, "limit": 1.5, "limit_after": True} for name in ACTIVATIONS),
        {"activation": "swiglu_oai", "alpha": 1, "beta": -0.5},
        {"activation": "situ", "alpha": 1.5},
        {"activation": "situ", "beta": 2},
    ],
    ids=str,
)
def test_a_limit_after_the_activation_and_parameters(device, settings, block):
    gate_up = random_values((2, 9, 2 * 272), device) * 3
    result = assert_accurate(gate_up, block=block, **settings)
    out = torch.empty_like(result) if block is None else poisoned_qtensor(result.shape, block, device)
    assert_is_the_activation(
        ng.act_and_mul(gate_up, block=block, out=out, **settings), gate_up, block, **settings
    )


@pytest.mark.parametrize(
    ("argument", "value", "settings"),
    [
        ("limit_after", "needs a limit", {"limit_after": True}),
        ("limit_after", "1.*True or False", {"limit": 1.0, "limit_after": 1}),
        ("beta", "1.0.*gelu", {"activation": "gelu", "beta": 1.0}),
        ("alpha", "-4.*positive", {"activation": "situ", "alpha": -4}),
    ],
)
def test_parameters_that_cannot_apply_are_refused(argument, value, settings):
    with refused(argument, value):
        ng.act_and_mul(torch.ones(2, 4), **settings)


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name != "relu2"])  # which overflows
def test_every_finite_bf16_gate(device, activation):
    gate = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(torch.bfloat16).float()
    gate = torch.where(gate.isfinite() & (gate.abs() > 1e-30), gate, 0).view(512, 128)
    up = torch.full_like(gate, -0.25 if activation == "swiglu_oai" else 0.75)  # a factor of 0.75
    assert_accurate(torch.cat([gate, up], dim=1), activation=activation)


@pytest.mark.parametrize("block", [None, ng.PER_ROW, ng.PER_GROUP], ids=str)
@pytest.mark.parametrize("limit", [None, 1.0])
@pytest.mark.parametrize("column", [130, 272 + 130], ids=["gate", "up"])
def test_nan_survives_the_limit_and_stays_in_its_row_and_zeros_stay_zeros(device, column, limit, block):
    gate_up = random_values((3, 2 * 272), device)
    gate_up[0], gate_up[1, column] = 0, math.nan
    result = ng.act_and_mul(gate_up, limit=limit, block=block)
    values = result if block is None else result.dequantize()
    assert (values[0] == 0).all() and values[1, 130].isnan() and values[2].isfinite().all()


@any_result
@pytest.mark.parametrize("layout", [padded, misaligned, column_major])
def test_rows_past_a_count_are_neither_read_nor_written(device, block, layout):
    counts = [0, 1, 128, 129, 141, -1, 2**32]
    live = [min(max(count, 0), 140) for count in counts]
    gate_up = random_values((len(live), 140, 2 * 144), device)
    for group, rows in enumerate(live):
        gate_up[group, rows:] = math.nan

    shape = (len(live), 140, 144)
    out = poisoned_qtensor(shape, block, device) if block else poisoned(shape, gate_up.dtype, device)
    out = laid_out(out, layout)
    assert ng.act_and_mul(gate_up, block=block, counts=torch.tensor(counts, device=device), out=out) is out
    assert all(surroundings_are_poison(tensor) for tensor in tensors_in(out))
    for group, rows in enumerate(live):
        result = tensors_in(out)[0][group]
        assert is_poison(result[rows:])
        if rows:
            result = result[:rows]
            if block:
                result = ng.QTensor(result, out.scale[group, : scale_shape(result.shape, block)[0]], block)
            assert_is_the_activation(result, gate_up[group, :rows], block=block)


def test_power_of_two_scales(device):
    gate_up = torch.tensor([[32.0] * 128 + [3 / 32] * 128], device=device)
    result = ng.act_and_mul(gate_up, block=ng.PER_GROUP, pow2=True)
    assert result.scale.item() == 2.0**-7 and (result.data.float() == 384).all()


@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
def test_a_graph_replays_with_smaller_values(device, block):
    # A maximum left over from the previous replay would show.
    gate_up, out = random_values((300, 800), device), poisoned((300, 400), torch.float32, device)
    work = functools.partial(ng.act_and_mul, gate_up, block=block)
    replay = captured(device, lambda: out.copy_(work().dequantize()))
    for _ in range(2):
        gate_up.div_(3)
        replay()
        assert_same_bits(out, assert_accurate(gate_up, block=block).dequantize())


@any_result
def test_rows_past_2_31_and_no_rows(device, block):
    assert_accurate(relocated(random_values((3, 288), device), (2**30, 1)), block=block)
    assert ng.act_and_mul(torch.empty(2, 0, 256, device=device), block=block).shape == (2, 0, 128)


@pytest.mark.parametrize(
    ("argument", "value", "change"),
    [
        ("gate_up", "list", lambda x: {"gate_up": [1.0, 2.0]}),
        ("gate_up", "float64", lambda x: {"gate_up": x.double()}),
        ("gate_up", "int32", lambda x: {"gate_up": x.int()}),
        ("gate_up", "255", lambda x: {"gate_up": x[:, 1:]}),
        ("gate_up", r"\[\]|axis|axes", lambda x: {"gate_up": x[0, 0]}),
        ("activation", "relu", lambda x: {"activation": "relu"}),
        ("limit", "0", lambda x: {"limit": 0.0}),
        ("limit", "nan", lambda x: {"limit": math.nan}),
        ("block", "64", lambda x: {"block": (1, 64)}),
        ("pow2", "block", lambda x: {"pow2": True}),
        ("out", "4, 256", lambda x: {"out": torch.empty_like(x)}),
        ("out", "overlap", lambda x: {"out": x[:, :128]}),
        ("block", "128", lambda x: {"block": 128}),
    ],
)
def test_refusals(device, argument, value, change):
    gate_up = torch.ones(4, 256, device=device)
    with refused(argument, value):
        ng.act_and_mul(**{"gate_up": gate_up} | change(gate_up))
