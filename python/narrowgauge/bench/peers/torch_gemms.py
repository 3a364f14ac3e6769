"""torch's GEMMs. On Hopper the grouped ones take no block scales, so their weights are converted."""

import functools
from abc import ABC, abstractmethod

import torch

import narrowgauge as ng
from narrowgauge.bench.check import dequantize_expert, swiglu
from narrowgauge.bench.operands import E4M3_MAX
from narrowgauge.bench.peers.base import Peer
from narrowgauge.bench.peers.layouts import column_major, padded
from narrowgauge.bench.suites.dense import DenseCall
from narrowgauge.bench.suites.grouped import GroupedCall
from narrowgauge.bench.suites.moe import MoeCall
from narrowgauge.bench.workload import Step

# A matrix as the GEMM takes it: its values, then its scales if it has any.
Operand = tuple[torch.Tensor, ...]


class _Torch(Peer, ABC):
    def __init__(self) -> None:
        # By the identity of weights that outlive the peer.
        self._converted: dict[int, Operand] = {}

    @abstractmethod
    def _operand(self, rows: torch.Tensor) -> Operand:
        """A matrix in the GEMM's format."""

    def _convert(self, weights: ng.QTensor) -> Operand:
        if id(weights) not in self._converted:
            if len(weights.shape) == 2:
                converted = self._operand(weights.dequantize())
            else:
                experts = [self._operand(dequantize_expert(weights, e)) for e in range(len(weights.data))]
                converted = tuple(torch.stack(part) for part in zip(*experts, strict=True))
            self._converted[id(weights)] = converted
        return self._converted[id(weights)]


class _TorchGrouped(_Torch):
    @abstractmethod
    def _gemm(self, rows: Operand, weights: Operand, ends: torch.Tensor) -> torch.Tensor:
        """Each expert's rows, which stop at its entry in `ends`, times its weights."""

    def _grouped(self, call: GroupedCall) -> Step:
        assert isinstance(call.a, ng.QTensor)
        rows = self._operand(call.a.dequantize())
        return functools.partial(self._gemm, rows, self._convert(call.b), call.bounds[1:].clone())

    def _moe(self, call: MoeCall) -> Step:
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
            hidden = swiglu(self._gemm(rows, gate_up, ends)) * weights.index_select(0, order)
            outputs = self._gemm(self._operand(hidden), down, ends)
            places = torch.empty_like(order).scatter_(0, order, positions)
            return outputs.index_select(0, places).view(tokens, top_k, -1).sum(1)

        return step


class TorchBf16(_TorchGrouped):
    """torch alone, without FP8."""

    descriptions = {
        "moe": "torch._grouped_mm on weights widened to bf16; sort, activation and sum in unfused torch ops",
        "dense": "F.linear on operands widened to bf16",
        "linear": "F.linear on weights widened to bf16",
        "grouped": "torch._grouped_mm on operands widened to bf16",
    }
    schemes = ("block", "row", "tensor")
    needs_gpu = False

    def _operand(self, rows: torch.Tensor) -> Operand:
        return (rows.bfloat16(),)

    def _gemm(self, rows: Operand, weights: Operand, ends: torch.Tensor) -> torch.Tensor:
        return torch._grouped_mm(rows[0], weights[0].mT, offs=ends)

    def _dense(self, call: DenseCall) -> Step:
        a = call.a.dequantize(torch.bfloat16) if isinstance(call.a, ng.QTensor) else call.a
        return functools.partial(torch.nn.functional.linear, a, *self._convert(call.b))


class TorchFp8(_TorchGrouped):
    """torch alone, with FP8."""

    descriptions = {
        "moe": "torch._scaled_grouped_mm on weights requantised to a scale per row; "
        "sort, quantisation, activation and sum in unfused torch ops",
        "dense": "torch._scaled_mm in the table's scheme; with block scales, M is padded to a multiple of 4",
        "grouped": "torch._scaled_grouped_mm on operands requantised to a scale per row",
    }

    def _operand(self, rows: torch.Tensor) -> Operand:
        scale = rows.abs().amax(1).float().clamp_min(1e-12) / E4M3_MAX
        # As bytes, which every indexing op takes.
        return (rows / scale[:, None]).to(torch.float8_e4m3fn).view(torch.uint8), scale

    def _gemm(self, rows: Operand, weights: Operand, ends: torch.Tensor) -> torch.Tensor:
        a, b = rows[0].view(torch.float8_e4m3fn), weights[0].view(torch.float8_e4m3fn)
        return torch._scaled_grouped_mm(a, b.mT, rows[1], weights[1], offs=ends, out_dtype=torch.bfloat16)

    def _dense(self, call: DenseCall) -> Step:
        a, b = call.a, call.b
        assert isinstance(a, ng.QTensor)
        if b.block != ng.PER_BLOCK:
            return _scaled_mm((a.data, a.scale), (b.data, b.scale), call.scheme.fast_accumulate)
        rows = (padded(a.data.view(torch.uint8), 0).view(a.data.dtype), column_major(padded(a.scale, 0)))
        gemm = _scaled_mm(rows, (b.data, padded(b.scale, 1)[:, : b.scale.shape[1]]), False)
        return lambda: gemm()[: len(a.data)]


class TorchPerTensor(_Torch):
    """The time to beat with a scale per row, since torch is faster without them."""

    descriptions = {"dense": "torch._scaled_mm on operands requantised to one scale each"}
    schemes = ("row", "row-fast")

    def _operand(self, rows: torch.Tensor) -> Operand:
        scale = rows.abs().amax() / E4M3_MAX
        return (rows / scale).to(torch.float8_e4m3fn), scale.view(1, 1)

    def _dense(self, call: DenseCall) -> Step:
        assert isinstance(call.a, ng.QTensor)
        return _scaled_mm(
            self._operand(call.a.dequantize()), self._convert(call.b), call.scheme.fast_accumulate
        )


def _scaled_mm(a: Operand, b: Operand, fast_accumulate: bool) -> functools.partial[torch.Tensor]:
    return functools.partial(
        torch._scaled_mm, a[0], b[0].T, a[1], b[1].T, out_dtype=torch.bfloat16, use_fast_accum=fast_accumulate
    )
