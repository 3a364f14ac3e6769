"""Calls of `ng.moe` and `ng.masked_moe`, and builders of random ones."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

import narrowgauge as ng
from narrowgauge._qtensor import tensors_of
from narrowgauge.selftest import reference
from narrowgauge.selftest.calls import AnyCall, summary
from narrowgauge.selftest.checks import (
    ROWS_FOR_A_MEDIAN,
    Checker,
    moe_checks,
    unwritten_check,
    worst_row_error,
)
from narrowgauge.selftest.memory import (
    Layout,
    column_major,
    laid_out,
    padded,
    poison_matrices,
    poison_rows,
    poison_where,
    tensors_in,
)
from narrowgauge.selftest.operands import (
    FP8_LAYOUTS,
    quantized,
    random_experts,
    random_ids,
    random_values,
    sent,
    whole_groups,
)

SomeLayer = TypeVar("SomeLayer", bound="LayerCall")


@dataclasses.dataclass(frozen=True, repr=False)
class LayerCall(AnyCall):
    x: Tensor | ng.QTensor
    experts: ng.Experts

    @property
    def device(self) -> torch.device:
        return self.experts.down.data.device

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self.x.shape

    @property
    def out_dtype(self) -> torch.dtype:
        return torch.bfloat16 if isinstance(self.x, ng.QTensor) else self.x.dtype

    def terms(self) -> int:
        return 3 * math.prod(self.x.shape) * self.experts.down.shape[2]

    def with_experts(self: SomeLayer, **changes: Any) -> SomeLayer:
        return self.but(experts=dataclasses.replace(self.experts, **changes))

    def with_weights(self: SomeLayer, change: Callable[[ng.QTensor], ng.QTensor]) -> SomeLayer:
        return self.with_experts(gate_up=change(self.experts.gate_up), down=change(self.experts.down))

    def with_biases(self: SomeLayer, dtype: torch.dtype = torch.bfloat16) -> SomeLayer:
        """Half as large as the sums."""
        shapes = (weight.shape[:2] for weight in (self.experts.gate_up, self.experts.down))
        return self.with_experts(biases=[(torch.randn(s, device=self.device) / 2).to(dtype) for s in shapes])

    def without_gate(self: SomeLayer) -> SomeLayer:
        """Keeps the first half of gate_up, as a view."""
        weight, rows = self.experts.gate_up, self.experts.down.shape[2]
        blocks = reference.scale_shape((rows, 1), weight.block)[0]
        parts = {
            name: part[:, : rows if name == "data" else blocks] for name, part in tensors_of(weight).items()
        }
        half = dataclasses.replace(weight, **parts)
        up_bias, down_bias = self.experts.biases
        biases = (None if up_bias is None else up_bias[:, :rows], down_bias)
        return self.with_experts(gate_up=half, biases=biases, gated=False)

    def with_a_scale_for_each_expert(self: SomeLayer) -> SomeLayer:
        """Each static scale becomes one for each expert, from half to twice as large."""
        count = self.experts.down.shape[0]
        return self.with_experts(
            input_scales=[
                None if scale is None else scale * (torch.rand(count, device=self.device) * 2 - 1).exp2()
                for scale in self.experts.input_scales
            ]
        )

    def with_padded_weights(self: SomeLayer, scale_layout: Layout = column_major) -> SomeLayer:
        """Their scales, biases and static scales may have any strides."""
        return self.with_weights(lambda weight: laid_out(weight, padded, scale_layout)).with_experts(
            biases=[laid_out(bias, column_major) for bias in self.experts.biases],
            input_scales=[
                column_major(scale) if scale is not None and scale.numel() > 1 else scale
                for scale in self.experts.input_scales
            ],
        )

    def poison_experts(self, unused: Tensor) -> None:
        experts = self.experts
        poison_matrices(experts.gate_up, unused)
        poison_matrices(experts.down, unused)
        for tensor in tensors_in(*experts.biases, *experts.input_scales):
            if tensor.numel() > 1:
                poison_where(tensor, unused)

    def tensors(self) -> list[Tensor]:
        x, experts, *others = self.args
        return tensors_in(experts.gate_up, experts.down, *experts.input_scales, *experts.biases, x, *others)

    def layer_summary(self) -> str:
        experts = self.experts
        parts = [
            f"x {summary(self.x)}",
            f"E, H, I = {tuple(experts.down.shape)}",
            f"gate_up {summary(experts.gate_up)}",
            f"down {summary(experts.down)}",
            experts.activation,
        ]
        flags = ("gated", "interleaved", "weight_on_input", "quantize_inputs")
        for name in ("limit", "limit_after", "alpha", "beta", *flags):
            if (value := getattr(experts, name)) is not getattr(ng.Experts, name):
                parts.append(f"{name}={value}")
        for name, pair in (("static scales", experts.input_scales), ("biases", experts.biases)):
            if tensors_in(*pair):
                parts.append(f"{name} {summary(pair[0])} and {summary(pair[1])}")
        return "; ".join(filter(None, [*parts, summary(self.options)]))


@dataclasses.dataclass(frozen=True, repr=False)
class Call(LayerCall):
    """The arguments of `ng.moe`, other than `out`."""

    weights: Tensor
    ids: Tensor
    expert_map: Tensor | None = None
    routed_scale: float = 1.0
    add: Tensor | None = None

    def __repr__(self) -> str:
        return f"moe(top_k = {self.ids.shape[1]}; {self.layer_summary()})"

    @property
    def function(self) -> Callable[..., Tensor]:
        return ng.moe

    @property
    def args(self) -> tuple[Any, ...]:
        return self.x, self.experts, self.weights, self.ids

    @property
    def keywords(self) -> dict[str, Any]:
        return {"expert_map": self.expert_map, "routed_scale": self.routed_scale, "add": self.add}

    @property
    def routing(self) -> Tensor:
        return self.ids

    def with_routing(self, routing: Tensor) -> "Call":
        return self.but(ids=routing)

    def with_layouts(self, layout: Layout, scale_layout: Layout = column_major) -> "Call":
        return self.with_padded_weights(scale_layout).but(
            x=laid_out(self.x, layout, scale_layout),
            add=laid_out(self.add, layout),
            weights=layout(self.weights),
            ids=column_major(self.ids),
            expert_map=laid_out(self.expert_map, column_major),
        )

    def with_unused_parts_poisoned(self) -> "Call":
        """In place: the experts that no id names, and the router weights of ids that name no expert."""
        count = self.experts.down.shape[0]
        local = reference.local_ids(self.ids, count, self.expert_map)
        self.poison_experts(reference.slots_of_each_expert(local, count) == 0)
        self.weights.masked_fill_(local == count, math.nan)
        return self

    def terms(self) -> int:
        # The CPU's plans differ in how they sum and in their passes, and one scheme is enough to test those.
        return 0 if self.experts.down.block == ng.PER_BLOCK else super().terms()

    def rows(self, start: int, stop: int) -> "Call":
        """The call on some of its tokens. They must not straddle scale blocks that `start` cuts."""
        x: Tensor | ng.QTensor
        if isinstance(self.x, ng.QTensor):
            height = reference.block_lengths(self.x.shape, self.x.block)[0]
            x = ng.QTensor(
                self.x.data[start:stop], self.x.scale[start // height : -(-stop // height)], self.x.block
            )
        else:
            x = self.x[start:stop]
        add = None if self.add is None else self.add[start:stop]
        return self.but(x=x, weights=self.weights[start:stop], ids=self.ids[start:stop], add=add)

    def expected(self) -> Tensor:
        return reference.moe(*self.args, **self.keywords)

    def checker(self) -> Checker:
        expected = self.expected()
        return lambda out: moe_checks(out, expected, worst=worst_row_error(self.experts))


@dataclasses.dataclass(frozen=True, repr=False)
class BatchedCall(Call):
    """Runs `batch` tokens at a time, so that the plans for a few tokens give enough rows for a median."""

    batch: int = 1

    def __repr__(self) -> str:
        return f"{super().__repr__()}, {self.batch} tokens at a time"

    def run(self, out: Tensor | None = None) -> Tensor:
        out = self.poisoned_out() if out is None else out
        for start in range(0, len(out), self.batch):
            Call.run(self.rows(start, start + self.batch), out[start : start + self.batch])
        return out

    def workspace_bytes(self) -> int:
        return Call.workspace_bytes(self.rows(0, self.batch))

    def plans(self) -> list[str]:
        return Call.plans(self.rows(0, self.batch))


@dataclasses.dataclass(frozen=True, repr=False)
class MaskedCall(LayerCall):
    """The arguments of `ng.masked_moe`, other than `out`."""

    counts: Tensor
    note: str = ""  # what the counts were made from, for messages

    def __repr__(self) -> str:
        return f"masked_moe({'; '.join(filter(None, [self.note, self.layer_summary()]))})"

    @property
    def function(self) -> Callable[..., Tensor]:
        return ng.masked_moe

    @property
    def args(self) -> tuple[Any, ...]:
        return self.x, self.experts, self.counts

    @property
    def keywords(self) -> dict[str, Any]:
        return {}

    @property
    def routing(self) -> Tensor:
        return self.counts

    @property
    def activations(self) -> Tensor | ng.QTensor:
        return self.x

    def with_routing(self, routing: Tensor) -> "MaskedCall":
        return self.but(counts=routing, note="")

    def with_activations(self, x: Tensor | ng.QTensor) -> "MaskedCall":
        return self.but(x=x)

    def with_layouts(self, layout: Layout, scale_layout: Layout = column_major) -> "MaskedCall":
        x = laid_out(self.x, layout, scale_layout)
        return self.with_padded_weights(scale_layout).but(x=x, counts=column_major(self.counts))

    def live_rows(self) -> Tensor:
        return reference.live_rows(self.counts, self.x.shape[1])

    def with_unused_parts_poisoned(self) -> "MaskedCall":
        """In place: the rows past each count, and the experts that have no rows."""
        poison_rows(self.x, ~self.live_rows())
        self.poison_experts(self.counts <= 0)
        return self

    def expected(self) -> Tensor:
        return reference.masked_moe(*self.args)

    def checker(self) -> Checker:
        expected, live = self.expected(), self.live_rows()
        worst = worst_row_error(self.experts)
        return lambda out: [unwritten_check(out, live), *moe_checks(out, expected, live, worst)]


def random_call(
    device: torch.device,
    *,
    tokens: int = 64,
    experts: int = 6,
    top_k: int = 2,
    hidden: int = 272,
    intermediate: int = 144,
    dtype: torch.dtype = torch.bfloat16,
    scheme: str = "block",
) -> Call:
    """By default the last scale blocks are ragged, and the up rows start in the middle of one.

    H and I are rounded up to whole groups.
    """
    hidden, intermediate = whole_groups(hidden, scheme), whole_groups(intermediate, scheme)
    return Call(
        random_values((tokens, hidden), device, dtype),
        random_experts(device, experts, hidden, intermediate, scheme),
        torch.rand(tokens, top_k, device=device) * 0.75 + 0.25,
        random_ids(device, tokens, top_k, experts),
    )


def random_masked_call(
    device: torch.device,
    counts: Sequence[int],
    *,
    capacity: int | None = None,
    hidden: int = 272,
    intermediate: int = 144,
    tokens: str = "bfloat16",
    scheme: str = "block",
) -> MaskedCall:
    """`tokens` names a dtype or an FP8 layout. Nothing is poisoned yet."""
    hidden, intermediate = whole_groups(hidden, scheme), whole_groups(intermediate, scheme)
    shape = (len(counts), capacity or max(counts), hidden)
    x = random_values(shape, device, torch.float16 if tokens == "float16" else torch.bfloat16)
    return MaskedCall(
        quantized(x, FP8_LAYOUTS[tokens]) if tokens in FP8_LAYOUTS else x,
        random_experts(device, len(counts), hidden, intermediate, scheme),
        sent(counts, torch.int32, device),
        note=f"counts {list(counts)[:24]}",
    )


def rows_for(batch: int) -> int:
    """Enough tokens, in whole batches, for the promise about the median to apply."""
    return batch * math.ceil(ROWS_FOR_A_MEDIAN / batch)
