"""Experts that are stored in tensors of three axes, experts first."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from narrowgauge._formats import MX_GROUP
from narrowgauge._qtensor import PER_BLOCK, PER_ROW, PER_TENSOR, QTensor
from narrowgauge.checkpoint._files import Header, Tensors
from narrowgauge.checkpoint._gate import Gate
from narrowgauge.checkpoint._matrix import (
    STORAGE,
    Matrix,
    check_bias,
    check_depth,
    check_scale_dtype,
    check_single_values,
    find_one,
    held_scale_dtype,
    require_alike,
    require_shape,
    scale_block,
    scheme_for,
    with_one_scale_dtype,
)
from narrowgauge.checkpoint._scheme import Format
from narrowgauge.checkpoint._values import read_data, read_scale, read_weight

STACKS = ("gate_up_proj", "down_proj")
UNGATED_STACKS = ("up_proj", "down_proj")
# Step and Granite have no module "experts". Their stacks are the weights of these modules of the MoE block.
BLOCK_STACKS = {
    "moe": ("gate_proj", "up_proj", "down_proj"),
    "block_sparse_moe": ("input_linear", "output_linear"),
}

_SCALES = ("_scale_inv", "_scale", "_weight_scale", "_scales")
_GLOBAL_SCALES = ("_scale_2", "_weight_scale_2")  # ModelOpt's
_BLOCKS = "_blocks"  # gpt-oss's weights, [E, N, K / 32, 16]
_INPUT_SCALES = ("_activation_scale", "_input_scale")


def stack_names(tensors: Tensors, module: str) -> list[str]:
    """The stacks that the experts `module` has, down last. None if each expert has its own tensors."""
    leaves = tensors.leaves.get(module, ())
    if any(leaf.startswith(STACKS) for leaf in leaves):
        stacks = UNGATED_STACKS if "up_proj" in leaves else STACKS
        return [f"{module}.{stack}{_BLOCKS if stack + _BLOCKS in leaves else ''}" for stack in stacks]
    block = module.removesuffix(".experts")
    modules = [f"{block}.{role}" for role in BLOCK_STACKS.get(block.rpartition(".")[2], ())]
    return [f"{m}.weight" for m in modules] if any(m in tensors.leaves for m in modules) else []


def is_transposed(gate_up: tuple[int, ...], down: tuple[int, ...], *, packing: int = 1) -> bool:
    """Whether the stacks are [E, H / packing, 2I] and [E, I / packing, H]. No pair of shapes fits both ways."""
    return len(down) == 3 and gate_up == (down[0], down[2] // packing, 2 * packing * down[1])


def find_stacks(
    tensors: Tensors, format: Format, gate: Gate, names: list[str], members: list[list[str]]
) -> list[Matrix]:
    """`members` are the modules of each expert, if their weights are stored apart from the stacked scales."""
    known = {
        name
        for weight in names
        for name in (weight, _bias_of(weight), *_companions(weight, _SCALES + _GLOBAL_SCALES + _INPUT_SCALES))
    }
    for module in sorted({name.rpartition(".")[0] for name in names}):
        for leaf in sorted(tensors.leaves.get(module, ())):
            if f"{module}.{leaf}" not in known:
                cause = "cannot be applied: narrowgauge's experts have no such tensor"
                raise tensors.error(f"{module}.{leaf}", cause)
    stored = [
        (tensors.header(name), ())
        if name in tensors or not members
        else _header_of_pieces(tensors, [e[-1:] if name == names[-1] else e[:-1] for e in members])
        for name in names
    ]
    if names[0].endswith(_BLOCKS) and not gate.interleaved:
        raise tensors.error(
            names[0], "is in gpt-oss's layout, but model_type is not gpt_oss, so its order is unknown"
        )
    first, last = stored[0][0], stored[-1][0]
    packing = 1 if first.dtype == "F8_E4M3" else 2
    transposed = len(names) == 2 and is_transposed(first.shape, last.shape, packing=packing)
    *gate_up, down = stacks = [
        _find_stack(tensors, format, name, header, pieces, transposed)
        for name, (header, pieces) in zip(names, stored, strict=True)
    ]
    count, hidden, intermediate = down.shape
    for matrix in gate_up:
        require_shape(tensors, matrix, (count, (1 + gate.gated) * intermediate // len(gate_up), hidden), down)
    require_alike(tensors, stacks)
    if gate.interleaved and len(gate_up) == 1 and gate_up[0].block == PER_BLOCK:
        raise tensors.error(
            gate_up[0].scale, "is of 128 x 128 blocks, in which gate and up rows cannot alternate"
        )
    if gate.interleaved and _has_half_scales(tensors, gate_up[0]):
        raise tensors.error(gate_up[0].scale, "has a scale for each half, but gate and up rows alternate")
    return with_one_scale_dtype(stacks)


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
        return [weight.removesuffix(_BLOCKS) + suffix for suffix in suffixes]
    module = weight.removesuffix("weight")
    return [
        module + s[1:] if s in _INPUT_SCALES else weight + s
        for s in suffixes
        if not s.startswith(("_weight", "_scales"))
    ]


def _bias_of(weight: str) -> str:
    if weight.endswith(".weight"):
        return weight.removesuffix("weight") + "bias"
    return weight.removesuffix(_BLOCKS) + "_bias"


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
    if scheme.format in ("int4", "int8") or scheme.global_divides:
        kind = "compressed-tensors' NVFP4" if scheme.global_divides else scheme.format
        raise tensors.error(
            weight, f"is a stack; by {format.file.name} it is {kind}, which has a module for each expert"
        )
    packing = STORAGE[scheme.storage][1]
    if weight.endswith(_BLOCKS) and len(shape) == 4 and shape[3] * packing.get(dtype, 0) == MX_GROUP:
        shape = (*shape[:2], shape[2] * shape[3])
    if dtype not in packing or len(shape) != 3 or 0 in shape or (pieces and scheme.format != "e4m3"):
        raise tensors.error(
            weight,
            f"is {dtype} {list(header.shape)}; by {format.file.name} stacked experts must be "
            f"{' or '.join(packing)} with three axes, none empty",
        )
    shape = (shape[0], shape[2], shape[1]) if transposed else shape
    shape = (*shape[:2], shape[2] * packing[dtype])
    check_depth(tensors, weight, shape[2], scheme)
    if bias := _bias_of(weight) if _bias_of(weight) in tensors else None:
        check_bias(tensors, bias, shape[:2])
    input_scale = None
    if scheme.inputs == "static" and scheme.takes_fp8:
        input_scale = find_one(tensors, _companions(weight, _INPUT_SCALES), weight)
        check_single_values(tensors, input_scale, shape[0])
    scale = find_one(tensors, _companions(weight, _SCALES), weight)
    check_scale_dtype(tensors, scale, scheme)
    scale_dtype = held_scale_dtype(tensors, scale, scheme)
    matrix = Matrix(scheme, shape, PER_ROW, weight, scale, scale_dtype, input_scale, bias, pieces, transposed)
    spellings = _companions(weight, _GLOBAL_SCALES)
    if scheme.is_nvfp4:
        global_scale = find_one(tensors, spellings, weight)
        check_single_values(tensors, global_scale, shape[0])
        matrix = replace(matrix, global_scale=global_scale)
    elif stray := next((name for name in spellings if name in tensors), None):
        raise tensors.error(stray, f"cannot be applied: by {format.file.name} the stack is not NVFP4")
    if _has_half_scales(tensors, matrix):
        return matrix
    if scheme.block is None and math.prod(tensors.header(scale).shape) == 1:
        return replace(matrix, block=PER_TENSOR)  # ModelOpt's one scale for all the experts
    return replace(matrix, block=scale_block(tensors, scale, scheme, shape, transposed))
