"""Checks results against plain float32 torch ops, which share no code with the kernels."""

from collections.abc import Sequence
from dataclasses import replace

import torch

import narrowgauge as ng
from narrowgauge._qtensor import tensors_of
from narrowgauge.bench.workload import Call, Output

# Rounding the activations to FP8 twice costs about 0.05. Losing one expert of eight costs about 0.35.
TOLERANCE = 0.1
WEIGHT_ONLY_TOLERANCE = 0.01  # the promise for a layer with 16-bit activations
_ROWS_PER_CALL = 8

SWIGLU_PARAMETERS = {"silu": (1.0, 0.0), "swiglu_oai": (1.702, 1.0)}  # g sigmoid(alpha g) (u + beta)


def expert_of(weights: ng.QTensor, expert: int) -> ng.QTensor:
    """A view of one expert's or group's matrix."""
    return replace(weights, **{name: part[expert] for name, part in tensors_of(weights).items()})


def dequantize_expert(weights: ng.QTensor, expert: int) -> torch.Tensor:
    """One expert's or group's matrix in float32."""
    return expert_of(weights, expert).dequantize()


def swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    """silu(gate) * up, of the two halves of each row."""
    gate, up = gate_up.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def expert_output(experts: ng.Experts, expert: int, x: torch.Tensor) -> torch.Tensor:
    """Of float32 rows, for the settings that a Gating has."""

    def linear(rows: torch.Tensor, weights: ng.QTensor, bias: torch.Tensor | None) -> torch.Tensor:
        return rows @ dequantize_expert(weights, expert).T + (0 if bias is None else bias[expert])

    gate_up = linear(x, experts.gate_up, experts.biases[0])
    gate, up = (gate_up[:, 0::2], gate_up[:, 1::2]) if experts.interleaved else gate_up.chunk(2, dim=-1)
    if experts.limit is not None:
        gate, up = gate.clamp(max=experts.limit), up.clamp(-experts.limit, experts.limit)
    alpha, beta = SWIGLU_PARAMETERS[experts.activation]
    return linear(gate * (alpha * gate).sigmoid() * (up + beta), experts.down, experts.biases[1])


def layer_output(
    experts: ng.Experts, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor
) -> torch.Tensor:
    """Of float32 rows. An id of -1 adds nothing."""
    out = torch.zeros_like(x)
    for expert in ids[ids >= 0].unique().tolist():
        out += (weights * (ids == expert)).sum(1, keepdim=True) * expert_output(experts, expert, x)
    return out


def spread_rows(count: int) -> list[int]:
    """A few of `count` rows, evenly spaced from the first to the last."""
    return sorted({step * (count - 1) // (_ROWS_PER_CALL - 1) for step in range(_ROWS_PER_CALL)})


def spread_live_rows(counts: Sequence[int]) -> tuple[list[int], list[int]]:
    """The same among the live rows of several groups: each one's group, and its row there."""
    live = [(group, row) for group, count in enumerate(counts) for row in range(count)]
    picked = [live[number] for number in spread_rows(len(live))]
    return [group for group, _ in picked], [row for _, row in picked]


def float_rows(tensor: Output, rows: tuple[list[int], ...]) -> torch.Tensor:
    """The rows that an index picks, in float32."""
    return (tensor.dequantize() if isinstance(tensor, ng.QTensor) else tensor)[rows].float()


class Reference:
    """The right answer for some rows of the first and the last call."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._rows = calls[0].rows(), calls[-1].rows()
        self._expected = torch.cat([calls[0].expected(), calls[-1].expected()])

    def worst_error(self, outputs: Sequence[Output]) -> float:
        """The largest relative L2 error of a sampled row; NaN if any row has a NaN."""
        actual = torch.cat([float_rows(outputs[0], self._rows[0]), float_rows(outputs[-1], self._rows[1])])
        return float(((actual - self._expected).norm(dim=1) / self._expected.norm(dim=1)).max())
