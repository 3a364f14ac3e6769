"""MoE layers, stored as three matrices for each expert or as stacks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from narrowgauge._bounds import MAX_EXPERTS
from narrowgauge._experts import Experts
from narrowgauge._library import Device
from narrowgauge._qtensor import PER_BLOCK, QTensor
from narrowgauge.checkpoint._files import Tensors
from narrowgauge.checkpoint._formats import Format
from narrowgauge.checkpoint._matrix import (
    MIXTRAL_NAMES,
    Matrix,
    find_matrix,
    is_quantised,
    read_input_scale,
    read_weight,
    require_alike,
    require_shape,
)
from narrowgauge.checkpoint._parallel import Share, span_of
from narrowgauge.checkpoint._reshape import join_rows, pad_to_block, take, with_row_scales
from narrowgauge.checkpoint._stacks import find_stacks, read_stack, stack_names


@dataclass(frozen=True)
class StoredExperts:
    """The matrices that take tokens (gate and up of each expert in turn), and those that take hidden rows."""

    count: int
    gate_up: list[Matrix]
    down: list[Matrix]

    @property
    def is_stacked(self) -> bool:
        return len(self.down[0].shape) == 3


def find_experts(
    tensors: Tensors, format: Format, module: str, count: int, counted_by: str, held: list[str]
) -> StoredExperts:
    """`count` is how many experts have modules of their own, if any has, and `counted_by` is what says so.

    `held` is every module that the checkpoint has for these experts.
    """
    stacks = stack_names(tensors, module)
    members = (
        []
        if stacks and all(s in tensors for s in stacks)
        else _members(tensors, module, count, counted_by, stacks)
    )
    used = {module, *(stack.rpartition(".")[0] for stack in stacks), *chain.from_iterable(members)}
    for other in held:
        # W4AFP8 keeps its input scales under Mixtral's names.
        if other not in used and (leaves := tensors.leaves[other] - {"input_scale"}):
            cause = "cannot be applied: narrowgauge's experts have no such tensor"
            raise tensors.error(f"{other}.{min(leaves)}", cause)
    if stacks:
        *gate_up, last = find_stacks(tensors, format, stacks, members)
        return StoredExperts(last.shape[0], gate_up, [last])
    gate_up, down = [], []
    for expert in members:
        *first, last = (find_matrix(tensors, format, member) for member in expert)
        gate_up += first
        down.append(last)
    require_alike(tensors, gate_up + down)
    hidden, intermediate = down[0].shape
    for matrices, shape in ((gate_up, (intermediate, hidden)), (down, (hidden, intermediate))):
        for matrix in matrices:
            require_shape(tensors, matrix, shape, down[0])
            if matrix.bias:
                raise tensors.error(matrix.bias, "cannot be applied: narrowgauge's experts have no bias")
    return StoredExperts(len(down), gate_up, down)


def _members(
    tensors: Tensors, module: str, count: int, counted_by: str, stacks: list[str]
) -> list[list[str]]:
    # W4AFP8 gives Mixtral's names to its input scales alone.
    is_mixtral = is_quantised(tensors, f"{module}.0.w1") or f"{module}.0.w1.weight" in tensors
    roles = MIXTRAL_NAMES.values() if is_mixtral else MIXTRAL_NAMES.keys()
    members = []
    for expert in range(max(count, 1)):  # which may be any number, so the first gap ends it
        members.append([f"{module}.{expert}.{role}" for role in roles])
        if not any(member in tensors.leaves for member in members[-1]):
            if stacks and not expert:
                return []
            cause = f"is missing, though {counted_by}" if expert else "is missing"
            raise tensors.error(f"{members[-1][0]}.weight", cause)
    return members


def read_experts(
    tensors: Tensors, stored: StoredExperts, device: Device, tensor_parallel: Share, expert_parallel: Share
) -> Experts:
    local = span_of("expert_parallel", expert_parallel, stored.count, "experts")
    if len(local) > MAX_EXPERTS:
        raise tensors.error(
            stored.down[0].weight,
            f"is of a layer of {stored.count} experts, {len(local)} on this rank; a rank runs at most {MAX_EXPERTS}",
        )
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


def _read_each(tensors: Tensors, stored: StoredExperts, local: range) -> Iterator[tuple[QTensor, QTensor]]:
    down_blocks = {matrix.block for matrix in stored.down}
    for expert in local:
        matrices = (*stored.gate_up[2 * expert : 2 * expert + 2], stored.down[expert])
        gate_up, down = _joined(*(take(read_weight(tensors, matrix), None) for matrix in matrices))
        yield gate_up, with_row_scales(down) if len(down_blocks) > 1 else down


def _read_stacks(tensors: Tensors, stored: StoredExperts, local: range) -> Iterator[tuple[QTensor, QTensor]]:
    stacks = [read_stack(tensors, matrix) for matrix in (*stored.gate_up, *stored.down)]
    for expert in local:
        parts = [take(stack, slice(expert, expert + 1)) for stack in stacks]
        yield _joined(*parts) if len(parts) == 3 else (parts[0], parts[1])


def _joined(gate: QTensor, up: QTensor, down: QTensor) -> tuple[QTensor, QTensor]:
    if down.block == PER_BLOCK:
        # Up's blocks must start where a block of the joined matrix does. act(0) * 0 adds nothing.
        gate, up, down = pad_to_block(gate, -2), pad_to_block(up, -2), pad_to_block(down, -1)
    return join_rows([gate, up]), down
