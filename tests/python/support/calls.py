"""Builders of `ng.moe` calls. Data is made on the device, from torch's seeded generator."""

import dataclasses
import math

import torch

import narrowgauge as ng
from narrowgauge._moe import workspace_bytes
from support import reference
from support.checks import ROWS_FOR_A_MEDIAN
from support.memory import bits, column_major, laid_out, padded, poison, poisoned
from support.reference import E4M3

BLOCKS = {"tensor": ng.PER_TENSOR, "row": ng.PER_ROW, "group": ng.PER_GROUP, "block": ng.PER_BLOCK}
ACTIVATIONS = ["silu", "gelu", "gelu_tanh"]


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """The arguments of `ng.moe`, other than `out`."""

    x: torch.Tensor | ng.QTensor
    experts: ng.Experts
    weights: torch.Tensor
    ids: torch.Tensor
    expert_map: torch.Tensor | None = None
    routed_scale: float = 1.0
    add: torch.Tensor | None = None
    options: ng.Options = dataclasses.field(default_factory=ng.Options)

    def __repr__(self):
        # Reads no data, so that pytest can still print it after a GPU fault.
        return f"Call(T, top_k = {tuple(self.ids.shape)}; E, H, I = {tuple(self.experts.down.shape)}; {self.options})"

    @property
    def args(self):
        return self.x, self.experts, self.weights, self.ids

    @property
    def keywords(self):
        return {"expert_map": self.expert_map, "routed_scale": self.routed_scale, "add": self.add}

    @property
    def device(self):
        return self.ids.device

    @property
    def out_dtype(self):
        return torch.bfloat16 if isinstance(self.x, ng.QTensor) else self.x.dtype

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def with_experts(self, **changes):
        return self.but(experts=dataclasses.replace(self.experts, **changes))

    def with_options(self, **changes):
        return self.but(options=dataclasses.replace(self.options, **changes))

    def with_layouts(self, layout):
        """Every tensor as a view into poison. Weights are only padded, because they are never copied."""
        call = self.with_experts(
            gate_up=laid_out(self.experts.gate_up, padded), down=laid_out(self.experts.down, padded)
        )
        return call.but(
            x=laid_out(self.x, layout),
            add=laid_out(self.add, layout),
            weights=layout(self.weights),
            ids=column_major(self.ids),
            expert_map=laid_out(self.expert_map, column_major),
        )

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

    def run(self, out=None):
        return ng.moe(*self.args, **self.keywords, out=out, options=self.options)

    def poisoned_out(self):
        return poisoned(self.x.shape, self.out_dtype, self.device)

    def expected(self):
        return reference.moe(*self.args, **self.keywords)

    def workspace_bytes(self):
        return workspace_bytes(*self.args, **self.keywords, options=self.options)

    def plans(self):
        return ng.plans(ng.moe, *self.args, **self.keywords, options=self.options)

    def under_every_plan(self):
        """Pairs of a plan and this call forced to use it."""
        plans = self.plans()
        assert plans
        return [(plan, self.with_options(plan=plan)) for plan in plans]


def uneven_factors(shape, device):
    """Up to 8 times apart, so that a scale taken from the wrong block shows. Their mean square is about 1."""
    return (torch.rand(shape, device=device) * math.log(8)).exp() / 3.9


def random_weight(shape, device):
    """Keeps the size of what it multiplies about the same."""
    spread = 96
    data = torch.randn(shape, device=device).mul_(spread).clamp_(-448, 448).to(E4M3)
    scale = uneven_factors(reference.scale_shape(shape, ng.PER_BLOCK), device) / (
        spread * math.sqrt(shape[-1])
    )
    return ng.QTensor(data, scale, ng.PER_BLOCK)


def random_experts(device, count, hidden, intermediate):
    gate_up = random_weight((count, 2 * intermediate, hidden), device)
    return ng.Experts(gate_up, random_weight((count, hidden, intermediate), device))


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


def random_call(device, *, tokens=64, experts=6, top_k=2, hidden=272, intermediate=144, dtype=torch.bfloat16):
    """By default the last scale blocks are ragged, and the up rows start in the middle of one."""
    return Call(
        random_values((tokens, hidden), device, dtype),
        random_experts(device, experts, hidden, intermediate),
        torch.rand(tokens, top_k, device=device) * 0.75 + 0.25,
        random_ids(device, tokens, top_k, experts),
    )


def rows_for(batch):
    """Enough tokens, in whole batches, for the promise about the median to apply."""
    return batch * math.ceil(ROWS_FOR_A_MEDIAN / batch)


def quantized(x, block):
    return ng.QTensor(*reference.quantize(x, block), block)


def static_scales(device, *scales):
    return tuple(None if scale is None else torch.tensor([scale], device=device) for scale in scales)


def poison_what_is_unused(call):
    """In place: the experts that no id names, and the router weights of ids that name no expert."""
    count = call.experts.down.shape[0]
    local = reference.local_ids(call.ids, count, call.expert_map)
    unused = local.flatten().bincount(minlength=count + 1)[:count] == 0
    for weight in (call.experts.gate_up, call.experts.down):
        for tensor in (weight.data, weight.scale):
            bits(tensor)[unused] = bits(poison(tensor.new_empty(())))
    call.weights.masked_fill_(local == count, math.nan)
    return call


def unit_call(device, ids=((0, 1),), *, repeat=1, hidden=128, intermediate=128):
    """Four experts on tokens and weights of 1. Gate and up are 16, and expert e returns e + 1 in every column.

    Router weights are 0.5, so the default ids give exactly 1.5.
    """

    def ones(shape, scale):
        scales = torch.ones(reference.scale_shape(shape, ng.PER_BLOCK), device=device) * scale
        return ng.QTensor(torch.ones(shape, device=device).to(E4M3), scales, ng.PER_BLOCK)

    returned = torch.arange(1, 5, device=device).view(4, 1, 1)
    gate_up = ones((4, 2 * intermediate, hidden), 16 / hidden)
    down = ones((4, hidden, intermediate), returned / (256 * intermediate))
    ids = torch.tensor(ids, dtype=torch.int32, device=device).repeat(repeat, 1)
    x = torch.ones(len(ids), hidden, dtype=torch.bfloat16, device=device)
    return Call(x, ng.Experts(gate_up, down), torch.full(ids.shape, 0.5, device=device), ids)
