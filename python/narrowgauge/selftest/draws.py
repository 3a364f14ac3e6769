"""Draws GEMMs, MoE layers and blocks at random, from among those for which promise 2 leaves a safe margin."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

import narrowgauge as ng
from narrowgauge._bounds import MAX_EXPERTS, MAX_TOP_K, WIDTH_MULTIPLE
from narrowgauge.selftest import reference
from narrowgauge.selftest.blocks import BlockCall
from narrowgauge.selftest.calls import AnyCall
from narrowgauge.selftest.gemms import (
    BAND,
    OUT_DTYPES,
    UNGROUPED_KINDS,
    Gemm,
    random_gemm,
    with_add,
    with_bias,
)
from narrowgauge.selftest.layers import (
    BatchedCall,
    Call,
    MaskedCall,
    SomeLayer,
    random_call,
    random_masked_call,
    rows_for,
)
from narrowgauge.selftest.memory import column_major, misaligned, padded, transposed, unchanged
from narrowgauge.selftest.operands import (
    ACTIVATIONS,
    FP8_LAYOUTS,
    HALVES,
    LAYOUTS,
    SCHEMES,
    UNGATED_ACTIVATIONS,
    WEIGHT_ONLY_LAYOUTS,
    Data,
    quantized,
    random_experts,
    random_ids,
    random_values,
    rescale,
    scale_dtypes_of,
    sent,
    static_scales,
    whole_groups,
    with_scale_dtype,
)
from narrowgauge.selftest.trial import Trial


class Sizes(NamedTuple):
    """Rough upper bounds."""

    side: int  # rows, N and I; K and H may be four times as long
    elements: int  # of an operand; an output has a quarter as many
    terms: int
    least: int = 1  # of a side, where the other bounds leave room


CPU_SIZES = Sizes(300, 2**17, 2**22)
GPU_SIZES = Sizes(1040, 2**22, 2**29)
LARGE_SIZES = Sizes(2600, 2**23, 2**32, least=512)  # more tiles than a GPU has SMs

# For the parts that make only a few trials.
MAIN_KINDS = ["moe", "dense", "masked_moe", "grouped", "moe", "linear", "masked", "banded"]
MAIN_KINDS += ["moe_block", "moe_a16", "dense_a16"]

# The pairs of layouts that models use, which have main loops of their own.
_FAST_PAIRS = [
    "group_block",
    "row_row",
    "tensor_tensor",
    "tensor_row",
    "row_int4",
    "tensor_int4",
    "group_int4g64",
    "row_int4g32",
    "row_mxfp4",
    "group_mxfp4",
    "row_mxfp8",
]
_MOST_LIVE_GROUPS = 24  # the model multiplies them one by one

# Sums that stay in the tensor core lose more as K grows, and a row of few columns may be short by chance.
_MOST_FAST_K = 1040
_LEAST_FAST_N = 64

# One flipped FP8 rounding moves a value by up to 12%, and a row as far if that value is most of the row.
# So rows are long enough to spread their weight; more so without a dynamic scale, which pins their largest value.
_LEAST_LAYER_WIDTH = 64
_LEAST_STATIC_WIDTH = 192


def usual_sizes(trial: Trial) -> Sizes:
    if trial.device.type == "cpu":
        return CPU_SIZES
    return LARGE_SIZES if trial.chance(0.03) else GPU_SIZES


def draw_call(trial: Trial, kind: str, sizes: Sizes) -> AnyCall:
    """`kind` is "moe", "masked_moe", "moe_block" or a kind of GEMM, and "_a16" after it makes it weight-only.

    The call's tensors are contiguous, and none is poisoned.
    """
    weight_only, kind = kind.endswith("_a16"), kind.removesuffix("_a16")
    layers = {"moe": _moe, "masked_moe": _masked_moe, "moe_block": _block}
    call: AnyCall
    call = (
        layers[kind](trial, sizes, weight_only) if kind in layers else _gemm(trial, kind, sizes, weight_only)
    )
    if trial.chance(0.3):
        call = call.with_weights(
            lambda weight: with_scale_dtype(weight, trial.pick(*scale_dtypes_of(weight)))
        )
    call = call.with_options(batch_invariant=trial.chance(0.15))
    if kind in (*UNGROUPED_KINDS, "moe_block"):
        return call
    if trial.chance(0.3):
        call = call.with_routing(call.routing.long())
    if kind == "moe" or trial.chance(0.25):
        call = call.with_routing(draw_routing(trial, call))
    return call.with_options(expected_rows=trial.pick(None, None, None, 1, 40, 5000))


def split_gemm(trial: Trial) -> Gemm:
    """So few tiles and so long a K that Hopper would choose its largest cluster."""
    kind, rows = trial.pick("dense", "linear"), trial.pick(16, 16, 40)
    return random_gemm(trial.device, kind, "group_block", rows, 1024, 4096)


def draw_routing(trial: Trial, call: AnyCall) -> Tensor:
    """Other ids, counts or offsets for the call, some of them out of range; for a block, other tokens or logits."""
    if isinstance(call, BlockCall):
        return random_values(call.routing.shape, trial.device, call.routing.dtype)
    if isinstance(call, Call):
        return _ids(trial, call)
    old, rows = call.routing, call.out_shape[-2]
    kind = call.kind if isinstance(call, Gemm) else "masked"
    if isinstance(call, Gemm) and kind == "banded":
        entries = [trial.random.randint(-1, call.b.shape[0]) for _ in range(len(old))]
    elif kind == "grouped":
        edges = [trial.random.randint(0, rows) for _ in range(_MOST_LIVE_GROUPS)]
        entries = sorted(trial.random.choices(edges, k=len(old)))
    else:
        entries = _counts(trial, len(old), rows)
    if trial.chance(0.3):
        entries[trial.random.randrange(len(entries))] = trial.pick(*_out_of_range(old.dtype))
    return sent(entries, old.dtype, trial.device)


def stored_anyhow(trial: Trial, call: AnyCall) -> AnyCall:
    """The same values, perhaps at other strides amid poison, and with 4-bit weights perhaps in their other form."""
    if trial.chance(0.5):
        layout = trial.pick(padded, padded, padded, unchanged, misaligned, column_major)
        call = call.with_layouts(layout, trial.pick(padded, column_major, transposed))
    return call.with_weights(_in_other_form) if trial.chance(0.5) else call


def _in_other_form(weight: ng.QTensor) -> ng.QTensor:
    if weight.format == "e2m1":
        return dataclasses.replace(weight, data=weight.data.view(torch.float4_e2m1fn_x2))
    if weight.format != "int4":
        return weight
    # Padded rows are a copy already.
    packed = ng.pack_int4(weight.data, weight.scale, out=None if weight.data.is_contiguous() else weight.data)
    return dataclasses.replace(packed, zero=weight.zero)


def _out_of_range(dtype: torch.dtype) -> list[int]:
    """Cut to 16 or 32 bits, some would be small, valid numbers."""
    bounds = torch.iinfo(dtype)
    return [-1, -2, 2**16 + 1, bounds.min, bounds.max, *([2**32, 2**32 + 1] if dtype == torch.int64 else [])]


def _side(trial: Trial, sizes: Sizes, *bounds: int) -> int:
    most = max(min(sizes.side, *bounds), 1)
    return trial.size(most, min(sizes.least, most))


def _width(trial: Trial, most: int, least: int = WIDTH_MULTIPLE) -> int:
    return trial.size(most, least, WIDTH_MULTIPLE)


def _counts(trial: Trial, groups: int, most: int) -> list[int]:
    counts = [0] * groups
    live = trial.random.sample(range(groups), min(groups, _MOST_LIVE_GROUPS))
    for group in live:
        counts[group] = trial.pick(0, most, trial.size(most), trial.random.randint(0, most))
    counts[live[0]] = most
    return counts


def _gemm(trial: Trial, kind: str, sizes: Sizes, weight_only: bool) -> Gemm:
    groups = 1
    if kind not in UNGROUPED_KINDS:
        groups = trial.size(MAX_EXPERTS if kind != "banded" and trial.chance(0.08) else 10)
    room = sizes.elements // groups
    k = _width(trial, min(4 * sizes.side, room // (BAND if kind == "banded" else 16)))
    n = _side(trial, sizes, room // k, room // (BAND if kind == "banded" else 4))
    m = _side(trial, sizes, room // k, room // (4 * n), sizes.terms // (groups * n * k))

    any_pair = "_".join(trial.pick(*itertools.product(FP8_LAYOUTS, LAYOUTS)))
    pair = any_pair if trial.chance(0.3) else trial.pick(*_FAST_PAIRS)
    data: Data = trial.pick("whole", "whole", "whole", "normal", "normal", "positive")
    if weight_only:
        pair = f"{trial.pick(*HALVES)}_{trial.in_turn(WEIGHT_ONLY_LAYOUTS)}"
        data = trial.pick("whole", "normal")
    may_be_fast = data == "whole" or (data == "normal" and k <= _MOST_FAST_K and n >= _LEAST_FAST_N)
    if may_be_fast and trial.chance(0.3):
        pair += "_fast"
    rows = m if kind in UNGROUPED_KINDS else _counts(trial, groups, m)
    out_dtype = trial.pick(torch.bfloat16, *OUT_DTYPES)
    call = random_gemm(
        trial.device, kind, pair, rows, n, k, data=data, out_dtype=out_dtype, spare=trial.pick(0, 0, 3)
    )
    if kind == "linear" and call.exact and trial.chance(0.6):
        call = with_add(call)
    # A bias could cancel positive sums, and leave their error.
    return with_bias(call, trial.pick(*OUT_DTYPES)) if data != "positive" and trial.chance(0.5) else call


def _layer_sizes(trial: Trial, sizes: Sizes) -> tuple[int, int, int]:
    """E, H and I."""
    hidden = _width(trial, 4 * sizes.side, _LEAST_LAYER_WIDTH)
    intermediate = _width(trial, min(sizes.side, sizes.elements // (4 * hidden)), _LEAST_LAYER_WIDTH)
    most_experts = min(trial.pick(16, 64, MAX_EXPERTS), 2 * sizes.elements // (hidden * intermediate))
    return trial.size(most_experts), hidden, intermediate


def _scheme(trial: Trial, weight_only: bool) -> str:
    return (
        trial.in_turn(WEIGHT_ONLY_LAYOUTS) if weight_only else trial.pick("block", "block", "mxfp4", *SCHEMES)
    )


def route_settings(trial: Trial, experts: int, groups: int, most_top_k: int = MAX_TOP_K) -> dict[str, Any]:
    """The keywords of `route` and of `Router`."""
    top_groups, scoring = trial.random.randint(1, groups), trial.pick("softmax", "sigmoid", "sqrtsoftplus")
    # As large as a typical score, and mostly negative so that excluded groups cannot be ranked as zero.
    bias = (torch.randn(experts, device=trial.device) - 2) * (1 / experts if scoring == "softmax" else 0.5)
    return {
        "top_k": trial.size(min(most_top_k, experts // groups * top_groups)),
        "scoring": scoring,
        "renormalize": trial.chance(0.5),
        "bias": trial.pick(None, bias.to(trial.pick(*OUT_DTYPES))),
        "groups": groups,
        "top_groups": top_groups,
        "scale": trial.pick(1.0, 2.5),
        "group_scoring": trial.pick("top2", "max"),
    }


def activation_settings(trial: Trial, activation: str, limit: float | None) -> dict[str, Any]:
    """The keywords of `act_and_mul` and of `Experts`."""
    settings = {
        "activation": activation,
        "limit": limit,
        "limit_after": limit is not None and trial.chance(0.4),
    }
    if activation not in UNGATED_ACTIVATIONS:
        settings |= {"alpha": trial.pick(None, 1.25), "beta": trial.pick(None, 2.0)}
    return settings


def _with_settings(trial: Trial, call: SomeLayer) -> SomeLayer:
    _, hidden, intermediate = call.experts.down.shape
    # The smaller scales make many values saturate.
    quantizes = call.experts.quantize_inputs
    token_scale = trial.pick(None, None, None, 0.02, 0.003) if quantizes else None
    hidden_scale = (
        trial.pick(None, 0.02, 0.002) if quantizes and intermediate >= _LEAST_STATIC_WIDTH else None
    )
    if hidden_scale is not None:
        # Nearly even, or the few channels with the largest scales would be most of a row.
        values = reference.scale_values(call.experts.gate_up.scale)
        rescale(call.experts.gate_up.scale, (values.mean() / values) ** 0.75)
    # A square gives a few channels most of a row, whatever their scales.
    activation = trial.pick(
        "silu", *(name for name in ACTIVATIONS if hidden_scale is None or name != "relu2")
    )
    call = call.with_experts(
        **activation_settings(trial, activation, trial.pick(None, None, None, 1.0, 7.0)),
        input_scales=static_scales(trial.device, token_scale, hidden_scale),
        weight_on_input=not isinstance(call, MaskedCall) and trial.chance(0.2),
    )
    if trial.chance(0.3):
        call = call.with_biases(trial.pick(*OUT_DTYPES))
    if trial.chance(0.4):
        call = call.with_a_scale_for_each_expert()
    if activation in UNGATED_ACTIVATIONS and trial.chance(0.25):
        call = call.without_gate()
    elif call.experts.gate_up.block != ng.PER_BLOCK and trial.chance(0.3):
        call = call.with_experts(interleaved=True)
    takes_fp8 = quantizes and not isinstance(call, BlockCall)
    if takes_fp8 and isinstance(call.x, Tensor) and call.x.dtype == torch.bfloat16 and trial.chance(0.35):
        call = call.but(x=quantized(call.x, FP8_LAYOUTS[trial.pick("group", "group", *FP8_LAYOUTS)]))
    # Random zero points leave the weights off centre, which fast_accumulate is not for.
    may_be_fast = max(hidden, intermediate) <= _MOST_FAST_K and call.experts.down.zero is None
    # Without it, Hopper's own kernels would see few weight-only layers this narrow.
    return call.with_options(fast_accumulate=may_be_fast and trial.chance(0.2 if quantizes else 0.7))


def _masked_moe(trial: Trial, sizes: Sizes, weight_only: bool) -> MaskedCall:
    experts, hidden, intermediate = _layer_sizes(trial, sizes)
    terms = 3 * min(experts, _MOST_LIVE_GROUPS) * hidden * intermediate
    rows = _side(
        trial, sizes, sizes.elements // (4 * experts * max(hidden, intermediate)), sizes.terms // terms
    )
    call = random_masked_call(
        trial.device,
        _counts(trial, experts, rows),
        capacity=rows + trial.pick(0, 0, 3),
        hidden=hidden,
        intermediate=intermediate,
        tokens=trial.pick("bfloat16", "bfloat16", "float16"),
        scheme=_scheme(trial, weight_only),
    )
    return _with_settings(trial, call.with_experts(quantize_inputs=not weight_only))


def _moe(trial: Trial, sizes: Sizes, weight_only: bool) -> Call:
    experts, hidden, intermediate = _layer_sizes(trial, sizes)
    pairs = 2 * sizes.terms // (hidden * intermediate)
    top_k = trial.size(min(MAX_TOP_K if trial.chance(0.15) else 8, pairs // 16))
    tokens = _side(trial, sizes, sizes.elements // (4 * hidden), pairs // top_k)
    batch = trial.pick(1, 2, 4, 7, 8, 13, 16, 16) if trial.chance(0.06) else None
    call = random_call(
        trial.device,
        tokens=rows_for(batch) if batch else tokens,
        experts=experts,
        top_k=top_k,
        hidden=hidden,
        intermediate=intermediate,
        dtype=trial.pick(torch.bfloat16, torch.bfloat16, torch.float16),
        scheme=_scheme(trial, weight_only),
    ).with_experts(quantize_inputs=not weight_only)
    call = call.but(
        weights=call.weights.to(trial.pick(torch.float32, *OUT_DTYPES)),
        routed_scale=trial.pick(1.0, 1.0, 2.5, -1.0),
    )
    call = call.but(add=_add(trial, call), expert_map=_expert_map(trial, experts, experts))
    call = _with_settings(trial, call)
    # Batches would cut a scale that several rows share.
    if batch and (isinstance(call.x, Tensor) or call.x.block[0] == 1):
        return BatchedCall(**vars(call), batch=batch)
    return call


def _add(trial: Trial, call: AnyCall) -> Tensor | None:
    if not trial.chance(0.3):
        return None
    return (torch.randn(call.out_shape, device=trial.device) / 8).to(call.out_dtype)


def _expert_map(trial: Trial, experts: int, most_remote: int) -> Tensor | None:
    if not (trial.chance(0.25) and most_remote):
        return None
    order = list(range(experts)) + [-1] * trial.size(most_remote)
    trial.random.shuffle(order)
    return sent(order, trial.pick(torch.int32, torch.int64), trial.device)


def _block(trial: Trial, sizes: Sizes, weight_only: bool) -> BlockCall:
    device, dtype = trial.device, trial.pick(torch.bfloat16, torch.bfloat16, torch.float16)
    count, hidden, intermediate = _layer_sizes(trial, sizes)
    # A shared expert that is like the others may run as one of them.
    alike, scheme = trial.chance(0.5), _scheme(trial, weight_only)
    shared_scheme = scheme if alike else _scheme(trial, False)
    hidden = whole_groups(whole_groups(hidden, scheme), shared_scheme)

    def experts(count: int, width: int, scheme: str, weight_only: bool) -> ng.Experts:
        drawn = random_experts(device, count, hidden, whole_groups(width, scheme), scheme)
        return dataclasses.replace(drawn, quantize_inputs=not weight_only)

    expert_map = _expert_map(trial, count, min(MAX_EXPERTS - count, 8 * count))
    pairs = 2 * sizes.terms // (hidden * intermediate)
    router = _router(trial, count if expert_map is None else len(expert_map), hidden, dtype, pairs // 16)
    tokens = _side(trial, sizes, sizes.elements // (4 * hidden), pairs // router.top_k, trial.pick(8, pairs))
    x = random_values((tokens, hidden), device, dtype)
    call = BlockCall(x, experts(count, intermediate, scheme, weight_only), router, expert_map=expert_map)
    if trial.chance(0.8):
        width = intermediate if alike else _width(trial, 2 * intermediate, _LEAST_LAYER_WIDTH)
        shared = experts(1, width, shared_scheme, weight_only if alike else trial.chance(0.3))
        gate = _router_rows(trial, 1, hidden, dtype)[0]
        call = call.but(shared=shared, shared_gate=trial.pick(None, gate))
    if trial.chance(0.2):
        call = call.but(logits=random_values((tokens, len(router.weight)), device, trial.pick(*OUT_DTYPES)))
    call = call.but(add=_add(trial, call))
    if not alike:
        return _with_settings(trial, call)
    return call.with_options(fast_accumulate=weight_only and call.experts.down.zero is None)


def _router_rows(trial: Trial, count: int, hidden: int, dtype: torch.dtype) -> Tensor:
    """Small logits, or a token's least weight could take its result out of fp16's range."""
    rows: Tensor = torch.randn(count, hidden, device=trial.device) / (2 * hidden**0.5)
    return rows.to(trial.pick(dtype, dtype, *OUT_DTYPES))


def _router(trial: Trial, count: int, hidden: int, dtype: torch.dtype, most_top_k: int) -> ng.Router:
    groups = trial.pick(1, *(groups for groups in range(2, 9) if count % groups == 0 and count >= 4 * groups))
    settings = route_settings(trial, count, groups, min(most_top_k, trial.pick(8, 8, MAX_TOP_K)))
    if dtype == torch.float16 and settings["scoring"] == "softmax":
        settings["renormalize"] = True  # or the result of many experts would be subnormal
    logit_bias = (torch.randn(count, device=trial.device) / 2).to(trial.pick(*OUT_DTYPES))
    return ng.Router(
        _router_rows(trial, count, hidden, dtype), logit_bias=trial.pick(None, logit_bias), **settings
    )


def _ids(trial: Trial, call: Call) -> Tensor:
    device, (tokens, top_k) = trial.device, call.ids.shape
    known = call.experts.down.shape[0] if call.expert_map is None else len(call.expert_map)
    match trial.pick("uniform", "uniform", "uniform", "skewed", "skewed", "alike", "one"):
        case "uniform":
            ids = random_ids(device, tokens, top_k, known)
        case "skewed":
            ids = (torch.rand(tokens, top_k, device=device).pow(4) * known).int()
        case "alike":
            ids = random_ids(device, 1, top_k, known).repeat(tokens, 1)
        case _:
            ids = torch.full((tokens, top_k), trial.random.randrange(known), device=device)
    ids = ids.to(call.ids.dtype)
    if share := trial.pick(0, 0, 0, 0.1, 0.6):
        invalid = sent([known, *_out_of_range(ids.dtype)], ids.dtype, device)
        invalid = invalid[torch.randint(len(invalid), ids.shape, device=device)]
        ids = torch.where(torch.rand(ids.shape, device=device) < share, invalid, ids)
    return ids
