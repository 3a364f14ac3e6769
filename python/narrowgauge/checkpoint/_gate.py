"""What an expert computes between its two GEMMs, in the many spellings of config.json."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from narrowgauge._experts import Experts
from narrowgauge.checkpoint._config import Settings, layer_config, layer_number, model_type

T = TypeVar("T")

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "relu2": "relu2",
}
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda gate: gate.relu().square(),
}

_SPELLINGS = ACTIVATIONS | {
    "swiglu": "silu",
    "swigluoai": "swiglu_oai",
    "swiglu_oai": "swiglu_oai",
    "situ": "situ",
}
# The most specific comes first.
_ACTIVATION_KEYS = tuple(
    owner + word + ending
    for owner in ("moe_", "expert_", "experts_", "mlp_", "ffn_", "")
    for word in ("hidden_activation", "hidden_act", "activation", "act")
    for ending in ("_function", "_func", "_fn", "_type", "")
)
_FFN_SECTION = "ffn_config"  # DBRX's
_WEIGHT_ON_INPUT = ("moe_apply_router_weight_on_input", "apply_router_weight_on_input")
_IS_GATED = re.compile(r"(moe|experts?|mlp|ffn)_(is_)?gated|(is_|use_)?gated_(moe|experts?|mlp|ffn)")
_LAYER_LIMITS = ("swiglu_limits", "expert_swiglu_limit_list")  # Step's and Bailing's
_SHARED_LIMITS = ("swiglu_limits_shared",)
# Any setting of this kind that is not read below would be dropped.
_GATE_SETTING = re.compile(
    r"glu_(linear_)?(limit|alpha|beta|clamp|clip|offset)|^activation_(func_)?(situ|clamp|sparsity)"
    r"|^(mlp|ffn|moe|expert)_(?!router).*(softcap|clamp|clip)"
    r"|^((mlp|ffn|moe|experts?)_)?((hidden|act|activation|gate|up)_)?(clamp|clip|limit)(_(limit|value|max|min))?$"
)
# What a model's code does although its config need not say so, by the start of its model_type.
_DEFAULT_LIMITS = {"deepseek_v4": 10.0, "glm5_next": 10.0, "hy_v4": 10.0, "gpt_oss": 7.0, "minimax_m3": 7.0}
_DEFAULT_ACTIVATIONS = {
    "gemma": "gelu_new",
    "diffusion_gemma": "gelu_new",
    "nemotron_h": "relu2",
    "kimi_k3": "situ",
}
_OAI_MODELS = ("gpt_oss", "minimax_m3")  # whatever their hidden_act says
_OAI_ALPHA = 1.702
_OTHER_EXPERTS = {
    ("openai_privacy_filter",): "keep their hidden activations in float32",
    ("inkling2",): "have caps and an order of rows of their own",
    ("muse_spark", "ergo"): "have a norm of their own",
}


@dataclass(frozen=True)
class Gate:
    """The settings of `Experts` that a model decides, and the same function in plain torch."""

    activation: str
    limit: float | None = None
    limit_after: bool = False
    alpha: float | None = None  # swiglu_oai's slope, or situ's cap on gate
    beta: float | None = None  # situ's cap on up
    gated: bool = True
    weight_on_input: bool = False
    interleaved: bool = False

    def __call__(self, gate_up: Tensor) -> Tensor:
        if not self.gated:
            return self._gate(gate_up)
        gate, up = (gate_up[..., ::2], gate_up[..., 1::2]) if self.interleaved else gate_up.chunk(2, dim=-1)
        up = up.clamp(-self.limit, self.limit) if self.limit else up
        if self.activation == "swiglu_oai":
            up = up + 1
        elif self.beta:
            up = self.beta * (up / self.beta).tanh()
        return self._gate(gate) * up

    def _gate(self, gate: Tensor) -> Tensor:
        bound = self.limit or torch.inf
        return self._act(gate).clamp(max=bound) if self.limit_after else self._act(gate.clamp(max=bound))

    def _act(self, gate: Tensor) -> Tensor:
        if self.alpha is None:
            return FUNCTIONS[self.activation](gate)
        if self.activation == "situ":
            return self.alpha * (gate / self.alpha).tanh() * gate.sigmoid()
        return gate * (self.alpha * gate).sigmoid()

    @classmethod
    def of(cls, experts: Experts) -> Gate:
        """Of experts that were made from a Gate, and so state their parameters."""
        return cls(**{field.name: getattr(experts, field.name) for field in fields(cls)})


def read_gate(config: Settings, module: str, is_shared: bool = False) -> Gate:
    """The gate of the routed experts `module`, or of the shared one beside them. Refuses a setting that it would not honour."""
    config = layer_config(config, module)
    kind = model_type(config)
    for kinds, what in _OTHER_EXPERTS.items():
        if kind.startswith(kinds):
            config.refuse("model_type", f"its experts {what}, which narrowgauge's do not")
    activation, parameters = _read_activation(config, kind)
    gated = not kind.startswith("nemotron_h")
    read = ("swiglu_limit", *_LAYER_LIMITS, *_SHARED_LIMITS, *parameters)
    _refuse_the_rest(config, read, activation, gated, is_shared)
    _refuse_the_rest(config.section(_FFN_SECTION), (), activation, gated, is_shared)
    weight_on_input = kind.startswith("llama4") or any(config.get(key, bool) for key in _WEIGHT_ON_INPUT)
    limit, after = _read_limit(config, kind, module, _SHARED_LIMITS if is_shared else _LAYER_LIMITS)
    alpha, beta, *_ = *parameters.values(), None, None
    return Gate(
        activation,
        limit,
        after,
        alpha,
        beta,
        gated=gated,
        weight_on_input=weight_on_input and not is_shared,
        interleaved=kind == "gpt_oss",
    )


def _refuse_the_rest(
    settings: Settings, read: tuple[str, ...], activation: str, gated: bool, is_shared: bool
) -> None:
    """Refuses each setting of the gate but those that are `read`."""
    for key, value in settings.values.items():
        is_read = key in read or ("share" in key and not is_shared)
        if not is_read and _GATE_SETTING.search(key) and (any(value) if isinstance(value, list) else value):
            settings.refuse(
                key, f"narrowgauge's experts have no such setting for the activation {activation}"
            )
        if _IS_GATED.fullmatch(key) and value not in (None, gated):
            settings.refuse(
                key, f"narrowgauge reads this model_type's experts with {'a' if gated else 'no'} gate"
            )


def _read_activation(config: Settings, kind: str) -> tuple[str, dict[str, float]]:
    """Its name, and its parameters by their keys."""
    name = _SPELLINGS[_stated_activation(config) or _usual(_DEFAULT_ACTIVATIONS, kind) or "silu"]
    if kind.startswith(_OAI_MODELS) and name == "silu":
        name = "swiglu_oai"
    usual: dict[str, float | None] = {}
    if name == "swiglu_oai":
        usual = {"swiglu_alpha": _OAI_ALPHA}
    elif name == "situ":
        usual = {"activation_situ_beta": None, "activation_situ_linear_beta": None}
    parameters = {}
    for key, value in usual.items():
        if (found := _positive(config, key, config.values.get(key, value))) is None:
            config.refuse(key, f"the activation {name} needs a positive number")
        parameters[key] = found
    return name, parameters


def _stated_activation(config: Settings) -> str | None:
    for settings in (config.section(_FFN_SECTION), config):
        for key in filter(settings.values.get, _ACTIVATION_KEYS):
            if not isinstance(value := settings.values[key], dict):
                return str(settings.choice(key, *_SPELLINGS))
            if value.keys() != {"name"}:
                settings.refuse(key, "it must hold a name and nothing else")
            return str(settings.section(key).choice("name", *_SPELLINGS))
    return None


def _read_limit(
    config: Settings, kind: str, module: str, by_layer: tuple[str, ...]
) -> tuple[float | None, bool]:
    """The layer's limit, and whether it comes after the activation."""
    after = config.get("limit_after_act", bool)
    for key in by_layer:
        if any(limits := config.get(key, list) or []):
            if config.values.get("swiglu_limit"):
                config.refuse("swiglu_limit", f"it cannot be applied beside {key}")
            if (layer := layer_number(module)) is None or layer >= len(limits):
                config.refuse(key, f"it has no entry for {module}")
            limit = _positive(config, key, limits[layer])
            return limit, limit is not None and after is not False
    limit = _positive(
        config, "swiglu_limit", config.values.get("swiglu_limit", _usual(_DEFAULT_LIMITS, kind))
    )
    return limit, limit is not None and bool(after)


def _usual(table: dict[str, T], kind: str) -> T | None:
    return next((value for start, value in table.items() if kind.startswith(start)), None)


def _positive(config: Settings, key: str, value: object) -> float | None:
    if not value or value == math.inf:
        return None
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 1e-30 < value < 1e30:
        config.refuse(key, "it must be a positive number that float32 holds, or 0 for none")
    return value
