"""The MXFP4 layer of Triton's own kernel library, with bf16 activations."""

import functools
import importlib
import math
from typing import Any

import torch

import narrowgauge as ng
from narrowgauge.bench.check import SWIGLU_PARAMETERS
from narrowgauge.bench.peers.base import Peer, Prepare
from narrowgauge.bench.suites.moe import MoeCall
from narrowgauge.bench.workload import Call, Step

_WARPS = (4, 8)  # which the layout of the scales fixes
_MOST_SPLIT_K_TOKENS = 1
_SCALES_IN_A_TILE = 4  # along K; scales are padded to whole tiles

Stored = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]  # bytes of codes and scales; a float32 bias
Matrices = tuple[Any, torch.Tensor | None, Any]  # the weights, the bias and the PrecisionConfig


class TritonKernels(Peer):
    """Two calls of matmul_ogs, on its own swizzled copy of the weights."""

    descriptions = {
        "moe": "matmul_ogs with its fused SwiGLU and sum over top-k, the faster of 4 and 8 warps; "
        "the sort is not timed"
    }
    schemes = ()
    other_formats = {"mxfp4": ("bf16",)}

    def __init__(self) -> None:
        self._ogs, self._routing, self._swiglu, self._tensor, self._layout, self._flags = (
            importlib.import_module(f"triton_kernels.{name}")
            for name in (
                "matmul_ogs",
                "routing",
                "swiglu",
                "tensor",
                "tensor_details.layout",
                "matmul_ogs_details.opt_flags",
            )
        )
        # By the identity of weights that outlive the peer.
        self._swizzled: dict[tuple[int, int], tuple[Matrices, Matrices]] = {}

    def configurations(self, call: Call) -> dict[str, Prepare]:
        assert isinstance(call, MoeCall)
        splits: dict[str, dict[str, int]] = {"no split-K": {"split_k": 1}}
        if len(call.x) <= _MOST_SPLIT_K_TOKENS:
            splits["its own split-K"] = {}
        return {
            f"{warps} warps, {name}": functools.partial(self._layer, warps, constraints)
            for warps in _WARPS
            for name, constraints in splits.items()
        }

    def _layer(self, warps: int, constraints: dict[str, int], call: MoeCall) -> Step:
        ogs, experts, top_k = self._ogs, call.experts, call.ids.shape[1]
        (gate_up, up_bias, up_config), (down, down_bias, down_config) = self._weights(experts, warps)
        alpha, limit = SWIGLU_PARAMETERS[experts.activation][0], float(experts.limit or math.inf)
        specs = ogs.FnSpecs("swiglu", self._swiglu.swiglu_fn, ("alpha", "limit"))
        activation = ogs.FusedActivation(specs, (alpha, limit), 2)

        count, order = len(experts.down.data), call.ids.flatten().argsort(stable=True)
        pairs, places = order.int(), order.argsort().int()  # each sorted row's pair, and each pair's row
        rows = call.ids.flatten().bincount(minlength=count).int()
        weights = call.weights.flatten()[order].to(call.x.dtype)
        tiles = self._routing.compute_expt_data_torch(rows, count, len(order))
        routing = self._routing.RoutingData(weights, rows, count, top_k, tiles)
        gather, scatter = self._routing.GatherIndx(pairs, places), self._routing.ScatterIndx(places, pairs)

        def step() -> torch.Tensor:
            self._flags.reset_opt_flags_constraints()  # they are global
            self._flags.update_opt_flags_constraints(constraints)
            first = {"gather_indx": gather, "precision_config": up_config, "fused_activation": activation}
            hidden = ogs.matmul_ogs(call.x, gate_up, up_bias, routing, **first)
            out = torch.empty_like(call.x)
            second = {"scatter_indx": scatter, "precision_config": down_config, "gammas": weights}
            ogs.matmul_ogs(hidden, down, down_bias, routing, **second, y=out[None])
            return out

        return step

    def _weights(self, experts: ng.Experts, warps: int) -> tuple[Matrices, Matrices]:
        key = id(experts.down), warps
        if key not in self._swizzled:
            gate_up, down = (
                _as_stored(w, bias)
                for w, bias in zip((experts.gate_up, experts.down), experts.biases, strict=True)
            )
            with experts.down.data.device:  # it allocates on the default one
                self._swizzled[key] = (
                    self._swizzle(*_for_its_swiglu(experts, *gate_up), warps),
                    self._swizzle(*down, warps),
                )
        return self._swizzled[key]

    def _swizzle(
        self, codes: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None, warps: int
    ) -> Matrices:
        tensor, layout = self._tensor, self._layout
        kind, settings = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
        values = tensor.convert_layout(tensor.wrap_torch_tensor(codes.mT, dtype=tensor.FP4), kind, **settings)
        scale = torch.nn.functional.pad(scale, (0, -scale.shape[-1] % _SCALES_IN_A_TILE))
        kind, settings = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=warps)
        scales = tensor.convert_layout(tensor.wrap_torch_tensor(scale.mT), kind, **settings)
        return values, bias, self._ogs.PrecisionConfig(weight_scale=scales)


def _as_stored(weights: ng.QTensor, bias: torch.Tensor | None) -> Stored:
    return (
        weights.data.view(torch.uint8),
        weights.scale.view(torch.uint8),
        None if bias is None else bias.float(),
    )


def _for_its_swiglu(
    experts: ng.Experts, codes: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None
) -> Stored:
    """Its only SwiGLU is gpt-oss's, which takes alternating rows and adds 1 to up. A bias takes that off again."""
    if bias is None:
        bias = torch.zeros(codes.shape[:2], device=codes.device)
    if not experts.interleaved:
        codes, scale, bias = (
            torch.stack(part.chunk(2, dim=1), dim=2).flatten(1, 2) for part in (codes, scale, bias)
        )
    is_up = torch.arange(bias.shape[1], device=bias.device) % 2
    return codes, scale, bias + is_up * (SWIGLU_PARAMETERS[experts.activation][1] - 1)
