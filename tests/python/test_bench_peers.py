"""The code around each peer's kernels computes the call. GPU-only kernels are played by float32 models."""

import sys
from types import SimpleNamespace

import pytest
import torch

import narrowgauge as ng
from narrowgauge.bench.check import TOLERANCE, Reference
from narrowgauge.bench.models import Model
from narrowgauge.bench.operands import Stock
from narrowgauge.bench.peers import PEERS
from narrowgauge.bench.suites import SUITES
from narrowgauge.bench.suites.moe import Layer, make_workload
from narrowgauge.bench.suites.request import Request

MODEL = Model("test", hidden=256, intermediate=128, experts=6, top_k=3)


def assert_computes_the_layer(name, tokens):
    calls = make_workload(Layer(MODEL, Stock(torch.device("cpu"))), tokens, "skewed", 0).calls[:2]
    peer = PEERS[name]()
    assert Reference(calls).worst_error([peer.prepare(call)() for call in calls]) < TOLERANCE


def assert_computes_the_suite(name, suite, rows):
    request = Request(Stock(torch.device("cpu")), schemes=PEERS[name].schemes, shapes=[(256, 384)])
    peer = PEERS[name]()
    every_series = list(SUITES[suite].series(request))
    assert every_series
    for series in every_series:
        assert peer.takes(series)
        calls = series.make(rows).calls[:2]
        assert Reference(calls).worst_error([peer.prepare(call)() for call in calls]) < TOLERANCE


@pytest.mark.parametrize("suite", ["dense", "linear", "grouped"])
def test_torch_bf16_gemms(suite):
    assert_computes_the_suite("torch-bf16", suite, 3)


@pytest.mark.parametrize("name", ["torch-fp8", "torch-tensor"])
@pytest.mark.parametrize("rows", [1, 6])
def test_torch_fp8_dense_gemms(monkeypatch, name, rows):
    real = torch._scaled_mm

    def scaled_mm(a, b, scale_a, scale_b, **settings):
        real(*(tensor.to("meta") for tensor in (a, b, scale_a, scale_b)), **settings)
        if len(scale_b) == 1:
            return (a.float() @ b.float() * scale_a * scale_b).bfloat16()
        assert len(a) % 4 == 0 and scale_a.stride() == (1, len(a)) and scale_b.stride() == (1, 4)
        weights = ng.QTensor(b, scale_b, ng.PER_BLOCK)
        return (ng.QTensor(a, scale_a, ng.PER_GROUP).dequantize() @ weights.dequantize()).bfloat16()

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    assert_computes_the_suite(name, "dense", rows)


@pytest.mark.parametrize("suite", ["dense", "masked"])
def test_deepgemm_gemms(monkeypatch, suite):
    def gemm(a, b, out, counts=None, expected_rows=None, *, compiled_dims):
        assert a[1].stride()[-2:] == (1, -(-a[0].shape[-2] // 4) * 4) and b[1].is_contiguous()
        assert counts is None or (counts.dtype, expected_rows) == (torch.int32, 5)
        out.copy_(ng.QTensor(*a, ng.PER_GROUP).dequantize() @ ng.QTensor(*b, ng.PER_BLOCK).dequantize().mT)

    library = SimpleNamespace(fp8_gemm_nt=gemm, fp8_m_grouped_gemm_nt_masked=gemm)
    monkeypatch.setitem(sys.modules, "deep_gemm", library)
    assert_computes_the_suite("deepgemm", suite, 5)


@pytest.mark.parametrize("tokens", [1, 20])
def test_torch_bf16(tokens):
    assert_computes_the_layer("torch-bf16", tokens)


@pytest.mark.parametrize("tokens", [1, 20])
def test_torch_fp8(monkeypatch, tokens):
    real = torch._scaled_grouped_mm

    def scaled_grouped_mm(a, b, scale_a, scale_b, offs, out_dtype):
        # On the meta device torch checks formats and strides as it does on a GPU.
        real(*(tensor.to("meta") for tensor in (a, b, scale_a, scale_b, offs)), out_dtype=out_dtype)
        groups = (a.float() * scale_a[:, None]).tensor_split(offs[:-1].tolist())
        return torch.cat([rows @ b[e].float() * scale_b[e] for e, rows in enumerate(groups)]).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_grouped_mm", scaled_grouped_mm)
    assert_computes_the_layer("torch-fp8", tokens)
    assert_computes_the_suite("torch-fp8", "grouped", tokens)


@pytest.mark.parametrize("tokens", [1, 200])
def test_deepgemm(monkeypatch, tokens):
    def grouped_gemm(a, b, out, layout):
        assert layout.dtype == torch.int32 and len(layout) == len(out) and len(out) % 128 == 0
        rows, weights = ng.QTensor(*a, ng.PER_GROUP).dequantize(), ng.QTensor(*b, ng.PER_BLOCK).dequantize()
        for start in range(0, len(out), 128):  # only a tile's first row selects the weights
            out[start : start + 128] = rows[start : start + 128] @ weights[layout[start]].T
        out[layout < 0] = torch.nan

    monkeypatch.setitem(
        sys.modules, "deep_gemm", SimpleNamespace(m_grouped_fp8_gemm_nt_contiguous=grouped_gemm)
    )
    assert_computes_the_layer("deepgemm", tokens)


def older_fused_experts(x, w1, w2, weights, ids, *, use_fp8_w8a8, w1_scale, w2_scale, block_shape):
    assert use_fp8_w8a8
    block = tuple(block_shape)
    return ng.moe(
        x, ng.Experts(ng.QTensor(w1, w1_scale, block), ng.QTensor(w2, w2_scale, block)), weights, ids
    )


def newer_fused_experts(*tensors, quant_config):
    return older_fused_experts(*tensors, use_fp8_w8a8=True, **quant_config)


@pytest.mark.parametrize("fused_experts", [older_fused_experts, newer_fused_experts])
def test_vllm(monkeypatch, fused_experts):
    package = "vllm.model_executor.layers.fused_moe"
    monkeypatch.setitem(sys.modules, f"{package}.fused_moe", SimpleNamespace(fused_experts=fused_experts))
    monkeypatch.setitem(sys.modules, f"{package}.config", SimpleNamespace(fp8_w8a8_moe_quant_config=dict))
    assert_computes_the_layer("vllm", 5)
