"""Builders of products: `gemm`, `linear`, `grouped_gemm`, `banded_gemm` and `masked_gemm`.

Most tests multiply small whole numbers. Every partial sum is then exact, in FP32 and in a tensor core, so a
result has one right value whatever the plan, and a single wrong term shows.
"""

import dataclasses
import itertools
import math
import random

import torch

import narrowgauge as ng
from narrowgauge._products import banded_gemm
from support import reference
from support.calls import (
    FP8_LAYOUTS,
    INT4_LAYOUTS,
    LAYOUTS,
    AnyCall,
    random_masked_call,
    random_values,
    random_weight,
    stored,
    summary,
    uneven_factors,
    whole_groups,
)
from support.checks import exact_fault, product_fault
from support.memory import (
    column_major,
    laid_out,
    padded,
    poison,
    poison_matrices,
    poison_rows,
    tensors_in,
    transposed,
    unchanged,
)

FUNCTIONS = {
    "dense": ng.gemm,
    "linear": ng.linear,
    "grouped": ng.grouped_gemm,
    "banded": banded_gemm,
    "masked": ng.masked_gemm,
}
KINDS = list(FUNCTIONS)
UNGROUPED_KINDS = ["dense", "linear"]
QUANTIZED_KINDS = ["dense", "grouped", "banded", "masked"]
OPERATIONS = [*KINDS, "masked_moe"]
OUT_DTYPES = [torch.bfloat16, torch.float16, torch.float32]
BAND = 128

# Around the height of every tile.
ROWS = [1, 2, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 49, 63, 64, 65, 96, 127, 128, 129, 144, 145, 192, 193]
ROWS += [255, 256, 257, 385, 513]

# A pair names the layouts of a and of b; "fast" sets fast_accumulate. Each of these takes another main loop.
PAIRS = ["group_block", "row_row", "tensor_tensor_fast", "tensor_int4", "group_int4g64"]
MAIN_PAIRS = ["group_block", "row_row", "group_int4g64"]


@dataclasses.dataclass(frozen=True, repr=False)
class Product(AnyCall):
    """The arguments of a product, other than `out`."""

    kind: str
    a: torch.Tensor | ng.QTensor
    b: ng.QTensor
    groups: torch.Tensor | None = None  # the offsets, the bands' groups or the counts
    bias: torch.Tensor | None = None
    input_scale: torch.Tensor | None = None
    out_dtype: torch.dtype = torch.bfloat16
    options: ng.Options = dataclasses.field(default_factory=ng.Options)
    exact: bool = False  # no sum needs rounding
    note: str = ""  # what the groups were made from, for messages

    def __repr__(self):
        optional = {"groups": self.groups, "bias": self.bias, "input_scale": self.input_scale}
        parts = [
            f"M, N, K = {self.a.shape[-2]}, {self.b.shape[-2]}, {self.b.shape[-1]}",
            self.note,
            f"a {summary(self.a)}",
            f"b {summary(self.b)}",
            *(f"{name} {summary(value)}" for name, value in optional.items() if value is not None),
            f"out {self.out_dtype}",
            summary(self.options),
        ]
        return f"{self.function.__name__}({'; '.join(filter(None, parts))})"

    @property
    def function(self):
        return FUNCTIONS[self.kind]

    @property
    def args(self):
        return (self.a, self.b) if self.groups is None else (self.a, self.b, self.groups)

    @property
    def keywords(self):
        if self.kind == "linear":
            return {"bias": self.bias, "input_scale": self.input_scale}
        return {"out_dtype": self.out_dtype} | ({"bias": self.bias} if self.kind == "dense" else {})

    @property
    def device(self):
        return self.b.data.device

    @property
    def out_shape(self):
        return (*self.a.shape[:-1], self.b.shape[-2])

    @property
    def activations(self):
        return self.a

    def with_activations(self, a):
        return self.but(a=a)

    def with_layouts(self, layout, scale_layout=column_major):
        """Every tensor as a view into poison. b is only padded, because weights are never copied."""
        return self.but(
            a=laid_out(self.a, layout, scale_layout),
            b=laid_out(self.b, padded, scale_layout),
            groups=laid_out(self.groups, column_major),
            bias=laid_out(self.bias, column_major),
        )

    def terms(self):
        return math.prod(self.a.shape) * self.b.shape[-2]

    def tensors(self):
        return tensors_in(self.b, self.a, self.groups, self.bias, self.input_scale)

    def run(self, out=None):
        if self.kind != "linear":
            return super().run(out)
        result = ng.linear(*self.args, **self.keywords, options=self.options)
        if out is None:
            return result
        # linear has no `out`, and the allocator will hand this memory to the next call.
        out.copy_(result)
        poison(result)
        return out

    def spans(self):
        """(group, first row, end) of each run of live rows, which are counted over all of a's leading axes."""
        rows = self.a.shape[-2]
        entries = [] if self.groups is None else self.groups.tolist()
        match self.kind:
            case "grouped":
                edges = itertools.accumulate((min(max(offset, 0), rows) for offset in entries), max)
                spans = [(group, *span) for group, span in enumerate(itertools.pairwise(edges))]
            case "banded":
                spans = [(g, BAND * i, min(BAND * (i + 1), rows)) for i, g in enumerate(entries)]
                spans = [span for span in spans if 0 <= span[0] < self.b.shape[0]]
            case "masked":
                spans = [(g, g * rows, g * rows + min(count, rows)) for g, count in enumerate(entries)]
            case _:
                spans = [(0, 0, math.prod(self.a.shape[:-1]))]
        return [(group, start, stop) for group, start, stop in spans if start < stop]

    def live_rows(self):
        live = torch.zeros(self.a.shape[:-1], dtype=torch.bool)
        for _, start, stop in self.spans():
            live.view(-1)[start:stop] = True
        return live.to(self.device)

    def with_unused_parts_poisoned(self):
        """In place: the rows of no group, and the groups that have no rows."""
        if self.groups is not None:
            poison_rows(self.a, ~self.live_rows())
            used = {group for group, _, _ in self.spans()}
            unused = [group not in used for group in range(self.b.shape[0])]
            poison_matrices(self.b, torch.tensor(unused, device=self.device))
        return self

    def expected(self, of=unchanged):
        """In float64. With `of=torch.abs`, the sums of the terms' magnitudes."""
        a = reference.activations(self.a, self.b, self.input_scale).flatten(0, -2)
        b = reference.dequantize(self.b.data, self.b.scale, self.b.block)
        out = reference.product(of(a), of(b if b.dim() == 3 else b[None]), self.spans())
        return (out if self.bias is None else out + of(self.bias.double())).view(self.out_shape)

    def judge(self):
        """Returns a function that says what is wrong with the live rows of an output, or returns None."""
        expected, live = self.expected(), self.live_rows()
        if self.exact:
            rounded = expected.to(self.out_dtype)
            return lambda out: exact_fault(out, rounded, live)
        magnitudes = self.but(bias=None).expected(torch.abs)
        return lambda out: product_fault(out, expected, magnitudes, live)


def whole_numbers(shape, device, layout, most):
    """Values up to `most`, or all sixteen of int4, with scales in eighths."""
    low, high = (-8, 8) if layout in INT4_LAYOUTS else (-most, most + 1)
    values = torch.randint(low, high, shape, device=device, dtype=torch.float32)
    eighths = torch.randint(1, 8, reference.scale_shape(shape, LAYOUTS[layout]), device=device)
    return stored(values, eighths / 8, layout)


def exactly_quantizable(shape, device, block):
    """Each block has one 448 among small whole numbers, all times a power of two, which is then its scale."""
    values = torch.randint(-2, 3, shape, device=device, dtype=torch.float32)
    scale_shape = reference.scale_shape(shape, block)
    width = reference.block_lengths(shape, block)[1]
    places = torch.randint(width, scale_shape, device=device) + torch.arange(
        0, shape[-1], width, device=device
    )
    values.scatter_(-1, places.clamp(max=shape[-1] - 1), 448.0)
    scale = 1 / (2 << torch.randint(3, scale_shape, device=device))
    return values * reference.scale_of_each_element(scale, shape, block)


def operand(shape, device, layout, data, most):
    match data:
        case "whole":
            return whole_numbers(shape, device, layout, most)
        case "ones":
            return stored(torch.ones(shape, device=device), 1, layout)
        case "normal":
            return random_weight(shape, device, layout)
        case "positive":
            top = 8 if layout in INT4_LAYOUTS else 448
            scale = uneven_factors(reference.scale_shape(shape, LAYOUTS[layout]), device) / top
            return stored(torch.rand(shape, device=device) * top, scale, layout)


def unquantized(shape, device, weight, static, data):
    """The x of `linear`, and its static scale or None."""
    match data:
        case "whole" if static:
            x, scale = torch.randint(-2, 3, shape, device=device) / 4, 0.25
        case "whole":
            block = ng.PER_GROUP if weight.block == ng.PER_BLOCK else ng.PER_ROW
            x, scale = exactly_quantizable(shape, device, block), None
        case "ones":
            x, scale = torch.ones(shape, device=device), 1.0
        case "normal":
            x, scale = random_values(shape, device), 0.011
        case "positive":
            x, scale = torch.rand(shape, device=device), 0.0021
    return x, torch.tensor([scale], device=device) if static else None


def counts_around(rows):
    return [rows // 2 + 1, 0, rows, 1] if isinstance(rows, int) else list(rows)


def grouping(kind, rows, spare):
    """The leading axes of a, and the offsets, bands' groups or counts."""
    counts = counts_around(rows)
    match kind:
        case "grouped":
            return (sum(counts) + spare,), [0, *itertools.accumulate(counts)]
        case "masked":
            return (len(counts), max(counts) + spare), counts
        case "banded":
            # An empty group leaves a band of no group. The largest comes last, to make the last band ragged.
            order = sorted(range(len(counts)), key=counts.__getitem__)
            bands = [g if counts[g] else -1 for g in order for _ in range(math.ceil(counts[g] / BAND) or 1)]
            return (BAND * len(bands) - -max(counts) % BAND,), bands


def random_product(device, kind, pair, rows, n, k, *, data="whole", out_dtype=torch.bfloat16, spare=0):
    """`rows` is M, or the groups' counts, or the largest of four counts. For int4, K is rounded up to whole groups.

    `spare` adds rows of no group. `linear` takes a static scale where the pair has one scale for all of a.
    """
    a_layout, b_layout, *fast = pair.split("_")
    k = whole_groups(k, b_layout)
    if kind in UNGROUPED_KINDS:
        leading, groups, note, b_shape = (rows,), None, "", (n, k)
    else:
        leading, entries = grouping(kind, rows, spare)
        groups, note = torch.tensor(entries, dtype=torch.int32, device=device), f"groups {entries[:24]}"
        b_shape = (len(counts_around(rows)), n, k)
    b, input_scale = operand(b_shape, device, b_layout, data, most=4), None
    if kind == "linear":
        out_dtype = torch.bfloat16 if out_dtype == torch.float32 else out_dtype
        x, input_scale = unquantized((rows, k), device, b, a_layout == "tensor", data)
        a = x.to(out_dtype)
    else:
        a = operand((*leading, k), device, a_layout, data, most=2)
    options = ng.Options(fast_accumulate=bool(fast))
    return Product(kind, a, b, groups, None, input_scale, out_dtype, options, data in ("whole", "ones"), note)


def with_bias(call, dtype=torch.float32):
    """Where the call takes one. It is about as large as the sums."""
    if call.kind not in UNGROUPED_KINDS:
        return call
    n = call.b.shape[0]
    bias = torch.randint(-99, 100, (n,), device=call.device) / 4
    if not call.exact:
        bias = torch.randn(n, device=call.device) * call.expected().std()
    return call.but(bias=bias.to(dtype))


def random_operation(device, operation, pair, rows, n, k, *, data="whole"):
    """A product, or a masked layer with H = k and I = n, whose tokens are FP8 beside int4 weights."""
    if operation != "masked_moe":
        return with_bias(random_product(device, operation, pair, rows, n, k, data=data))
    a_layout, scheme, *_ = pair.split("_")
    tokens = a_layout if scheme in INT4_LAYOUTS else "bfloat16"
    counts = counts_around(rows)
    return random_masked_call(device, counts, hidden=k, intermediate=n, tokens=tokens, scheme=scheme)


def thinned(device, cases, on_cpu):
    """All of the cases on a GPU, and a sample of `on_cpu` of them on the CPU. Each test gets the same sample."""
    cases = list(cases)
    return (
        cases if device.type == "cuda" else random.Random(len(cases)).sample(cases, min(on_cpu, len(cases)))
    )


def varied_products(device, kind, pair, shapes, **options):
    """A product of each (rows, N, K), with a seeded choice of dtypes, bias and strides, and poison where unused."""
    for rows, n, k in shapes:
        choice = random.Random(f"{kind} {pair} {rows} {n} {k}").choice
        call = random_product(
            device,
            kind,
            pair,
            rows,
            n,
            k,
            out_dtype=choice([torch.bfloat16, *OUT_DTYPES]),
            spare=choice([0, 0, 3]),
        )
        if choice([False, True]):
            call = with_bias(call, choice(OUT_DTYPES))
        if call.groups is not None:
            call = call.but(groups=call.groups.to(choice([torch.int32, torch.int64])))
        match choice(["contiguous", "DeepEP", "in poison"]):
            case "DeepEP":
                call = call.with_activations(laid_out(call.a, unchanged, transposed))
            case "in poison":
                call = call.with_layouts(padded, choice([padded, column_major]))
        yield call.with_unused_parts_poisoned().with_options(**options)


def every_pair():
    return [f"{a}_{b}" for a in FP8_LAYOUTS for b in LAYOUTS]
