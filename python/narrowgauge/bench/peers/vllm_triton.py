"""vLLM's Triton layer."""

import functools
import importlib
import inspect

from narrowgauge.bench.models import SCALE_BLOCK
from narrowgauge.bench.peers.base import Peer
from narrowgauge.bench.suites.moe import MoeCall
from narrowgauge.bench.workload import Step

_PACKAGE = "vllm.model_executor.layers.fused_moe"


class VllmTriton(Peer):
    """vLLM on the checkpoint's own weights and scales."""

    descriptions = {"moe": "vLLM's Triton fused_experts with the configuration that it picks, sort included"}
    schemes = ("block",)

    def __init__(self) -> None:
        self._fused_experts = importlib.import_module(f"{_PACKAGE}.fused_moe").fused_experts

    def _moe(self, call: MoeCall) -> Step:
        gate_up, down = call.experts.gate_up, call.experts.down
        scales = {"w1_scale": gate_up.scale, "w2_scale": down.scale, "block_shape": [SCALE_BLOCK] * 2}
        layer = functools.partial(
            self._fused_experts, call.x, gate_up.data, down.data, call.weights, call.ids
        )
        if "quant_config" not in inspect.signature(self._fused_experts).parameters:  # up to vLLM 0.10
            return functools.partial(layer, use_fp8_w8a8=True, **scales)
        config = importlib.import_module(f"{_PACKAGE}.config").fp8_w8a8_moe_quant_config(**scales)
        return functools.partial(layer, quant_config=config)
