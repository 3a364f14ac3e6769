"""Checks timed results against a plain float32 layer that shares no code with them."""

from collections.abc import Sequence

import torch

import narrowgauge as ng
from narrowgauge.bench.models import SCALE_BLOCK
from narrowgauge.bench.workload import Call

# Rounding the activations to FP8 twice costs about 0.05. Losing one expert of eight costs about 0.35.
TOLERANCE = 0.1
_ROWS_PER_CALL = 8


def dequantize_expert(weights: ng.QTensor, expert: int) -> torch.Tensor:
    """One expert's matrix in float32."""
    rows, cols = weights.data.shape[1:]
    scale = weights.scale[expert].repeat_interleave(SCALE_BLOCK, 0).repeat_interleave(SCALE_BLOCK, 1)
    return weights.data[expert].float() * scale[:rows, :cols]


def swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    """silu(gate) * up, of the two halves of each row."""
    gate, up = gate_up.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def _float32_rows(call: Call, rows: list[int]) -> torch.Tensor:
    x, weights, ids = call.x[rows].float(), call.weights[rows], call.ids[rows]
    out = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        hidden = swiglu(x @ dequantize_expert(call.experts.gate_up, expert).T)
        weight = (weights * (ids == expert)).sum(1, keepdim=True)
        out += weight * (hidden @ dequantize_expert(call.experts.down, expert).T)
    return out


class Reference:
    """The right answer for rows spread evenly over the first and the last call."""

    def __init__(self, calls: Sequence[Call]) -> None:
        last_row = len(calls[0].x) - 1
        self._rows = sorted({step * last_row // (_ROWS_PER_CALL - 1) for step in range(_ROWS_PER_CALL)})
        self._expected = torch.cat([_float32_rows(call, self._rows) for call in (calls[0], calls[-1])])

    def worst_error(self, outputs: Sequence[torch.Tensor]) -> float:
        """The largest relative L2 error of a sampled row; NaN if any row has a NaN."""
        actual = torch.cat([out[self._rows] for out in (outputs[0], outputs[-1])]).float()
        return float(((actual - self._expected).norm(dim=1) / self._expected.norm(dim=1)).max())
