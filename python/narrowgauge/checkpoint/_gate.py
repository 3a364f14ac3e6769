"""What an expert computes between its two GEMMs, in the many spellings of config.json."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from narrowgauge._experts import Experts
from narrowgauge._qtensor import BLOCK_SIDE, PER_BLOCK, QTensor
from narrowgauge.checkpoint._config import Settings, layer_number, model_type
from narrowgauge.checkpoint._reshape import with_row_scales

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}

_RULE = "narrowgauge's experts compute SiLU or GELU of gate times up, with or without a limit"
# The most specific comes first.
_ACTIVATION_KEYS = (
    "moe_hidden_act",
    "mlp_hidden_act",
    "hidden_activation",
    "hidden_act",
    "activation_function",
    "activation",
)
_LAYER_LIMITS = ("swiglu_limits", "expert_swiglu_limit_list")  # Step's and Bailing's
# Any setting of this kind that is not read below would be dropped.
_GATE_SETTING = re.compile(
    r"glu_(limit|alpha|beta|clamp|clip|offset)|^activation_(situ|clamp|sparsity)"
    r"|^(mlp|ffn|moe|expert)_(?!router).*(softcap|clamp|clip)"
)
# What a model's code does although its config need not say so, by the start of its model_type.
_DEFAULT_LIMITS = {"deepseek_v4": 10.0, "glm5_next": 10.0, "hy_v4": 10.0}
_GELU_MODELS = ("gemma", "diffusion_gemma")
_OTHER_EXPERTS = {
    ("gpt_oss", "minimax_m3", "openai_privacy_filter"): "compute gate * sigmoid(1.702 gate) * (up + 1)",
    ("inkling2", "kimi_k3"): "cap gate and up with tanh",
    ("nemotron_h", "ergo"): "compute ReLU squared, with no gate",
    ("muse_spark",): "have a norm of their own",
}


@dataclass(frozen=True)
class Gate:
    """act(gate) * up. A limit caps up on both sides, and gate from above, before or after the activation."""

    activation: str
    limit: float | None = None
    limit_after_activation: bool = False

    def __call__(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        act, bound = FUNCTIONS[self.activation], self.limit or torch.inf
        gate = act(gate).clamp(max=bound) if self.limit_after_activation else act(gate.clamp(max=bound))
        return gate * up.clamp(-bound, bound)

    def onto(self, experts: Experts) -> Experts:
        """The same weights, set to compute this gate."""
        if self.limit is None or not self.limit_after_activation:
            return replace(experts, activation=self.activation, limit=self.limit)
        # min(act(g), l) = act(min(g, m)) where act(m) = l. The kernels cap up at m too, so up is stretched
        # by m / l, and down takes that back.
        limit = self._input_at_limit(self.limit)
        stretch = limit / self.limit
        if experts.down.block == PER_BLOCK and experts.down.shape[2] % BLOCK_SIDE:
            experts = experts.shard(0, 1)  # gives up its own scale blocks
        gate_up, down = experts.gate_up, experts.down
        gate_up = gate_up if gate_up.block == PER_BLOCK else with_row_scales(gate_up)
        gate_scale, up_scale = gate_up.scale.chunk(2, dim=1)
        scale = torch.cat([gate_scale, up_scale * stretch], dim=1)
        tokens, hidden = experts.input_scales
        return Experts(
            QTensor(gate_up.data, scale, gate_up.block, gate_up.format),
            QTensor(down.data, down.scale / stretch, down.block, down.format),
            activation=self.activation,
            limit=limit,
            input_scales=(tokens, None if hidden is None else hidden * stretch),
        )

    def _input_at_limit(self, limit: float) -> float:
        low, high = limit, 2 * limit  # x / 2 <= act(x) <= x
        for _ in range(50):
            middle = (low + high) / 2
            value = FUNCTIONS[self.activation](torch.tensor(middle, dtype=torch.float64, device="cpu"))
            low, high = (middle, high) if value < limit else (low, middle)
        return high


def read_gate(config: Settings, module: str) -> Gate:
    """The gate of the routed experts `module`. Refuses a setting that it would not honour."""
    kind = model_type(config)
    key = next((key for key in _ACTIVATION_KEYS if config.values.get(key)), "hidden_act")
    default = "gelu_new" if kind.startswith(_GELU_MODELS) else "silu"
    activation = ACTIVATIONS[config.choice(key, None, *ACTIVATIONS) or default]
    for key, value in config.values.items():
        is_read = key in ("swiglu_limit", *_LAYER_LIMITS) or "share" in key  # shared experts are linears
        if not is_read and _GATE_SETTING.search(key) and (any(value) if isinstance(value, list) else value):
            config.refuse(key, _RULE)
    for kinds, what in _OTHER_EXPERTS.items():
        if kind.startswith(kinds):
            config.refuse("model_type", f"its experts {what}, and {_RULE}")

    after = config.get("limit_after_act", bool)
    for key in _LAYER_LIMITS:
        if any(limits := config.get(key, list) or []):
            if config.values.get("swiglu_limit"):
                config.refuse("swiglu_limit", f"it cannot be applied beside {key}")
            if (layer := layer_number(module)) is None or layer >= len(limits):
                config.refuse(key, f"it has no entry for {module}")
            return Gate(activation, _limit(config, key, limits[layer]), after is not False)
    usual = next((limit for start, limit in _DEFAULT_LIMITS.items() if kind.startswith(start)), None)
    limit = _limit(config, "swiglu_limit", config.values.get("swiglu_limit", usual))
    return Gate(activation, limit, bool(after))


def _limit(config: Settings, key: str, value: object) -> float | None:
    if not value or value == math.inf:
        return None
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 1e-30 < value < 1e30:
        config.refuse(key, "a limit must be a positive number that float32 holds, or 0 for none")
    return value
