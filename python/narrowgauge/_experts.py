"""The weights and settings of one MoE layer."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch

from narrowgauge._activation import (
    ACTIVATION_CODES,
    INTERLEAVED,
    LIMIT_AFTER,
    UNGATED,
    WEIGHT_ON_INPUT,
    WEIGHT_ONLY,
    WITH_PARAMETERS,
    require_parameters,
)
from narrowgauge._bounds import WIDTH_MULTIPLE
from narrowgauge._calls import Arguments
from narrowgauge._checks import (
    require_bias,
    require_choice,
    require_device,
    require_flag,
    require_int,
    require_limit,
    require_static_scale,
    wrong_type,
)
from narrowgauge._formats import FORMATS, LAYOUTS
from narrowgauge._library import Device
from narrowgauge._qtensor import PER_BLOCK, QTensor, any_of, extra_of, require_storages, require_takes_fp8
from narrowgauge._shard import Slice

Pair = tuple[torch.Tensor | None, torch.Tensor | None]  # for gate_up's GEMM, and for down's

# The MoE ops' arguments in three runs: the weights; (activation, limit, token_scale, hidden_scale), or none in
# place of DEFAULT_SETTINGS; and (gate_up_bias, down_bias, alpha, beta, gate_up_extra, down_extra), or none if all are None.
FlatExperts = tuple[Arguments, Arguments, Arguments]

DEFAULT_SETTINGS = (0, 0, None, None)
DEFAULT_EXTRAS = (None,) * 6


@dataclass(frozen=True, eq=False)
class Experts:
    """MLPs, stored as a checkpoint stores them. The tensors are read in place and never copied.

    Attributes:
        gate_up: [E, 2I, H], gate rows first.
        down: [E, H, I]. Both are e4m3 PER_BLOCK; or e4m3, each PER_ROW or PER_TENSOR; or MXFP8; or MXFP4; or
            NVFP4; or int4 or int8, with the same block in both.
        activation, limit, limit_after, alpha, beta: as in `act_and_mul`.
        input_scales: static scales of the tokens and of the hidden activations. Each is float32 on the weights'
            device, one value or [E]; or None for dynamic scales.
        biases: [E, 2I] in the order of gate_up's rows, and [E, H]; float32, bfloat16 or float16, or None.
            Down's is inside the router's weight.
        gated: if False, gate_up is [E, I, H], and an expert is down(act(gate_up(x))).
        interleaved: gate_up's even rows are the gate, and its odd rows up.
        weight_on_input: the router's weight multiplies the token, and not the expert's output.
        quantize_inputs: if False, tokens and hidden activations stay in 16 bits. NVFP4, int8, and int4 with
            zero points need that.
    """

    gate_up: QTensor
    down: QTensor
    activation: str = field(default="silu", kw_only=True)
    limit: float | None = field(default=None, kw_only=True)
    input_scales: Pair = field(default=(None, None), kw_only=True)
    biases: Pair = field(default=(None, None), kw_only=True)
    gated: bool = field(default=True, kw_only=True)
    interleaved: bool = field(default=False, kw_only=True)
    weight_on_input: bool = field(default=False, kw_only=True)
    limit_after: bool = field(default=False, kw_only=True)
    alpha: float | None = field(default=None, kw_only=True)
    beta: float | None = field(default=None, kw_only=True)
    quantize_inputs: bool = field(default=True, kw_only=True)
    _flat: FlatExperts = field(init=False, repr=False)

    def __post_init__(self) -> None:
        for name, meaning in (("input_scales", "(tokens, hidden)"), ("biases", "(gate_up, down)")):
            pair = getattr(self, name)
            if not isinstance(pair, (tuple, list)) or len(pair) != 2:
                raise TypeError(f"{name} is {pair!r}; it must be a pair {meaning}")
            object.__setattr__(self, name, tuple(pair))
        self._check_settings()
        self._check_tensors()

        gate_up, down = ((w.data, w.scale, LAYOUTS[w.block, w.format]) for w in (self.gate_up, self.down))
        flat = flatten(
            gate_up + down,
            scalars_of(self),
            *self.input_scales,
            *self.biases,
            extra_of(self.gate_up),
            extra_of(self.down),
        )
        object.__setattr__(self, "_flat", flat)

    def _check_settings(self) -> None:
        require_choice("activation", self.activation, ACTIVATION_CODES)
        require_limit("limit", self.limit)
        require_parameters(self.activation, self.limit, self.limit_after, self.alpha, self.beta)
        require_flag("gated", self.gated)
        require_flag("interleaved", self.interleaved)
        require_flag("weight_on_input", self.weight_on_input)
        require_flag("quantize_inputs", self.quantize_inputs)
        if not self.quantize_inputs and any(scale is not None for scale in self.input_scales):
            raise ValueError(
                "input_scales is set and quantize_inputs is False; nothing would be quantised with them"
            )
        if not self.gated and self.activation in WITH_PARAMETERS:
            raise ValueError(f"gated is False and activation is {self.activation!r}, which needs a gate")
        if not self.gated and self.interleaved:
            raise ValueError("interleaved is True and gated is False; only gate and up rows can alternate")

    def _check_tensors(self) -> None:
        _check_weight("gate_up", self.gate_up)
        _check_weight("down", self.down)
        _check_match(self.gate_up, self.down)
        if self.quantize_inputs:
            for name, weight in (("gate_up", self.gate_up), ("down", self.down)):
                require_takes_fp8(name, weight, "quantize_inputs must be False")
        leader = self.gate_up.data
        require_device("down", self.down.data, "gate_up", leader)
        count, hidden, intermediate = self.down.shape
        axis, rows = ("2I", 2 * intermediate) if self.gated else ("I", intermediate)
        if self.gate_up.shape != (count, rows, hidden):
            raise ValueError(
                f"gate_up has shape {list(self.gate_up.shape)}; beside down of shape {list(self.down.shape)}, "
                f"which is [E, H, I], it must be [E, {axis}, H] = {[count, rows, hidden]}"
            )
        if hidden % WIDTH_MULTIPLE or intermediate % WIDTH_MULTIPLE:
            raise ValueError(
                f"gate_up and down have H = {hidden} and I = {intermediate}; both must be multiples of 16"
            )
        if self.interleaved and self.gate_up.block == PER_BLOCK:
            raise ValueError(
                f"interleaved is True and gate_up has block {PER_BLOCK}; interleaved rows must not be in such blocks"
            )
        for index, scale in enumerate(self.input_scales):
            require_static_scale(f"input_scales[{index}]", scale, "gate_up", leader, count)
        require_bias("biases[0]", self.biases[0], f"[E, {axis}]", (count, rows), "gate_up", leader)
        require_bias("biases[1]", self.biases[1], "[E, H]", (count, hidden), "gate_up", leader)

    def to(self, device: Device) -> Experts:
        """The same experts on `device`."""

        def moved(pair: Pair) -> Pair:
            first, second = (None if tensor is None else tensor.to(device) for tensor in pair)
            return first, second

        gate_up, down = self.gate_up.to(device), self.down.to(device)
        return replace(
            self, gate_up=gate_up, down=down, input_scales=moved(self.input_scales), biases=moved(self.biases)
        )

    def shard(self, rank: int, world: int) -> Experts:
        """A copy of this rank's slice of I, for tensor parallelism: the ranks' outputs sum to the layer's.

        A slice that cuts scale blocks is padded with zeros out to whole blocks, so every scale is kept.
        Only rank 0 has down's bias.
        """
        require_int("world", world, 1)
        require_int("rank", rank, 0)
        if rank >= world:
            raise ValueError(f"rank is {rank}; it must be below world, which is {world}")
        intermediate = self.down.shape[2]
        if intermediate % world:
            raise ValueError(f"world is {world}; it must divide I, which is {intermediate}")
        require_storages(self.gate_up)
        require_storages(self.down)
        width = intermediate // world
        part = Slice(self.down, rank * width, (rank + 1) * width, self.gated, self.interleaved)
        up_bias, down_bias = self.biases
        biases = (
            None if up_bias is None else part.of_rows(up_bias),
            None if down_bias is None or rank > 0 else down_bias.detach().clone(),
        )
        return replace(
            self, gate_up=part.of_gate_up(self.gate_up), down=part.of_down(self.down), biases=biases
        )


def scalars_of(experts: Experts) -> Arguments:
    """As the ops take them: the activation with its flags, the limit, alpha and beta."""
    code = (
        ACTIVATION_CODES[experts.activation]
        + LIMIT_AFTER * experts.limit_after
        + INTERLEAVED * experts.interleaved
        + UNGATED * (not experts.gated)
        + WEIGHT_ON_INPUT * experts.weight_on_input
        + WEIGHT_ONLY * (not experts.quantize_inputs)
    )
    return code, 0 if experts.limit is None else experts.limit, experts.alpha, experts.beta


def flatten(
    weights: Arguments,
    scalars: Arguments,
    token_scale: torch.Tensor | None,
    hidden_scale: torch.Tensor | None,
    gate_up_bias: torch.Tensor | None,
    down_bias: torch.Tensor | None,
    gate_up_extra: torch.Tensor | None,
    down_extra: torch.Tensor | None,
) -> FlatExperts:
    code, limit, alpha, beta = scalars
    usual = code == 0 and limit == 0 and token_scale is None and hidden_scale is None
    plain = gate_up_bias is None and down_bias is None and alpha is None and beta is None
    plain = plain and gate_up_extra is None and down_extra is None
    return (
        weights,
        () if usual else (code, limit, token_scale, hidden_scale),
        () if plain else (gate_up_bias, down_bias, alpha, beta, gate_up_extra, down_extra),
    )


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
