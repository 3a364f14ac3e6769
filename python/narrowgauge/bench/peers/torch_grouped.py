"""The layer from torch's grouped products. On Hopper these take no block scales, so weights are converted."""

from abc import abstractmethod

import torch

import narrowgauge as ng
from narrowgauge.bench.check import dequantize_expert, swiglu
from narrowgauge.bench.peers.base import Peer
from narrowgauge.bench.timing import Step
from narrowgauge.bench.workload import E4M3_MAX, Call

# A matrix as the product takes it: its values, then its scales if it has any.
Operand = tuple[torch.Tensor, ...]


class _TorchGrouped(Peer):
    def __init__(self) -> None:
        # By the identity of weights that outlive the peer.
        self._converted: dict[int, Operand] = {}

    @abstractmethod
    def _operand(self, rows: torch.Tensor) -> Operand:
        """A matrix in the product's format."""

    @abstractmethod
    def _product(self, rows: Operand, weights: Operand, ends: torch.Tensor) -> torch.Tensor:
        """Each expert's rows, which stop at its entry in `ends`, times its weights."""

    def _convert(self, weights: ng.QTensor) -> Operand:
        if id(weights) not in self._converted:
            experts = [self._operand(dequantize_expert(weights, e)) for e in range(len(weights.data))]
            self._converted[id(weights)] = tuple(torch.stack(part) for part in zip(*experts, strict=True))
        return self._converted[id(weights)]

    def prepare(self, call: Call) -> Step:
        gate_up, down = self._convert(call.experts.gate_up), self._convert(call.experts.down)
        tokens, top_k = call.ids.shape
        expert_numbers = torch.arange(len(down[0]), dtype=call.ids.dtype, device=call.ids.device)
        positions = torch.arange(tokens * top_k, device=call.ids.device)
        weights = call.weights.to(call.x.dtype).view(-1, 1)

        def step() -> torch.Tensor:
            sorted_ids, order = call.ids.flatten().sort()
            ends = torch.searchsorted(sorted_ids, expert_numbers, right=True, out_int32=True)
            sources = order // top_k
            rows = tuple(part.index_select(0, sources) for part in self._operand(call.x))
            # The router's weights go on the hidden rows, which are the narrowest.
            hidden = swiglu(self._product(rows, gate_up, ends)) * weights.index_select(0, order)
            outputs = self._product(self._operand(hidden), down, ends)
            places = torch.empty_like(order).scatter_(0, order, positions)
            return outputs.index_select(0, places).view(tokens, top_k, -1).sum(1)

        return step


class TorchBf16(_TorchGrouped):
    """torch alone, without FP8."""

    description = (
        "torch._grouped_mm on weights widened to bf16; sort, activation and sum in unfused torch ops"
    )
    needs_gpu = False

    def _operand(self, rows: torch.Tensor) -> Operand:
        return (rows.bfloat16(),)

    def _product(self, rows: Operand, weights: Operand, ends: torch.Tensor) -> torch.Tensor:
        return torch._grouped_mm(rows[0], weights[0].mT, offs=ends)


class TorchFp8(_TorchGrouped):
    """torch alone, with a scale per row."""

    description = (
        "torch._scaled_grouped_mm on weights requantised to a scale per row; "
        "sort, quantisation, activation and sum in unfused torch ops"
    )

    def _operand(self, rows: torch.Tensor) -> Operand:
        scale = rows.abs().amax(1).float().clamp_min(1e-12) / E4M3_MAX
        # As bytes, which every indexing op takes.
        return (rows / scale[:, None]).to(torch.float8_e4m3fn).view(torch.uint8), scale

    def _product(self, rows: Operand, weights: Operand, ends: torch.Tensor) -> torch.Tensor:
        a, b = rows[0].view(torch.float8_e4m3fn), weights[0].view(torch.float8_e4m3fn)
        return torch._scaled_grouped_mm(a, b.mT, rows[1], weights[1], offs=ends, out_dtype=torch.bfloat16)
