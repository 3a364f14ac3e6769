"""`route` against float64, and promise 5 for ties and NaN."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import narrowgauge as ng
from support import reference
from support.checks import assert_same_bits, refused
from support.memory import column_major, misaligned, relocated

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
both_scorings = pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])


def assert_distinct_and_valid(ids, experts):
    ordered = ids.sort(dim=1).values
    assert ((ordered >= 0) & (ordered < experts)).all()
    assert (ordered[:, 1:] > ordered[:, :-1]).all()


def assert_matches_float64(logits, top_k, **settings):
    weights, ids = ng.route(logits, top_k, **settings)
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    assert weights.shape == ids.shape == (len(logits), top_k)
    assert_distinct_and_valid(ids, logits.shape[1])
    expected_weights, expected_ids, too_close = reference.route(logits, top_k, **settings)
    clear = ~too_close
    assert len(logits) < 16 or clear.float().mean() > 0.5
    assert torch.equal(ids[clear].long(), expected_ids[clear])
    torch.testing.assert_close(weights[clear].double(), expected_weights[clear], rtol=1e-5, atol=0)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (60, 4), (128, 8), (384, 8), (1024, 32)])
def test_softmax_routers(device, experts, top_k, dtype):
    assert_matches_float64(torch.randn(67, experts, device=device).to(dtype), top_k)


@pytest.mark.sanitize
@pytest.mark.parametrize("tokens", [1, 5000])
def test_deepseek_router(device, tokens):
    logits, bias = torch.randn(tokens, 256, device=device), torch.randn(256, device=device) / 4
    assert_matches_float64(logits, 8, scoring="sigmoid", bias=bias, groups=8, top_groups=4, scale=2.5)


@st.composite
def choices(draw):
    """Experts, top_k, groups and top_groups."""
    groups = draw(st.just(1) | st.integers(2, 12) | st.integers(2, 512))
    size = draw(st.integers(1 if groups == 1 else 2, 1024 // groups))
    top_groups = draw(st.integers(1, groups))
    return groups * size, draw(st.integers(1, min(32, top_groups * size))), groups, top_groups


@both_scorings
@settings(max_examples=60)
@given(
    choice=choices(),
    tokens=st.integers(1, 70),
    dtype=st.sampled_from(DTYPES),
    bias_dtype=st.sampled_from([None, *DTYPES]),
    renormalize=st.booleans(),
    scale=st.sampled_from([1.0, 2.827, 0.0]),
    layout=st.sampled_from([torch.clone, misaligned, column_major]),
)
def test_any_settings(device, scoring, choice, tokens, dtype, bias_dtype, renormalize, scale, layout):
    experts, top_k, groups, top_groups = choice
    torch.manual_seed(experts * tokens)
    logits = layout(torch.randn(tokens, experts, device=device).to(dtype))
    # As large as a typical score, and mostly negative so that excluded groups cannot be ranked as zero.
    bias = (torch.randn(experts, device=device) - 2) * (1 / experts if scoring == "softmax" else 0.5)
    assert_matches_float64(
        logits,
        top_k,
        scoring=scoring,
        renormalize=renormalize,
        bias=None if bias_dtype is None else layout(bias.to(bias_dtype)),
        groups=groups,
        top_groups=top_groups,
        scale=scale,
    )


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrtsoftplus"])
@settings(max_examples=40)
@given(choice=choices(), dtype=st.sampled_from(DTYPES), biased=st.booleans(), renormalize=st.booleans())
def test_a_token_has_the_same_bits_in_a_large_batch(gpu, scoring, choice, dtype, biased, renormalize):
    """A large batch has a kernel of its own."""
    experts, top_k, groups, top_groups = choice
    torch.manual_seed(experts)
    logits = torch.randn(12, experts, device=gpu).to(dtype)
    logits[0], logits[1], logits[2, ::3], logits[3, 1::2] = 0, torch.nan, torch.nan, -torch.inf
    logits[4], logits[5, -1] = logits[4].round(), torch.inf
    options = {"scoring": scoring, "groups": groups, "top_groups": top_groups, "renormalize": renormalize}
    options["bias"] = torch.randn(experts, device=gpu) / 8 if biased else None
    few, many = (ng.route(logits.repeat(copies, 1), top_k, **options) for copies in (1, 2001))
    for alone, together in zip(few, many, strict=True):
        assert_same_bits(together, alone.repeat(2001, 1))


@pytest.mark.sanitize
@pytest.mark.parametrize("tokens", [4, 3000])
@pytest.mark.parametrize(("experts", "top_k"), [(96, 3), (512, 10), (992, 32), (1024, 32)])
def test_the_best_experts_may_lie_32_apart(device, experts, top_k, tokens):
    """A GPU's lane then holds many of them, and there are more candidates than lanes."""
    torch.manual_seed(experts)
    logits = torch.randint(0, 3, (tokens, experts), device=device).float()
    logits += 4 * (torch.arange(experts, device=device) % 32 < top_k - 1)
    expected = logits.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    assert torch.equal(ng.route(logits, top_k)[1].long(), expected)


@both_scorings
@pytest.mark.parametrize("experts", [8, 200, 1024])
def test_ties_go_to_the_lowest_id(device, scoring, experts):
    logits = torch.zeros(2, experts, device=device)
    logits[1, -2:] = 1
    _, ids = ng.route(logits, 4, scoring=scoring)
    assert ids.tolist() == [[0, 1, 2, 3], [experts - 2, experts - 1, 0, 1]]
    _, ids = ng.route(logits, 4, scoring=scoring, groups=4, top_groups=2)
    assert ids.tolist() == [[0, 1, 2, 3], [experts - 2, experts - 1, 0, 1]]


def test_bias_steers_the_choice_but_not_the_weight(device):
    logits, bias = torch.tensor([[2.0, 0, -2, 1]], device=device), torch.tensor([0.0, 1, 2, 0], device=device)
    weights, ids = ng.route(logits, 2, scoring="sigmoid", bias=bias, renormalize=False)
    assert ids.tolist() == [[2, 1]]
    assert weights[0].tolist() == pytest.approx([1 / (1 + math.e**2), 0.5], rel=1e-5)


def test_groups_are_ranked_by_the_sum_of_their_two_best(device):
    # The first group has the best expert, the second the best sum of all three, the third the best pair.
    p = torch.tensor([[0.9, 0.1, 0.1, 0.5, 0.55, 0.52, 0.01, 0.55, 0.6]], device=device)
    _, ids = ng.route((p / (1 - p)).log(), 3, scoring="sigmoid", groups=3, top_groups=1)
    assert ids.tolist() == [[8, 7, 6]]


def test_groups_of_one_expert(device):
    logits = torch.randn(20, 16, device=device)
    assert torch.equal(ng.route(logits, 3, groups=16, top_groups=3)[1], ng.route(logits, 3)[1])


@both_scorings
@pytest.mark.parametrize("groups", [{}, {"groups": 8, "top_groups": 3}], ids=["plain", "grouped"])
@pytest.mark.parametrize("garbage", [math.nan, math.inf, -math.inf])
def test_garbage_gives_distinct_valid_ids_and_stays_in_its_row(device, scoring, groups, garbage):
    clean = torch.randn(9, 160, device=device)
    logits = clean.clone()
    logits[1] = garbage
    logits[3, ::2] = garbage
    logits[5, 3:] = garbage
    logits[7, 0] = garbage
    weights, ids = ng.route(logits, 8, scoring=scoring, **groups)
    assert_distinct_and_valid(ids, 160)
    assert ids[1].tolist() == list(range(8))
    for actual, expected in zip((weights, ids), ng.route(clean, 8, scoring=scoring, **groups), strict=True):
        assert_same_bits(actual[::2], expected[::2])


def test_nan_ranks_lowest_and_stays_visible_when_chosen(device):
    logits = torch.tensor([[math.nan, -math.inf, 1, math.nan, 0]], device=device)
    bias = torch.tensor([0, -5, 0, 0, 0.0], device=device)
    weights, ids = ng.route(logits, 4, scoring="sigmoid", bias=bias, renormalize=False)
    assert ids.tolist() == [[2, 4, 1, 0]]
    assert weights.isnan().tolist() == [[False, False, False, True]]


def test_scores_that_underflow_give_zero_weights(device):
    weights, _ = ng.route(torch.full((1, 8), -200.0, device=device), 2, scoring="sigmoid")
    assert weights.tolist() == [[0, 0]]


@pytest.mark.parametrize("shift", [-3e4, 3e4])
def test_softmax_of_large_logits(device, shift):
    assert_matches_float64(torch.randn(32, 64, device=device) + shift, 4, renormalize=False)


def test_rows_past_2_31(device):
    logits = torch.randn(3, 64, device=device).bfloat16()
    assert torch.equal(ng.route(relocated(logits, (2**30, 1)), 4)[1], ng.route(logits, 4)[1])


def test_no_tokens(device):
    weights, ids = ng.route(torch.empty(0, 8, device=device), 2)
    assert weights.shape == ids.shape == (0, 2)


@pytest.mark.parametrize(
    ("argument", "value", "change"),
    [
        ("logits", "list", lambda logits: {"logits": [[1.0]]}),
        ("logits", "64", lambda logits: {"logits": logits[0]}),
        ("logits", "int32", lambda logits: {"logits": logits.int()}),
        ("logits", "1025", lambda logits: {"logits": logits.new_zeros(1, 1025)}),
        ("top_k", "0", lambda logits: {"top_k": 0}),
        ("top_k", "33", lambda logits: {"top_k": 33}),
        ("top_k", "5", lambda logits: {"top_k": 5, "logits": logits[:, :4]}),
        ("top_k", "9", lambda logits: {"top_k": 9, "groups": 16, "top_groups": 2}),
        ("top_k", "2.0", lambda logits: {"top_k": 2.0}),
        ("scoring", "tanh", lambda logits: {"scoring": "tanh"}),
        ("bias", "63", lambda logits: {"bias": logits.new_zeros(63)}),
        ("bias", "meta", lambda logits: {"bias": torch.zeros(64, device="meta")}),
        ("groups", "5", lambda logits: {"groups": 5}),
        ("groups", "0", lambda logits: {"groups": 0}),
        ("top_groups", "5", lambda logits: {"groups": 4, "top_groups": 5}),
        ("top_groups", "0", lambda logits: {"groups": 4, "top_groups": 0}),
        ("scale", "str", lambda logits: {"scale": "2"}),
    ],
)
def test_refusals(device, argument, value, change):
    logits = torch.zeros(3, 64, device=device)
    with refused(argument, value):
        ng.route(**{"logits": logits, "top_k": 2} | change(logits))
