"""The MoE layer, routed and masked."""

from torch import Tensor

from narrowgauge._calls import Arguments, runner
from narrowgauge._checks import require_number, require_optional_tensor, require_tensor, wrong_type
from narrowgauge._experts import DEFAULT_SETTINGS, Experts, FlatExperts
from narrowgauge._formats import LAYOUTS
from narrowgauge._options import DEFAULT_OPTIONS, Options, flatten_options
from narrowgauge._qtensor import QTensor

_run_plain_moe = runner("moe_plain")
_run_moe = runner("moe")
_run_masked_moe = runner("masked_moe")
_run_moe_extras = runner("moe_extras")
_run_masked_moe_extras = runner("masked_moe_extras")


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
    return run_moe(x, experts._flat, weights, ids, expert_map, routed_scale, add, out, options)


def masked_moe(
    x: Tensor | QTensor,
    experts: Experts,
    counts: Tensor,
    *,
    out: Tensor | None = None,
    options: Options | None = None,
) -> Tensor:
    """out[e, c] = expert[e](x[e, c]) for c < counts[e]. No router weights are applied.

    Args:
        x: [E, C, H], bfloat16 or float16; or a QTensor, which is used as given and gives a bfloat16 result.
            Rows past a count, and their scales, may hold anything.
        experts: the layer's weights, without `weight_on_input`.
        counts: [E], int32 or int64, clamped to 0..C. Rows past a count are not written.
        out: where to write the result. It may be `x`; other overlaps are refused.
        options: how the call may be computed.
    """
    if not isinstance(experts, Experts):
        raise wrong_type("experts", experts, "an Experts")
    require_tensor("counts", counts)
    tensors, tail, extras = experts._flat
    if extras or options is not None or not isinstance(x, Tensor):
        x, tail = _extend_settings(x, tail, options, extras)
    return (_run_masked_moe_extras if extras else _run_masked_moe)((x, counts) + tensors + tail, out)


def run_moe(
    x: Tensor | QTensor,
    experts: FlatExperts,
    weights: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    routed_scale: float,
    add: Tensor | None,
    out: Tensor | None,
    options: Options | None,
) -> Tensor:
    """`moe` for a module too, which has no Experts at hand."""
    if not (
        isinstance(weights, Tensor) and isinstance(ids, Tensor) and isinstance(routed_scale, (int, float))
    ):
        require_tensor("weights", weights)
        require_tensor("ids", ids)
        require_number("routed_scale", routed_scale)
    tensors, tail, extras = experts
    if extras or options is not None or not isinstance(x, Tensor):
        x, tail = _extend_settings(x, tail, options, extras)
    if not tail and routed_scale == 1 and add is None and expert_map is None:
        return _run_plain_moe((x, weights, ids) + tensors, out)
    require_optional_tensor("add", add)
    require_optional_tensor("expert_map", expert_map)
    tail = (routed_scale, add, expert_map) + tail
    return (_run_moe_extras if extras else _run_moe)((x, weights, ids) + tensors + tail, out)


def _extend_settings(
    x: Tensor | QTensor, settings: Arguments, options: Options | None, extras: Arguments
) -> tuple[Tensor, Arguments]:
    """The data of x, and the experts' settings followed by the options, the rest of x and the extras."""
    settings = (settings or DEFAULT_SETTINGS) + (
        DEFAULT_OPTIONS if options is None else flatten_options(options)
    )
    if isinstance(x, Tensor):
        return x, (settings + (None, 0) + extras if extras else settings)
    if not isinstance(x, QTensor):
        raise wrong_type("x", x, "a torch.Tensor or a QTensor")
    return x.data, (*settings, x.scale, LAYOUTS[x.block, x.format], *extras)
