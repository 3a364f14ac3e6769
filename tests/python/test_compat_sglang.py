"""compat.sglang's products and layers against float64, given their operands as SGLang lays them out."""

import dataclasses

import pytest
import torch

import narrowgauge as ng
from narrowgauge.compat import sglang
from narrowgauge.compat.sglang import _grouped
from support import reference
from support.adapters import (
    assert_product,
    eager_and_replayed,
    interleaved,
    pair,
    random_activations,
    values_of,
)
from support.calls import random_experts, random_ids, random_values, random_weight
from support.checks import assert_accurate, assert_rows_equal, refused
from support.memory import is_poison, poison_rows, poisoned, transposed
from support.streams import captured

N, K, TOKENS = 192, 384, 70


def unused(count):
    return [None] * count


def routing(device, experts):
    """Every third pair is another rank's."""
    ids = random_ids(device, TOKENS, 2, experts)
    ids.view(-1)[::3] = -1
    return torch.rand(TOKENS, 2, device=device), ids


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, None), (torch.float16, 0.5)])
def test_cutlass_fused_experts(device, dtype, limit):
    experts = dataclasses.replace(random_experts(device, 4, K, 128), limit=limit)
    x, (weights, ids) = random_values((TOKENS, K), device, dtype), routing(device, 4)
    w1, w2 = experts.gate_up, experts.down
    stored = [tensor.transpose(1, 2) for tensor in (w1.data, w2.data, w1.scale, w2.scale)]

    def work():
        output = poisoned(x.shape, dtype, device)
        given = (x, *stored, weights, ids, *unused(13))
        assert sglang.cutlass_fused_experts_fp8(*given, output=output, swiglu_limit=limit) is output
        return output, sglang.cutlass_fused_experts(*given, swiglu_limit=limit)

    for outputs in eager_and_replayed(device, work):
        for output in outputs:
            assert output.dtype == dtype
            assert_accurate(output, reference.moe(x, experts, weights, ids))
    with refused("use_mxfp8", "True"):
        sglang.cutlass_fused_experts(x, *stored, weights, ids, *unused(13), use_mxfp8=True)


def w4a8(device, static):
    """Experts whose gate_up scales are interleaved in fours and whose down scales are not, and SGLang's arguments."""
    experts = random_experts(device, 3, 512, 256, "int4")
    for weight in (experts.gate_up, experts.down):
        weight.scale.copy_(weight.scale.bfloat16())
    scales = [torch.tensor([value], device=device) if static else None for value in (0.02, 0.05)]
    w1, w2 = experts.gate_up, experts.down
    stored = (w1.data, w2.data, interleaved(w1.scale), interleaved(w2.scale))
    return dataclasses.replace(experts, input_scales=scales), stored, (*unused(11), *scales)


@pytest.mark.parametrize("static", [True, False])
def test_w4a8_layers(device, static):
    experts, stored, rest = w4a8(device, static)
    x, (weights, ids) = random_values((TOKENS, 512), device), routing(device, 3)

    def work():
        plain = sglang.cutlass_w4a8_moe(x, *stored, weights, ids, *rest, routed_scaling_factor=2.5)
        return plain, sglang.cutlass_w4a8_moe_deepep_normal(x, *stored, weights, ids.long(), *rest)

    expected = reference.moe(x, experts, weights, ids)
    for plain, normal in eager_and_replayed(device, work):
        assert_accurate(plain, 2.5 * expected)
        assert_accurate(normal, expected)

    before = work()[1]
    stored[3].mul_(2)  # nothing is cached, so new scales take effect at once
    assert torch.equal(work()[1], 2 * before)
    with refused("w1_scale", r"\[3, 512, 4\]"):
        sglang.cutlass_w4a8_moe(x, *stored[:2], experts.gate_up.scale, stored[3], weights, ids, *rest)


@pytest.mark.parametrize("static", [True, False])
def test_w4a8_layer_with_the_routers_weights_on_the_input(device, static):
    experts, stored, rest = w4a8(device, static)
    x, (weights, ids) = random_values((TOKENS, 512), device), routing(device, 3)

    def work(top_k=1):
        chosen = weights[:, :top_k], ids[:, :top_k]
        return sglang.cutlass_w4a8_moe(x, *stored, *chosen, *rest, True, routed_scaling_factor=2.5)

    weighted = (x * weights[:, :1]).to(x.dtype)
    expected = reference.moe(weighted, experts, torch.ones_like(weights[:, :1]), ids[:, :1], routed_scale=2.5)
    for out in eager_and_replayed(device, work):
        assert_accurate(out, expected)
    with refused("topk_ids", r"\[70, 2\]"):
        work(top_k=2)


def test_w4a8_layer_takes_negative_static_scales_and_one_for_each_expert(device):
    experts, stored, rest = w4a8(device, static=True)
    x, (weights, ids) = random_values((TOKENS, 512), device), routing(device, 3)
    out = sglang.cutlass_w4a8_moe(x, *stored, weights, ids, *rest[:-2], -rest[-2], -rest[-1])
    assert_accurate(out, reference.moe(x, experts, weights, ids))
    each = rest[-1] * torch.tensor([1, 0.01, 2], device=device)  # the second saturates
    out = sglang.cutlass_w4a8_moe(x, *stored, weights, ids, *rest[:-1], each)
    own = dataclasses.replace(experts, input_scales=(rest[-2], each))
    assert torch.equal(out, ng.moe(x, own, weights, ids))
    assert not torch.equal(out, ng.moe(x, experts, weights, ids))


def test_w4a8_layers_give_each_expert_its_own_static_scales(device: torch.device) -> None:
    """The first expert's hidden activations, and their scale, are 4096 times the others'."""
    experts = w4a8(device, static=True)[0]
    w1, w2 = experts.gate_up, experts.down
    w1.scale[0, 256:] *= 4096
    w2.scale[0] /= 4096
    scales = torch.tensor([[0.02, 0.03, 0.025], [0.05 * 4096, 0.05, 0.06]], device=device)
    experts = dataclasses.replace(experts, input_scales=tuple(scales))
    stored, rest = (w1.data, w2.data, interleaved(w1.scale), interleaved(w2.scale)), (*unused(11), *scales)

    x, (weights, ids) = random_values((TOKENS, 512), device), routing(device, 3)
    for layer in (sglang.cutlass_w4a8_moe, sglang.cutlass_w4a8_moe_deepep_normal):
        assert_accurate(layer(x, *stored, weights, ids, *rest), reference.moe(x, experts, weights, ids))
    sent, counts = random_activations((3, 32, 512), device), torch.full((3,), 32, device=device)
    out = sglang.cutlass_w4a8_moe_deepep_ll(*pair(sent), *stored, None, counts, *rest)
    assert_accurate(out.flatten(0, 1), reference.masked_moe(sent, experts, counts).flatten(0, 1))


def test_w4a8_low_latency_layer(device):
    experts, stored, rest = w4a8(device, static=True)
    counts = torch.tensor([64, 0, 9], dtype=torch.int32, device=device)
    x, live = random_activations((3, 64, 512), device), reference.live_rows(counts, 64)
    expected = reference.masked_moe(x, experts, counts)
    poison_rows(x, ~live)
    scale = transposed(x.scale)  # as DeepEP delivers it

    def work():
        return sglang.cutlass_w4a8_moe_deepep_ll(x.data, scale, *stored, None, counts, *rest, expected_m=8)

    for out in eager_and_replayed(device, work):
        assert out.dtype == torch.bfloat16
        assert_accurate(out[live], expected[live])


def test_blockwise_grouped_mm(device):
    spans = [(0, 0, 5), (1, 5, 5), (2, 5, 140)]
    a, b = random_activations((150, K), device), random_weight((3, N, K), device)
    sizes = torch.tensor([[stop - start, N, K] for _, start, stop in spans], dtype=torch.int32, device=device)
    starts = torch.tensor([start for _, start, _ in spans], dtype=torch.int32, device=device)

    def work():
        out = poisoned((150, N), torch.float16, device)
        operands = (a.data, b.data.transpose(1, 2), a.scale, b.scale.transpose(1, 2))
        sglang.fp8_blockwise_scaled_grouped_mm(out, *unused(5), *operands, *unused(5), sizes, starts, None)
        return out

    for out in eager_and_replayed(device, work):
        assert_product(out[:140], reference.gemm(values_of(a), values_of(b), spans)[:140])
        assert is_poison(out[140:])


def test_grouped_gemm_triton_in_a_graph_gives_nan_for_an_expert_past_the_batch_size(monkeypatch):
    cpu = torch.device("cpu")  # on a GPU, the fault that this looks for would end the process
    a, b = random_values((8, K), cpu), random_weight((3, N, K), cpu)
    monkeypatch.setattr(_grouped, "is_capturing", lambda _: True)
    for indices, in_order in (([0, 1], True), ([0, 2], False)):
        c = a.new_zeros(8, N)
        segments = torch.tensor([0, 3, 8])
        sglang.grouped_gemm_triton(
            a, b.data, c, 2, True, segments, torch.tensor(indices), True, None, b.scale, [128, 128]
        )
        assert c.isfinite().all() if in_order else c.isnan().all()


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 2, 0]])
@pytest.mark.parametrize("blocked", [True, False])
def test_grouped_gemm_triton(device, monkeypatch, blocked, order):
    edges = [4, 9, 9, 140]  # the first rows are another rank's
    spans = list(zip(order, edges, edges[1:], strict=False))
    b = random_weight((3, N, K), device, "block" if blocked else "tensor")
    if blocked:
        a = random_values((150, K), device)
        scales = {"scale_b": b.scale, "block_shape": [128, 128]}
        expected = reference.gemm(reference.rounded_to_fp8(a, None), values_of(b), spans)
    else:
        a = random_activations((150, K), device, ng.PER_TENSOR).data
        scales = {"scale_a": torch.tensor([0.01, 0.02, 0.05], device=device), "scale_b": b.scale.flatten()}
        expected = reference.gemm(a.double(), values_of(b) * scales["scale_a"].view(3, 1, 1), spans)
    segments, indices = torch.tensor(edges, device=device), torch.tensor(order, device=device)

    def work():
        c = poisoned((150, N), torch.bfloat16, device)
        return sglang.grouped_gemm_triton(a, b.data, c, 3, True, segments, indices, True, **scales)

    for c in eager_and_replayed(device, work) if order == [0, 1, 2] else [work()]:
        assert_product(c[4:140], expected[4:140])
        assert is_poison(c[:4]) and is_poison(c[140:])
    with refused("b", "bfloat16"):
        sglang.grouped_gemm_triton(a, b.data.bfloat16(), c, 3, True, segments, indices)
    for bad, value in ((indices[:2], r"\[2\]"), (indices + 1, "3"), (indices - 1, "-1")):
        with refused("weight_indices", value):
            sglang.grouped_gemm_triton(a, b.data, c, 3, True, segments, bad, True, **scales)

    # A graph reads the indices each time that it is replayed. On the CPU, the same steps run eagerly.
    monkeypatch.setattr(_grouped, "is_capturing", lambda _: True)
    results = []
    replay = captured(device, lambda: results.append(work()))
    for replayed in ([0, 2, 1], order, [0, 1, 1]):
        indices.copy_(torch.tensor(replayed))
        replay()
        c = results[-1]
        if replayed == [0, 1, 2]:
            assert_product(c[4:140], expected[4:140])
        else:
            assert c[4:140].isnan().all()
        assert is_poison(c[:4]) and is_poison(c[140:])


@pytest.mark.parametrize("block", [ng.PER_ROW, ng.PER_TENSOR])
def test_fp8_scaled_mm(device, block):
    a, b = random_activations((5, K), device, block), random_weight((N, K), device, "row")
    bias = torch.randn(N, device=device, dtype=torch.float16)

    def work():
        return sglang.fp8_scaled_mm(a.data, b.data.T, a.scale.flatten(), b.scale.T, torch.float16, bias)

    for out in eager_and_replayed(device, work):
        assert out.dtype == torch.float16
        assert_product(out, values_of(a) @ values_of(b).T + bias)
    with refused("scale", r"\[7\]"):
        sglang.fp8_scaled_mm(a.data, b.data.T, a.scale, b.scale[:7, 0], torch.float16)


@pytest.mark.parametrize("layout", ["row", "tensor"])
@pytest.mark.parametrize(
    ("keywords", "block"),
    [
        ({}, ng.PER_ROW),
        ({"input_scale": 0.02}, ng.PER_TENSOR),
        ({"compressed_tensor_quant": True}, ng.PER_TENSOR),
        ({"compressed_tensor_quant": True, "use_per_token_if_dynamic": True}, ng.PER_ROW),
        ({"pre_quant_output_dtype": torch.float16}, ng.PER_ROW),
    ],
)
def test_apply_fp8_linear(device, layout, keywords, block):
    x, w = random_values((6, K), device, torch.float16), random_weight((N, K), device, layout)
    bias, keywords = torch.randn(N, device=device, dtype=torch.float16), dict(keywords)
    if "input_scale" in keywords:
        keywords["input_scale"] = torch.tensor(keywords["input_scale"], device=device)
    a = ng.QTensor(*reference.quantize(x, block, scale=keywords.get("input_scale")), block)
    if "pre_quant_output_dtype" in keywords:
        x, keywords["input_scale"] = pair(a)

    def work():
        return sglang.apply_fp8_linear(x.view(2, 3, K), w.data.T, w.scale.squeeze(), bias=bias, **keywords)

    for out in eager_and_replayed(device, work):
        assert out.dtype == torch.float16
        assert_product(out, (values_of(a) @ values_of(w).T + bias).view(2, 3, N))


@pytest.mark.parametrize("per_tensor", [False, True])
def test_input_scale_ub_caps_the_amax_of_dynamic_scales(device, per_tensor):
    x = torch.tensor([[0.875], [7.0], [56.0]], dtype=torch.bfloat16, device=device).expand(3, 128)
    weight, one = torch.ones(16, 128, device=device).to(torch.float8_e4m3fn), torch.ones(1, device=device)
    bound = 7 * one

    def work():
        return sglang.apply_fp8_linear(x, weight.T, one, None, bound, compressed_tensor_quant=per_tensor)

    for out in eager_and_replayed(device, work):
        assert_rows_equal(out, [112, 896, 896])
