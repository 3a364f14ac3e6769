"""Builders of `ng.moe` and `ng.masked_moe` calls. Data is made on the device, from torch's seeded generator."""

import dataclasses
import math
import os
import random

import torch

import narrowgauge as ng
from narrowgauge._plans import workspace_bytes
from support import reference
from support.checks import ROWS_FOR_A_MEDIAN, moe_fault
from support.memory import (
    column_major,
    laid_out,
    padded,
    poison_matrices,
    poison_rows,
    poisoned,
    tensors_in,
)
from support.reference import E4M3

BLOCKS = {"tensor": ng.PER_TENSOR, "row": ng.PER_ROW, "group": ng.PER_GROUP, "block": ng.PER_BLOCK}
FP8_LAYOUTS = BLOCKS | {"band": (128, -1), "slab": (-1, 128)}
INT4_LAYOUTS = {"int4": (1, 128), "int4g64": (1, 64)}
LAYOUTS = FP8_LAYOUTS | INT4_LAYOUTS
ACTIVATIONS = ["silu", "gelu", "gelu_tanh"]

# A scheme names the layout of an MoE layer's weights, or of gate_up and of down.
SCHEMES = ["block", "row", "tensor", "row_tensor", "tensor_row", "int4", "int4g64"]
MAIN_SCHEMES = ["block", "row", "int4", "int4g64"]

MOST_TERMS_FOR_EVERY_CPU_PLAN = 2**20
MOST_PLANS = int(os.environ.get("NARROWGAUGE_TEST_PLANS", 10**6))


def summary(value):
    """Reads no data, so that it can still be printed after a GPU fault."""
    if isinstance(value, ng.QTensor):
        return f"{value.format} {summary(value.data)} in blocks {value.block}, scale strides {value.scale.stride()}"
    if isinstance(value, torch.Tensor):
        strides = "" if value.is_contiguous() else f" strides {value.stride()}"
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{strides}"
    if isinstance(value, ng.Options):
        return ", ".join(f"{name}={setting!r}" for name, setting in vars(value).items() if setting)
    return str(value)


class AnyCall:
    """A frozen dataclass with `function`, `args`, `keywords` and `options`, and the result's shape and dtype."""

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def with_options(self, **changes):
        return self.but(options=dataclasses.replace(self.options, **changes))

    def run(self, out=None):
        return self.function(*self.args, **self.keywords, out=out, options=self.options)

    def poisoned_out(self):
        return poisoned(self.out_shape, self.out_dtype, self.device)

    def workspace_bytes(self):
        return workspace_bytes(self.function, *self.args, **self.keywords, options=self.options)

    def plans(self):
        return ng.plans(self.function, *self.args, **self.keywords, options=self.options)

    def under_every_plan(self):
        """Pairs of a plan and this call forced to use it."""
        return [(plan, self.with_options(plan=plan)) for plan in self.plans_to_test()]

    def plans_to_test(self):
        """All of them, unless the CPU would be slow (its last plan is plain C++) or the user asked for fewer."""
        chosen, *others = self.plans()
        if self.device.type == "cpu" and self.terms() > MOST_TERMS_FOR_EVERY_CPU_PLAN:
            return [chosen]
        if len(others) >= MOST_PLANS:
            others = random.Random(repr(self)).sample(others, MOST_PLANS - 1)
        return [chosen, *others]


class LayerCall(AnyCall):
    @property
    def out_shape(self):
        return self.x.shape

    @property
    def out_dtype(self):
        return torch.bfloat16 if isinstance(self.x, ng.QTensor) else self.x.dtype

    def terms(self):
        return 3 * math.prod(self.x.shape) * self.experts.down.shape[2]

    def with_experts(self, **changes):
        return self.but(experts=dataclasses.replace(self.experts, **changes))

    def with_padded_weights(self):
        """Weights take no other layout, because they are never copied."""
        return self.with_experts(
            gate_up=laid_out(self.experts.gate_up, padded), down=laid_out(self.experts.down, padded)
        )

    def tensors(self):
        x, experts, *others = self.args
        return tensors_in(experts.gate_up, experts.down, *experts.input_scales, x, *others)

    def layer_summary(self):
        gate_up, down = self.experts.gate_up, self.experts.down
        static = [scale is not None for scale in self.experts.input_scales]
        return (
            f"x {summary(self.x)}; E, H, I = {tuple(down.shape)}; {down.format} in blocks {gate_up.block} and "
            f"{down.block}; {self.experts.activation}; static scales {static}; {summary(self.options)}"
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Call(LayerCall):
    """The arguments of `ng.moe`, other than `out`."""

    function = staticmethod(ng.moe)

    x: torch.Tensor | ng.QTensor
    experts: ng.Experts
    weights: torch.Tensor
    ids: torch.Tensor
    expert_map: torch.Tensor | None = None
    routed_scale: float = 1.0
    add: torch.Tensor | None = None
    options: ng.Options = dataclasses.field(default_factory=ng.Options)

    def __repr__(self):
        return f"moe(top_k = {self.ids.shape[1]}; {self.layer_summary()})"

    @property
    def args(self):
        return self.x, self.experts, self.weights, self.ids

    @property
    def keywords(self):
        return {"expert_map": self.expert_map, "routed_scale": self.routed_scale, "add": self.add}

    @property
    def device(self):
        return self.ids.device

    def with_layouts(self, layout):
        """Every tensor as a view into poison."""
        return self.with_padded_weights().but(
            x=laid_out(self.x, layout),
            add=laid_out(self.add, layout),
            weights=layout(self.weights),
            ids=column_major(self.ids),
            expert_map=laid_out(self.expert_map, column_major),
        )

    def terms(self):
        # The CPU's plans differ in how they sum and in their passes, and one scheme is enough to test those.
        return 0 if self.experts.down.block == ng.PER_BLOCK else super().terms()

    def rows(self, start, stop):
        """The call on some of its tokens. They must not straddle scale blocks that `start` cuts."""
        if isinstance(self.x, ng.QTensor):
            height = reference.block_lengths(self.x.shape, self.x.block)[0]
            x = ng.QTensor(
                self.x.data[start:stop], self.x.scale[start // height : -(-stop // height)], self.x.block
            )
        else:
            x = self.x[start:stop]
        add = None if self.add is None else self.add[start:stop]
        return self.but(x=x, weights=self.weights[start:stop], ids=self.ids[start:stop], add=add)

    def expected(self):
        return reference.moe(*self.args, **self.keywords)


@dataclasses.dataclass(frozen=True, repr=False)
class MaskedCall(LayerCall):
    """The arguments of `ng.masked_moe`, other than `out`."""

    function = staticmethod(ng.masked_moe)

    x: torch.Tensor | ng.QTensor
    experts: ng.Experts
    counts: torch.Tensor
    options: ng.Options = dataclasses.field(default_factory=ng.Options)
    note: str = ""  # what the counts were made from, for messages

    def __repr__(self):
        return f"masked_moe({self.note}; {self.layer_summary()})"

    @property
    def args(self):
        return self.x, self.experts, self.counts

    @property
    def keywords(self):
        return {}

    @property
    def device(self):
        return self.counts.device

    @property
    def activations(self):
        return self.x

    def with_activations(self, x):
        return self.but(x=x)

    def with_layouts(self, layout, scale_layout=column_major):
        x = laid_out(self.x, layout, scale_layout)
        return self.with_padded_weights().but(x=x, counts=column_major(self.counts))

    def live_rows(self):
        return reference.live_rows(self.counts, self.x.shape[1])

    def with_unused_parts_poisoned(self):
        """In place: the rows past each count, and the experts that have no rows."""
        poison_rows(self.x, ~self.live_rows())
        for weight in (self.experts.gate_up, self.experts.down):
            poison_matrices(weight, self.counts <= 0)
        return self

    def expected(self):
        return reference.masked_moe(*self.args)

    def judge(self):
        """Returns a function that says what is wrong with the live rows of an output, or returns None."""
        expected, live = self.expected(), self.live_rows()
        return lambda out: moe_fault(out, expected, live)


def uneven_factors(shape, device):
    """Up to 8 times apart, so that a scale taken from the wrong block shows. Their mean square is about 1."""
    return (torch.rand(shape, device=device) * math.log(8)).exp() / 3.9


def stored(values, scale, layout):
    """The QTensor of values that the layout's format holds. `scale` is broadcast to its blocks."""
    block = LAYOUTS[layout]
    scale = torch.ones(reference.scale_shape(values.shape, block), device=values.device) * scale
    if layout in INT4_LAYOUTS:
        return ng.QTensor(reference.to_nibbles(values), scale, block, "int4")
    return ng.QTensor(values.to(E4M3), scale, block)


def whole_groups(length, layout):
    """The nearest length, not shorter, that rows in this layout may have."""
    group = INT4_LAYOUTS[layout][1] if layout in INT4_LAYOUTS else 16
    return group * math.ceil(length / group)


def random_weight(shape, device, layout="block"):
    """Keeps the size of what it multiplies about the same."""
    if layout in INT4_LAYOUTS:
        spread, values = 4.6, torch.randint(-8, 8, shape, device=device, dtype=torch.int8)
    else:
        spread, values = 96, torch.randn(shape, device=device).mul_(96).clamp_(-448, 448)
    factors = uneven_factors(reference.scale_shape(shape, LAYOUTS[layout]), device)
    return stored(values, factors / (spread * math.sqrt(shape[-1])), layout)


def layouts_of(scheme):
    names = scheme.split("_")
    return names[0], names[-1]


def random_experts(device, count, hidden, intermediate, scheme="block"):
    first, second = layouts_of(scheme)
    gate_up = random_weight((count, 2 * intermediate, hidden), device, first)
    return ng.Experts(gate_up, random_weight((count, hidden, intermediate), device, second))


def random_values(shape, device, dtype=torch.bfloat16):
    """Normal values whose size differs between rows, and between a row's groups of 128."""
    factors = uneven_factors(reference.scale_shape(shape, ng.PER_GROUP), device)
    return (
        torch.randn(shape, device=device) * reference.scale_of_each_element(factors, shape, ng.PER_GROUP)
    ).to(dtype)


def random_ids(device, tokens, top_k, experts):
    """Distinct within a token, where there are enough experts."""
    if top_k > experts:
        return torch.randint(experts, (tokens, top_k), device=device, dtype=torch.int32)
    return torch.rand(tokens, experts, device=device).topk(top_k, dim=1).indices.int()


def random_call(
    device,
    *,
    tokens=64,
    experts=6,
    top_k=2,
    hidden=272,
    intermediate=144,
    dtype=torch.bfloat16,
    scheme="block",
):
    """By default the last scale blocks are ragged, and the up rows start in the middle of one.

    For int4, H and I are rounded up to whole groups.
    """
    hidden, intermediate = whole_groups(hidden, scheme), whole_groups(intermediate, scheme)
    return Call(
        random_values((tokens, hidden), device, dtype),
        random_experts(device, experts, hidden, intermediate, scheme),
        torch.rand(tokens, top_k, device=device) * 0.75 + 0.25,
        random_ids(device, tokens, top_k, experts),
    )


def random_masked_call(
    device, counts, *, capacity=None, hidden=272, intermediate=144, tokens="bfloat16", scheme="block"
):
    """`tokens` names a dtype or an FP8 layout. Nothing is poisoned yet."""
    hidden, intermediate = whole_groups(hidden, scheme), whole_groups(intermediate, scheme)
    shape = (len(counts), capacity or max(counts), hidden)
    x = random_values(shape, device, torch.float16 if tokens == "float16" else torch.bfloat16)
    return MaskedCall(
        quantized(x, FP8_LAYOUTS[tokens]) if tokens in FP8_LAYOUTS else x,
        random_experts(device, len(counts), hidden, intermediate, scheme),
        torch.tensor(counts, dtype=torch.int32, device=device),
        note=f"counts {list(counts)[:24]}",
    )


def rows_for(batch):
    """Enough tokens, in whole batches, for the promise about the median to apply."""
    return batch * math.ceil(ROWS_FOR_A_MEDIAN / batch)


def quantized(x, block):
    return ng.QTensor(*reference.quantize(x, block), block)


def poisoned_qtensor(shape, block, device):
    scale = poisoned(reference.scale_shape(shape, block), torch.float32, device)
    return ng.QTensor(poisoned(shape, E4M3, device), scale, block)


def static_scales(device, *scales):
    return tuple(None if scale is None else torch.tensor([scale], device=device) for scale in scales)


def poison_what_is_unused(call):
    """In place: the experts that no id names, and the router weights of ids that name no expert."""
    count = call.experts.down.shape[0]
    local = reference.local_ids(call.ids, count, call.expert_map)
    unused = local.flatten().bincount(minlength=count + 1)[:count] == 0
    for weight in (call.experts.gate_up, call.experts.down):
        poison_matrices(weight, unused)
    call.weights.masked_fill_(local == count, math.nan)
    return call


def unit_call(device, ids=((0, 1),), *, repeat=1, hidden=128, intermediate=128, scheme="block"):
    """Four experts on tokens and weights of 1. Gate and up are 16, and expert e returns e + 1 in every column.

    Router weights are 0.5, so the default ids give exactly 1.5.
    """
    first, second = layouts_of(scheme)
    returned = torch.arange(1, 5, device=device).view(4, 1, 1)
    gate_up = stored(torch.ones(4, 2 * intermediate, hidden, device=device), 16 / hidden, first)
    down = stored(torch.ones(4, hidden, intermediate, device=device), returned / (256 * intermediate), second)
    ids = torch.tensor(ids, dtype=torch.int32, device=device).repeat(repeat, 1)
    x = torch.ones(len(ids), hidden, dtype=torch.bfloat16, device=device)
    return Call(x, ng.Experts(gate_up, down), torch.full(ids.shape, 0.5, device=device), ids)
