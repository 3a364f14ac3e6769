"""Joining, cutting and padding quantised matrices, so that every weight keeps its own scale."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from narrowgauge._qtensor import BLOCK_SIDE, WHOLE_AXIS, QTensor


def take(weight: QTensor, index: int | slice | None) -> QTensor:
    """A view of weight[index], along a leading axis."""
    return QTensor(weight.data[index], weight.scale[index], weight.block, weight.format)


def with_row_scales(weight: QTensor) -> QTensor:
    """The same values, with scales that each cover a single row."""
    side, rows = weight.block[0], weight.shape[-2]
    if side == 1:
        return weight
    scale = weight.scale.repeat_interleave(rows if side == WHOLE_AXIS else side, dim=-2)[..., :rows, :]
    return QTensor(weight.data, scale, (1, weight.block[1]), weight.format)


def join_rows(parts: Sequence[QTensor]) -> QTensor:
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
    data, scale = (
        torch.cat(tensors, dim=-2) for tensors in ([p.data for p in parts], [p.scale for p in parts])
    )
    return QTensor(data, scale, parts[0].block, parts[0].format)


def cut_rows(weight: QTensor, rows: range) -> QTensor:
    if weight.block[0] != WHOLE_AXIS and rows.start % weight.block[0]:
        weight = with_row_scales(weight)
    scale = weight.scale[_blocks(rows, weight.block[0])]
    return QTensor(weight.data[rows.start : rows.stop].clone(), scale.clone(), weight.block, weight.format)


def cut_columns(weight: QTensor, columns: range) -> QTensor:
    """`columns` must start where a block does."""
    packing = weight.shape[-1] // weight.data.shape[-1]
    data = weight.data[:, columns.start // packing : columns.stop // packing]
    scale = weight.scale[:, _blocks(columns, weight.block[1])]
    return QTensor(data.contiguous(), scale.contiguous(), weight.block, weight.format)


def pad_to_block(weight: QTensor, axis: int) -> QTensor:
    """Fills the last, partial blocks along `axis` with zeros."""
    shape = list(weight.data.shape)
    shape[axis] = -shape[axis] % BLOCK_SIDE
    if not shape[axis]:
        return weight
    return QTensor(torch.cat([weight.data, weight.data.new_zeros(shape)], axis), weight.scale, weight.block)


def _blocks(span: range, side: int) -> slice:
    return slice(None) if side == WHOLE_AXIS else slice(span.start // side, -(-span.stop // side))
