"""How a model routes its tokens. Its code fixes some settings, and reads the others from config.json."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from narrowgauge._bounds import MAX_TOP_K
from narrowgauge.checkpoint._config import Settings, layer_config, layer_number, model_type
from narrowgauge.checkpoint._files import CheckpointError


class OtherRouterError(CheckpointError):
    """The model's own code may know how to route, though a `Router` cannot be made for it."""


@dataclass(frozen=True)
class Routing:
    """The settings of `Router`, and what the model's one bias is added to."""

    scoring: str = "softmax"
    renormalize: bool = True
    scale: float = 1
    groups: int = 1
    top_groups: int = 1
    group_scoring: str = "top2"
    top_k: int = 0
    bias_is: Literal["bias", "logit_bias"] | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "bias_is"}


_SPELLINGS = {
    "top_k": ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "moe_top_k"),
    "scoring": ("scoring_func", "moe_router_activation_func", "moe_router_activation"),
    "renormalize": ("norm_topk_prob", "moe_renormalize", "norm_expert_weight"),
    "scale": ("routed_scaling_factor", "moe_router_scaling_factor"),
    "groups": ("n_group", "num_expert_group"),
    "top_groups": ("topk_group",),
}
ROUTER_KEYS = ("topk_method", *(key for keys in _SPELLINGS.values() for key in keys))
_HAS_BIAS = ("use_routing_bias", "use_moe_router_bias")
_OTHER_SETTING = re.compile(r"rout.*(softcap|clamp|clip|temperature)")

_PLAIN = Routing(renormalize=False)
_SIGMOID = Routing("sigmoid", bias_is="bias")
_GROUPED = ("renormalize", "scale", "groups", "top_groups")
# By model_type: the defaults, and the settings that the config may change.
_MODELS: dict[tuple[str, ...], tuple[Routing, tuple[str, ...]]] = {
    ("deepseek_v2",): (Routing(renormalize=False, group_scoring="max"), _GROUPED[1:]),
    ("deepseek_v3", "deepseek_v32"): (replace(_SIGMOID, scale=2.5, groups=8, top_groups=4), _GROUPED),
    ("deepseek_v4",): (Routing("sqrtsoftplus", scale=1.5, bias_is="bias"), ("scoring", "scale")),
    ("glm_moe_dsa",): (replace(_SIGMOID, scale=2.5), _GROUPED),
    ("glm4_moe", "nemotron_h", "mimo_v2_flash"): (_SIGMOID, _GROUPED),
    ("glm4_moe_lite",): (replace(_SIGMOID, scale=1.8), _GROUPED),
    ("kimi_linear", "kimi_k3"): (replace(_SIGMOID, scale=2.446), _GROUPED),
    ("minimax_m2",): (_SIGMOID, ()),
    ("minimax_m3", "minimax_m3_vl"): (replace(_SIGMOID, scale=2), ("scale",)),
    ("step3p5", "step3p7"): (_SIGMOID, ("scale",)),
    ("qwen2_moe", "qwen3_moe", "olmoe"): (_PLAIN, ("renormalize",)),
    ("qwen3_next",): (Routing(), ("renormalize",)),
    ("mixtral", "granitemoe", "qwen3_5_moe", "qwen3_vl_moe"): (Routing(), ()),
    ("gpt_oss",): (Routing(bias_is="logit_bias"), ()),
    ("llama4",): (Routing("sigmoid", renormalize=False), ()),
}


def read_routing(config: Settings, block: str) -> Routing:
    """Of the MoE block `block`. Refuses a setting that it would not honour."""
    config = layer_config(config, f"{block}.")
    kind = re.sub(r"^deepseek_v4.*", "deepseek_v4", model_type(config).removesuffix("_text"))
    routing, free = next((found for kinds, found in _MODELS.items() if kind in kinds), (None, ()))
    if routing is None:
        config.refuse(
            "model_type",
            "narrowgauge does not know its router; build a Router from `tensor`",
            OtherRouterError,
        )
    _refuse_other_routers(config, block, routing)
    for name, keys in _SPELLINGS.items():
        is_free = name == "top_k" or name in free
        for key in (key for key in keys if config.values.get(key) is not None):
            value = _value(config, name, key)
            if is_free:
                routing, is_free = replace(routing, **{name: value}), False  # other spellings must agree
            elif value != (fixed := getattr(routing, name)):
                config.refuse(key, f"this model's router has {name} = {fixed!r}")
        nulls = [key for key in keys if is_free and key in config.values]
        if nulls and (usual := getattr(routing, name)) != getattr(_PLAIN, name):
            config.refuse(
                nulls[0], f"that could mean none, or this model's default of {usual!r}", OtherRouterError
            )
    if not 1 <= routing.top_k <= MAX_TOP_K:
        keys = _SPELLINGS["top_k"]
        config.refuse(
            next((k for k in keys if k in config.values), keys[0]),
            f"it must be 1 to {MAX_TOP_K}",
            OtherRouterError,
        )
    if kind == "deepseek_v2":
        method = config.choice("topk_method", None, "greedy", "group_limited_greedy")
        return routing if method == "group_limited_greedy" else replace(routing, groups=1, top_groups=1)
    config.choice("topk_method", None, "noaux_tc" if routing.bias_is == "bias" else "greedy")
    if routing.groups > 1:
        config.choice("use_grouped_topk", None, True)
    return routing


def _value(config: Settings, name: str, key: str) -> Any:
    if name == "scoring":
        return config.choice(key, "softmax", "sigmoid", "sqrtsoftplus")
    if name != "scale":
        return config.get(key, bool if name == "renormalize" else int)
    if type(value := config.values[key]) not in (int, float) or not 0 < value < 1e30:
        config.refuse(key, "it must be a positive number that float32 holds")
    return value


def _refuse_other_routers(config: Settings, block: str, routing: Routing) -> None:
    for key in _HAS_BIAS:
        config.choice(key, None, routing.bias_is is not None)
    for key, value in config.values.items():
        if value and _OTHER_SETTING.search(key):
            config.refuse(key, "narrowgauge's router has no such setting")
    layer = layer_number(f"{block}.")
    if layer is not None and layer < (config.get("num_hash_layers", int) or 0):
        config.refuse(
            "num_hash_layers",
            f"{block} takes its ids from a table, which a Router cannot do",
            OtherRouterError,
        )
