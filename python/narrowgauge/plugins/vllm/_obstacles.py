"""The settings of an MoE layer that keep it with vLLM."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from narrowgauge._bounds import HALF_DTYPES
from narrowgauge.plugins._layers import GROUP_KINDS, MXFP4, routing_obstacle, width_obstacle
from narrowgauge.plugins._policy import first
from narrowgauge.plugins._settings import unknown_setting
from narrowgauge.plugins.vllm import _known
from narrowgauge.plugins.vllm._activations import plain_obstacle, shaped_obstacle
from narrowgauge.plugins.vllm._state import format_obstacle, layer_being_built

_GATHER = ("allgather_reducescatter",)
_ALL_TO_ALLS = (*_GATHER, "deepep_high_throughput", "deepep_low_latency")


def layer_obstacle(config: Any, kind: str, padded_width: int | None = None) -> str | None:
    """`config` is a FusedMoEConfig. `padded_width` stands for its slice of I."""
    parallel, in_groups = config.moe_parallel_config, kind in GROUP_KINDS
    is_sent = parallel.use_all2all_kernels or parallel.use_passthrough_all2all
    dtypes = (torch.bfloat16,) if config.activation_format.is_batched else HALF_DTYPES
    reason = first(
        (config.moe_backend != "auto", f"--moe-backend is {config.moe_backend}"),
        (config.in_dtype not in dtypes, f"their dtype is {config.in_dtype}"),
        (config.has_bias and kind != MXFP4, "their experts have biases"),
        (config.is_lora_enabled, "LoRA is enabled"),
        (
            is_sent and parallel.all2all_backend not in (_GATHER if in_groups else _ALL_TO_ALLS),
            f"--all2all-backend is {parallel.all2all_backend}",
        ),
    )
    return (
        reason
        or (shaped_obstacle if in_groups else plain_obstacle)(config)
        or format_obstacle()
        or width_obstacle(kind, H=config.hidden_dim, I=padded_width or config.intermediate_size_per_partition)
        or routing_obstacle(config.num_local_experts, config.experts_per_token)
        or unknown_setting(layer_being_built.get(), _known.MOE_LAYER, RoutedExperts)
        or unknown_setting(config, _known.MOE_CONFIG)
        or unknown_setting(parallel, _known.PARALLEL_CONFIG)
    )
