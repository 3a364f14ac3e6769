"""The code around each peer's kernels computes the call. GPU-only kernels are played by float32 models."""

import functools
import json
import re
import sys
from dataclasses import replace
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
from narrowgauge.bench.suites.request import FORMATS, Request
from support import reference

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


@pytest.mark.parametrize(
    ("suite", "function"),
    [
        ("dense", "fp8_gemm_nt"),
        ("masked", "m_grouped_fp8_gemm_nt_masked"),
        ("masked", "fp8_m_grouped_gemm_nt_masked"),
    ],
)
def test_deepgemm_gemms(monkeypatch, suite, function):
    def gemm(a, b, out, counts=None, expected_rows=None, *, compiled_dims):
        assert a[1].stride()[-2:] == (1, -(-a[0].shape[-2] // 4) * 4) and b[1].is_contiguous()
        assert counts is None or (counts.dtype, expected_rows) == (torch.int32, 5)
        out.copy_(ng.QTensor(*a, ng.PER_GROUP).dequantize() @ ng.QTensor(*b, ng.PER_BLOCK).dequantize().mT)

    monkeypatch.setitem(sys.modules, "deep_gemm", SimpleNamespace(**{function: gemm}))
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


def assert_every_configuration_computes(name, calls, expected):
    peer = PEERS[name]()
    ways = peer.configurations(calls[0])
    assert len(ways) == expected
    for way, prepare in ways.items():
        assert Reference(calls).worst_error([prepare(call)() for call in calls]) < TOLERANCE, way


def tiles_of(row_pairs, tile_experts, used, tile_m, pairs):
    """Each tile's expert and its live pairs, from vLLM's routing tables."""
    assert {row_pairs.dtype, tile_experts.dtype, used.dtype} == {torch.int32} and used.shape == (1,)
    assert len(row_pairs) == len(tile_experts) * tile_m >= used and (row_pairs <= pairs).all()
    for expert, tile in zip(tile_experts, row_pairs[:used].split(tile_m), strict=False):
        yield expert, tile[tile < pairs].long()


@pytest.mark.parametrize(("tokens", "tactics"), [(1, 4), (20, 5), (200, 3)])
def test_flashinfer(monkeypatch, tokens, tactics):
    def launch(tactic, activation, x, w1, w2, routing, weights, out, *, x_scale, w1_scale, w2_scale):
        tensors = (x, w1, w2, *routing, weights, out, x_scale, w1_scale, w2_scale)
        assert activation == 0 and all(tensor.is_contiguous() for tensor in tensors)
        rows = ng.QTensor(x, x_scale, ng.PER_GROUP).dequantize()
        down = ng.QTensor(w2, w2_scale, ng.PER_BLOCK).dequantize()
        # Gate and up alternate: eight rows of weights at a time, and one row of scales.
        gate, up = (
            ng.QTensor(
                w1.unflatten(1, (-1, 2, 8))[:, :, half].flatten(1, 2), w1_scale[:, half::2], ng.PER_BLOCK
            ).dequantize()
            for half in (0, 1)
        )
        out.zero_()
        for e, pairs in tiles_of(*routing, tactic.block_m, weights.numel()):
            token = pairs // weights.shape[1]
            hidden = torch.nn.functional.silu(rows[token] @ gate[e].T) * (rows[token] @ up[e].T)
            out[token] += hidden @ down[e].T * weights.flatten()[pairs, None]
        return True

    package = "flashinfer.fused_moe.backends.colonels"
    tactic = functools.partial(
        SimpleNamespace, supports_shape=lambda hidden, intermediate, gated: hidden == 256
    )
    monkeypatch.setitem(sys.modules, f"{package}.runtime", SimpleNamespace(launch=launch))
    monkeypatch.setitem(sys.modules, f"{package}.tactics", SimpleNamespace(ColonelsTactic=tactic))
    layer = Layer(replace(MODEL, intermediate=256), Stock(torch.device("cpu")))
    assert_every_configuration_computes(
        "flashinfer", make_workload(layer, tokens, "skewed", 0).calls[:2], tactics
    )


@pytest.fixture
def cutlass_fused_moe(monkeypatch):
    """Takes the shapes and dtypes that FlashInfer 0.7.8 does with block scales."""

    def fused_moe(
        *,
        input,
        token_selected_experts,
        token_final_scales,
        fc1_expert_weights,
        fc2_expert_weights,
        quant_scales,
        output,
        output_dtype,
        ep_size,
        ep_rank,
        use_deepseek_fp8_block_scale,
    ):
        ids, matrices = token_selected_experts, (fc1_expert_weights, fc2_expert_weights)
        assert use_deepseek_fp8_block_scale and input.dtype == output.dtype == output_dtype == torch.bfloat16
        assert all(t.is_contiguous() for t in (input, ids, token_final_scales, *matrices, *quant_scales))
        assert {t.dtype for t in (token_final_scales, *quant_scales)} == {torch.float32}
        up_gate, down = (
            ng.QTensor(*pair, ng.PER_BLOCK).dequantize() for pair in zip(matrices, quant_scales, strict=True)
        )
        assert ids.dtype == torch.int32 and 0 <= ids.min() <= ids.max() < ep_size * len(down)
        total = torch.zeros(input.shape)
        for e in range(len(down)):
            up, gate = (input.float() @ up_gate[e].T).chunk(2, 1)
            share = (token_final_scales * (ids == ep_rank * len(down) + e)).sum(1, keepdim=True)
            total += share * (torch.nn.functional.silu(gate) * up) @ down[e].T
        return [output.copy_(total)]

    monkeypatch.setitem(sys.modules, "flashinfer.fused_moe", SimpleNamespace(cutlass_fused_moe=fused_moe))


@pytest.mark.parametrize("suite", ["moe", "ep"])
@pytest.mark.parametrize(("tokens", "intermediate", "ways"), [(1, 128, 1), (40, 256, 1), (5, 192, 0)])
def test_flashinfer_cutlass(cutlass_fused_moe, suite, tokens, intermediate, ways):
    model = replace(MODEL, experts=20, intermediate=intermediate)
    (series,) = SUITES[suite].series(Request(Stock(torch.device("cpu")), models=[model]))
    assert PEERS["flashinfer-cutlass"].takes(series)
    assert_every_configuration_computes("flashinfer-cutlass", series.make(tokens).calls[:2], ways)


class HummingLayer:
    """Takes the shapes, dtypes and codes that Humming 0.1.21 does."""

    def __init__(
        self, shape_n, shape_k, weight_config, input_config, num_experts, has_bias, torch_dtype, **padding
    ):
        self.dtype = weight_config["dtype"]
        self.block = weight_config.get("group_size_n", 1), weight_config["group_size"]
        experts = [num_experts] if num_experts else []
        words = shape_k // (4 if self.dtype == "float8e4m3" else 8)
        self.weight = torch.empty(*experts, shape_n, words, dtype=torch.int32)
        scale_dtypes = {None: torch_dtype, "float8e8m0": reference.E8M0, "float8e4m3": reference.E4M3}
        scale_dtype = scale_dtypes[weight_config.get("scale_dtype")]
        if weight_config.get("scale_2_type") == "tensor":
            self.weight_scale_2 = torch.full((num_experts or 1,), torch.nan)
        scales = *experts, shape_n // self.block[0], shape_k // self.block[1]
        self.weight_scale = torch.empty(scales, dtype=torch.float32 if self.block[0] > 1 else scale_dtype)
        self.bias = torch.full((*experts, shape_n), torch.nan if has_bias else 0, dtype=torch_dtype)
        group = input_config["group_size"] if input_config else 0
        self.humming_config = SimpleNamespace(input_scale_group_size=group, n=shape_n, fp8=bool(input_config))

    def transform(self):
        codes = self.weight.view(torch.uint8)
        match self.dtype:
            case "int4":
                values = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).float() - 8
            case "float4e2m1":
                values = reference.from_e2m1(codes)
            case "float8e4m3":
                values = codes.view(torch.float8_e4m3fn).float()
        self.w = values * reference.scale_of_each_element(self.weight_scale.float(), values.shape, self.block)
        if hasattr(self, "weight_scale_2"):
            self.w *= self.weight_scale_2.view(*self.w.shape[:-2], 1, 1)

    def __call__(
        self, a, *, input_scale, valid_shape_m, compute_config, tuning_config, outputs=None, **routing
    ):
        compute, (m, k) = json.loads(compute_config), a.shape
        groups = k // (self.humming_config.input_scale_group_size or k)
        assert (input_scale is not None) == (a.dtype == reference.E4M3) == self.humming_config.fp8
        input_scale = torch.ones(m, 1) if input_scale is None else input_scale
        m_major = compute["use_m_major_input_scale"]
        assert input_scale.is_contiguous() and input_scale.shape == (
            (groups, m + -m % 4) if m_major else (m, groups)
        )
        a = a.float() * (input_scale.T[:m] if m_major else input_scale).repeat_interleave(k // groups, 1)
        top_k, layout = routing.get("top_k", 1), routing.get("expert_layout")
        out = torch.empty(m * top_k, self.w.shape[-2], dtype=torch.bfloat16) if outputs is None else outputs
        out.fill_(torch.nan)
        match compute["gemm_type"]:
            case "dense":
                work = [(..., torch.arange(m))]
            case "grouped_masked":
                work = [(e, e * m // len(layout) + torch.arange(count)) for e, count in enumerate(layout)]
            case "grouped_contiguous":
                work = [(e, torch.arange(layout[e], layout[e + 1])) for e in range(len(self.w))]
            case "indexed":
                tables = routing["sorted_ids"], routing["expert_ids"], routing["num_tokens_padded"]
                work = tiles_of(*tables, json.loads(tuning_config)["block_shape"][0], len(out))
        for expert, rows in work:
            out[rows] = (a[rows // top_k] @ self.w[expert].T + self.bias[expert]).bfloat16()
        return out


def evaluate(source, gate, up):
    """An expression in CUDA's float functions, whose every literal is a float."""
    assert not re.search(r"\d(?![\d.f])|(?<![\d.])\d+f", source)
    functions = {
        "__fdividef": torch.div,
        "__expf": torch.exp,
        "fminf": torch.clamp_max,
        "fmaxf": torch.clamp_min,
    }
    return eval(re.sub(r"(?<=\d)f", "", source), functions | {"a": gate.float(), "b": up.float()})


def may_process_input(config, x, *, m_major_scale, use_pdl, activation_type=None, scatter_idx=None, **rest):
    if activation_type is not None:
        halves = {"binary_split": x.chunk(2, -1), "binary_interleaved": (x[:, 0::2], x[:, 1::2])}
        x = evaluate(rest["activation_impl"], *halves[activation_type])
    if scatter_idx is not None:
        x = x[scatter_idx.flatten().argsort() // scatter_idx.shape[1]]
    if not config.fp8:
        return x.bfloat16(), None, None
    q = ng.quantize(x, ng.PER_GROUP if config.input_scale_group_size else ng.PER_ROW)
    scale = torch.nn.functional.pad(q.scale.T, (0, -len(x) % 4)).contiguous() if m_major_scale else q.scale
    return (q.data, scale, None) if config.input_scale_group_size else (q.data, None, scale)


@pytest.fixture
def humming(monkeypatch):
    def heuristics(config, shape_m, *, gemm_type, use_m_major_input_scale):
        return {"block_shape": (config.n // 16, 128, 128)}

    monkeypatch.setitem(sys.modules, "humming.layer", SimpleNamespace(HummingLayer=HummingLayer))
    monkeypatch.setitem(sys.modules, "humming.forward", SimpleNamespace(may_process_input=may_process_input))
    monkeypatch.setitem(sys.modules, "humming.tune", SimpleNamespace(get_heuristics_config=heuristics))


@pytest.mark.parametrize("suite", ["dense", "masked"])
@pytest.mark.parametrize(
    ("weights", "scheme"),
    [
        *((name, "block") for name in ("fp8", "int4", "mxfp4")),
        *((name, "row") for name in ("int4", "int4-g32", "mxfp4", "mxfp8")),
        *((name, "bf16") for name in ("int4-g32", "mxfp4", "nvfp4")),
    ],
)
def test_humming_gemms(humming, suite, weights, scheme):
    request = Request(Stock(torch.device("cpu")), formats=[weights], schemes=[scheme], shapes=[(256, 384)])
    series = next(iter(SUITES[suite].series(request)))
    assert PEERS["humming"].takes(series) and PEERS["deepgemm"].takes(series) == (weights == "fp8")
    assert_every_configuration_computes("humming", series.make(5).calls[:2], 1)


@pytest.mark.parametrize("weights", FORMATS)
@pytest.mark.parametrize(("tokens", "ways"), [(1, 1), (21, 2), (1025, 2)])
def test_humming_layer(humming, weights, tokens, ways):
    # The two GEMMs differ in N, and so in the height of their tiles.
    request = Request(Stock(torch.device("cpu")), formats=[weights], models=[replace(MODEL, hidden=384)])
    (series,) = SUITES["moe"].series(request)
    assert PEERS["humming"].takes(series)
    scalings = 2 if weights in ("int4", "mxfp4") else 1
    assert_every_configuration_computes("humming", series.make(tokens).calls[:2], ways * scalings)


@pytest.mark.parametrize(
    ("name", "weights", "notes"),
    [
        ("gpt-oss-120b", "mxfp4", "swiglu_oai, limit 7, interleaved, biases"),
        ("DeepSeek-V4-Pro", "mxfp4", "limit 10"),
        ("MiniMax-M3", "mxfp8", "swiglu_oai, limit 7"),
    ],
)
def test_humming_and_the_library_compute_a_models_own_experts(humming, name, weights, notes):
    model = replace(MODEL, name=name, intermediate=96)
    (series,) = SUITES["moe"].series(Request(Stock(torch.device("cpu")), formats=[weights], models=[model]))
    assert f"top-3, {notes}, uniform" in series.shape
    calls = series.make(5).calls[:2]
    assert_every_configuration_computes("humming", calls, 1)
    assert Reference(calls).worst_error([call.bind()() for call in calls]) < TOLERANCE


def matmul_ogs(
    x,
    w,
    bias,
    routing,
    *,
    precision_config,
    gather_indx=None,
    scatter_indx=None,
    gammas=None,
    y=None,
    fused_activation=None,
):
    """As in triton_kernels 3.5.1, where `w` is [E, K, N]."""
    scale = precision_config.weight_scale.mT
    assert scale.shape[-1] % 4 == 0 and (bias is None or bias.dtype == torch.float32)
    weights = reference.dequantize(w.mT, scale[..., : x.shape[1] // 32].view(reference.E8M0), (1, 32)).float()
    _, counts, count, top_k, _ = routing
    experts = torch.arange(count).repeat_interleave(counts)
    rows = x if gather_indx is None else x[gather_indx[0] // top_k]
    out = (weights[experts] @ rows.float()[..., None])[..., 0] + (0 if bias is None else bias[experts])
    if fused_activation is not None:
        alpha, limit = fused_activation[1]
        return reference.activate(out[:, 0::2], out[:, 1::2], "swiglu_oai", limit, alpha=alpha).to(x.dtype)
    return y[0].copy_((out * gammas[:, None])[scatter_indx[0]].view(-1, top_k, out.shape[1]).sum(1))


@pytest.mark.parametrize(("name", "tokens", "ways"), [("gpt-oss-120b", 1, 4), ("DeepSeek-V4-Pro", 5, 2)])
def test_triton_kernels(monkeypatch, name, tokens, ways):
    def record(*fields, **_):
        return fields

    def unchanged(tensor, *_, **__):
        return tensor

    def layout(**settings):
        return None, settings

    modules = {
        "matmul_ogs": {"matmul_ogs": matmul_ogs, "PrecisionConfig": SimpleNamespace}
        | dict.fromkeys(["FnSpecs", "FusedActivation"], record),
        "routing": dict.fromkeys(
            ["RoutingData", "GatherIndx", "ScatterIndx", "compute_expt_data_torch"], record
        ),
        "swiglu": {"swiglu_fn": None},
        "tensor": {"FP4": None, "wrap_torch_tensor": unchanged, "convert_layout": unchanged},
        "tensor_details.layout": {f"make_default_matmul_mxfp4_w_{of}layout": layout for of in ("", "scale_")},
        "matmul_ogs_details.opt_flags": {
            f"{verb}_opt_flags_constraints": record for verb in ("reset", "update")
        },
    }
    for module, members in modules.items():
        monkeypatch.setitem(sys.modules, f"triton_kernels.{module}", SimpleNamespace(**members))
    model = replace(MODEL, name=name, intermediate=96)
    request = Request(Stock(torch.device("cpu")), formats=["mxfp4"], schemes=["bf16"], models=[model])
    (series,) = SUITES["moe"].series(request)
    assert [peer for peer in PEERS if PEERS[peer].takes(series)] == ["humming", "triton-kernels"]
    assert_every_configuration_computes("triton-kernels", series.make(tokens).calls[:2], ways)


def gptq_gemm(a, words, scale, weight_type):
    """Of int32 [K / 8, N], with the first k in the lowest bits, and scales [K / group, N]."""
    assert weight_type == "uint4b8" and scale.is_contiguous() and scale.dtype == a.dtype
    values = ((words[:, None] >> torch.arange(0, 32, 4)[:, None]) & 15).flatten(0, 1) - 8
    return (a.float() @ (values * scale.float().repeat_interleave(len(values) // len(scale), 0))).to(a.dtype)


@pytest.mark.parametrize(("name", "weights", "group"), [("machete", "int4", 128), ("marlin", "int4-g32", 32)])
def test_vllms_int4_gemms(monkeypatch, name, weights, group):
    def prepack(words, a_type, b_type, group_scales_type):
        assert words.T.is_contiguous() and a_type == group_scales_type == torch.bfloat16
        return words

    def machete_mm(a, b_q, b_type, b_group_scales, b_group_size):
        assert b_group_size == group
        return gptq_gemm(a, b_q, b_group_scales, b_type)

    def repack(tensor, size_k, size_n, num_bits=4, group_size=group):
        assert tensor.is_contiguous() and (size_k, size_n, num_bits, group_size) == (384, 256, 4, group)
        return tensor

    def marlin(a, weight, weight_scale, weight_zp, workspace, wtype, **sizes):
        assert sizes == {"output_size_per_partition": 256, "input_size_per_partition": 384} and workspace == 4
        return gptq_gemm(a, weight, weight_scale, wtype)

    modules = {
        "_custom_ops": {"machete_prepack_B": prepack, "machete_mm": machete_mm, "gptq_marlin_repack": repack},
        "scalar_type": {"scalar_types": SimpleNamespace(uint4b8="uint4b8")},
        "model_executor.layers.quantization.utils.marlin_utils": {
            "apply_gptq_marlin_linear": marlin,
            "marlin_permute_scales": repack,
            "marlin_make_empty": lambda device: torch.empty(0),
            "marlin_make_workspace_new": lambda device, ctas: ctas,
            "MARLIN_MAX_BLOCKS_PER_SM": 4,
        },
    }
    for module, members in modules.items():
        monkeypatch.setitem(sys.modules, f"vllm.{module}", SimpleNamespace(**members))
    shapes = [(256, 384), (40, 384)]
    request = Request(Stock(torch.device("cpu")), formats=[weights], schemes=["bf16"], shapes=shapes)
    taken, ragged = SUITES["dense"].series(request)
    assert PEERS[name].takes(taken)
    assert_every_configuration_computes(name, taken.make(3).calls[:2], 1)
    assert_every_configuration_computes(name, ragged.make(3).calls[:2], 0)
