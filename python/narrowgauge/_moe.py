"""The MoE layer. An eager call's host time matters, so whatever the op can check is left to it."""

from typing import Any

import torch
from torch import Tensor

from narrowgauge._checks import require_number, require_optional_tensor, require_tensor, wrong_type
from narrowgauge._experts import ACTIVATIONS, Experts
from narrowgauge._library import ops
from narrowgauge._options import Options
from narrowgauge._qtensor import QTensor

# A flat run of an op's arguments; bindings/torch/moe.cpp has the schema.
Arguments = tuple[Any, ...]

_moe = ops.moe.default
_moe_out = ops.moe_out.default


def moe(
    x: Tensor | QTensor,
    experts: Experts,
    weights: Tensor,
    ids: Tensor,
    *,
    expert_map: Tensor | None = None,
    routed_scale: float = 1.0,
    add: Tensor | None = None,
    out: Tensor | None = None,
    options: Options | None = None,
) -> Tensor:
    """out[t] = routed_scale * sum over j of weights[t, j] * expert[ids[t, j]](x[t]) + add[t]

    Args:
        x: [T, H], bfloat16 or float16; or a QTensor, which is used as given and gives a bfloat16 result.
        experts: the layer's weights.
        weights: [T, top_k], float32, bfloat16 or float16.
        ids: [T, top_k], int32 or int64. An id that names no expert adds nothing.
        expert_map: the local id of each global id, or -1.
        routed_scale: a factor on the sum.
        add: [T, H] in the result's dtype, such as a shared expert's output.
        out: where to write the result. It may be `x` or `add`; other overlaps are refused.
        options: how the call may be computed.
    """
    return run(
        flatten(x, _flatten_experts(experts), weights, ids, expert_map, routed_scale, add, options), out
    )


def run(arguments: Arguments, out: Tensor | None) -> Tensor:
    if out is None:
        result: Tensor = _moe(*arguments)
        return result
    require_tensor("out", out)
    _moe_out(out, *arguments)
    return out


def flatten(
    x: Tensor | QTensor,
    experts: Arguments,
    weights: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    routed_scale: float,
    add: Tensor | None,
    options: Options | None,
) -> Arguments:
    if not (isinstance(weights, Tensor) and isinstance(ids, Tensor) and isinstance(routed_scale, float)):
        require_tensor("weights", weights)
        require_tensor("ids", ids)
        require_number("routed_scale", routed_scale)
    if expert_map is not None or add is not None:
        require_optional_tensor("expert_map", expert_map)
        require_optional_tensor("add", add)

    rare: Arguments
    if isinstance(x, Tensor):
        if x.dtype == torch.float8_e4m3fn:
            raise ValueError(f"x has dtype {x.dtype} but no scales; it must be wrapped in a QTensor")
        rare = () if options is None else (None, 0, 0, *_flatten_options(options))
    elif isinstance(x, QTensor):
        rare = (x.scale, *x.block) if options is None else (x.scale, *x.block, *_flatten_options(options))
        x = x.data
    else:
        raise wrong_type("x", x, "a torch.Tensor or a QTensor")
    return (x, weights, ids, *experts, expert_map, routed_scale, add, *rare)


def flatten_settings(activation: str, limit: float | None) -> tuple[int, float]:
    return ACTIVATIONS[activation], 0.0 if limit is None else limit


def _flatten_experts(experts: Experts) -> Arguments:
    if not isinstance(experts, Experts):
        raise wrong_type("experts", experts, "an Experts")
    gate_up, down = experts.gate_up, experts.down
    settings = flatten_settings(experts.activation, experts.limit)
    return (gate_up.data, gate_up.scale, down.data, down.scale, *experts.input_scales, *settings)


def _flatten_options(options: Options) -> Arguments:
    if not isinstance(options, Options):
        raise wrong_type("options", options, "an Options or None")
    return (
        options.batch_invariant,
        options.fast_accumulate,
        options.max_sms or 0,
        options.expected_rows or 0,
        options.plan,
    )


def _query_arguments(
    x: Tensor | QTensor,
    experts: Experts,
    weights: Tensor,
    ids: Tensor,
    *,
    expert_map: Tensor | None = None,
    routed_scale: float = 1.0,
    add: Tensor | None = None,
    out: Tensor | None = None,
    options: Options | None = None,
) -> Arguments:
    require_optional_tensor("out", out)
    return (out, *flatten(x, _flatten_experts(experts), weights, ids, expert_map, routed_scale, add, options))


def moe_plans(*args: Any, **kwargs: Any) -> list[str]:
    """The plans that could serve `moe(*args, **kwargs)`, the chosen one first."""
    return str(ops.moe_plans(*_query_arguments(*args, **kwargs))).splitlines()


def workspace_bytes(*args: Any, **kwargs: Any) -> int:
    """The scratch memory that `moe(*args, **kwargs)` takes from torch's allocator."""
    return int(ops.moe_workspace(*_query_arguments(*args, **kwargs)))
