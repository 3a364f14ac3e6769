"""Slices of the intermediate axis that keep every stored scale.

The slice is cut wherever gate, up or down passes to another scale block, and each piece gets a block of its
own in the shard. Gate's blocks are down's. Up's rows start at row I of gate_up, so its blocks are shifted
unless I is a multiple of 128. The rest of each block is zero, and act(0) * 0 adds nothing.
"""

from itertools import pairwise

import torch

from narrowgauge._qtensor import BLOCK_SIDE, PER_BLOCK, QTensor


def shard_weights(gate_up: QTensor, down: QTensor, start: int, stop: int) -> tuple[QTensor, QTensor]:
    """Copies of gate_up and down that hold columns [start, stop) of I."""
    count, hidden, intermediate = down.shape
    cuts = [i for i in range(start + 1, stop) if i % BLOCK_SIDE == 0 or (intermediate + i) % BLOCK_SIDE == 0]
    pieces = list(pairwise([start, *cuts, stop]))
    width = len(pieces) * BLOCK_SIDE

    gate_up_data = gate_up.data.new_zeros((count, 2 * width, hidden))
    down_data = down.data.new_zeros((count, hidden, width))
    for index, (first, last) in enumerate(pieces):
        # A piece keeps its place within its block.
        place = index * BLOCK_SIDE + first % BLOCK_SIDE
        end = place + last - first
        gate_up_data[:, place:end] = gate_up.data[:, first:last]
        gate_up_data[:, width + place : width + end] = gate_up.data[
            :, intermediate + first : intermediate + last
        ]
        down_data[:, :, place:end] = down.data[:, :, first:last]

    gate_blocks = [first // BLOCK_SIDE for first, _ in pieces]
    up_blocks = [(intermediate + first) // BLOCK_SIDE for first, _ in pieces]
    gate_up_scale = torch.stack([gate_up.scale[:, block] for block in gate_blocks + up_blocks], dim=1)
    down_scale = torch.stack([down.scale[:, :, block] for block in gate_blocks], dim=2)
    return QTensor(gate_up_data, gate_up_scale, PER_BLOCK), QTensor(down_data, down_scale, PER_BLOCK)
