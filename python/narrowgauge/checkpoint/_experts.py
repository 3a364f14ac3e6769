"""MoE layers, stored as three matrices for each expert or as transformers' two stacks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from narrowgauge._bounds import WIDTH_MULTIPLE
from narrowgauge._experts import Experts
from narrowgauge._library import Device
from narrowgauge._qtensor import PER_BLOCK, PER_ROW, QTensor
from narrowgauge.checkpoint._config import Settings
from narrowgauge.checkpoint._files import Header, Tensors
from narrowgauge.checkpoint._formats import Format
from narrowgauge.checkpoint._matrix import (
    MIXTRAL_NAMES,
    Matrix,
    check_depth,
    check_input_scale,
    find_matrix,
    find_one,
    is_quantised,
    read_data,
    read_input_scale,
    read_scale,
    read_weight,
    require_alike,
    scale_block,
    scheme_for,
)
from narrowgauge.checkpoint._parallel import Share, span_of
from narrowgauge.checkpoint._reshape import join_rows, pad_to_block, take, with_row_scales

STACKS = ("gate_up_proj", "down_proj")

_STACK_SCALES = ("_scale_inv", "_scale")
_STACK_INPUT_SCALES = ("_activation_scale", "_input_scale")
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


@dataclass(frozen=True)
class StoredExperts:
    """The matrices that take tokens (gate and up of each expert in turn), and those that take hidden rows."""

    count: int
    gate_up: list[Matrix]
    down: list[Matrix]

    @property
    def is_stacked(self) -> bool:
        return len(self.down[0].shape) == 3


def find_experts(tensors: Tensors, format: Format, module: str, count: int) -> StoredExperts:
    # W4AFP8 gives Mixtral's names to its input scales alone.
    is_mixtral = is_quantised(tensors, f"{module}.0.w1") or f"{module}.0.w1.weight" in tensors
    roles = MIXTRAL_NAMES.values() if is_mixtral else MIXTRAL_NAMES.keys()
    members = [[f"{module}.{expert}.{role}" for role in roles] for expert in range(max(count, 1))]
    if any(leaf.startswith(STACKS) for leaf in tensors.leaves.get(module, ())):
        return _find_stacks(tensors, format, module, members)
    gate_up, down = [], []
    for expert in members:
        *first, last = (find_matrix(tensors, format, member) for member in expert)
        gate_up += first
        down.append(last)
    require_alike(tensors, gate_up + down)
    hidden, intermediate = down[0].shape
    for matrices, shape in ((gate_up, (intermediate, hidden)), (down, (hidden, intermediate))):
        for matrix in matrices:
            _require_shape(tensors, matrix.weight, matrix.shape, shape, down[0].weight)
            if matrix.bias:
                raise tensors.error(matrix.bias, "cannot be applied: narrowgauge's experts have no bias")
    return StoredExperts(len(down), gate_up, down)


def expert_settings(config: Settings) -> dict[str, Any]:
    """The activation and its limit, as keywords of Experts."""
    for key in ("swiglu_alpha", "limit_after_act", "mlp_gate_softcap"):
        if config.values.get(key):
            config.refuse(key, "narrowgauge's experts compute act(gate) * up, with or without a limit")
    key = "hidden_activation" if config.values.get("hidden_activation") else "hidden_act"
    activation = ACTIVATIONS[config.choice(key, None, *ACTIVATIONS) or "silu"]
    limit = config.values.get("swiglu_limit") or None
    if limit is not None and not (type(limit) in (int, float) and limit > 0):
        config.refuse("swiglu_limit", "it must be a positive number")
    return {"activation": activation, "limit": limit}


def read_experts(
    tensors: Tensors, stored: StoredExperts, device: Device, tensor_parallel: Share, expert_parallel: Share
) -> Experts:
    local = span_of("expert_parallel", expert_parallel, stored.count, "experts")
    span_of("tensor_parallel", tensor_parallel, stored.down[0].shape[-1], "hidden units of an expert")
    pieces = _read_stacks(tensors, stored, local) if stored.is_stacked else _read_each(tensors, stored, local)
    # Filling the result an expert at a time keeps the peak of memory at its own size.
    stacks: list[QTensor] = []
    for slot, (gate_up, down) in enumerate(pieces):
        if tensor_parallel[1] > 1:
            shard = Experts(gate_up, down).shard(*tensor_parallel)
            gate_up, down = shard.gate_up, shard.down
        stacks = stacks or [empty_stack(piece, len(local), device) for piece in (gate_up, down)]
        for stack, piece in zip(stacks, (gate_up, down), strict=True):
            stack.data[slot].copy_(piece.data[0])
            stack.scale[slot].copy_(piece.scale[0])
    # Taken over every expert, so that the layer's result does not depend on how it is split.
    scales = (read_input_scale(tensors, matrices) for matrices in (stored.gate_up, stored.down))
    tokens, hidden = (None if scale is None else scale.to(device) for scale in scales)
    return Experts(*stacks, input_scales=(tokens, hidden))


def empty_stack(like: QTensor, count: int, device: Device) -> QTensor:
    data, scale = (
        part.new_empty((count, *part.shape[1:]), device=device) for part in (like.data, like.scale)
    )
    return QTensor(data, scale, like.block, like.format)


def with_half_scales(data: torch.Tensor, scale: torch.Tensor) -> QTensor:
    """A stacked gate_up, given the scales [E, 2, 1] of each expert's gate and up."""
    return QTensor(data, scale.repeat_interleave(data.shape[1] // 2, dim=1), PER_ROW)


def _read_each(tensors: Tensors, stored: StoredExperts, local: range) -> Iterator[tuple[QTensor, QTensor]]:
    down_blocks = {matrix.block for matrix in stored.down}
    for expert in local:
        matrices = (*stored.gate_up[2 * expert : 2 * expert + 2], stored.down[expert])
        gate, up, down = (take(read_weight(tensors, matrix), None) for matrix in matrices)
        if down.block == PER_BLOCK:
            # Up's blocks must start where a block of the joined matrix does. act(0) * 0 adds nothing.
            gate, up, down = pad_to_block(gate, -2), pad_to_block(up, -2), pad_to_block(down, -1)
        yield join_rows([gate, up]), with_row_scales(down) if len(down_blocks) > 1 else down


def _read_stacks(tensors: Tensors, stored: StoredExperts, local: range) -> Iterator[tuple[QTensor, QTensor]]:
    (matrix,) = stored.gate_up
    if _has_half_scales(tensors, matrix):
        gate_up = with_half_scales(read_data(tensors, matrix), read_scale(tensors, matrix.scale))
    else:
        gate_up = read_weight(tensors, matrix)
    down = read_weight(tensors, stored.down[0])
    for expert in local:
        yield take(gate_up, slice(expert, expert + 1)), take(down, slice(expert, expert + 1))


def _has_half_scales(tensors: Tensors, matrix: Matrix) -> bool:
    return matrix.scheme.block is None and tensors.header(matrix.scale).shape == (matrix.shape[0], 2, 1)


def _find_stacks(tensors: Tensors, format: Format, module: str, members: list[list[str]]) -> StoredExperts:
    known = {stack + suffix for stack in STACKS for suffix in ("", *_STACK_SCALES, *_STACK_INPUT_SCALES)}
    for leaf in sorted(tensors.leaves[module] - known):
        raise tensors.error(
            f"{module}.{leaf}", "cannot be applied: narrowgauge's experts have no such tensor"
        )
    gate_up = _find_stack(tensors, format, f"{module}.{STACKS[0]}", [expert[:2] for expert in members])
    down = _find_stack(tensors, format, f"{module}.{STACKS[1]}", [expert[2:] for expert in members])
    count, hidden, intermediate = down.shape
    _require_shape(tensors, gate_up.weight, gate_up.shape, (count, 2 * intermediate, hidden), down.weight)
    require_alike(tensors, [gate_up, down])
    return StoredExperts(count, [gate_up], [down])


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


def _find_stack(tensors: Tensors, format: Format, weight: str, members: list[list[str]]) -> Matrix:
    (dtype, shape), pieces = (
        (tensors.header(weight), ()) if weight in tensors else _header_of_pieces(tensors, members)
    )
    if dtype != "F8_E4M3" or len(shape) != 3:
        raise tensors.error(
            weight, f"is {dtype} {list(shape)}; stacked experts must be F8_E4M3 with three axes"
        )
    scheme = scheme_for(tensors, format, weight, weight, dtype)
    if scheme.storage != "e4m3":
        raise tensors.error(weight, f"is {dtype}; by {format.file.name} it must be int4")
    check_depth(tensors, weight, shape[2], WIDTH_MULTIPLE)
    input_scale = None
    if scheme.inputs == "static":
        input_scale = find_one(tensors, [weight + suffix for suffix in _STACK_INPUT_SCALES], weight)
        check_input_scale(tensors, input_scale, shape[0])
    scale = find_one(tensors, [weight + suffix for suffix in _STACK_SCALES], weight)
    matrix = Matrix(scheme, shape, PER_ROW, weight, scale, input_scale, pieces=pieces)
    if weight.endswith(STACKS[0]) and _has_half_scales(tensors, matrix):
        return matrix
    return replace(matrix, block=scale_block(tensors, scale, scheme, shape))


def _require_shape(
    tensors: Tensors, name: str, shape: tuple[int, ...], wanted: tuple[int, ...], other: str
) -> None:
    if shape != wanted:
        raise tensors.error(
            name, f"holds weights of shape {list(shape)}; beside {other} it must be {list(wanted)}"
        )
