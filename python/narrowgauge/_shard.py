"""Slices of the intermediate axis that keep every stored scale.

The slice is cut wherever gate, up or down passes to another scale block, and each piece gets a block of its
own in the shard. Gate's blocks are down's. Up's rows start at row I of gate_up, so its 128 x 128 blocks are
shifted unless I is a multiple of 128. The rest of each block is zero, and act(0) * 0 adds nothing. Where no
scale changes along I, the slice is one piece.
"""

import math
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge._bounds import WIDTH_MULTIPLE
from narrowgauge._formats import FORMATS, as_bytes
from narrowgauge._qtensor import WHOLE_AXIS, QTensor

_ROW_NIBBLES = 32


class _Piece(NamedTuple):
    first: int  # the layer's columns of I, from first up to last
    last: int
    place: int  # where they start in the shard


class Slice:
    """Columns [start, stop) of I. Its methods return copies."""

    def __init__(self, down: QTensor, start: int, stop: int, gated: bool, interleaved: bool) -> None:
        intermediate, side = down.shape[2], down.block[1]
        up_start = intermediate if gated and not interleaved else 0
        if side == WHOLE_AXIS:
            pieces, width = (
                [_Piece(start, stop, 0)],
                math.ceil((stop - start) / WIDTH_MULTIPLE) * WIDTH_MULTIPLE,
            )
        else:
            shift = up_start if down.block[0] > 1 else 0  # rows that have their own scales need no cut
            cuts = [i for i in range(start + 1, stop) if i % side == 0 or (shift + i) % side == 0]
            # A piece keeps its place within its block.
            pieces = [
                _Piece(first, last, index * side + first % side)
                for index, (first, last) in enumerate(pairwise([start, *cuts, stop]))
            ]
            # Rows start on 16-byte boundaries, so NVFP4 needs an even number of groups.
            if len(pieces) * side % _ROW_NIBBLES:
                pieces.append(_Piece(pieces[-1].first, pieces[-1].first, len(pieces) * side))
            width = len(pieces) * side
        self._columns, self._width = pieces, width
        self._height = 2 * width if gated else width
        self._rows_per_column = 2 if interleaved else 1
        if interleaved:
            self._rows = [_Piece(2 * first, 2 * last, 2 * place) for first, last, place in pieces]
        else:
            ups = [_Piece(up_start + first, up_start + last, width + place) for first, last, place in pieces]
            self._rows = pieces + ups if gated else pieces

    def of_rows(self, tensor: Tensor) -> Tensor:
        """Of a tensor whose second axis is gate_up's rows."""
        return _gather(tensor, 1, self._rows, self._height)

    def of_gate_up(self, weight: QTensor) -> QTensor:
        side = weight.block[0]
        if side == 1:
            scale = self.of_rows(weight.scale)
        else:
            scale = _block_scales(weight.scale, 1, self._rows, side, self._rows_per_column)
        zero = None if weight.zero is None else self.of_rows(weight.zero)
        second = weight.global_scale
        if second is not None:
            second = self.of_rows(second) if second.shape[1] > 1 else second.detach().clone()
        return replace(weight, data=self.of_rows(weight.data), scale=scale, zero=zero, global_scale=second)

    def of_down(self, weight: QTensor) -> QTensor:
        if FORMATS[weight.format].values_per_element == 1:
            data = _gather(weight.data, 2, self._columns, self._width)
        else:
            data = _gather_nibbles(as_bytes(weight.data), self._columns, self._width).view(weight.data.dtype)
        side = weight.block[1]
        return replace(
            weight,
            data=data,
            scale=_block_scales(weight.scale, 2, self._columns, side),
            zero=None if weight.zero is None else _block_scales(weight.zero, 2, self._columns, side),
            global_scale=None if weight.global_scale is None else weight.global_scale.detach().clone(),
        )


def _gather(tensor: Tensor, axis: int, pieces: list[_Piece], length: int) -> Tensor:
    source = as_bytes(tensor.detach())
    result = source.new_zeros((*tensor.shape[:axis], length, *tensor.shape[axis + 1 :]))
    for first, last, place in pieces:
        result.narrow(axis, place, last - first).copy_(source.narrow(axis, first, last - first))
    return result.view(tensor.dtype)


def _gather_nibbles(data: Tensor, pieces: list[_Piece], columns: int) -> Tensor:
    pieces = [piece for piece in pieces if piece.first < piece.last]
    pairs = [_Piece(first // 2, (last + 1) // 2, place // 2) for first, last, place in pieces]
    result = _gather(data, 2, pairs, columns // 2)
    # A slice may begin or end in the middle of a byte.
    if pieces[0].first % 2:
        result[:, :, pairs[0].place] &= 0xF0
    if pieces[-1].last % 2:
        result[:, :, pairs[-1].place + pairs[-1].last - pairs[-1].first - 1] &= 0x0F
    return result


def _block_scales(scale: Tensor, axis: int, pieces: list[_Piece], side: int, run: int = 1) -> Tensor:
    """The `run` scales along `axis` that each piece lies under, or the only one."""
    blocks = [0]
    if side != WHOLE_AXIS:
        blocks = [piece.first // (side * run) * run + step for piece in pieces for step in range(run)]
    source = as_bytes(scale.detach())
    return torch.stack([source.select(axis, block) for block in blocks], dim=axis).view(scale.dtype)
