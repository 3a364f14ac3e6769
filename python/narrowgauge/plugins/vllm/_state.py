"""This process's policy, and vLLM's settings as Options."""

from contextvars import ContextVar
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config

from narrowgauge import Experts, Options
from narrowgauge.plugins._hooks import Hook
from narrowgauge.plugins._layers import as_options
from narrowgauge.plugins._policy import Policy
from narrowgauge.plugins._settings import unknown_setting
from narrowgauge.plugins.vllm import _known

QUANTIZATION = "vllm.model_executor.layers.quantization"
COMPRESSED_MOE = f"{QUANTIZATION}.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"

_UNTESTED_FORMATS = ("quark", "fbgemm_fp8")

policy = Policy("vLLM")

_max_sms: int | None = None

# vLLM asks for a kernel from inside a layer's constructor, and does not pass the layer.
layer_being_built: ContextVar[Any] = ContextVar("layer_being_built", default=None)


def model_device() -> torch.device:
    """Where the model that is being built will run."""
    device = torch.device(get_current_vllm_config().device_config.device)
    return torch.device("cuda", torch.cuda.current_device()) if device.type == "cuda" else device


def format_obstacle() -> str | None:
    name = get_current_vllm_config().model_config.quantization
    if name in _UNTESTED_FORMATS:
        return f"the {name} format has not been tested"
    return unknown_setting(getattr(layer_being_built.get(), "quant_config", None), _known.QUANT_CONFIG)


def key_obstacle(*keys: Any) -> str | None:
    """vLLM's keys describe a format. The hooks know symmetric e4m3 with one level of scales."""
    for key in keys:
        if key.dtype != torch.float8_e4m3fn:
            return f"one of their operands is {key.dtype}"
        if reason := unknown_setting(key, _known.QUANT_KEY) or unknown_setting(key.scale, _known.SCALE):
            return reason
    return None


def options(experts: Experts | None = None, expected_rows: int | None = None) -> Options | None:
    return as_options(bool(envs.VLLM_BATCH_INVARIANT), _max_sms, experts, expected_rows)


def _begin_overlap(original: Hook, self: Any) -> Any:
    global _max_sms
    _max_sms = self.compute_sms
    return original(self)


def _end_overlap(original: Hook, self: Any, exc_type: Any, exc_value: Any, traceback: Any) -> Any:
    global _max_sms
    _max_sms = None
    return original(self, exc_type, exc_value, traceback)


_SM_CONTROL = "vllm.v1.worker.ubatch_utils.SMControlContextManager"

HOOKS: dict[str, Hook] = {f"{_SM_CONTROL}.__enter__": _begin_overlap, f"{_SM_CONTROL}.__exit__": _end_overlap}
