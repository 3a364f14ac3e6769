"""The weights and settings of one MoE layer."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from narrowgauge._checks import require_choice, require_device, require_int, require_limit, wrong_type
from narrowgauge._library import Device
from narrowgauge._qtensor import PER_BLOCK, QTensor
from narrowgauge._shard import shard_weights

# The MoE ops' arguments: the weights with their scales, and what flatten_settings returns.
FlatExperts = tuple[tuple[Any, ...], tuple[Any, ...]]

DEFAULT_SETTINGS = (0, 0, None, None)

_ACTIVATIONS = {"silu": 0, "gelu": 1, "gelu_tanh": 2}  # ng_activation
_ALIGNMENT = 16


def flatten_settings(
    activation: str, limit: float | None, token_scale: torch.Tensor | None, hidden_scale: torch.Tensor | None
) -> tuple[Any, ...]:
    """The ops' arguments for these settings; none if they are DEFAULT_SETTINGS."""
    if activation == "silu" and limit is None and token_scale is None and hidden_scale is None:
        return ()
    return _ACTIVATIONS[activation], 0 if limit is None else limit, token_scale, hidden_scale


@dataclass(frozen=True, eq=False)
class Experts:
    """Gated MLPs, stored as a checkpoint stores them. The tensors are read in place and never copied.

    Attributes:
        gate_up: [E, 2I, H] in PER_BLOCK scales, gate rows first.
        down: [E, H, I] in PER_BLOCK scales.
        activation: "silu", "gelu" or "gelu_tanh".
        limit: with a limit l, an expert computes act(min(gate, l)) * clamp(up, -l, l).
        input_scales: static scales of the tokens and of the hidden activations, each one float32 value on
            the weights' device, or None for dynamic PER_GROUP scales.
    """

    gate_up: QTensor
    down: QTensor
    activation: str = field(default="silu", kw_only=True)
    limit: float | None = field(default=None, kw_only=True)
    input_scales: tuple[torch.Tensor | None, torch.Tensor | None] = field(default=(None, None), kw_only=True)
    _flat: FlatExperts = field(init=False, repr=False)

    def __post_init__(self) -> None:
        _check_weight("gate_up", self.gate_up)
        _check_weight("down", self.down)
        require_device("down", self.down.data, "gate_up", self.gate_up.data)
        count, hidden, intermediate = self.down.shape
        if self.gate_up.shape != (count, 2 * intermediate, hidden):
            raise ValueError(
                f"gate_up has shape {list(self.gate_up.shape)}; beside down of shape {list(self.down.shape)}, "
                f"which is [E, H, I], it must be [E, 2I, H] = {[count, 2 * intermediate, hidden]}"
            )
        if hidden % _ALIGNMENT or intermediate % _ALIGNMENT:
            raise ValueError(
                f"gate_up and down have H = {hidden} and I = {intermediate}; both must be multiples of 16"
            )
        require_choice("activation", self.activation, _ACTIVATIONS)
        require_limit("limit", self.limit)
        if not isinstance(self.input_scales, (tuple, list)) or len(self.input_scales) != 2:
            raise TypeError(f"input_scales is {self.input_scales!r}; it must be a pair (tokens, hidden)")
        object.__setattr__(self, "input_scales", tuple(self.input_scales))
        for index, scale in enumerate(self.input_scales):
            _check_input_scale(f"input_scales[{index}]", scale, self.gate_up.data)

        tensors = (self.gate_up.data, self.gate_up.scale, self.down.data, self.down.scale)
        settings = flatten_settings(self.activation, self.limit, *self.input_scales)
        object.__setattr__(self, "_flat", (tensors, settings))

    def to(self, device: Device) -> Experts:
        """The same experts on `device`."""
        gate_up, down = self.gate_up.to(device), self.down.to(device)
        tokens, hidden = (None if scale is None else scale.to(device) for scale in self.input_scales)
        return replace(self, gate_up=gate_up, down=down, input_scales=(tokens, hidden))

    def shard(self, rank: int, world: int) -> Experts:
        """A copy of this rank's slice of I, for tensor parallelism: the ranks' outputs sum to the layer's.

        A slice that cuts scale blocks is padded with zeros out to whole blocks, so every scale is kept.
        """
        require_int("world", world, 1)
        require_int("rank", rank, 0)
        if rank >= world:
            raise ValueError(f"rank is {rank}; it must be below world, which is {world}")
        intermediate = self.down.shape[2]
        if intermediate % world:
            raise ValueError(f"world is {world}; it must divide I, which is {intermediate}")
        width = intermediate // world
        gate_up, down = shard_weights(self.gate_up, self.down, rank * width, (rank + 1) * width)
        return replace(self, gate_up=gate_up, down=down)


def _check_weight(name: str, weight: QTensor) -> None:
    if not isinstance(weight, QTensor):
        raise wrong_type(name, weight, "a QTensor")
    if weight.data.dim() != 3:
        raise ValueError(f"{name} has shape {list(weight.shape)}; it must have three axes, experts first")
    if weight.block != PER_BLOCK:
        raise ValueError(f"{name} has block {weight.block}; it must be PER_BLOCK, {PER_BLOCK}")


def _check_input_scale(name: str, scale: torch.Tensor | None, weight: torch.Tensor) -> None:
    if scale is None:
        return
    if not isinstance(scale, torch.Tensor):
        raise wrong_type(name, scale, "a torch.Tensor or None")
    if scale.dtype != torch.float32 or scale.numel() != 1:
        raise ValueError(
            f"{name} has dtype {scale.dtype} and shape {list(scale.shape)}; it must be one float32 value"
        )
    require_device(name, scale, "gate_up", weight)
