"""DeepGEMM's GEMMs, and the layer from its contiguous one, which is all of it that it has on Hopper."""

import importlib
from collections.abc import Callable

import torch

import narrowgauge as ng
from narrowgauge.bench.check import swiglu
from narrowgauge.bench.peers.base import Peer
from narrowgauge.bench.peers.layouts import aligned_rows, column_major
from narrowgauge.bench.suites.dense import DenseCall
from narrowgauge.bench.suites.grouped import GroupedCall
from narrowgauge.bench.suites.moe import MoeCall
from narrowgauge.bench.workload import Step

_GROUP_ALIGNMENT = 128


def _gemm_step(gemm: Callable[..., object], a: ng.QTensor, b: ng.QTensor, *rest: object) -> Step:
    rows = (a.data, column_major(a.scale))

    def step() -> torch.Tensor:
        out = a.data.new_empty((*a.shape[:-1], b.shape[-2]), dtype=torch.bfloat16)
        gemm(rows, (b.data, b.scale), out, *rest, compiled_dims="nk")
        return out

    return step


class DeepGemm(Peer):
    """DeepGEMM on the checkpoint's own weights and scales."""

    descriptions = {
        "moe": "DeepGEMM's contiguous grouped GEMMs and ng.quantize; gather, activation and sum in unfused "
        "torch ops; the sort is not timed",
        "dense": "fp8_gemm_nt, compiled for each N and K, with the scales already in its layout",
        "masked": "m_grouped_fp8_gemm_nt_masked, with the scales already in its layout",
    }
    schemes = ("block",)

    def __init__(self) -> None:
        self._library = importlib.import_module("deep_gemm")

    def _dense(self, call: DenseCall) -> Step:
        assert isinstance(call.a, ng.QTensor)
        return _gemm_step(self._library.fp8_gemm_nt, call.a, call.b)

    def _grouped(self, call: GroupedCall) -> Step:
        assert isinstance(call.a, ng.QTensor)
        library = self._library  # vLLM's copy has only the first name, and SGLang's may have only the second
        masked = (
            getattr(library, "m_grouped_fp8_gemm_nt_masked", None) or library.fp8_m_grouped_gemm_nt_masked
        )
        return _gemm_step(masked, call.a, call.b, call.bounds, call.expected_rows)

    def _moe(self, call: MoeCall) -> Step:
        grouped_gemm = self._library.m_grouped_fp8_gemm_nt_contiguous
        places, row_experts = aligned_rows(call.ids, len(call.experts.down.data), _GROUP_ALIGNMENT)
        rows = len(row_experts)
        row_weights = call.x.new_zeros(rows, 1)
        row_weights[places, 0] = call.weights.to(call.x.dtype)

        def spread(per_token: torch.Tensor) -> torch.Tensor:
            padded = per_token.new_empty(rows, per_token.shape[1])
            padded[places] = per_token[:, None]
            return padded

        def gemm(data: torch.Tensor, scale: torch.Tensor, weights: ng.QTensor) -> torch.Tensor:
            out = call.x.new_empty(rows, weights.data.shape[1])
            grouped_gemm((data, scale), (weights.data, weights.scale), out, row_experts)
            return out

        def step() -> torch.Tensor:
            x = ng.quantize(call.x, ng.PER_GROUP)
            data = spread(x.data.view(torch.int64)).view(x.data.dtype)  # eight elements to a copy
            gate_up = gemm(data, spread(x.scale), call.experts.gate_up)
            hidden = ng.quantize(swiglu(gate_up) * row_weights, ng.PER_GROUP)
            outputs = gemm(hidden.data, hidden.scale, call.experts.down)
            return outputs.index_select(0, places.flatten()).view(*places.shape, -1).sum(1)

        return step
