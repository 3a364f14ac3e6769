"""Joining, cutting and padding quantised matrices, so that every weight keeps its own scale."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from narrowgauge._qtensor import BLOCK_SIDE, WHOLE_AXIS, QTensor, tensors_of


def take(weight: QTensor, index: int | slice | None) -> QTensor:
    """A view of weight[index], along a leading axis."""
    return replace(weight, **{name: tensor[index] for name, tensor in tensors_of(weight).items()})


def with_row_scales(weight: QTensor) -> QTensor:
    """The same values, with scales that each cover a single row."""
    side, rows = weight.block[0], weight.shape[-2]
    if side == 1:
        return weight
    scale = weight.scale.repeat_interleave(rows if side == WHOLE_AXIS else side, dim=-2)[..., :rows, :]
    return replace(weight, scale=scale, block=(1, weight.block[1]))


def join_rows(parts: Sequence[QTensor]) -> QTensor:
    """The parts must be in one format, and all or none must have zero points or a global scale."""
    if len(parts) == 1:
        return parts[0]
    side = parts[0].block[0]
    blocks_line_up = (
        side != WHOLE_AXIS
        and all(part.block[0] == side for part in parts)
        and not any(part.shape[-2] % side for part in parts[:-1])
    )
    if not blocks_line_up:
        parts = [with_row_scales(part) for part in parts]
    each = [tensors_of(part) for part in parts]
    for tensors in each:
        if "global_scale" in tensors:
            tensors["global_scale"] = tensors["global_scale"].expand(*tensors["data"].shape[:-1], 1)
    joined: dict[str, Any] = {name: torch.cat([part[name] for part in each], dim=-2) for name in each[0]}
    return replace(parts[0], **joined)


def cut_rows(weight: QTensor, rows: range) -> QTensor:
    if weight.block[0] != WHOLE_AXIS and rows.start % weight.block[0]:
        weight = with_row_scales(weight)
    side, second = weight.block[0], weight.global_scale
    is_single = second is not None and len(second) == 1
    sides = {"data": 1, "scale": side, "zero": side, "global_scale": WHOLE_AXIS if is_single else 1}
    return replace(weight, **{n: t[_blocks(rows, sides[n])].clone() for n, t in tensors_of(weight).items()})


def cut_columns(weight: QTensor, columns: range) -> QTensor:
    """`columns` must start where a block does."""
    packing, side = weight.shape[-1] // weight.data.shape[-1], weight.block[1]
    sides = {"data": packing, "scale": side, "zero": side, "global_scale": WHOLE_AXIS}
    return replace(
        weight, **{n: t[:, _blocks(columns, sides[n])].contiguous() for n, t in tensors_of(weight).items()}
    )


def pad_to_block(weight: QTensor, axis: int) -> QTensor:
    """Fills the last, partial blocks along `axis` with zeros."""
    shape = list(weight.data.shape)
    shape[axis] = -shape[axis] % BLOCK_SIDE
    if not shape[axis]:
        return weight
    return replace(weight, data=torch.cat([weight.data, weight.data.new_zeros(shape)], axis))


def _blocks(span: range, side: int) -> slice:
    return slice(None) if side == WHOLE_AXIS else slice(span.start // side, -(-span.stop // side))
