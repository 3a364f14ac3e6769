"""Random operands. They are made on the device, from torch's seeded generator."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

import narrowgauge as ng
from narrowgauge._qtensor import Block
from narrowgauge.selftest import reference
from narrowgauge.selftest.memory import bits
from narrowgauge.selftest.reference import E4M3, E8M0

BLOCKS = {"tensor": ng.PER_TENSOR, "row": ng.PER_ROW, "group": ng.PER_GROUP, "block": ng.PER_BLOCK}
FP8_LAYOUTS = BLOCKS | {"band": (128, -1), "slab": (-1, 128)}
INT4_LAYOUTS = {"int4": (1, 128), "int4g64": (1, 64), "int4g32": (1, 32)}
MX_LAYOUTS = {"mxfp4": (1, 32), "mxfp8": (1, 32), "mxfp8b32": (32, 32)}
GROUP_LAYOUTS = INT4_LAYOUTS | MX_LAYOUTS  # whose rows hold whole groups
LAYOUTS = FP8_LAYOUTS | GROUP_LAYOUTS
# Those that need 16-bit activations: int4 with zero points, NVFP4 with a global scale for each matrix or row,
# and int8.
ZERO_LAYOUTS = {f"{name}z": name for name in INT4_LAYOUTS}
NVFP4_LAYOUTS = {"nvfp4": ng.PER_TENSOR, "nvfp4r": ng.PER_ROW}
INT8_LAYOUTS = {"int8": ng.PER_ROW, "int8g128": ng.PER_GROUP}
WEIGHT_ONLY_LAYOUTS = ["block", "row", "tensor", *GROUP_LAYOUTS, *ZERO_LAYOUTS, *NVFP4_LAYOUTS, *INT8_LAYOUTS]
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}  # as layouts: activations that are not quantised
SCALE_DTYPES = [torch.float32, torch.bfloat16, torch.float16, E8M0]
UNGATED_ACTIVATIONS = ["silu", "gelu", "gelu_tanh", "relu2"]
ACTIVATIONS = [*UNGATED_ACTIVATIONS, "swiglu_oai", "situ"]

Data = Literal["whole", "ones", "normal", "positive"]

# A scheme names the layout of an MoE layer's weights, or of gate_up and of down.
SCHEMES = ["block", "row", "tensor", "row_tensor", "tensor_row", *GROUP_LAYOUTS]


def sent(values: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """As torch.tensor, which would wait for the device."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)


def uneven_factors(shape: Sequence[int], device: torch.device) -> Tensor:
    """Up to 8 times apart, so that a scale taken from the wrong block shows. Their mean square is about 1."""
    return (torch.rand(shape, device=device) * math.log(8)).exp() / 3.9


def usual_scale_dtype(layout: str) -> torch.dtype:
    return E8M0 if layout in MX_LAYOUTS else torch.bfloat16 if layout == "int4g32" else torch.float32


def scale_dtypes_of(weight: ng.QTensor) -> list[torch.dtype]:
    """Those that its format may have."""
    if weight.data.dtype == torch.int8:
        return SCALE_DTYPES[:3]
    if weight.scale.dtype == E4M3:
        return [E4M3]
    return [E8M0] if weight.block[1] == reference.MX_GROUP else SCALE_DTYPES


def rounded_scale(values: Tensor, dtype: torch.dtype) -> Tensor:
    return reference.to_e8m0(values.log2().round()) if dtype == E8M0 else values.to(dtype)


def with_scale_dtype(weight: ng.QTensor, dtype: torch.dtype) -> ng.QTensor:
    """The same data, with the scales rounded."""
    return dataclasses.replace(weight, scale=rounded_scale(reference.scale_values(weight.scale), dtype))


def rescale(scale: Tensor, factor: Tensor | float) -> None:
    """As mul_, which e8m0 lacks."""
    values = rounded_scale(reference.scale_values(scale) * factor, scale.dtype)
    bits(scale).copy_(bits(values))


def stored(values: Tensor, scale: Tensor | float, layout: str) -> ng.QTensor:
    """The QTensor of values that the layout's format holds. `scale` is rounded, and broadcast to its blocks."""
    block = LAYOUTS[layout]
    scale = torch.ones(reference.scale_shape(values.shape, block), device=values.device) * scale
    scale = rounded_scale(scale, usual_scale_dtype(layout))
    if layout in INT4_LAYOUTS:
        return ng.QTensor(reference.to_nibbles(values), scale, block, "int4")
    if layout == "mxfp4":
        return ng.QTensor(reference.to_e2m1(values), scale, block, "e2m1")
    return ng.QTensor(values.to(E4M3), scale, block)


def whole_groups(length: int, scheme: str) -> int:
    """The nearest length, not shorter, that rows in this layout or scheme may have."""
    layout = layouts_of(scheme)[0]
    layout = (
        "mxfp4" if layout in NVFP4_LAYOUTS else ZERO_LAYOUTS.get(layout, layout)
    )  # rows of 16-byte pieces
    group = GROUP_LAYOUTS[layout][1] if layout in GROUP_LAYOUTS else 16
    return group * math.ceil(length / group)


def with_zero_points(weight: ng.QTensor) -> ng.QTensor:
    return dataclasses.replace(weight, zero=torch.randint_like(weight.scale, -8, 8, dtype=torch.int8))


def _any_int8(shape: Sequence[int], scale: Tensor, block: Block) -> ng.QTensor:
    data = torch.randint(-128, 128, shape, device=scale.device, dtype=torch.int8)
    return ng.QTensor(data, scale, block, "int8")


def random_weight(shape: Sequence[int], device: torch.device, layout: str = "block") -> ng.QTensor:
    """Keeps the size of what it multiplies about the same."""
    if layout in ZERO_LAYOUTS:
        return with_zero_points(random_weight(shape, device, ZERO_LAYOUTS[layout]))
    if layout in NVFP4_LAYOUTS:
        data = reference.to_e2m1(torch.randn(shape, device=device) * 2.4)
        scale = (uneven_factors(reference.scale_shape(shape, (1, 16)), device) * 100).to(E4M3)
        second = uneven_factors(reference.scale_shape(shape, NVFP4_LAYOUTS[layout]), device)
        return ng.QTensor(data, scale, (1, 16), "e2m1", global_scale=second / (240 * math.sqrt(shape[-1])))
    if block := INT8_LAYOUTS.get(layout):
        factors = uneven_factors(reference.scale_shape(shape, block), device)
        return _any_int8(shape, factors / (74 * math.sqrt(shape[-1])), block)
    if layout in INT4_LAYOUTS:
        spread, values = 4.6, torch.randint(-8, 8, shape, device=device, dtype=torch.int8)
    else:
        spread = 2.4 if layout == "mxfp4" else 96
        values = torch.randn(shape, device=device).mul_(spread).clamp_(-448, 448)
    factors = uneven_factors(reference.scale_shape(shape, LAYOUTS[layout]), device)
    return stored(values, factors / (spread * math.sqrt(shape[-1])), layout)


def layouts_of(scheme: str) -> tuple[str, str]:
    names = scheme.split("_")
    return names[0], names[-1]


def random_experts(
    device: torch.device, count: int, hidden: int, intermediate: int, scheme: str = "block"
) -> ng.Experts:
    first, second = layouts_of(scheme)
    gate_up = random_weight((count, 2 * intermediate, hidden), device, first)
    down = random_weight((count, hidden, intermediate), device, second)
    return ng.Experts(gate_up, down, quantize_inputs=first in LAYOUTS)


def random_values(shape: Sequence[int], device: torch.device, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Normal values whose size differs between rows, and between a row's groups of 128."""
    factors = uneven_factors(reference.scale_shape(shape, ng.PER_GROUP), device)
    return (
        torch.randn(shape, device=device) * reference.scale_of_each_element(factors, shape, ng.PER_GROUP)
    ).to(dtype)


def random_ids(device: torch.device, tokens: int, top_k: int, experts: int) -> Tensor:
    """Distinct within a token, where there are enough experts."""
    if top_k > experts:
        return torch.randint(experts, (tokens, top_k), device=device, dtype=torch.int32)
    return torch.rand(tokens, experts, device=device).topk(top_k, dim=1).indices.int()


def quantized(x: Tensor, block: Block) -> ng.QTensor:
    return ng.QTensor(*reference.quantize(x, block), block)


def static_scales(device: torch.device, *scales: float | None) -> tuple[Tensor | None, ...]:
    return tuple(None if scale is None else torch.full((1,), float(scale), device=device) for scale in scales)


def whole_numbers(shape: Sequence[int], device: torch.device, layout: str, most: int) -> ng.QTensor:
    """Values up to `most`, or all those of int4 and int8 and all whole ones of MXFP4, with scales in eighths."""
    if layout in ZERO_LAYOUTS:
        return with_zero_points(whole_numbers(shape, device, ZERO_LAYOUTS[layout], most))
    if layout in NVFP4_LAYOUTS:
        data = reference.to_e2m1(torch.randint(-6, 7, shape, device=device, dtype=torch.float32))
        scale = (torch.randint(1, 8, reference.scale_shape(shape, (1, 16)), device=device) / 8).to(E4M3)
        second = (
            1 << torch.randint(4, reference.scale_shape(shape, NVFP4_LAYOUTS[layout]), device=device)
        ) / 4
        return ng.QTensor(data, scale, (1, 16), "e2m1", global_scale=second)
    if block := INT8_LAYOUTS.get(layout):
        return _any_int8(
            shape, torch.randint(1, 8, reference.scale_shape(shape, block), device=device) / 8, block
        )
    most = 6 if layout == "mxfp4" else most
    low, high = (-8, 8) if layout in INT4_LAYOUTS else (-most, most + 1)
    values = torch.randint(low, high, shape, device=device, dtype=torch.float32)
    blocks = reference.scale_shape(shape, LAYOUTS[layout])
    if layout in MX_LAYOUTS:
        # A tensor core may add a row's groups together, and has room for only one binade between them.
        binades = torch.randint(3, (*blocks[:-1], 1), device=device) + torch.randint(2, blocks, device=device)
        eighths = 1 << binades
    else:
        eighths = torch.randint(1, 8, blocks, device=device)
    return stored(values, eighths / 8, layout)


def exactly_quantizable(shape: Sequence[int], device: torch.device, block: Block) -> Tensor:
    """Each block has one 448 among small whole numbers, all times a power of two, which is then its scale."""
    values = torch.randint(-2, 3, shape, device=device, dtype=torch.float32)
    scale_shape = reference.scale_shape(shape, block)
    width = reference.block_lengths(shape, block)[1]
    places = torch.randint(width, scale_shape, device=device) + torch.arange(
        0, shape[-1], width, device=device
    )
    values.scatter_(-1, places.clamp(max=shape[-1] - 1), 448.0)
    scale: Tensor = 1 / (2 << torch.randint(3, scale_shape, device=device))
    return values * reference.scale_of_each_element(scale, shape, block)


def operand(shape: Sequence[int], device: torch.device, layout: str, data: Data, most: int) -> ng.QTensor:
    match data:
        case "whole":
            return whole_numbers(shape, device, layout, most)
        case "ones":
            return stored(torch.ones(shape, device=device), 1, layout)
        case "normal":
            return random_weight(shape, device, layout)
        case "positive":
            top = 8 if layout in INT4_LAYOUTS else 6 if layout == "mxfp4" else 448
            scale = uneven_factors(reference.scale_shape(shape, LAYOUTS[layout]), device) / top
            return stored(torch.rand(shape, device=device) * top, scale, layout)


def sixteen_bit(shape: Sequence[int], device: torch.device, dtype: torch.dtype, data: Data) -> Tensor:
    """Whole numbers have five bits, so rounding them to FP8 would show."""
    if data == "whole":
        return (torch.randint(-31, 32, shape, device=device) / 16).to(dtype)
    return random_values(shape, device, dtype)


def unquantized(
    shape: Sequence[int], device: torch.device, weight: ng.QTensor, static: bool, data: Data
) -> tuple[Tensor, Tensor | None]:
    """The x of `linear`, and its static scale or None."""
    scale: float | None
    match data:
        case "whole" if static:
            x, scale = torch.randint(-2, 3, shape, device=device) / 4, 0.25
        case "whole":
            block = ng.PER_GROUP if weight.block == ng.PER_BLOCK else ng.PER_ROW
            x, scale = exactly_quantizable(shape, device, block), None
        case "ones":
            x, scale = torch.ones(shape, device=device), 1.0
        case "normal":
            x, scale = random_values(shape, device), 0.011
        case "positive":
            x, scale = torch.rand(shape, device=device), 0.0021
    return x, static_scales(device, scale if static else None)[0]
