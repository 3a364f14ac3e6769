"""Humming's GEMMs with FP8 or bf16 activations, and the layer from those and its fused quantiser."""

import functools
import importlib
import json
from typing import Any

import torch

import narrowgauge as ng
from narrowgauge._rows import gather_rows
from narrowgauge.bench.check import SWIGLU_PARAMETERS
from narrowgauge.bench.peers.base import Peer, Prepare
from narrowgauge.bench.peers.layouts import aligned_rows, offset_binary, padded, tile_tables
from narrowgauge.bench.suites.dense import DenseCall
from narrowgauge.bench.suites.grouped import GroupedCall
from narrowgauge.bench.suites.moe import MoeCall
from narrowgauge.bench.workload import Call, Step

Rows = tuple[torch.Tensor, torch.Tensor | None]  # FP8 values and their scales, or bf16 values

_DTYPES = {"e4m3": "float8e4m3", "int4-packed": "int4", "e2m1": "float4e2m1"}
_SCALE_DTYPES = {torch.float8_e8m0fnu: "float8e8m0", torch.float8_e4m3fn: "float8e4m3"}
# Its input_config for each kind of activations.
_INPUTS: dict[str, dict[str, object]] = {
    "row scales": {"dtype": "float8e4m3", "group_size": 0},
    "group scales": {"dtype": "float8e4m3", "group_size": ng.PER_GROUP[1]},
    "bf16": {},
}

# It leaves PDL to its caller, and gains by it only on short calls.
_MOST_PDL_TOKENS = 256
_MOST_PDL_ROWS_IN_A_GROUP = 64
_MOST_TOKENS_ONLY_WITH_PDL = 16
_FEWEST_SORTED_TOKENS = 1024  # from which a sorted copy of the tokens may pay


class _Gemm:
    """A HummingLayer, in the configuration that Humming's heuristics give for one kind of call."""

    def __init__(self, layer: Any, kind: str, rows: int, pdl: bool) -> None:
        self._layer, self._rows, self._pdl = layer, rows, pdl
        self._config = config = layer.humming_config
        self._process_input = importlib.import_module("humming.forward").may_process_input
        self._m_major = config.input_scale_group_size > 0 and kind != "indexed"
        compute = {"gemm_type": kind, "use_m_major_input_scale": self._m_major}
        tuning = importlib.import_module("humming.tune").get_heuristics_config(config, rows, **compute)
        self.tile_m: int = tuning["block_shape"][0]
        self._configs = {
            "compute_config": json.dumps(compute),
            "tuning_config": json.dumps(tuning | {"use_pdl": True} if pdl else tuning),
        }

    def laid_out(self, a: torch.Tensor | ng.QTensor) -> Rows:
        """Rows as they are given. Scales are read four rows at a time."""
        if isinstance(a, torch.Tensor):
            return a.flatten(0, -2), None
        data, scale = a.data.flatten(0, -2), a.scale.flatten(0, -2)
        return data, padded(scale.T, 1) if self._m_major else padded(scale, 0)[: len(data)]

    def quantize(self, x: torch.Tensor, **extras: object) -> Rows:
        data, group_scales, token_scales = self._process_input(
            self._config, x, m_major_scale=self._m_major, use_pdl=self._pdl, **extras
        )
        return data, token_scales if group_scales is None else group_scales

    def __call__(self, a: Rows, **extras: object) -> torch.Tensor:
        out: torch.Tensor = self._layer(
            a[0], input_scale=a[1], valid_shape_m=self._rows, **self._configs, **extras
        )
        return out


class Humming(Peer):
    """Humming on its own repacked copy of the weights."""

    descriptions = {
        "moe": "the fastest of its indexed and contiguous GEMMs and of its ways to scale rows, with its fused quantiser and activation, "
        "and our sum over top-k; the sort is not timed",
        "dense": "HummingLayer, with the scales already in its layout",
        "masked": "HummingLayer's masked GEMM, with the scales already in its layout",
    }
    schemes = ("block",)
    other_formats = {
        "int4": ("block", "row", "bf16"),
        "int4-g32": ("row", "bf16"),
        "mxfp4": ("block", "row", "bf16"),
        "mxfp8": ("row",),
        "nvfp4": ("bf16",),
    }

    def __init__(self) -> None:
        self._layer_type = importlib.import_module("humming.layer").HummingLayer
        # By the identity of weights that outlive the peer.
        self._layers: dict[tuple[int, str, bool], Any] = {}

    def _layer(self, weights: ng.QTensor, inputs: str, bias: torch.Tensor | None = None) -> Any:
        key = id(weights), inputs, bias is None
        if key not in self._layers:
            *experts, n, k = weights.shape
            codes = weights.data.view(torch.uint8)
            stored: dict[str, object] = {"dtype": _DTYPES[weights.format], "group_size": weights.block[1]}
            if weights.block[0] > 1:
                stored["group_size_n"] = weights.block[0]
            if weights.scale.dtype in _SCALE_DTYPES:
                stored["scale_dtype"] = _SCALE_DTYPES[weights.scale.dtype]
            if weights.global_scale is not None:
                stored["scale_2_type"] = "tensor"
            if stored["dtype"] == "int4":
                codes = offset_binary(codes)
            with weights.data.device:  # it allocates on the default one
                layer = self._layer_type(
                    shape_n=n,
                    shape_k=k,
                    weight_config=stored,
                    input_config=dict(_INPUTS[inputs]) or None,  # a copy, because it writes to it
                    pad_n_to_multiple=256,
                    pad_k_to_multiple=128,
                    num_experts=experts[0] if experts else None,
                    has_bias=bias is not None,
                    torch_dtype=torch.bfloat16,
                )
                layer.weight.data.copy_(codes.view(torch.int32))
                layer.weight_scale.data.view(torch.uint8).copy_(weights.scale.view(torch.uint8))
                if weights.global_scale is not None:
                    layer.weight_scale_2.data.copy_(weights.global_scale.flatten())
                if bias is not None:
                    layer.bias.data.copy_(bias)
                layer.transform()
            self._layers[key] = layer
        return self._layers[key]

    def _dense(self, call: DenseCall) -> Step:
        a = call.a
        m, n = a.shape[0], call.b.shape[0]
        gemm = _Gemm(self._layer(call.b, _inputs_of(a)), "dense", m, m <= _MOST_PDL_TOKENS)
        rows = gemm.laid_out(a)
        return lambda: gemm(rows, outputs=a.data.new_empty((m, n), dtype=torch.bfloat16))

    def _grouped(self, call: GroupedCall) -> Step:
        a, (groups, n, _) = call.a, call.b.shape
        pdl = call.expected_rows <= _MOST_PDL_ROWS_IN_A_GROUP
        gemm = _Gemm(self._layer(call.b, _inputs_of(a)), "grouped_masked", groups * call.expected_rows, pdl)
        rows = gemm.laid_out(a)

        def step() -> torch.Tensor:
            out = a.data.new_empty((*a.shape[:2], n), dtype=torch.bfloat16)
            gemm(rows, outputs=out.view(-1, n), expert_layout=call.bounds)
            return out

        return step

    def configurations(self, call: Call) -> dict[str, Prepare]:
        if not isinstance(call, MoeCall):
            return super().configurations(call)
        tokens = len(call.x)
        kinds = {}
        if tokens <= _MOST_PDL_TOKENS:
            kinds["indexed, PDL"] = "indexed", True
        if tokens > _MOST_TOKENS_ONLY_WITH_PDL:
            kinds["indexed"] = "indexed", False
        if tokens >= _FEWEST_SORTED_TOKENS:
            kinds["contiguous"] = "grouped_contiguous", False
        return {
            f"{name}, {inputs}": functools.partial(self._moe_layer, kind, pdl, inputs)
            for inputs in _ways_to_scale(call.experts)
            for name, (kind, pdl) in kinds.items()
        }

    def _moe_layer(self, kind: str, pdl: bool, inputs: str, call: MoeCall) -> Step:
        ids, experts = call.ids, len(call.experts.down.data)
        gate_up, down = (
            _Gemm(self._layer(weights, inputs, bias), kind, ids.numel(), pdl)
            for weights, bias in zip(
                (call.experts.gate_up, call.experts.down), call.experts.biases, strict=True
            )
        )
        activation = _activation(call.experts)
        scatter: dict[str, object] = {}
        if kind == "indexed":  # both GEMMs write a row for each entry of `ids`, in its order
            places = torch.arange(ids.numel(), dtype=torch.int32, device=ids.device).view_as(ids)
            first, second = _indexes(ids, experts, gate_up, ids.shape[1]), _indexes(ids, experts, down, 1)
        else:
            places = aligned_rows(ids, experts, 1)[0].int()
            ends = torch.bincount(ids.flatten(), minlength=experts).cumsum(0)
            first = second = {"expert_layout": torch.nn.functional.pad(ends, (1, 0))}
            scatter = {"layout": "scatter", "scatter_idx": places}

        def step() -> torch.Tensor:
            hidden = down.quantize(gate_up(gate_up.quantize(call.x, **scatter), **first), **activation)
            out = torch.empty_like(call.x)
            gather_rows(down(hidden, **second), places, out, weights=call.weights)
            return out

        return step


def _inputs_of(a: torch.Tensor | ng.QTensor) -> str:
    if isinstance(a, torch.Tensor):
        return "bf16"
    return "group scales" if a.block == ng.PER_GROUP else "row scales"


def _ways_to_scale(experts: ng.Experts) -> list[str]:
    """The kinds of activations that it has for a layer."""
    down = experts.down
    if not experts.quantize_inputs:
        return ["bf16"]
    if down.block == ng.PER_BLOCK:
        return ["group scales"]
    group = ng.PER_GROUP[1]
    takes_groups = down.format == "e2m1" or down.block[1] == group
    whole_groups = down.shape[1] % group == down.shape[2] % group == 0
    return ["row scales", "group scales"] if takes_groups and whole_groups else ["row scales"]


def _activation(experts: ng.Experts) -> dict[str, str]:
    """Humming compiles it from source, in which a is the gate and b is up."""
    gate, up = "a", "b"
    if experts.limit is not None:
        limit = f"{float(experts.limit)}f"
        gate, up = f"fminf(a, {limit})", f"fmaxf(fminf(b, {limit}), -{limit})"
    alpha, beta = SWIGLU_PARAMETERS[experts.activation]
    exponent = f"-{gate}" if alpha == 1 else f"-{alpha}f * {gate}"
    factor = up if beta == 0 else f"({up} + {beta}f)"
    return {
        "activation_type": "binary_interleaved" if experts.interleaved else "binary_split",
        "activation_impl": f"__fdividef({gate} * {factor}, 1.0f + __expf({exponent}))",
    }


def _indexes(ids: torch.Tensor, experts: int, gemm: _Gemm, top_k: int) -> dict[str, object]:
    """An indexed GEMM's arguments, where `top_k` entries of `ids` share a row of its input."""
    rows, tiles, used = tile_tables(ids, experts, gemm.tile_m)
    return {"sorted_ids": rows, "expert_ids": tiles, "num_tokens_padded": used, "top_k": top_k}
