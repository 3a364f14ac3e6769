"""Random operands. They are made on the device, from torch's seeded generator."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

import narrowgauge as ng
from narrowgauge._qtensor import Block
from narrowgauge.selftest import reference
from narrowgauge.selftest.reference import E4M3

BLOCKS = {"tensor": ng.PER_TENSOR, "row": ng.PER_ROW, "group": ng.PER_GROUP, "block": ng.PER_BLOCK}
FP8_LAYOUTS = BLOCKS | {"band": (128, -1), "slab": (-1, 128)}
INT4_LAYOUTS = {"int4": (1, 128), "int4g64": (1, 64)}
LAYOUTS = FP8_LAYOUTS | INT4_LAYOUTS
ACTIVATIONS = ["silu", "gelu", "gelu_tanh"]

Data = Literal["whole", "ones", "normal", "positive"]

# A scheme names the layout of an MoE layer's weights, or of gate_up and of down.
SCHEMES = ["block", "row", "tensor", "row_tensor", "tensor_row", "int4", "int4g64"]


def sent(values: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """As torch.tensor, which would wait for the device."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)


def uneven_factors(shape: Sequence[int], device: torch.device) -> Tensor:
    """Up to 8 times apart, so that a scale taken from the wrong block shows. Their mean square is about 1."""
    return (torch.rand(shape, device=device) * math.log(8)).exp() / 3.9


def stored(values: Tensor, scale: Tensor | float, layout: str) -> ng.QTensor:
    """The QTensor of values that the layout's format holds. `scale` is broadcast to its blocks."""
    block = LAYOUTS[layout]
    scale = torch.ones(reference.scale_shape(values.shape, block), device=values.device) * scale
    if layout in INT4_LAYOUTS:
        return ng.QTensor(reference.to_nibbles(values), scale, block, "int4")
    return ng.QTensor(values.to(E4M3), scale, block)


def whole_groups(length: int, layout: str) -> int:
    """The nearest length, not shorter, that rows in this layout may have."""
    group = INT4_LAYOUTS[layout][1] if layout in INT4_LAYOUTS else 16
    return group * math.ceil(length / group)


def random_weight(shape: Sequence[int], device: torch.device, layout: str = "block") -> ng.QTensor:
    """Keeps the size of what it multiplies about the same."""
    if layout in INT4_LAYOUTS:
        spread, values = 4.6, torch.randint(-8, 8, shape, device=device, dtype=torch.int8)
    else:
        spread, values = 96, torch.randn(shape, device=device).mul_(96).clamp_(-448, 448)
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
    return ng.Experts(gate_up, random_weight((count, hidden, intermediate), device, second))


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
    """Values up to `most`, or all sixteen of int4, with scales in eighths."""
    low, high = (-8, 8) if layout in INT4_LAYOUTS else (-most, most + 1)
    values = torch.randint(low, high, shape, device=device, dtype=torch.float32)
    eighths = torch.randint(1, 8, reference.scale_shape(shape, LAYOUTS[layout]), device=device)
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
            top = 8 if layout in INT4_LAYOUTS else 448
            scale = uneven_factors(reference.scale_shape(shape, LAYOUTS[layout]), device) / top
            return stored(torch.rand(shape, device=device) * top, scale, layout)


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
