"""compat beside the real SGLang and its DeepGEMM: signatures, and results wherever theirs run without a GPU."""

import ast
import importlib.util
import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import deep_gemm as real_deep_gemm
import pytest
import torch
from sglang.kernels.ops.moe import ep_moe_kernels  # Triton's interpreter runs these on the CPU
from sglang.srt.layers.quantization.w4afp8 import interleave_scales
from triton.runtime import interpreter

import narrowgauge.compat.deep_gemm as deep_gemm
from narrowgauge.compat import sglang
from support.adapters import assert_product, interleaved
from support.calls import random_ids, random_values
from support.checks import assert_same_bits

SOURCES = {
    "sglang/srt/layers/moe/cutlass_moe.py": ["cutlass_fused_experts_fp8"],
    "sglang/srt/layers/moe/cutlass_w4a8_moe.py": [name for name in sglang.__all__ if "w4a8" in name],
    "sglang/srt/layers/quantization/fp8_utils.py": ["apply_fp8_linear"],
    "sglang/kernels/ops/moe/ep_moe_kernels.py": ["ep_scatter", "ep_gather", "deepep_run_moe_deep_preprocess"],
    "sglang/kernels/ops/quantization/fp8_kernel.py": ["scaled_fp8_quant", "sglang_per_token_group_quant_fp8"],
    "sgl_kernel/moe.py": ["fp8_blockwise_scaled_grouped_mm", "prepare_moe_input"],
    "sgl_kernel/gemm.py": ["fp8_scaled_mm"],
    "sgl_kernel/elementwise.py": ["silu_and_mul"],
}


@pytest.mark.parametrize(
    ("path", "name"), [(path, name) for path, names in SOURCES.items() for name in names]
)
def test_sglangs_signatures(path, name):
    """From the source, because sgl_kernel cannot be imported without a driver."""
    packages = Path(importlib.util.find_spec("sgl_kernel").origin).parents[1]
    nodes = ast.walk(ast.parse((packages / path).read_text()))
    theirs = next(node.args for node in nodes if isinstance(node, ast.FunctionDef) and node.name == name)
    ours = inspect.signature(getattr(sglang, name)).parameters
    names = [argument.arg for argument in theirs.args + theirs.kwonlyargs]
    assert list(ours)[: len(names)] == names
    assert all(later.default is not later.empty for later in list(ours.values())[len(names) :])
    for argument, default in zip(reversed(theirs.args), reversed(theirs.defaults), strict=False):
        if not isinstance(default, ast.Call):
            assert ours[argument.arg].default == ast.literal_eval(default)


@pytest.mark.parametrize(
    "name",
    [
        "fp8_gemm_nt",
        "m_grouped_fp8_gemm_nt_contiguous",
        "fp8_m_grouped_gemm_nt_masked",
        "per_token_cast_to_fp8",
        "per_block_cast_to_fp8",
        "transform_sf_into_required_layout",
        "get_tma_aligned_size",
        "get_mn_major_tma_aligned_packed_ue8m0_tensor",
    ],
)
def test_deep_gemms_signatures(name):
    theirs = list(inspect.signature(getattr(real_deep_gemm, name)).parameters)
    assert list(inspect.signature(getattr(deep_gemm, name)).parameters)[: len(theirs)] == theirs


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("token", [False]),
        ("token", [True]),
        ("token", [True, 128, True]),
        ("block", [False]),
        ("block", [True]),
    ],
)
def test_deep_gemms_casts(name, arguments):
    x = random_values((260, 600), "cpu")
    x[:128, :128] *= 1e-6
    x[256:] = 0
    ours, theirs = (
        getattr(module, f"per_{name}_cast_to_fp8")(x, *arguments) for module in (deep_gemm, real_deep_gemm)
    )
    for found, expected in zip(ours, theirs, strict=True):
        assert_same_bits(found, expected)


@pytest.mark.parametrize("arguments", [(False, 32), (True, 32), (True, 32, True)])
def test_deep_gemms_cast_in_groups_of_32(arguments):
    x = random_values((70, 160), "cpu")
    x[:8] *= 1e-6
    ours, theirs = (module.per_token_cast_to_fp8(x, *arguments) for module in (deep_gemm, real_deep_gemm))
    for found, expected in zip(ours, theirs, strict=True):
        assert_same_bits(found, expected)


@pytest.mark.parametrize("rows", [1, 5])
def test_deep_gemms_fp4_weights(rows):
    casts = real_deep_gemm.utils.math
    x, weight = random_values((rows, 256), "cpu"), random_values((48, 256), "cpu")
    a, b = casts.per_token_cast_to_fp8(x, True, 32), casts.per_token_cast_to_fp4(weight, True, 32)
    expected = (a[0].double() * a[1].repeat_interleave(32, 1)) @ casts.cast_back_from_fp4(*b, 32).double().T
    packed = [(data, deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(scale)) for data, scale in (a, b)]
    d = torch.empty(rows, 48, dtype=torch.bfloat16)
    deep_gemm.fp8_fp4_gemm_nt(*packed, d, recipe=(1, 1, 32))
    assert_product(d, expected)


def test_the_rest_of_deep_gemm_is_forwarded():
    assert deep_gemm.bf16_gemm_nt is real_deep_gemm.bf16_gemm_nt
    assert deep_gemm.testing.calc_diff is real_deep_gemm.testing.calc_diff
    assert deep_gemm.utils.math.per_token_cast_to_fp4 is real_deep_gemm.utils.math.per_token_cast_to_fp4
    assert deep_gemm.per_token_cast_to_fp8(torch.ones(2, 64), False, gran_k=16)[1].shape == (2, 4)
    with pytest.raises(AttributeError, match="deep_gemm.no_such_kernel"):
        deep_gemm.no_such_kernel  # noqa: B018


def test_deep_gemms_submodules_can_be_imported():
    from narrowgauge.compat.deep_gemm.testing import calc_diff
    from narrowgauge.compat.deep_gemm.testing.bench import bench
    from narrowgauge.compat.deep_gemm.utils.dist import init_dist

    assert calc_diff is real_deep_gemm.testing.calc_diff
    assert bench is real_deep_gemm.testing.bench
    assert init_dist is real_deep_gemm.utils.init_dist
    assert pkgutil.resolve_name(f"{deep_gemm.__name__}.fp8_gemm_nt") is not real_deep_gemm.fp8_gemm_nt


def test_deep_gemm_is_forwarded_to_where_ours_has_taken_its_name():
    program = """
import sys, torch
import narrowgauge.compat.deep_gemm as ours
sys.modules["deep_gemm"] = ours
import deep_gemm
from deep_gemm.testing import calc_diff
from deep_gemm.utils.math import per_token_cast_to_fp4, per_token_cast_to_fp8
assert deep_gemm is ours and per_token_cast_to_fp8 is ours.per_token_cast_to_fp8
assert callable(deep_gemm.bf16_gemm_nt)
assert calc_diff(torch.ones(2), torch.ones(2)) == 0
assert per_token_cast_to_fp8(torch.ones(2, 64), False, gran_k=16)[1].shape == (2, 4)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("groups", [2, 8])
def test_the_tests_interleave_scales_as_sglang_does(groups):
    scale = torch.rand(2, 16, groups).bfloat16()
    assert_same_bits(interleaved(scale), interleave_scales(scale))


def some_ids():
    return random_ids("cpu", 20, 2, 4).long().where(torch.rand(20, 2) < 0.7, -1)


def test_preprocess():
    ids = some_ids()
    ours, theirs = (module.deepep_run_moe_deep_preprocess(ids, 4) for module in (sglang, ep_moe_kernels))
    for found, expected in zip(ours, theirs, strict=True):
        assert_same_bits(found, expected)


class Counter(int):
    """The kernels widen their loop counters, which in the interpreter are plain ints."""

    def to(self, dtype):
        return self


def test_scatter_and_gather(monkeypatch):
    """The interpreter runs SGLang's programs one after another, so its order inside an expert is ours."""
    for module in (ep_moe_kernels, interpreter):
        monkeypatch.setattr(module, "range", lambda *limits: [*map(Counter, range(*limits))], raising=False)
    ids, x, weights = some_ids(), random_values((20, 256), "cpu", torch.float16), torch.rand(20, 2)
    scale, live = torch.rand(20, 2), ids[ids >= 0].bincount(minlength=4).int()

    def results(module):
        ends, m_indices, rows = (torch.zeros(shape, dtype=torch.int32) for shape in (4, 512, (20, 2)))
        moved, moved_scale, gathered = x.new_zeros(512, 256), torch.zeros(512, 2), torch.zeros(20, 256)
        module.ep_scatter(
            x, scale, ids, torch.full_like(live, 128), live, ends, moved, moved_scale, m_indices, rows
        )
        module.ep_gather(moved, ids, weights, rows, gathered)
        return ends, m_indices, rows, moved, moved_scale, gathered

    torch.testing.assert_close(results(sglang), results(ep_moe_kernels))
