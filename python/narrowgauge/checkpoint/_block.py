"""The parts of an MoE block beside its routed experts: the router, the shared expert and its gate."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from narrowgauge._library import Device
from narrowgauge._route import Router
from narrowgauge.checkpoint._config import Settings, model_type
from narrowgauge.checkpoint._experts import StoredExperts
from narrowgauge.checkpoint._files import Tensors
from narrowgauge.checkpoint._matrix import BIASES, MIXTRAL_NAMES, find_matrix, is_quantised
from narrowgauge.checkpoint._routing import Routing
from narrowgauge.checkpoint._scheme import Format
from narrowgauge.checkpoint._values import read_weight

_ROUTERS = ("gate", "router", "router.layer")
_BLOCK_BIASES = ("e_score_correction_bias", "router_bias")
_SHARED = ("shared_experts", "shared_expert")
_SHARED_BESIDE = "share_expert"  # Step's is beside its block
_SHARED_GATE = "shared_expert_gate"
_SHARED_SIZES = (
    "n_shared_experts",
    "num_shared_experts",
    "shared_expert_intermediate_size",
    "share_expert_dim",
)
_ROLES = (tuple(MIXTRAL_NAMES), tuple(MIXTRAL_NAMES.values()), ("gate_up_proj", "down_proj"))


def read_router(tensors: Tensors, format: Format, routing: Routing, block: str) -> Router:
    module = _find_router(tensors, block)
    if "tid2eid" in tensors.leaves[module]:
        raise tensors.error(
            f"{module}.tid2eid", "is a table of each token's experts, which a Router cannot use"
        )
    weight = _read_floats(tensors, format, module, BIASES)
    spellings = [f"{module}.{leaf}" for leaf in BIASES] + [f"{block}.{leaf}" for leaf in _BLOCK_BIASES]
    stored = [name for name in spellings if name in tensors]
    if strays := stored[routing.bias_is is not None :]:
        raise tensors.error(strays[0], "cannot be applied: this model's router has no such bias")
    if routing.bias_is and not stored:
        wanted = f"{module}.{BIASES[routing.bias_is == 'bias']}"
        raise tensors.error(wanted, "is missing; this model's router has a bias", f"{module}.weight")
    biases: dict[str, Any] = {routing.bias_is: tensors.read(stored[0]).float()} if routing.bias_is else {}
    try:
        return Router(weight, **routing.settings | biases)
    except ValueError as error:
        raise tensors.error(f"{module}.weight", f"does not fit config.json: {error}") from None


def find_shared(tensors: Tensors, block: str, gated: bool) -> list[str]:
    """The shared expert's modules, down last; none if the block has no such expert."""
    owners = [f"{block}.{name}" for name in _SHARED] + [_beside(block)]
    for owner in owners:
        for roles in _ROLES if gated else [_ROLES[0][1:]]:
            if f"{owner}.{roles[0]}" in tensors.leaves:
                return [f"{owner}.{role}" for role in roles]
    return []


def read_shared_gate(
    tensors: Tensors, format: Format, config: Settings, block: str, device: Device
) -> Tensor | None:
    module = f"{block}.{_SHARED_GATE}"
    if module in tensors.leaves:
        return _read_floats(tensors, format, module).to(device)
    if config.get("shared_expert_intermediate_size", int):  # as only Qwen's configs spell it
        raise tensors.error(f"{module}.weight", "is missing; this model gates its shared expert")
    return None


def require_fit(
    tensors: Tensors, config: Settings, block: str, router: Router, routed: StoredExperts, shared: list[str]
) -> None:
    """Refuses a block whose router does not fit its experts, or that lacks a shared one."""
    down = routed.down[0]
    shape, wanted = list(router.weight.shape), [routed.count, down.shape[-2]]
    if shape != wanted:
        cause = f"has a router of shape {shape}, and experts with [E, H] = {wanted}"
        raise tensors.error(block, cause, beside=down.weight)
    for key in () if shared else _SHARED_SIZES:
        if stated := config.get(key, int):
            cause = f"has no shared expert, though {key} is {stated} in {config.file.name}"
            raise tensors.error(block, cause, beside=down.weight)
    if not shared and model_type(config).startswith("llama4"):
        raise tensors.error(block, "has no shared expert, though Llama 4 always does", beside=down.weight)


def refuse_other_parts(tensors: Tensors, block: str, layers: Iterable[str], shared: list[str]) -> None:
    """`layers` are all those of the checkpoint."""
    known = {_find_router(tensors, block), f"{block}.experts", f"{block}.{_SHARED_GATE}", *shared}
    strays = [f"{block}.{leaf}" for leaf in tensors.leaves.get(block, ()) if leaf not in _BLOCK_BIASES]
    for layer in layers:
        if layer.startswith((f"{block}.", f"{_beside(block)}.")) and layer not in known:
            strays.append(f"{layer}.{min(tensors.leaves.get(layer) or ['weight'])}")
    if strays:
        raise tensors.error(
            min(strays),
            "cannot be applied: an MoEBlock has no such part, such as a projection to latent experts; "
            "read the parts with `router`, `experts` and `linear`",
        )


def _beside(block: str) -> str:
    return f"{block.rpartition('.')[0]}.{_SHARED_BESIDE}"


def _find_router(tensors: Tensors, block: str) -> str:
    for name in _ROUTERS:
        if (module := f"{block}.{name}") in tensors.leaves:
            return module
    raise tensors.error(
        f"{block}.gate.weight", f"is missing (nor is there router.weight), so {block} is no MoE block"
    )


def _read_floats(tensors: Tensors, format: Format, module: str, others: Collection[str] = ()) -> Tensor:
    """A small matrix that the kernels take only in floats. `others` are the leaves that the caller reads."""
    leaves, quantised = tensors.leaves[module], is_quantised(tensors, module)
    for leaf in sorted((leaves.intersection(BIASES) if quantised else leaves) - {"weight", *others}):
        raise tensors.error(f"{module}.{leaf}", "cannot be applied: an MoEBlock has no such tensor")
    if quantised:
        return read_weight(tensors, find_matrix(tensors, format, module)).dequantize()
    weight = tensors.read(f"{module}.weight")
    return weight.float() if weight.dtype == torch.float64 else weight
