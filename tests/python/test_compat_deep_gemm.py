"""compat.deep_gemm against DeepGEMM's documented behaviour. tests/engines compares it with the real package."""

import importlib
import sys
import types
from unittest import mock

import pytest
import torch

import narrowgauge as ng
import narrowgauge.compat.deep_gemm as deep_gemm
from narrowgauge.compat.deep_gemm import _products, _upstream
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
def test_empty_products(device, m, n, k):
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
    seen = watch_options(monkeypatch, (_products, "gemm"))
    a, b = random_activations((70, K), device), random_weight((N, K), device)
    everything = deep_gemm.get_num_sms()
    for limit in (2, 0):
        deep_gemm.set_num_sms(limit)
        assert deep_gemm.get_num_sms() == (limit or everything)
        d = poisoned((70, N), torch.bfloat16, device)
        deep_gemm.fp8_gemm_nt(pair(a), pair(b), d)
        assert_product(d, values_of(a) @ values_of(b).T)
    assert seen == [ng.Options(max_sms=2), None]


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


@pytest.mark.parametrize("stand_in", [None, deep_gemm])
def test_what_is_lacking_is_named(monkeypatch, stand_in):
    monkeypatch.setitem(sys.modules, "deep_gemm", stand_in)
    with pytest.raises(AttributeError, match="deep_gemm.fp8_mqa_logits"):
        deep_gemm.fp8_mqa_logits  # noqa: B018
    with pytest.raises(ModuleNotFoundError, match="lacks deep_gemm.testing, and no installed DeepGEMM"):
        from narrowgauge.compat.deep_gemm.testing import calc_diff  # noqa: F401
    with pytest.raises(ImportError, match="lacks deep_gemm.fp8_mqa_logits"):
        from narrowgauge.compat.deep_gemm import fp8_mqa_logits  # noqa: F401
    assert not hasattr(deep_gemm.utils.math, "per_token_cast_to_fp4")
    a = random_activations((2, 4, K), "cpu")
    with pytest.raises(NotImplementedError, match="enable_overlap"):
        deep_gemm.fp8_m_grouped_gemm_nt_masked(pair(a), pair(a), None, None, 1, enable_overlap=True)
    with pytest.raises(NotImplementedError, match="torch.int32"):
        deep_gemm.fp8_gemm_nt((a.data, a.scale.int()), pair(a), None)


@pytest.fixture
def other_package(tmp_path, monkeypatch):
    """A package named deep_gemm, in which a function hides the submodule of its name, as in the real one."""
    for path, text in {
        "__init__": "from . import testing",
        "testing/__init__": "from .bench import bench",
        "testing/bench": "def bench(): ...",
        "testing/late": "",
        "legacy": "",
        "utils/__init__": "",
        "utils/dist": "",
        "utils/math": "",
    }.items():
        file = tmp_path / "deep_gemm" / f"{path}.py"
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "deep_gemm")
    with (
        mock.patch.dict(sys.modules),
        mock.patch.dict(vars(deep_gemm)),
        mock.patch.dict(vars(deep_gemm.utils)),
    ):
        yield importlib.import_module("deep_gemm")


def test_submodules_are_the_real_ones(other_package):
    from narrowgauge.compat.deep_gemm.testing.bench import bench

    from narrowgauge.compat.deep_gemm import legacy

    assert legacy is other_package.legacy and bench is other_package.testing.bench
    for name in ("testing", "testing.bench", "testing.late", "utils.dist"):
        module = importlib.import_module(f"{deep_gemm.__name__}.{name}")
        assert module is sys.modules[f"deep_gemm.{name}"] and module.__spec__.name == f"deep_gemm.{name}"
    assert importlib.import_module(f"{deep_gemm.__name__}.utils.math").__name__.startswith("narrowgauge.")
    with pytest.raises(ModuleNotFoundError, match="lacks deep_gemm.testing.absent"):
        importlib.import_module(f"{deep_gemm.__name__}.testing.absent")


def test_what_is_lacking_is_forwarded_with_the_settings(monkeypatch):
    calls = []
    other = types.ModuleType("deep_gemm")
    other.set_num_sms = calls.append
    other.fp8_mqa_logits = object()
    other.fp8_gemm_nt = lambda *args, **kwargs: calls.append(kwargs["recipe"])
    monkeypatch.setitem(sys.modules, "deep_gemm", other)
    deep_gemm.set_num_sms(100)
    assert deep_gemm.fp8_mqa_logits is other.fp8_mqa_logits
    deep_gemm.set_num_sms(90)
    a = pair(random_activations((4, K), "cpu"))
    deep_gemm.fp8_gemm_nt(a, a, None, recipe=(1, 32, 32))
    assert calls == [100, 90, (1, 32, 32)]
