"""The MoE layer. An eager call's host time matters, so whatever the op can check is left to it.

Default factors and limits are ints throughout the package: a float makes torch.compile(dynamic=True) trace
the caller a second time, to specialise on it.
"""

from typing import Any

from torch import Tensor

from narrowgauge._checks import require_number, require_optional_tensor, require_tensor, wrong_type
from narrowgauge._experts import DEFAULT_SETTINGS, Experts, FlatExperts
from narrowgauge._library import ops
from narrowgauge._options import Options
from narrowgauge._qtensor import QTensor

# A flat run of an op's arguments; bindings/torch/moe.cpp has the schema.
Arguments = tuple[Any, ...]

_DEFAULT_OPTIONS = Options()
_moe = ops.moe.default
_moe_out = ops.moe_out.default


def moe(
    x: Tensor | QTensor,
    experts: Experts,
    weights: Tensor,
    ids: Tensor,
    *,
    expert_map: Tensor | None = None,
    routed_scale: float = 1,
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
    if not isinstance(experts, Experts):
        raise wrong_type("experts", experts, "an Experts")
    return run(flatten(x, experts._flat, weights, ids, expert_map, routed_scale, add, options), out)


def run(arguments: Arguments, out: Tensor | None) -> Tensor:
    if out is None:
        result: Tensor = _moe(*arguments)
        return result
    require_tensor("out", out)
    _moe_out(out, *arguments)
    return out


def flatten(
    x: Tensor | QTensor,
    experts: FlatExperts,
    weights: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    routed_scale: float,
    add: Tensor | None,
    options: Options | None,
) -> Arguments:
    """The op's arguments, built from the back so that trailing defaults are left out."""
    if not (
        isinstance(weights, Tensor) and isinstance(ids, Tensor) and isinstance(routed_scale, (int, float))
    ):
        require_tensor("weights", weights)
        require_tensor("ids", ids)
        require_number("routed_scale", routed_scale)
    tensors, settings = experts

    tail: Arguments
    if isinstance(x, Tensor):
        tail = () if options is None else _flatten_options(options)
    elif isinstance(x, QTensor):
        tail = (*_flatten_options(_DEFAULT_OPTIONS if options is None else options), x.scale, *x.block)
        x = x.data
    else:
        raise wrong_type("x", x, "a torch.Tensor or a QTensor")
    if tail or settings:
        tail = (settings or DEFAULT_SETTINGS) + tail
    if tail or routed_scale != 1 or add is not None or expert_map is not None:
        require_optional_tensor("add", add)
        require_optional_tensor("expert_map", expert_map)
        tail = (routed_scale, add, expert_map) + tail
    return (x, weights, ids) + tensors + tail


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
    routed_scale: float = 1,
    add: Tensor | None = None,
    out: Tensor | None = None,
    options: Options | None = None,
) -> Arguments:
    if not isinstance(experts, Experts):
        raise wrong_type("experts", experts, "an Experts")
    require_optional_tensor("out", out)
    return (out, *flatten(x, experts._flat, weights, ids, expert_map, routed_scale, add, options))


def moe_plans(*args: Any, **kwargs: Any) -> list[str]:
    """The plans that could serve `moe(*args, **kwargs)`, the chosen one first."""
    return str(ops.moe_plans(*_query_arguments(*args, **kwargs))).splitlines()


def workspace_bytes(*args: Any, **kwargs: Any) -> int:
    """The scratch memory that `moe(*args, **kwargs)` takes from torch's allocator."""
    return int(ops.moe_workspace(*_query_arguments(*args, **kwargs)))
