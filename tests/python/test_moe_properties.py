"""Seeded random combinations of shapes, routing, formats, layouts and options."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.calls import (
    ACTIVATIONS,
    BLOCKS,
    SCHEMES,
    quantized,
    random_call,
    random_ids,
    rows_for,
    static_scales,
    whole_groups,
)
from support.checks import assert_accurate_under_every_plan
from support.memory import column_major, misaligned, padded

# `narrowgauge selftest` draws the formats in groups of 32, and the other settings of experts.
FEW_SCHEMES = [scheme for scheme in SCHEMES if whole_groups(16, scheme) != 32]

IDS_OF_NO_EXPERT = {
    torch.int32: [-1, -2, 2**31 - 1, -(2**31), 2**16, 2**16 + 1],
    torch.int64: [-1, 2**31, 2**32, 2**32 + 1, -(2**32), 2**63 - 1, -(2**63)],
}


@dataclasses.dataclass
class Shape:
    batch: int
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    scheme: str

    def call(self, device, seed, dtype=torch.bfloat16):
        torch.manual_seed(seed)
        sizes = dataclasses.asdict(self)
        return random_call(device, tokens=rows_for(sizes.pop("batch")), dtype=dtype, **sizes)


def up_to(*bounds):
    """Each magnitude is equally likely."""
    return st.one_of([st.integers(max(bound // 8, 1), max(bound, 1)) for bound in bounds])


@st.composite
def shapes(draw, most_weights=2**21, most_work=2**26):
    """E * H * I stays near or below `most_weights`, and T * top_k * H * I near or below `most_work`."""
    hidden, intermediate = 16 * draw(up_to(8, 40, 200)), 16 * draw(up_to(8, 24, 80))
    size = hidden * intermediate
    experts = draw(up_to(*(min(bound, most_weights // size) for bound in (8, 64, 1024))))
    top_k = draw(up_to(*(min(bound, most_work // (64 * size)) for bound in (8, 32))))
    batch = draw(up_to(*(min(bound, most_work // (top_k * size)) for bound in (8, 64, 500, 3000))))
    return Shape(
        batch, experts, top_k, hidden, intermediate, draw(st.sampled_from([*FEW_SCHEMES, "block", "block"]))
    )


seeds = st.integers(0, 2**32)


def routing(kind, device, tokens, top_k, experts):
    match kind:
        case "uniform":
            return random_ids(device, tokens, top_k, experts)
        case "skewed":
            return (torch.rand(tokens, top_k, device=device).pow(4) * experts).int().clamp(max=experts - 1)
        case "alike":
            return random_ids(device, 1, top_k, experts).repeat(tokens, 1)
        case "last":
            return torch.full((tokens, top_k), experts - 1, device=device)


@settings(max_examples=40)
@given(shape=shapes(), seed=seeds, max_sms=st.sampled_from([None, None, 1, 2, 7, 33]))
def test_any_shape(device, shape, seed, max_sms):
    call = shape.call(device, seed).with_unused_parts_poisoned()
    assert_accurate_under_every_plan(call.with_options(max_sms=max_sms), shape.batch)


@settings(max_examples=60)
@given(shape=shapes(most_weights=2**26, most_work=2**34), seed=seeds)
def test_any_large_shape(gpu, shape, seed):
    assert_accurate_under_every_plan(shape.call(gpu, seed).with_unused_parts_poisoned(), shape.batch)


@pytest.mark.parametrize("kind", ["uniform", "skewed", "alike", "last"])
@settings(max_examples=12)
@given(
    shape=shapes(),
    seed=seeds,
    id_dtype=st.sampled_from(list(IDS_OF_NO_EXPERT)),
    invalid_share=st.sampled_from([0.1, 0.0, 0.6]),
    map_dtype=st.sampled_from([None, *IDS_OF_NO_EXPERT]),
)
def test_any_routing(device, kind, shape, seed, id_dtype, invalid_share, map_dtype):
    call = shape.call(device, seed)
    known = shape.experts
    if map_dtype is not None:
        known = shape.experts + (shape.experts + 1) // 2
        expert_map = torch.randperm(known, device=device).to(map_dtype)
        call = call.but(expert_map=torch.where(expert_map < shape.experts, expert_map, -1))
    ids = routing(kind, device, len(call.ids), shape.top_k, known).to(id_dtype)
    invalid = torch.tensor([known, *IDS_OF_NO_EXPERT[id_dtype]], dtype=id_dtype, device=device)
    invalid = invalid[torch.randint(len(invalid), ids.shape, device=device)]
    ids = torch.where(torch.rand(ids.shape, device=device) < invalid_share, invalid, ids)
    assert_accurate_under_every_plan(call.but(ids=ids).with_unused_parts_poisoned(), shape.batch)


@pytest.mark.parametrize("tokens", ["bfloat16", "float16", *BLOCKS])
@settings(max_examples=10)
@given(
    shape=shapes(),
    seed=seeds,
    settings_of_experts=st.fixed_dictionaries(
        {"activation": st.sampled_from(ACTIVATIONS[:3]), "limit": st.sampled_from([None, 1.0, 7.0])}
    ),
    scales=st.tuples(st.sampled_from([None, 0.01]), st.sampled_from([None, 0.01])),
    routed_scale=st.sampled_from([1.0, 2.5]),
    with_add=st.booleans(),
    layout=st.sampled_from([None, padded, misaligned, column_major]),
    options=st.fixed_dictionaries(
        {
            "batch_invariant": st.booleans(),
            "fast_accumulate": st.booleans(),
            "max_sms": st.sampled_from([None, 3, 16]),
            "expected_rows": st.sampled_from([None, 1, 40, 5000]),
        }
    ),
)
def test_any_combination_of_features(
    device, tokens, shape, seed, settings_of_experts, scales, routed_scale, with_add, layout, options
):
    call = shape.call(device, seed, torch.float16 if tokens == "float16" else torch.bfloat16)
    call = call.but(routed_scale=routed_scale, add=torch.randn_like(call.x) / 8 if with_add else None)
    if tokens in BLOCKS:
        call, scales = call.but(x=quantized(call.x, BLOCKS[tokens])), (None, scales[1])
    call = call.with_experts(**settings_of_experts, input_scales=static_scales(device, *scales))
    if layout is not None:
        call = call.with_layouts(layout)
    assert_accurate_under_every_plan(call.with_options(**options), shape.batch)
