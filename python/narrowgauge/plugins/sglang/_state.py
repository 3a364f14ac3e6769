"""This process's policy, SGLang's settings as Options, and what both kinds of layer share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled

from narrowgauge import Experts, Options
from narrowgauge.plugins._hooks import Hook
from narrowgauge.plugins._layers import as_options
from narrowgauge.plugins._policy import Policy

QUANTIZATION = "sglang.srt.layers.quantization"
DEEP_GEMM = "sglang.srt.layers.deep_gemm_wrapper.entrypoint"
MOE_LAYER = "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE"

# The attribute of a layer that was taken over. It holds the kind of its weights.
KIND = "narrowgauge_kind"
# Another, which is true of experts whose activations stay in 16 bits.
WEIGHT_ONLY = "narrowgauge_weight_only"

policy = Policy("SGLang")

moe_layer_ids: set[int] = set()  # of the layers whose experts were taken over

_max_sms: int | None = None


def options(experts: Experts | None = None, expected_rows: int | None = None) -> Options | None:
    return as_options(is_batch_invariant_mode_enabled(), _max_sms, experts, expected_rows)


def mark_experts(layer: Any, kind: str) -> None:
    setattr(layer, KIND, kind)
    moe_layer_ids.add(layer.layer_id)


def quant_config(method: Any, layer: Any) -> Any:
    """The method's own comes first: in a checkpoint of mixed formats, the layer's describes them all."""
    own = getattr(method, "quant_config", None) or getattr(method, "quantization_config", None)
    return own or getattr(layer, "quant_config", None)


def set_parameter(layer: Any, name: str, data: torch.Tensor) -> None:
    """As SGLang does it: a new parameter, so that whoever holds the old one keeps what was loaded."""
    setattr(layer, name, torch.nn.Parameter(data, requires_grad=False))


@contextmanager
def _limit_sms(original: Hook, num_sms: int | None) -> Iterator[None]:
    global _max_sms
    before = _max_sms
    if num_sms is not None:
        _max_sms = num_sms or None
    try:
        with original(num_sms):
            yield
    finally:
        _max_sms = before


HOOKS: dict[str, Hook] = {f"{DEEP_GEMM}.configure_deep_gemm_num_sms": _limit_sms}
