"""The library's arithmetic in plain torch, written from docs/numerics.md and sharing no code with a back end.

Everything runs on its arguments' device. Sums are float64; only the quantiser is FP32, as it is defined to be.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from narrowgauge._experts import Experts
from narrowgauge._qtensor import Block, QTensor
from narrowgauge._route import Router

E4M3 = torch.float8_e4m3fn
E8M0 = torch.float8_e8m0fnu
E4M3_MAX = 448.0
E8M0_BIAS = 127
MX_GROUP = 32
SMALLEST_SCALE = 2.0**-126
GROUP = (1, 128)
ROW = (1, -1)
BLOCK = (128, 128)
ELEMENTS_PER_BATCH = 2**24  # bounds the float64 temporaries
# Relative gaps between scores that FP32 could close: from given logits, and from logits that are FP32 sums.
SCORE_ROUNDING = 4e-6
LOGIT_ROUNDING = 2e-4

Span = tuple[int, int, int]  # a group, its first row, and its end


def block_lengths(shape: Sequence[int], block: Block) -> list[int]:
    return [
        length if side == -1 else min(side, length) for length, side in zip(shape[-2:], block, strict=True)
    ]


def scale_shape(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    rows, cols = block_lengths(shape, block)
    return (*shape[:-2], math.ceil(shape[-2] / rows), math.ceil(shape[-1] / cols))


def scale_of_each_element(scale: Tensor, shape: Sequence[int], block: Block) -> Tensor:
    rows, cols = block_lengths(shape, block)
    scale = scale.expand(scale_shape(shape, block))
    return scale.repeat_interleave(rows, -2)[..., : shape[-2], :].repeat_interleave(cols, -1)[
        ..., : shape[-1]
    ]


def dynamic_scale(x: Tensor, block: Block, amax_limit: float | None = None, pow2: bool = False) -> Tensor:
    rows, cols = block_lengths(x.shape, block)
    magnitudes = pad(x.float().abs(), (0, -x.shape[-1] % cols, 0, -x.shape[-2] % rows))
    amax = magnitudes.unflatten(-1, (-1, cols)).amax(-1).unflatten(-2, (-1, rows)).amax(-2)
    if amax_limit is not None:
        amax = amax.clamp(max=amax_limit)
    # The divisor is a tensor because torch turns division by a number into multiplication by its inverse.
    scale: Tensor = (amax / torch.full_like(amax, E4M3_MAX)).clamp(min=SMALLEST_SCALE)
    if pow2:
        mantissa = torch.frexp(scale).mantissa
        scale = torch.where((mantissa == 0.5) | ~scale.isfinite(), scale, scale / mantissa)
    return scale


def quantize(
    x: Tensor,
    block: Block,
    *,
    scale: Tensor | None = None,
    amax_limit: float | None = None,
    pow2: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the e4m3 data and the scales."""
    if scale is None:
        scale = dynamic_scale(x, block, amax_limit, pow2)
    inverse = torch.ones_like(scale) / scale.clamp(min=SMALLEST_SCALE)
    scaled = x.float() * scale_of_each_element(inverse, x.shape, block)
    return scaled.clamp(-E4M3_MAX, E4M3_MAX).to(E4M3), scale


def to_nibbles(values: Tensor) -> Tensor:
    values = values.to(torch.int8)
    return (values[..., 0::2] & 15) | (values[..., 1::2] << 4)


def from_nibbles(data: Tensor) -> Tensor:
    return torch.stack([(data << 4) >> 4, data >> 4], dim=-1).flatten(-2)


def quantize_int4(w: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Returns the values, not yet two to a byte, and the scales."""
    groups = w.float().unflatten(-1, (-1, group))
    amax = groups.abs().amax(-1)
    scale = (amax / torch.full_like(amax, 7)).clamp(min=SMALLEST_SCALE)
    return (groups * (torch.ones_like(scale) / scale)[..., None]).round().clamp(-8, 7).flatten(-2), scale


def to_e2m1(values: Tensor) -> Tensor:
    """Rounds to the nearest even of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, whose codes are 0 to 7."""
    size = values.abs()
    codes = torch.where(
        size < 2, (2 * size).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
    )
    return to_nibbles(codes.clamp(max=7) - 8 * (values < 0)).view(torch.uint8)


def from_e2m1(data: Tensor) -> Tensor:
    signed = from_nibbles(data.view(torch.int8))
    codes = (signed & 7).float()
    sizes = torch.where(codes < 4, codes / 2, torch.where(codes < 6, codes - 2, 2 * codes - 8))
    return torch.where(signed < 0, -sizes, sizes)


def to_e8m0(exponents: Tensor) -> Tensor:
    return (exponents + E8M0_BIAS).clamp(0, 254).to(torch.uint8).view(E8M0)


def scale_values(scale: Tensor) -> Tensor:
    """Of any dtype, in float64."""
    if scale.dtype != E8M0:
        return scale.double()
    stored = scale.view(torch.uint8)
    powers = ((stored.long() - E8M0_BIAS + 1023) << 52).view(torch.float64)
    return powers.masked_fill(stored == 255, math.nan)


def quantize_mxfp4(w: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the data and the scales, of finite values."""
    groups = w.double().unflatten(-1, (-1, MX_GROUP))
    amax = groups.abs().amax(-1).clamp(min=2.0**-E8M0_BIAS)
    exponents = (amax.view(torch.int64) >> 52) - 1023 - 2  # which leave amax between 4 and 8
    scale = to_e8m0(exponents + (amax > 6 * scale_values(to_e8m0(exponents))) * (exponents >= -E8M0_BIAS))
    return to_e2m1((groups / scale_values(scale)[..., None]).flatten(-2)), scale


def dequantize(data: Tensor, scale: Tensor, block: Block) -> Tensor:
    """`data` is floats, or bytes that hold two values each."""
    if data.dtype in (E4M3, torch.float32):
        values = data.float()
    else:
        values = from_nibbles(data) if data.dtype == torch.int8 else from_e2m1(data)
    return values.double() * scale_of_each_element(scale_values(scale), values.shape, block)


def weight_values(weight: QTensor, chosen: Tensor | slice = slice(None)) -> Tensor:
    """Of the `chosen` places along the first axis."""

    def part(tensor: Tensor) -> Tensor:
        # As bytes, since torch cannot index every dtype of one byte.
        return (
            tensor.view(torch.uint8)[chosen].view(tensor.dtype)
            if tensor.element_size() == 1
            else tensor[chosen]
        )

    data, scale = part(weight.data), part(weight.scale)
    values = dequantize(data.float() if weight.format == "int8" else data, scale, weight.block)
    if weight.zero is not None:
        values -= scale_of_each_element(part(weight.zero) * scale_values(scale), values.shape, weight.block)
    return values if weight.global_scale is None else values * part(weight.global_scale)


def rounded_to_fp8(values: Tensor, static_scale: Tensor | None, block: Block = GROUP) -> Tensor:
    """`static_scale` is one value, or one for each matrix."""
    scale = None
    if static_scale is not None:
        scale = static_scale.reshape(() if static_scale.numel() == 1 else (-1, 1, 1))
    return dequantize(*quantize(values, block, scale=scale), block)


def activations(x: Tensor | QTensor, weight: QTensor, static_scale: Tensor | None) -> Tensor:
    """The values that stand for `x` in a GEMM with `weight`."""
    if isinstance(x, Tensor):
        return rounded_to_fp8(x, static_scale, GROUP if weight.block == BLOCK else ROW)
    return dequantize(x.data, x.scale, x.block)


def gemm(a: Tensor, b: Tensor, spans: Iterable[Span]) -> Tensor:
    """[rows, K] by [G, N, K]. Rows in no span are zero."""
    out = a.new_zeros(len(a), b.shape[1])
    for group, start, stop in spans:
        torch.mm(a[start:stop], b[group].T, out=out[start:stop])
    return out


def activate(
    gate: Tensor,
    up: Tensor | None,
    activation: str = "silu",
    limit: float | None = None,
    limit_after: bool = False,
    alpha: float | None = None,
    beta: float | None = None,
) -> Tensor:
    """Experts that are not gated have no `up`."""
    bound = math.inf if limit is None else limit
    gate = gate if limit_after else gate.clamp(max=bound)
    up = torch.ones_like(gate) if up is None else up.clamp(-bound, bound)
    match activation:
        case "silu":
            gate = gate * gate.sigmoid()
        case "gelu":
            gate = gate * (1 + (gate / math.sqrt(2)).erf()) / 2
        case "gelu_tanh":
            gate = gate * (1 + (math.sqrt(2 / math.pi) * (gate + 0.044715 * gate * gate * gate)).tanh()) / 2
        case "relu2":
            gate = gate.clamp(min=0).square()
        case "swiglu_oai":
            gate = gate * ((1.702 if alpha is None else alpha) * gate).sigmoid()
            up = up + (1 if beta is None else beta)
        case "situ":
            alpha, beta = alpha or 4, beta or 25
            gate, up = alpha * (gate / alpha).tanh() * gate.sigmoid(), beta * (up / beta).tanh()
    return (gate.clamp(max=bound) if limit_after else gate) * up


def local_ids(ids: Tensor, expert_count: int, expert_map: Tensor | None = None) -> Tensor:
    """The expert that each id names, or `expert_count` where it names none."""
    ids = ids.long()
    if expert_map is not None:
        mapped = expert_map.long()[ids.clamp(0, len(expert_map) - 1)]
        ids = torch.where((ids >= 0) & (ids < len(expert_map)), mapped, -1)
    return torch.where((ids >= 0) & (ids < expert_count), ids, expert_count)


def slots_of_each_expert(local: Tensor, expert_count: int) -> Tensor:
    """How many of `local_ids` name each expert. Unlike bincount, it does not wait for the device."""
    local = local.flatten()
    return local.new_zeros(expert_count + 1).index_add_(0, local, torch.ones_like(local))[:expert_count]


def batches_of_similar_experts(
    counts: Tensor, hidden: int, intermediate: int
) -> Iterator[tuple[Tensor, int]]:
    """Yields (experts, most rows). Padding each batch to its busiest expert at most doubles the work."""
    counts, busiest_first = counts.sort(descending=True)
    rows = [count for count in counts.tolist() if count]
    start = 0
    while start < len(rows):
        most = rows[start]
        elements = 2 * intermediate * hidden + most * (hidden + 2 * intermediate)
        size = sum(2 * count >= most for count in rows[start : start + 1 + ELEMENTS_PER_BATCH // elements])
        yield busiest_first[start : start + size], most
        start += size


def static_scale_of(chosen: Tensor, scale: Tensor | None) -> Tensor | None:
    return scale if scale is None or scale.numel() == 1 else scale[chosen]


def run_experts(tokens: Tensor, experts: Experts, chosen: Tensor) -> Tensor:
    """[len(chosen), rows, H] to the same shape."""

    def linear(rows: Tensor, weight: QTensor, bias: Tensor | None) -> Tensor:
        sums = rows @ weight_values(weight, chosen).mT
        return sums if bias is None else sums + bias[chosen, None].double()

    gate, up = linear(tokens, experts.gate_up, experts.biases[0]), None
    if experts.gated:
        gate, up = (gate[..., 0::2], gate[..., 1::2]) if experts.interleaved else gate.chunk(2, dim=-1)
    hidden = activate(
        gate, up, experts.activation, experts.limit, experts.limit_after, experts.alpha, experts.beta
    )
    if experts.quantize_inputs:
        hidden = rounded_to_fp8(hidden, static_scale_of(chosen, experts.input_scales[1]))
    return linear(hidden, experts.down, experts.biases[1])


def moe(
    x: Tensor | QTensor,
    experts: Experts,
    weights: Tensor,
    ids: Tensor,
    *,
    expert_map: Tensor | None = None,
    routed_scale: float = 1.0,
    add: Tensor | None = None,
) -> Tensor:
    # A static scale may round a token differently for each of its experts.
    static = experts.input_scales[0] if isinstance(x, Tensor) else None
    as_given = static is not None or not experts.quantize_inputs
    tokens = x.double() if isinstance(x, Tensor) and as_given else activations(x, experts.gate_up, None)
    expert_count, hidden, intermediate = experts.down.shape
    expert_of_slot = local_ids(ids, expert_count, expert_map).flatten()
    weight_of_slot = weights.double().flatten()
    sorted_slots = expert_of_slot.argsort()
    counts = slots_of_each_expert(expert_of_slot, expert_count)
    starts = counts.cumsum(0) - counts

    total = torch.zeros_like(tokens)
    for chosen, most in batches_of_similar_experts(counts, hidden, intermediate):
        rank = torch.arange(most, device=ids.device)
        live = rank < counts[chosen, None]
        slots = sorted_slots[starts[chosen, None] + rank * live]
        rows = slots // ids.shape[1]
        factors = weight_of_slot[slots, None]
        inputs = tokens[rows] * factors if experts.weight_on_input else tokens[rows]
        if experts.weight_on_input and not experts.quantize_inputs:
            inputs = inputs.float().bfloat16().double()
        if static is not None:
            inputs = rounded_to_fp8(inputs, static_scale_of(chosen, static))
        results = run_experts(inputs, experts, chosen) * (1 if experts.weight_on_input else factors)
        total.index_add_(0, rows.flatten(), results.masked_fill_(~live[..., None], 0).flatten(0, 1))
    total *= routed_scale
    return total if add is None else total + add.double()


def live_rows(counts: Tensor, capacity: int) -> Tensor:
    return torch.arange(capacity, device=counts.device) < counts[:, None]


def masked_moe(x: Tensor | QTensor, experts: Experts, counts: Tensor) -> Tensor:
    """Rows past a count are zero."""
    as_given = not experts.quantize_inputs
    tokens = (
        x.double()
        if isinstance(x, Tensor) and as_given
        else activations(x, experts.gate_up, experts.input_scales[0])
    )
    _, hidden, intermediate = experts.down.shape
    out = torch.zeros_like(tokens)
    counts = counts.clamp(0, x.shape[1])
    for chosen, most in batches_of_similar_experts(counts, hidden, intermediate):
        out[chosen, :most] = run_experts(tokens[chosen, :most], experts, chosen)
    return out.masked_fill_(~live_rows(counts, x.shape[1])[..., None], 0)


def best_first(keys: Tensor, count: int, rounding: Tensor | float, margin: float) -> tuple[Tensor, Tensor]:
    """The indices of each row's `count` best keys, and whether FP32 rounding could swap each with the next."""
    keys, indices = keys.sort(dim=1, descending=True, stable=True)
    keys = keys[:, : count + 1]
    gaps = keys[:, :-1] - keys[:, 1:]
    return indices[:, :count], (gaps > 0) & (gaps < margin * (keys[:, :-1].abs() + rounding))


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    group_scoring: str = "top2",
    margin: float = SCORE_ROUNDING,
    ordered: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the weights, the ids, and which rows are too close to call in FP32. Logits are finite.

    Unless `ordered`, a row whose chosen experts could only change places is not too close.
    """
    p = logits.double().softmax(dim=1) if scoring == "softmax" else logits.double().sigmoid()
    if scoring == "sqrtsoftplus":
        p = logits.double().logaddexp(p.new_zeros(())).sqrt()
    keys, rounding = (p, 0.0) if bias is None else (p + bias.double(), bias.double().abs().max())
    close_groups: Tensor | bool = False
    if groups > 1:
        grouped = keys.unflatten(1, (groups, -1))
        group_keys = grouped.topk(2 if group_scoring == "top2" else 1, dim=2).values.sum(dim=2)
        kept, close = best_first(group_keys, top_groups, rounding, margin)
        close_groups = close[:, top_groups - 1 :].any(dim=1)
        penalty = torch.full_like(grouped[..., 0], -math.inf).scatter_(1, kept, 0.0)
        keys = (grouped + penalty[..., None]).flatten(1)
    ids, close_experts = best_first(keys, top_k, rounding, margin)
    weights = p.gather(1, ids)
    if renormalize:
        weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
    return weights * scale, ids, close_experts[:, 0 if ordered else top_k - 1 :].any(dim=1) | close_groups


def route_settings(router: Router) -> dict[str, Any]:
    """The keywords of `route`."""
    names = ("top_k", "scoring", "renormalize", "bias", "groups", "top_groups", "scale", "group_scoring")
    return {name: getattr(router, name) for name in names}


def route_tokens(x: Tensor, router: Router, logits: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """What `route` returns, for a block's router."""
    logits = x.double() @ router.weight.double().T if logits is None else logits.double()
    if router.logit_bias is not None:
        logits = logits + router.logit_bias
    return route(logits, **route_settings(router), margin=LOGIT_ROUNDING, ordered=False)


def shared_expert(x: Tensor, shared: Experts, gate: Tensor | None) -> Tensor:
    ids = torch.zeros(len(x), 1, dtype=torch.int32, device=x.device)
    return moe(x, shared, ids + 1 if gate is None else (x.double() @ gate.double()).sigmoid()[:, None], ids)
