"""Experts that are stored in tensors of three axes, experts first."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from narrowgauge._bounds import WIDTH_MULTIPLE
from narrowgauge._qtensor import PER_ROW, PER_TENSOR, QTensor
from narrowgauge.checkpoint._files import Header, Tensors
from narrowgauge.checkpoint._formats import Format
from narrowgauge.checkpoint._matrix import (
    Matrix,
    check_depth,
    check_input_scale,
    check_scale_dtype,
    find_one,
    read_data,
    read_scale,
    read_weight,
    require_alike,
    require_shape,
    scale_block,
    scheme_for,
)

STACKS = ("gate_up_proj", "down_proj")
# Step and Granite have no module "experts". Their stacks are the weights of these modules of the MoE block.
BLOCK_STACKS = {
    "moe": ("gate_proj", "up_proj", "down_proj"),
    "block_sparse_moe": ("input_linear", "output_linear"),
}

_SCALES = ("_scale_inv", "_scale", "_weight_scale")
_INPUT_SCALES = ("_activation_scale", "_input_scale")


def stack_names(tensors: Tensors, module: str) -> list[str]:
    """The stacks that the experts `module` has, down last. None if each expert has its own tensors."""
    if any(leaf.startswith(STACKS) for leaf in tensors.leaves.get(module, ())):
        return [f"{module}.{stack}" for stack in STACKS]
    block = module.removesuffix(".experts")
    modules = [f"{block}.{role}" for role in BLOCK_STACKS.get(block.rpartition(".")[2], ())]
    return [f"{m}.weight" for m in modules] if any(m in tensors.leaves for m in modules) else []


def is_transposed(gate_up: tuple[int, ...], down: tuple[int, ...]) -> bool:
    """Whether the stacks are [E, H, 2I] and [E, I, H]. One may be square, but no pair of shapes fits both ways."""
    return len(down) == 3 and gate_up == (down[0], down[2], 2 * down[1])


def find_stacks(tensors: Tensors, format: Format, names: list[str], members: list[list[str]]) -> list[Matrix]:
    """`members` are the modules of each expert, if their weights are stored apart from the stacked scales."""
    known = {name for weight in names for name in (weight, *_companions(weight, _SCALES + _INPUT_SCALES))}
    for module in sorted({name.rpartition(".")[0] for name in names}):
        for leaf in sorted(tensors.leaves.get(module, ())):
            if f"{module}.{leaf}" not in known:
                cause = "cannot be applied: narrowgauge's experts have no such tensor"
                raise tensors.error(f"{module}.{leaf}", cause)
    stored = [
        (tensors.header(name), ())
        if name in tensors or not members
        else _header_of_pieces(tensors, [e[2:] if name == names[-1] else e[:2] for e in members])
        for name in names
    ]
    transposed = len(names) == 2 and is_transposed(*(header.shape for header, _ in stored))
    *gate_up, down = stacks = [
        _find_stack(tensors, format, name, header, pieces, transposed)
        for name, (header, pieces) in zip(names, stored, strict=True)
    ]
    count, hidden, intermediate = down.shape
    for matrix in gate_up:
        require_shape(tensors, matrix, (count, 2 * intermediate // len(gate_up), hidden), down)
    require_alike(tensors, stacks)
    return stacks


def read_stack(tensors: Tensors, matrix: Matrix) -> QTensor:
    if _has_half_scales(tensors, matrix):
        return with_half_scales(read_data(tensors, matrix), read_scale(tensors, matrix.scale))
    return read_weight(tensors, matrix)


def with_half_scales(data: torch.Tensor, scale: torch.Tensor) -> QTensor:
    """A stacked gate_up, given the scales [E, 2, 1] of each expert's gate and up."""
    return QTensor(data, scale.repeat_interleave(data.shape[1] // 2, dim=1), PER_ROW)


def _has_half_scales(tensors: Tensors, matrix: Matrix) -> bool:
    is_fused = matrix.weight.endswith((STACKS[0], "input_linear.weight")) and matrix.scheme.block is None
    return is_fused and tensors.header(matrix.scale).shape == (matrix.shape[0], 2, 1)


def _companions(weight: str, suffixes: tuple[str, ...]) -> list[str]:
    """Of "a.weight", "a.weight_scale" and "a.input_scale"; of "a.stack", "a.stack_scale" and "a.stack_input_scale"."""
    if not weight.endswith(".weight"):
        return [weight + suffix for suffix in suffixes]
    module = weight.removesuffix("weight")
    return [module + s[1:] if s in _INPUT_SCALES else weight + s for s in suffixes if s != "_weight_scale"]


def _header_of_pieces(tensors: Tensors, members: list[list[str]]) -> tuple[Header, tuple[str, ...]]:
    """By default, transformers saves each expert's weights apart but leaves their scales stacked."""
    modules = [module for expert in members for module in expert]
    pieces = tuple(f"{module}.weight" for module in modules)
    first = tensors.header(pieces[0])
    for module, piece in zip(modules, pieces, strict=True):
        if tensors.header(piece) != first or len(first.shape) != 2 or tensors.leaves[module] != {"weight"}:
            raise tensors.error(
                piece, f"must be a matrix like {pieces[0]}, and alone, because its scales are stacked"
            )
    return Header(first.dtype, (len(members), len(members[0]) * first.shape[0], first.shape[1])), pieces


def _find_stack(
    tensors: Tensors, format: Format, weight: str, header: Header, pieces: tuple[str, ...], transposed: bool
) -> Matrix:
    dtype, shape = header
    scheme = scheme_for(tensors, format, weight.removesuffix(".weight"), weight, dtype)
    if dtype != "F8_E4M3" or len(shape) != 3 or 0 in shape:
        raise tensors.error(
            weight, f"is {dtype} {list(shape)}; stacked experts must be F8_E4M3 with three axes, none empty"
        )
    if scheme.storage != "e4m3":
        raise tensors.error(weight, f"is {dtype}; by {format.file.name} it must be int4")
    shape = (shape[0], shape[2], shape[1]) if transposed else shape
    check_depth(tensors, weight, shape[2], WIDTH_MULTIPLE)
    input_scale = None
    if scheme.inputs == "static":
        input_scale = find_one(tensors, _companions(weight, _INPUT_SCALES), weight)
        check_input_scale(tensors, input_scale, shape[0])
    scale = find_one(tensors, _companions(weight, _SCALES), weight)
    check_scale_dtype(tensors, scale, scheme)
    matrix = Matrix(scheme, shape, PER_ROW, weight, scale, input_scale, pieces=pieces, transposed=transposed)
    if _has_half_scales(tensors, matrix):
        return matrix
    if scheme.block is None and math.prod(tensors.header(scale).shape) == 1:
        return replace(matrix, block=PER_TENSOR)  # ModelOpt's one scale for all the experts
    return replace(matrix, block=scale_block(tensors, scale, scheme, shape, transposed))
