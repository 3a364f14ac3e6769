"""Pads block FP8 experts with zeros, where a rank's slice of I would cut scale blocks."""

from typing import Any

import torch
from torch import Tensor

from narrowgauge import PER_BLOCK
from narrowgauge.plugins._hooks import Hook
from narrowgauge.plugins.sglang._state import MOE_LAYER

_IS_PADDED = "narrowgauge_is_padded"


def pad_to_whole_blocks(layer: Any, width: int) -> int:
    """Widens the layer's slice of I, before its weights are made. The last ranks hold the zeros."""
    side = PER_BLOCK[0]
    padded = -(-width // side) * side
    layer.intermediate_size_per_partition = layer.moe_runner_config.intermediate_size_per_partition = padded
    setattr(layer, _IS_PADDED, True)
    return padded


def _extended(tensor: Tensor, axis: int, length: int) -> Tensor:
    shape = list(tensor.shape)
    shape[axis] = length
    result = torch.zeros(shape, dtype=tensor.dtype, device=tensor.device)
    result.narrow(axis, 0, tensor.shape[axis]).copy_(tensor)
    return result


def _load(
    original: Hook,
    self: Any,
    expert_data: Tensor,
    shard_dim: int,
    shard_id: str,
    loaded_weight: Tensor,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Extends a whole projection, or its scales, so that SGLang's even split falls between blocks."""
    if getattr(self, _IS_PADDED, False):
        if shard_id == "w13":
            raise ValueError("shard_id is 'w13'; experts that narrowgauge pads need gate and up apart")
        width = expert_data.shape[shard_dim] // (1 if shard_id == "w2" else 2)
        loaded_weight = _extended(loaded_weight, shard_dim, width * self.moe_tp_size)
    original(self, expert_data, shard_dim, shard_id, loaded_weight, *args, **kwargs)


HOOKS: dict[str, Hook] = {f"{MOE_LAYER}._load_w13": _load, f"{MOE_LAYER}._load_w2": _load}
