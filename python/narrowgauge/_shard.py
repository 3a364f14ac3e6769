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
from narrowgauge._formats import FORMATS
from narrowgauge._qtensor import WHOLE_AXIS, QTensor


class _Piece(NamedTuple):
    first: int  # the layer's columns of I, from first up to last
    last: int
    place: int  # where they start in the shard


def shard_weights(gate_up: QTensor, down: QTensor, start: int, stop: int) -> tuple[QTensor, QTensor]:
    """Copies of gate_up and down that hold columns [start, stop) of I."""
    intermediate, side = down.shape[2], down.block[1]
    if side == WHOLE_AXIS:
        pieces, width = [_Piece(start, stop, 0)], math.ceil((stop - start) / WIDTH_MULTIPLE) * WIDTH_MULTIPLE
    else:
        cuts = [i for i in range(start + 1, stop) if i % side == 0 or (intermediate + i) % side == 0]
        # A piece keeps its place within its block.
        pieces = [
            _Piece(first, last, index * side + first % side)
            for index, (first, last) in enumerate(pairwise([start, *cuts, stop]))
        ]
        width = len(pieces) * side
    up_pieces = [
        _Piece(intermediate + first, intermediate + last, width + place) for first, last, place in pieces
    ]
    return _shard_gate_up(gate_up, pieces + up_pieces, 2 * width), _shard_down(down, pieces, width)


def _shard_gate_up(weight: QTensor, pieces: list[_Piece], rows: int) -> QTensor:
    side = weight.block[0]
    scale = (
        _gather(weight.scale, 1, pieces, rows) if side == 1 else _block_scales(weight.scale, 1, pieces, side)
    )
    return replace(weight, data=_gather(weight.data, 1, pieces, rows), scale=scale)


def _shard_down(weight: QTensor, pieces: list[_Piece], columns: int) -> QTensor:
    side = weight.block[1]
    if FORMATS[weight.format].values_per_element == 1:
        data = _gather(weight.data, 2, pieces, columns)
    else:
        data = _gather_nibbles(weight.data, pieces, columns)
    return replace(weight, data=data, scale=_block_scales(weight.scale, 2, pieces, side))


def _gather(tensor: Tensor, axis: int, pieces: list[_Piece], length: int) -> Tensor:
    result = tensor.new_zeros((*tensor.shape[:axis], length, *tensor.shape[axis + 1 :]))
    for first, last, place in pieces:
        result.narrow(axis, place, last - first).copy_(tensor.detach().narrow(axis, first, last - first))
    return result


def _gather_nibbles(data: Tensor, pieces: list[_Piece], columns: int) -> Tensor:
    pairs = [_Piece(first // 2, (last + 1) // 2, place // 2) for first, last, place in pieces]
    result = _gather(data, 2, pairs, columns // 2)
    # A slice may begin or end in the middle of a byte.
    if pieces[0].first % 2:
        result[:, :, pairs[0].place] &= ~0x0F
    if pieces[-1].last % 2:
        result[:, :, pairs[-1].place + pairs[-1].last - pairs[-1].first - 1] &= 0x0F
    return result


def _block_scales(scale: Tensor, axis: int, pieces: list[_Piece], side: int) -> Tensor:
    """One scale along `axis` for each piece, or the only one."""
    blocks = [0] if side == WHOLE_AXIS else [piece.first // side for piece in pieces]
    return torch.stack([scale.detach().select(axis, block) for block in blocks], dim=axis)
