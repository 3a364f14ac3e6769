"""`QTensor` wraps without copying, and means data * scale."""

import dataclasses

import pytest
import torch

import narrowgauge as ng
from support import reference
from support.calls import BLOCKS, quantized, random_values
from support.checks import assert_same_bits, refused
from support.reference import E4M3


def ones(*shape):
    return torch.ones(shape).to(E4M3)


def test_block_constants():
    assert (ng.PER_TENSOR, ng.PER_ROW, ng.PER_GROUP, ng.PER_BLOCK) == (
        (-1, -1),
        (1, -1),
        (1, 128),
        (128, 128),
    )


def test_it_wraps_without_copying_and_is_frozen():
    data, scale = ones(130, 144), torch.ones(2, 2)
    q = ng.QTensor(data, scale, ng.PER_BLOCK)
    assert (q.data.data_ptr(), q.scale.data_ptr()) == (data.data_ptr(), scale.data_ptr())
    assert (q.shape, q.block, q.format) == ((130, 144), ng.PER_BLOCK, "e4m3")
    with pytest.raises(dataclasses.FrozenInstanceError):
        q.block = ng.PER_ROW


@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
@pytest.mark.parametrize("shape", [(130, 272), (3, 129, 144)], ids=str)
def test_dequantize(device, block, shape):
    q = quantized(random_values(shape, device), block)
    exact = reference.dequantize(q.data, q.scale, block)
    assert_same_bits(q.dequantize(), exact.float())
    assert_same_bits(q.dequantize(torch.bfloat16), exact.float().bfloat16())
    assert_same_bits(q.dequantize(torch.float64), exact)


@pytest.mark.parametrize(
    ("shape", "block", "given", "meant"),
    [
        ((4, 16), ng.PER_TENSOR, (), (1, 1)),
        ((4, 16), ng.PER_TENSOR, (1,), (1, 1)),
        ((4, 16), ng.PER_ROW, (4,), (4, 1)),
        ((4, 4, 16), ng.PER_TENSOR, (4,), (4, 1, 1)),
        ((4, 4, 16), ng.PER_TENSOR, (), (1, 1, 1)),
    ],
)
def test_short_scale_shapes_that_can_mean_one_thing(shape, block, given, meant):
    scale = torch.rand(given)
    q = ng.QTensor(ones(*shape), scale, block)
    assert q.scale.data_ptr() == scale.data_ptr()
    assert torch.equal(q.dequantize(), scale.view(meant).expand(shape))


def test_to(device):
    q = quantized(torch.randn(130, 144), ng.PER_GROUP)
    moved = q.to(device)
    assert (moved.data.device.type, moved.scale.device.type, moved.block) == (
        device.type,
        device.type,
        q.block,
    )
    assert_same_bits(moved.to("cpu").dequantize(), q.dequantize())


@pytest.mark.parametrize(
    ("argument", "value", "change"),
    [
        ("data", "float32", {"data": torch.ones(4, 4, 256)}),
        ("data", "e5m2", {"data": torch.ones(4, 4, 256).to(torch.float8_e5m2)}),
        ("data", "256", {"data": ones(256)}),
        ("data", "None", {"data": None}),
        ("scale", "float64", {"scale": torch.ones(4, 4, 2).double()}),
        ("scale", "4, 2, 4", {"scale": torch.ones(4, 2, 4)}),
        (
            "scale",
            r"\[4\]",
            {"scale": torch.ones(4), "block": ng.PER_ROW},
        ),  # one for each expert, or each row?
        ("scale", "float", {"scale": 1.0}),
        ("scale", "meta", {"scale": torch.ones(4, 4, 2, device="meta")}),
        ("block", "-2", {"block": (1, -2)}),
        ("block", "1, 1, 128", {"block": (1, 1, 128)}),
        ("format", "e5m2", {"format": "e5m2"}),
    ],
)
def test_refusals(argument, value, change):
    with refused(argument, value):
        ng.QTensor(**{"data": ones(4, 4, 256), "scale": torch.ones(4, 4, 2), "block": ng.PER_GROUP} | change)
