"""compat.deep_gemm against DeepGEMM's documented behaviour. tests/engines compares it with the real package."""

import sys

import pytest
import torch

import narrowgauge as ng
import narrowgauge.compat.deep_gemm as deep_gemm
from narrowgauge.compat.deep_gemm import _gemms, _upstream
from support import reference
from support.adapters import (
    assert_product,
    eager_and_replayed,
    pair,
    random_activations,
    values_of,
    watch_options,
)
from support.calls import random_values, random_weight
from support.checks import assert_same_bits, refused
from support.memory import is_poison, poison_rows, poisoned, transposed

N, K = 192, 384


@pytest.fixture(autouse=True)
def no_deep_gemm_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_gemm", None)
    monkeypatch.setattr(_upstream, "_real", None)
    monkeypatch.setattr(_upstream, "settings", {})


@pytest.mark.parametrize("rows", [1, 131])
@pytest.mark.parametrize("transposed_scales", [False, True])
def test_dense_product(device, rows, transposed_scales):
    a, b = random_activations((rows, K), device), random_weight((N, K), device)
    a_scale = deep_gemm.get_mn_major_tma_aligned_tensor(a.scale) if transposed_scales else a.scale
    b_scale = transposed(b.scale) if transposed_scales else b.scale

    def work():
        d = poisoned((rows, N), torch.bfloat16, device)
        assert deep_gemm.fp8_gemm_nt((a.data, a_scale), (b.data, b_scale), d, disable_ue8m0_cast=True) is None
        return d

    for d in eager_and_replayed(device, work):
        assert_product(d, values_of(a) @ values_of(b).T)


@pytest.mark.parametrize("recipe", [{"recipe": (1, 1, 128)}, {"recipe_a": (1, 128), "recipe_b": (1, 128)}])
def test_dense_product_adds_to_c_in_place(device, recipe):
    a, b, c = (
        random_activations((5, K), device),
        random_activations((N, K), device),
        torch.randn(5, N, device=device) * 20,
    )

    def work():
        d = c.clone()
        deep_gemm.fp8_gemm_nt(pair(a), pair(b), d, c=d, **recipe)
        return d

    for d in eager_and_replayed(device, work):
        assert_product(d, c + values_of(a) @ values_of(b).T)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 128, 128), (4, 0, 128), (4, 128, 0)])
def test_empty_gemms(device, m, n, k):
    def operand(rows, scale_rows):
        data = torch.empty(rows, k, dtype=torch.float8_e4m3fn, device=device)
        return data, torch.empty(scale_rows, k // 128, device=device)

    d = torch.ones(m, n, dtype=torch.bfloat16, device=device)
    deep_gemm.fp8_gemm_nt(operand(m, m), operand(n, n // 128), d)
    assert not d.any()


@pytest.mark.parametrize("form", ["grouped_layout", "m_indices", "psum"])
def test_contiguous_product(device, form):
    groups = [0] * 130 + [-1] * 126 + [2] * 128 + [3] * 5 + [-1] * 251  # group 1 is empty
    layout = torch.tensor(groups, dtype=torch.int32, device=device)
    a, b = random_activations((len(groups), K), device), random_weight((4, N, K), device)
    every_group = values_of(a) @ values_of(b).mT
    live = (layout >= 0).nonzero().flatten()
    poison_rows(a, layout < 0)
    ends = torch.tensor([130, 256, 384, 389], dtype=torch.int32, device=device)
    given = {"grouped_layout": ends, "use_psum_layout": True} if form == "psum" else {form: layout}

    def work():
        d = poisoned((len(groups), N), torch.bfloat16, device)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(pair(a), pair(b), d, **given)
        return d

    for d in eager_and_replayed(device, work):
        assert_product(d[live], every_group[layout[live], live])


@pytest.mark.parametrize("ends", [[130, 256, 384, 389], [0, 1, 128, 128], [0, 0, 0, 0], [128, 256, 384, 630]])
def test_ensure_zero_padding_zeroes_the_rows_that_complete_each_group(device, ends):
    a, b = random_activations((630, K), device), random_weight((4, N, K), device)
    live, padding = torch.zeros(2, 630, dtype=torch.bool, device=device)
    for start, end in zip([0, *ends], ends, strict=False):
        live[deep_gemm.align(start, 128) : end] = True
        padding[end : deep_gemm.align(end, 128)] = True
    poison_rows(a, ~live)
    layout = torch.tensor(ends, dtype=torch.int32, device=device)

    def work():
        d = poisoned((630, N), torch.bfloat16, device)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(pair(a), pair(b), d, layout, use_psum_layout=True)
        return d

    for d in eager_and_replayed(device, work):
        assert d[live].any(dim=1).all() and d[live].isfinite().all()
        assert (d[padding] == 0).all()
        assert is_poison(d[~live & ~padding])


def test_contiguous_product_of_no_rows(device):
    b = random_weight((2, N, K), device)
    a = (b.data.new_empty(0, K), b.scale.new_empty(0, K // 128))
    d, layout = a[1].new_empty(0, N, dtype=torch.bfloat16), a[1].new_empty(0, dtype=torch.int32)
    assert deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, pair(b), d, layout) is None


@pytest.mark.parametrize(
    ("name", "expected_m"),
    [
        ("m_grouped_fp8_gemm_nt_masked", 1),
        ("fp8_m_grouped_gemm_nt_masked", 20),
        ("m_grouped_fp8_fp4_gemm_nt_masked", 4096),
    ],
)
def test_masked_product(device, name, expected_m):
    counts = torch.tensor([3, 0, 40], dtype=torch.int32, device=device)
    a, b = random_activations((3, 40, K), device), random_weight((3, N, K), device)
    expected, live = values_of(a) @ values_of(b).mT, reference.live_rows(counts, 40)
    poison_rows(a, ~live)
    a_scale = deep_gemm.get_col_major_tma_aligned_tensor(a.scale)

    def work():
        d = poisoned((3, 40, N), torch.bfloat16, device)
        assert getattr(deep_gemm, name)((a.data, a_scale), pair(b), d, counts, expected_m) is None
        return d

    for d in eager_and_replayed(device, work):
        assert_product(d[live], expected[live])
        assert is_poison(d[~live])


@pytest.mark.parametrize("use_ue8m0", [False, True])
@pytest.mark.parametrize(("name", "block"), [("token", ng.PER_GROUP), ("block", ng.PER_BLOCK)])
@pytest.mark.parametrize("columns", [200, 203, 4096])  # on the GPU, each has a kernel of its own
def test_casts_have_deep_gemms_bits(device, name, block, use_ue8m0, columns):
    x = random_values((260, columns), device)
    x[:128, :128] *= 1e-6  # below DeepGEMM's floor on amax
    x[256:] = 0
    floor = reference.dynamic_scale(torch.full((1, 1), 1e-4, device=device), block, pow2=use_ue8m0)
    scale = reference.dynamic_scale(x, block, pow2=use_ue8m0).maximum(floor)
    cast = getattr(deep_gemm.utils.math, f"per_{name}_cast_to_fp8")
    for found in eager_and_replayed(device, lambda: cast(x, use_ue8m0)):
        assert_same_bits(found[0], reference.quantize(x, block, scale=scale)[0])
        assert_same_bits(found[1], scale)
        assert found[1].is_contiguous()


def test_packed_scales_hold_four_exponents_each(device):
    x = torch.full((1, 640), 448.0, device=device)
    x[:, 128:256] *= 2
    _, packed = deep_gemm.per_token_cast_to_fp8(x, use_ue8m0=True, use_packed_ue8m0=True)
    assert packed.tolist() == [[0x7F7F807F, 0x7F7F7F7F]]


@pytest.mark.parametrize(("shape", "strides"), [((5, 3), (1, 8)), ((2, 6, 3), (24, 1, 8))])
def test_scales_are_transposed_once(device, shape, strides):
    scale = torch.rand(shape, device=device)
    moved = deep_gemm.utils.layout.get_mn_major_tma_aligned_tensor(scale)
    assert moved.stride() == strides and torch.equal(moved, scale)
    assert deep_gemm.get_mn_major_tma_aligned_tensor(moved) is moved


def test_transform_sf_moves_only_the_scales_of_rows():
    rows, blocks, recipe = torch.rand(5, 3), torch.rand(4, 2, 3), (1, 128, 128)
    assert deep_gemm.transform_sf_into_required_layout(rows, 5, K, recipe, is_sfa=True).stride() == (1, 8)
    kept = deep_gemm.transform_sf_into_required_layout(blocks, N, K, recipe, num_groups=4, is_sfa=False)
    assert kept is blocks
    with refused("sf", r"\[5, 3\]"):
        deep_gemm.transform_sf_into_required_layout(rows, 5, K, recipe, is_sfa=False)


def test_alignments():
    assert [deep_gemm.get_tma_aligned_size(17, size) for size in (1, 2, 4)] == [32, 24, 20]
    assert (deep_gemm.ceil_div(129, 128), deep_gemm.utils.align(129, 128)) == (2, 256)
    for name in ("m", "k", "mk", "theoretical_mk"):
        assert getattr(deep_gemm, f"get_{name}_alignment_for_contiguous_layout")() == 128
    deep_gemm.set_mk_alignment_for_contiguous_layout(128)
    with refused("new_value", "64"):
        deep_gemm.set_mk_alignment_for_contiguous_layout(64)


def test_the_sm_limit_reaches_the_product(device, monkeypatch):
    seen = watch_options(monkeypatch, (_gemms, "gemm"))
    a, b = random_activations((70, K), device), random_weight((N, K), device)
    everything = deep_gemm.get_num_sms()
    for limit in (2, 0):
        deep_gemm.set_num_sms(limit)
        assert deep_gemm.get_num_sms() == (limit or everything)
        d = poisoned((70, N), torch.bfloat16, device)
        deep_gemm.fp8_gemm_nt(pair(a), pair(b), d)
        assert_product(d, values_of(a) @ values_of(b).T)
    assert seen == [ng.Options(max_sms=2), None]


def test_deterministic_algorithms_make_every_gemm_batch_invariant(device, monkeypatch):
    seen = watch_options(monkeypatch, *((_gemms, name) for name in ("gemm", "banded_gemm", "masked_gemm")))
    a, b = random_activations((1, 128, K), device), random_weight((1, N, K), device)
    rows, d = (a.data[0], a.scale[0]), poisoned((1, 128, N), torch.bfloat16, device)
    groups = torch.zeros(128, dtype=torch.int32, device=device)
    for enabled in (True, False):
        seen.clear()
        deep_gemm.use_deterministic_algorithms(enabled)
        assert deep_gemm.get_deterministic_algorithms() is enabled
        for c in (None, d[0]):
            deep_gemm.fp8_gemm_nt(rows, (b.data[0], b.scale[0]), d[0], c)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(rows, pair(b), d[0], groups)
        deep_gemm.m_grouped_fp8_gemm_nt_masked(pair(a), pair(b), d, groups[:1] + 128, 128)
        assert [bool(options and options.batch_invariant) for options in seen] == [enabled] * 4
        assert_product(d, values_of(a) @ values_of(b).mT)


def test_mistakes_are_named():
    a, b, d = random_activations((4, K), "cpu"), random_weight((2, N, K), "cpu"), torch.empty(4, N).bfloat16()
    with refused("b", r"\[3, 2\]"):
        deep_gemm.fp8_gemm_nt(pair(a), (b.data[0], b.scale[0].T), d)
    with refused("d", r"\[3, 192\]"):
        deep_gemm.fp8_gemm_nt(pair(a), (b.data[0], b.scale[0]), d[:3])
    with refused("grouped_layout", r"\[3\]"):
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(pair(a), pair(b), d, torch.zeros(3, dtype=torch.int32))
    with refused("new_num_sms", "-1"):
        deep_gemm.set_num_sms(-1)
