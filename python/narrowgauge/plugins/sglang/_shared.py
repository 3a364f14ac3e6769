"""A block's shared expert, as an Experts of one. SGLang keeps it as an MLP, or as the last of the routed experts."""

from typing import Any

from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.linear import MergedColumnParallelLinear, RowParallelLinear

from narrowgauge import PER_BLOCK, Experts, QTensor
from narrowgauge.plugins._layers import BLOCK_FP8, unlike_routed
from narrowgauge.plugins._policy import first
from narrowgauge.plugins._settings import unknown_setting
from narrowgauge.plugins.sglang import _known
from narrowgauge.plugins.sglang._experts import as_experts
from narrowgauge.plugins.sglang._linear import block_scale, has_pow2_inputs
from narrowgauge.plugins.sglang._state import KIND


def _is_ours(layer: Any, kind: type) -> bool:
    """Only then are its weights as they were loaded."""
    is_taken = type(layer) is kind and getattr(layer, KIND, None) == BLOCK_FP8
    return is_taken and layer.bias is None and not has_pow2_inputs(layer.quant_method, layer)


def shared_obstacle(layer: Any, mlp: Any, mlp_class: Any) -> str | None:
    """`layer` has the routed experts. An `mlp_class` computes down(silu(gate) * up)."""
    if mlp is None:
        return first((layer.num_fused_shared_experts > 1, "they have several shared experts"))
    if type(mlp) is not mlp_class or type(mlp.act_fn) is not SiluAndMul:
        return f"their shared expert is a {type(mlp).__name__}"
    down = mlp.down_proj
    if not (_is_ours(mlp.gate_up_proj, MergedColumnParallelLinear) and _is_ours(down, RowParallelLinear)):
        return "their shared expert's projections are not plain block FP8 layers that narrowgauge runs"
    reason = first(
        (
            unlike_routed(down.weight, as_experts(layer)),
            "their shared expert differs from the routed ones in size, format or activation",
        ),
        (down.reduce_results, "their shared expert reduces its own result"),
    )
    return reason or unknown_setting(mlp, _known.SHARED_EXPERT)


def routed_and_shared(layer: Any, mlp: Any) -> tuple[Experts, Experts | None]:
    if layer.num_fused_shared_experts:
        return as_experts(layer, slice(-1)), as_experts(layer, slice(-1, None))
    if mlp is None:
        return as_experts(layer), None
    gate_up, down = (
        QTensor(part.weight[None], block_scale(part)[None], PER_BLOCK)
        for part in (mlp.gate_up_proj, mlp.down_proj)
    )
    return as_experts(layer), Experts(gate_up, down)
