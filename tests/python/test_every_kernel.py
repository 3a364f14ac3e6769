"""Each format under each kind of plan, in as few calls as will do. This is compute-sanitizer's quickest sample."""

import dataclasses

import pytest
import torch

import narrowgauge as ng
from narrowgauge._library import describe_device
from narrowgauge.selftest.blocks import BlockCall
from support.calls import (
    HALVES,
    random_call,
    random_experts,
    random_masked_call,
    random_values,
    with_scale_dtype,
)
from support.checks import assert_right
from support.gemms import random_gemm
from support.memory import bits, poisoned

pytestmark = pytest.mark.sanitize

GROUPS = ["int4", "int4g64", "int4g32", "mxfp4", "mxfp8"]
QUANTIZED = ["block", "row", *GROUPS]
WEIGHT_ONLY = [*QUANTIZED, "int4z", "nvfp4", "int8"]
FORMATS = [
    *(("fp8", name) for name in QUANTIZED),
    *(("bf16", name) for name in WEIGHT_ONLY),
    ("fp16", "int4"),
]

each_format = pytest.mark.parametrize(("tokens", "layout"), FORMATS)


def is_hopper(device):
    return describe_device(device).startswith("sm90")


def with_powers_of_two(weight):
    return dataclasses.replace(weight, scale=weight.scale.abs().log2().round().exp2())


def with_scales_in_whole_pieces(weight):
    """memcheck takes a partial cp.async for one of 16 bytes. What follows the last scale is poison."""

    def moved(tensor):
        room = poisoned((-(-tensor.nbytes // 16) * 16 // tensor.itemsize,), tensor.dtype, tensor.device)
        view = room[: tensor.numel()].view(tensor.shape)
        bits(view).copy_(bits(tensor))
        return view

    zero = None if weight.zero is None else moved(weight.zero)
    return dataclasses.replace(weight, scale=moved(weight.scale), zero=zero)


def for_hopper(call, tokens, layout):
    """Its own kernels take narrow weight-only calls only with fast_accumulate, and fp16 only with such scales."""
    if layout == "int4z":  # there fast_accumulate may round past the bound, but not with these scales
        call = call.with_weights(with_powers_of_two)
    if tokens == "fp16":
        call = call.with_weights(lambda weight: with_scale_dtype(weight, torch.float16))
    return call.with_weights(with_scales_in_whole_pieces).with_options(fast_accumulate=tokens in HALVES)


def assert_right_under(calls, kinds):
    """Under every plan. On Hopper those must include these kinds."""
    assert_right(calls)
    if is_hopper(calls[0].device):
        assert kinds <= {plan.split()[0] for call in calls for plan in call.plans()}


@each_format
def test_gemms(device, tokens, layout):
    pair = f"{tokens if tokens in HALVES else 'group' if layout == 'block' else 'row'}_{layout}"
    shapes = [
        ("linear", 1, 144, 512),
        ("dense", 9, 136, 640),
        ("linear", 150, 264, 384),
        ("masked", 70, 136, 256),
    ]
    calls = [for_hopper(random_gemm(device, kind, pair, *shape), tokens, layout) for kind, *shape in shapes]
    if pair in ("row_row", "row_mxfp4"):
        calls.append(calls[2].with_options(fast_accumulate=True))
    kinds = {"portable-gemm"} if layout == "int8" else {"sm90-gemm"}
    kinds |= set() if layout in ("int8", "mxfp8") else {"sm90-lean"}
    kinds |= {"group_block": {"sm90-gemv", "sm90-slices"}, "row_int4": {"sm90-convert"}}.get(pair, set())
    assert_right_under(calls, kinds)


@pytest.mark.parametrize("layout", [name for name in WEIGHT_ONLY if name != "int4"])
def test_small_gemms_in_fp16(device, layout):
    calls = (random_gemm(device, "dense", f"fp16_{layout}", rows, 136, 256) for rows in (1, 9))
    assert_right(call.with_weights(with_scales_in_whole_pieces) for call in calls)


def test_fp8_kernels_that_few_shapes_list(device):
    assert_right(random_gemm(device, "dense", "group_block", 20, 136, 256))
    if is_hopper(device):
        slices = [f"sm90-slices tile_n={tile_n} split_k=2" for tile_n in (16, 32, 48)]
        calls = (random_gemm(device, "dense", "group_block", rows, 136, 640) for rows in (20, 40))
        assert_right(calls, plans=lambda _: slices)
        plans = [f"sm90-gemm tile_m=128 tile_n={tile_n}" for tile_n in (64, 96, 160)]
        assert_right(random_gemm(device, "dense", "group_block", 150, 264, 384), plans=lambda _: plans)


@each_format
def test_layers(device, tokens, layout):
    sizes = {"hidden": 256, "intermediate": 128, "scheme": layout}
    dtype = HALVES.get(tokens, torch.bfloat16)
    calls = [random_call(device, tokens=count, dtype=dtype, **sizes) for count in (2, 150)]
    calls.append(random_masked_call(device, [70, 0, 9], tokens=str(dtype).removeprefix("torch."), **sizes))
    calls = [for_hopper(call.with_experts(quantize_inputs=tokens == "fp8"), tokens, layout) for call in calls]
    hopper = {"sm90-pairs", "sm90-experts", "sm90-tiles", "sm90-gemm"}
    assert_right_under(calls, {"portable-moe", "portable-layer"} if layout == "int8" else hopper)


@pytest.mark.parametrize("count", [1, 70])
@pytest.mark.parametrize("shared_width", [128, 256], ids=["shared joins", "shared apart"])
def test_blocks(device, shared_width, count):
    router = ng.Router(torch.randn(8, 256, device=device).div(16).bfloat16(), 2)
    experts, shared = random_experts(device, 8, 256, 128), random_experts(device, 1, 256, shared_width)
    x = random_values((count, 256), device)
    assert_right(BlockCall(x, experts, router, shared=shared, shared_gate=router.weight[0] / 2, add=x / 8))
