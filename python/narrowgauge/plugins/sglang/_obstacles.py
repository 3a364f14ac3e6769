"""The settings of an MoE layer that keep it with SGLang."""

from typing import Any

from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import (
    MoeRunnerBackend,
    get_moe_a2a_backend,
    get_moe_runner_backend,
    is_sbo_enabled,
)
from sglang.srt.runtime_context import get_lora

from narrowgauge import PER_BLOCK
from narrowgauge._bounds import HALF_DTYPES
from narrowgauge.plugins._layers import GROUP_KINDS, MXFP4, routing_obstacle
from narrowgauge.plugins._policy import first
from narrowgauge.plugins._settings import unknown_setting
from narrowgauge.plugins.sglang import _known
from narrowgauge.plugins.sglang._activations import plain_obstacle, shaped_obstacle
from narrowgauge.plugins.sglang._state import quant_config

_RUNNERS = ("auto", "triton", "deep_gemm", "cutlass")


def _is_wrapped(method: Any, layer: Any) -> bool:
    """compressed-tensors' schemes stay on the layer, also where another method has wrapped theirs."""
    if method is getattr(layer, "scheme", None):
        return type(layer.quant_method).__name__ != "CompressedTensorsFusedMoEMethod"
    return method is not layer.quant_method


def settings_obstacle(method: Any, layer: Any, kind: str, other_runner: str | None = None) -> str | None:
    """What can be told before the layer has weights. `other_runner` may be replaced too."""
    config, runner, dispatcher = layer.moe_runner_config, get_moe_runner_backend(), get_moe_a2a_backend()
    in_groups = kind in GROUP_KINDS
    block = None if in_groups else getattr(method, "weight_block_size", None)
    dispatchers = ("none",) if in_groups else ("none", "deepep")
    on_deep_gemm = runner.is_deep_gemm() or config.runner_backend == MoeRunnerBackend.DEEP_GEMM
    reason = first(
        (block and tuple(block) != PER_BLOCK, f"their scales cover blocks of {block}"),
        (layer.params_dtype not in HALF_DTYPES, f"their dtype is {layer.params_dtype}"),
        (layer.with_bias and kind != MXFP4, "their experts have biases"),
        (config.apply_router_weight_on_input, "they apply the router's weights to the input"),
        (config.no_combine, "they do not sum their experts"),
        (config.use_tp_all_gather_activation, "they gather their hidden activations"),
        (_is_wrapped(method, layer), "their experts are offloaded"),
        (get_lora().enable_lora, "LoRA is enabled"),
        (runner.value not in (*_RUNNERS, other_runner), f"--moe-runner-backend is {runner.value}"),
        (dispatcher.value not in dispatchers, f"--moe-a2a-backend is {dispatcher.value}"),
        (
            dispatcher.is_deepep() and deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0,
            "DeepEP packs their tokens' scales",
        ),
        (
            dispatcher.is_deepep() and is_sbo_enabled() and on_deep_gemm,
            "single-batch overlap needs signals from their down projection",
        ),
    )
    return (
        reason
        or (shaped_obstacle if in_groups else plain_obstacle)(config)
        or routing_obstacle(layer.num_local_experts, config.top_k or 1)
        or unknown_setting(config, _known.RUNNER_CONFIG)
        or unknown_setting(layer, _known.MOE_LAYER, FusedMoE)
        or unknown_setting(quant_config(method, layer), _known.QUANT_CONFIG)
    )
