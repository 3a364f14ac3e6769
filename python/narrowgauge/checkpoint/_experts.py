"""Finding the tensors of an MoE layer, which are matrices of each expert or stacks."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain

from narrowgauge.checkpoint._files import Tensors
from narrowgauge.checkpoint._gate import Gate
from narrowgauge.checkpoint._matrix import (
    MIXTRAL_NAMES,
    Matrix,
    find_matrix,
    is_quantised,
    require_alike,
    require_shape,
    with_one_scale_dtype,
)
from narrowgauge.checkpoint._scheme import Format
from narrowgauge.checkpoint._stacks import find_stacks, stack_names


@dataclass(frozen=True)
class StoredExperts:
    """The matrices that take tokens (gate and up of each expert in turn), and those that take hidden rows."""

    count: int
    gate_up: list[Matrix]
    down: list[Matrix]
    gated: bool

    @property
    def is_stacked(self) -> bool:
        return len(self.down[0].shape) == 3


def find_experts(
    tensors: Tensors, format: Format, gate: Gate, module: str, count: int, counted_by: str, held: list[str]
) -> StoredExperts:
    """`count` is how many experts have modules of their own, if any has, and `counted_by` is what says so.

    `held` is every module that the checkpoint has for these experts.
    """
    stacks = stack_names(tensors, module)
    members = (
        []
        if stacks and all(s in tensors for s in stacks)
        else _members(tensors, gate, module, count, counted_by, stacks)
    )
    used = {module, *(stack.rpartition(".")[0] for stack in stacks), *chain.from_iterable(members)}
    for other in held:
        # W4AFP8 keeps its input scales under Mixtral's names.
        if other not in used and (leaves := tensors.leaves[other] - {"input_scale"}):
            cause = "cannot be applied: narrowgauge's experts have no such tensor"
            raise tensors.error(f"{other}.{min(leaves)}", cause)
    if stacks:
        *gate_up, last = find_stacks(tensors, format, gate, stacks, members)
        return StoredExperts(last.shape[0], gate_up, [last], gate.gated)
    return find_members(tensors, format, gate, members)


def find_members(tensors: Tensors, format: Format, gate: Gate, members: list[list[str]]) -> StoredExperts:
    """`members` are the modules of each expert, down last."""
    found = with_one_scale_dtype([find_matrix(tensors, format, m) for m in chain.from_iterable(members)])
    each = len(members[0])
    gate_up, down = [m for place, m in enumerate(found, 1) if place % each], found[each - 1 :: each]
    require_alike(tensors, gate_up + down)
    hidden, intermediate = down[0].shape
    rows = (1 + gate.gated) * intermediate // (each - 1)  # gate and up may be one module
    for matrices, shape in ((gate_up, (rows, hidden)), (down, (hidden, intermediate))):
        for matrix in matrices:
            require_shape(tensors, matrix, shape, down[0])
    return StoredExperts(len(down), gate_up, down, gate.gated)


def _members(
    tensors: Tensors, gate: Gate, module: str, count: int, counted_by: str, stacks: list[str]
) -> list[list[str]]:
    # W4AFP8 gives Mixtral's names to its input scales alone.
    is_mixtral = is_quantised(tensors, f"{module}.0.w1") or f"{module}.0.w1.weight" in tensors
    roles = [*(MIXTRAL_NAMES.values() if is_mixtral else MIXTRAL_NAMES)][0 if gate.gated else 1 :]
    members = []
    for expert in range(max(count, 1)):  # which may be any number, so the first gap ends it
        members.append([f"{module}.{expert}.{role}" for role in roles])
        if not any(member in tensors.leaves for member in members[-1]):
            if stacks and not expert:
                return []
            cause = f"is missing, though {counted_by}" if expert else "is missing"
            raise tensors.error(f"{members[-1][0]}.weight", cause)
    return members
