"""The weights and settings of one MoE layer."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch

from narrowgauge._activation import ACTIVATIONS
from narrowgauge._bounds import WIDTH_MULTIPLE
from narrowgauge._calls import Arguments
from narrowgauge._checks import (
    require_choice,
    require_device,
    require_int,
    require_limit,
    require_static_scale,
    wrong_type,
)
from narrowgauge._library import Device
from narrowgauge._qtensor import BLOCK_SIDE, PER_BLOCK, PER_ROW, PER_TENSOR, QTensor
from narrowgauge._shard import shard_weights

# The MoE ops' arguments: the weights with their scales, and what flatten_settings returns.
FlatExperts = tuple[Arguments, Arguments]

DEFAULT_SETTINGS = (BLOCK_SIDE, 0, 0, None, None)


def flatten_settings(
    block_columns: int,
    activation: str,
    limit: float | None,
    token_scale: torch.Tensor | None,
    hidden_scale: torch.Tensor | None,
) -> Arguments:
    """The ops' arguments for these settings, or a start of them that DEFAULT_SETTINGS completes."""
    if activation == "silu" and limit is None and token_scale is None and hidden_scale is None:
        return () if block_columns == BLOCK_SIDE else (block_columns,)
    return block_columns, ACTIVATIONS[activation], 0 if limit is None else limit, token_scale, hidden_scale


@dataclass(frozen=True, eq=False)
class Experts:
    """Gated MLPs, stored as a checkpoint stores them. The tensors are read in place and never copied.

    Attributes:
        gate_up: [E, 2I, H], gate rows first.
        down: [E, H, I]. Both are e4m3 PER_BLOCK; or e4m3, each PER_ROW or PER_TENSOR; or int4 with one
            size of group.
        activation: "silu", "gelu" or "gelu_tanh".
        limit: with a limit l, an expert computes act(min(gate, l)) * clamp(up, -l, l).
        input_scales: static scales of the tokens and of the hidden activations, each one float32 value on
            the weights' device, or None for dynamic scales.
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
        if _kind(self.gate_up) != _kind(self.down):
            raise ValueError(
                f"down has format {self.down.format!r} and block {self.down.block}; beside gate_up of format "
                f"{self.gate_up.format!r} and block {self.gate_up.block} it must be {_kind(self.gate_up)}"
            )
        require_device("down", self.down.data, "gate_up", self.gate_up.data)
        count, hidden, intermediate = self.down.shape
        if self.gate_up.shape != (count, 2 * intermediate, hidden):
            raise ValueError(
                f"gate_up has shape {list(self.gate_up.shape)}; beside down of shape {list(self.down.shape)}, "
                f"which is [E, H, I], it must be [E, 2I, H] = {[count, 2 * intermediate, hidden]}"
            )
        if hidden % WIDTH_MULTIPLE or intermediate % WIDTH_MULTIPLE:
            raise ValueError(
                f"gate_up and down have H = {hidden} and I = {intermediate}; both must be multiples of 16"
            )
        require_choice("activation", self.activation, ACTIVATIONS)
        require_limit("limit", self.limit)
        if not isinstance(self.input_scales, (tuple, list)) or len(self.input_scales) != 2:
            raise TypeError(f"input_scales is {self.input_scales!r}; it must be a pair (tokens, hidden)")
        object.__setattr__(self, "input_scales", tuple(self.input_scales))
        for index, scale in enumerate(self.input_scales):
            require_static_scale(f"input_scales[{index}]", scale, "gate_up", self.gate_up.data)

        tensors = (self.gate_up.data, self.gate_up.scale, self.down.data, self.down.scale)
        settings = flatten_settings(self.down.block[1], self.activation, self.limit, *self.input_scales)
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
    if weight.format == "e4m3" and weight.block not in (PER_BLOCK, PER_ROW, PER_TENSOR):
        raise ValueError(f"{name} has block {weight.block}; it must be PER_BLOCK, PER_ROW or PER_TENSOR")


def _kind(weight: QTensor) -> str:
    """What gate_up and down must have in common."""
    if weight.format != "e4m3":
        return f"int4 in groups of {weight.block[1]}"
    return "e4m3 PER_BLOCK" if weight.block == PER_BLOCK else "e4m3 PER_ROW or PER_TENSOR"
