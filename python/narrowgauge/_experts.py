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
from narrowgauge._formats import FORMATS, LAYOUTS
from narrowgauge._library import Device
from narrowgauge._qtensor import QTensor, any_of
from narrowgauge._shard import shard_weights

# The MoE ops' arguments: the weights, and what flatten_settings returns.
FlatExperts = tuple[Arguments, Arguments]

DEFAULT_SETTINGS = (0, 0, None, None)


def flatten_settings(
    activation: str, limit: float | None, token_scale: torch.Tensor | None, hidden_scale: torch.Tensor | None
) -> Arguments:
    """The ops' arguments for these settings, or none in place of DEFAULT_SETTINGS."""
    if activation == "silu" and limit is None and token_scale is None and hidden_scale is None:
        return ()
    return ACTIVATIONS[activation], 0 if limit is None else limit, token_scale, hidden_scale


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
        _check_match(self.gate_up, self.down)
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

        gate_up, down = ((w.data, w.scale, LAYOUTS[w.block, w.format]) for w in (self.gate_up, self.down))
        settings = flatten_settings(self.activation, self.limit, *self.input_scales)
        object.__setattr__(self, "_flat", (gate_up + down, settings))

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
    blocks = FORMATS[weight.format].expert_blocks
    if weight.block not in blocks:
        raise ValueError(f"{name} has block {weight.block}; it must be {any_of(blocks)}")


def _check_match(gate_up: QTensor, down: QTensor) -> None:
    format = FORMATS[gate_up.format]
    blocks = [block for block in format.expert_blocks if block[1] == gate_up.block[1]]
    if FORMATS[down.format].code != format.code or down.block not in blocks:
        raise ValueError(
            f"down has format {down.format!r} and block {down.block}; beside gate_up of block {gate_up.block} "
            f"it must have gate_up's format, {gate_up.format!r}, and block {any_of(blocks)}"
        )
