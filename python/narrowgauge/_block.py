"""The whole MoE block: the router, the routed experts, the shared expert and the residual."""

from typing import Literal, overload

import torch
from torch import Tensor

from narrowgauge._calls import Arguments, runner, write
from narrowgauge._checks import (
    require_flag,
    require_floats,
    require_optional_tensor,
    require_tensor,
    wrong_type,
)
from narrowgauge._experts import DEFAULT_EXTRAS, DEFAULT_SETTINGS, Experts, FlatExperts
from narrowgauge._library import ops
from narrowgauge._options import DEFAULT_OPTIONS, Options, flatten_options
from narrowgauge._route import Router

Routed = tuple[Tensor, Tensor, Tensor]  # the result, the weights and the ids

NO_EXPERTS: FlatExperts = ((None, None, 0, None, None, 0), (), ())

_run = runner("moe_block")
_run_with_routing = ops.moe_block_routing_out.default


@overload
def moe_block(
    x: Tensor,
    router: Router,
    experts: Experts,
    *,
    shared: Experts | None = None,
    shared_gate: Tensor | None = None,
    logits: Tensor | None = None,
    expert_map: Tensor | None = None,
    add: Tensor | None = None,
    padding: Tensor | None = None,
    out: Tensor | None = None,
    options: Options | None = None,
    return_routing: Literal[False] = False,
) -> Tensor: ...
@overload
def moe_block(
    x: Tensor,
    router: Router,
    experts: Experts,
    *,
    shared: Experts | None = None,
    shared_gate: Tensor | None = None,
    logits: Tensor | None = None,
    expert_map: Tensor | None = None,
    add: Tensor | None = None,
    padding: Tensor | None = None,
    out: Tensor | None = None,
    options: Options | None = None,
    return_routing: Literal[True],
) -> Routed: ...
def moe_block(
    x: Tensor,
    router: Router,
    experts: Experts,
    *,
    shared: Experts | None = None,
    shared_gate: Tensor | None = None,
    logits: Tensor | None = None,
    expert_map: Tensor | None = None,
    add: Tensor | None = None,
    padding: Tensor | None = None,
    out: Tensor | None = None,
    options: Options | None = None,
    return_routing: bool = False,
) -> Tensor | Routed:
    """moe(x, experts, *route(x @ weight.T + logit_bias, ...)) + sigmoid(x @ shared_gate) * shared(x) + add

    The logits are in FP32.

    Args:
        x: [T, H], bfloat16 or float16.
        router: with a row for each global expert.
        experts: the routed experts.
        shared: one expert, with its own I and format.
        shared_gate: [H], [1, H] or [H, 1]; float32, bfloat16 or float16. Without it the shared expert's factor is 1.
        logits: [T, E], in place of x @ weight.T. The router's logit_bias is still added.
        expert_map: the local id of each global id, or -1. The shared expert is added whatever it holds.
        add: [T, H] in x's dtype, such as a residual.
        padding: [T], bool. A token that is marked goes to no expert, the shared one included, and its ids are -1.
        out: where to write the result. It may be `x` or `add`; other overlaps are refused.
        options: how the call may be computed. A plan is that of the routed experts.
        return_routing: also return the weights and the global ids, as `route` does.
    """
    require_parts(router, experts, shared)
    flat_shared = NO_EXPERTS if shared is None else shared._flat
    rest = (None if shared_gate is None else as_gate(shared_gate), logits, expert_map, add, padding)
    return run_block(x, router._flat, experts._flat, flat_shared, rest, out, options, return_routing)


def require_parts(router: Router, experts: Experts, shared: Experts | None) -> None:
    if not isinstance(router, Router):
        raise wrong_type("router", router, "a Router")
    if not isinstance(experts, Experts):
        raise wrong_type("experts", experts, "an Experts")
    if shared is not None and not isinstance(shared, Experts):
        raise wrong_type("shared", shared, "an Experts or None")


def as_gate(gate: Tensor) -> Tensor:
    """A view with one axis."""
    require_floats("shared_gate", gate)
    if gate.dim() == 2 and 1 in gate.shape:
        return gate[0] if gate.shape[0] == 1 else gate[:, 0]
    if gate.dim() != 1:
        raise ValueError(f"shared_gate has shape {list(gate.shape)}; it must be [H], [1, H] or [H, 1]")
    return gate


def run_block(
    x: Tensor,
    router: Arguments,
    experts: FlatExperts,
    shared: FlatExperts,
    rest: Arguments,
    out: Tensor | None,
    options: Options | None,
    return_routing: bool,
) -> Tensor | Routed:
    """`moe_block` for a module too. `rest` is (shared_gate, logits, expert_map, add, padding)."""
    require_tensor("x", x)
    require_optional_tensor("logits", rest[1])
    require_optional_tensor("expert_map", rest[2])
    require_optional_tensor("add", rest[3])
    if (padding := rest[4]) is not None:
        require_tensor("padding", padding)
        if padding.dtype != torch.bool:
            raise ValueError(f"padding has dtype {padding.dtype}; it must be bool")
    arguments = router + experts[0] + shared[0] + rest
    has_extras = experts[2] or shared[2]
    if has_extras or experts[1] or shared[1] or options is not None:
        arguments += DEFAULT_OPTIONS if options is None else flatten_options(options)
        arguments += (experts[1] or DEFAULT_SETTINGS) + (shared[1] or DEFAULT_SETTINGS)
        if has_extras:
            arguments += (experts[2] or DEFAULT_EXTRAS) + shared[2]
    if return_routing is False:
        return _run((x, *arguments), out)

    require_flag("return_routing", return_routing)
    require_optional_tensor("out", out)
    shape = (*x.shape[:1], router[1])
    weights, ids = x.new_empty(shape, dtype=torch.float32), x.new_empty(shape, dtype=torch.int32)
    result = x.new_empty(x.shape) if out is None else out
    write(_run_with_routing, (result, x, weights, ids, *arguments), result)
    return result, weights, ids
