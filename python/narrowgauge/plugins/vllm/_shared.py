"""A model's shared expert, as an Experts of one."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear

from narrowgauge import PER_BLOCK, Experts, QTensor
from narrowgauge.plugins._layers import has_forward_hooks, unlike_routed
from narrowgauge.plugins._policy import first
from narrowgauge.plugins._settings import unknown_setting
from narrowgauge.plugins.vllm import _known
from narrowgauge.plugins.vllm._linear_kernels import NarrowgaugeBlockKernel
from narrowgauge.plugins.vllm._routing import is_plain_product

# Their forward passes are down(silu(gate) * up), times the sigmoid of `expert_gate` where there is one.
_CLASSES = ("deepseek_v2.DeepseekV2MLP", "glm4_moe.Glm4MoeMLP", "qwen3_moe.Qwen3MoeMLP")
_MODELS = "vllm.model_executor.models."


def _kernel(layer: Any) -> Any:
    return getattr(getattr(layer, "scheme", layer.quant_method), "fp8_linear", None)


def _is_ours(layer: Any, kind: type) -> bool:
    """Only then are its weights as they were loaded."""
    kernel = _kernel(layer) if type(layer) is kind else None
    return (
        isinstance(kernel, NarrowgaugeBlockKernel) and not kernel.quant_fp8.use_ue8m0 and layer.bias is None
    )


def shared_obstacle(mlp: Any, routed: Experts) -> str | None:
    name = f"{type(mlp).__module__}.{type(mlp).__name__}".removeprefix(_MODELS)
    if name not in _CLASSES or type(mlp.act_fn) is not SiluAndMul:
        return f"they are {type(mlp).__name__}s"
    gate = getattr(mlp, "expert_gate", None)
    are_ours = _is_ours(mlp.gate_up_proj, MergedColumnParallelLinear) and _is_ours(
        mlp.down_proj, RowParallelLinear
    )
    if not are_ours:
        return "their projections are not plain block FP8 layers that narrowgauge runs"
    reason = first(
        (
            unlike_routed(mlp.down_proj.weight, routed),
            "they differ from the routed experts in size, format or activation",
        ),
        (has_forward_hooks(mlp), "they have forward hooks"),
        (mlp.down_proj.reduce_results and mlp.down_proj.tp_size > 1, "they reduce their own result"),
        (
            gate is not None and not (is_plain_product(gate) and gate.bias is None),
            "their gate is no plain product",
        ),
    )
    return reason or unknown_setting(mlp, _known.SHARED_EXPERT)


def _weight(layer: Any) -> QTensor:
    parameters = _kernel(layer)._get_layer_params(layer)
    return QTensor(parameters.weight[None], parameters.block_scale[None], PER_BLOCK)


def as_shared(mlp: Any) -> tuple[Experts, Tensor | None]:
    """With the weight of its gate."""
    gate = getattr(mlp, "expert_gate", None)
    return Experts(_weight(mlp.gate_up_proj), _weight(mlp.down_proj)), None if gate is None else gate.weight
