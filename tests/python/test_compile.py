"""Promise 7: torch.compile traces every call as one graph with a dynamic batch."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import narrowgauge as ng
from support.calls import random_call, unit_call
from support.checks import assert_result_is_right, assert_rows_equal, assert_same_bits
from support.gemms import random_gemm, random_operation
from support.settings import with_setting

BATCHES = (5, 8, 3, 200)


@pytest.fixture
def compile_once():
    """Compiles with aot_eager, which needs no compiler, and afterwards checks that one graph served every call."""
    torch.compiler.reset()
    backend = CompileCounterWithBackend("aot_eager")
    yield lambda function: torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    assert backend.frame_count == 1


@pytest.mark.parametrize("scheme", ["block", "int4", "mxfp4", "mxfp8"])
def test_function(device, compile_once, scheme):
    experts = unit_call(device, scheme=scheme).experts
    layer = compile_once(lambda x, weights, ids: ng.moe(x, experts, weights, ids))
    for tokens in BATCHES:
        call = unit_call(device, repeat=tokens)
        out = layer(call.x, call.weights, call.ids)
        assert out.shape == (tokens, 128)
        assert_rows_equal(out, 1.5)


def test_module(device, compile_once):
    layer = compile_once(ng.nn.MoE(unit_call(device).experts))
    for tokens in BATCHES:
        call = unit_call(device, repeat=tokens)
        assert_rows_equal(layer(call.x, call.weights, call.ids), 1.5)


@pytest.mark.parametrize("setting", ["gpt-oss", "situ", "weight on input, own static scales"])
def test_a_module_with_more_settings(device, setting):
    # The activation's parameters are floats, which dynamo may trace a second time to specialise on.
    torch.compiler.reset()
    call = with_setting(random_call(device, tokens=200, scheme="mxfp4"), setting)
    layer = torch.compile(ng.nn.MoE(call.experts), backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in BATCHES:
        part = call.rows(0, tokens)
        assert_same_bits(layer(part.x, part.weights, part.ids), part.run())


def test_inductor_passes_mx_tensors_and_parameters_on():
    def block(x, w, data, scale):
        hidden = ng.act_and_mul(
            ng.linear(x, ng.quantize_mxfp4(w)), activation="situ", alpha=2, block=ng.PER_ROW
        )
        return ng.gemm(hidden, ng.QTensor(data, scale, (1, 32), "e2m1"))

    torch.compiler.reset()
    down = ng.quantize_mxfp4(torch.randn(24, 32))
    arguments = (
        torch.randn(5, 64).bfloat16(),
        torch.randn(64, 64),
        down.data.view(torch.float4_e2m1fn_x2),
        down.scale,
    )
    assert_same_bits(torch.compile(block, fullgraph=True, dynamic=True)(*arguments), block(*arguments))


def test_gemm_needs_no_padded_batch(device, compile_once):
    b = random_gemm(device, "dense", "group_block", 1, 128, 128, data="ones").b
    product = compile_once(lambda data, scale: ng.gemm(ng.QTensor(data, scale, ng.PER_GROUP), b))
    for rows in BATCHES:
        a = random_gemm(device, "dense", "group_block", rows, 128, 128, data="ones").a
        out = product(a.data, a.scale)
        assert out.shape == (rows, 128)
        assert_rows_equal(out, 128)


@pytest.mark.parametrize(
    ("operation", "pair"),
    [
        ("dense", "row_int4"),
        ("grouped", "group_block"),
        ("masked", "row_row"),
        ("masked_moe", "group_int4g64"),
        ("masked", "row_mxfp4"),
    ],
)
def test_gemms_and_the_masked_layer_into_out(device, compile_once, operation, pair):
    calls = [
        random_operation(device, operation, pair, [rows] * 7 if operation != "dense" else rows, 48, 384)
        for rows in (5, 8, 9, 200)
    ]
    function, options = calls[0].function, ng.Options(batch_invariant=True)
    compiled = compile_once(lambda *args, **keywords: function(*args, **keywords, options=options))
    for call in calls:
        out = call.poisoned_out()
        compiled(*call.args, **call.keywords, out=out)
        assert_result_is_right(call, out)


def test_grouped_gemm_with_a_bias(device, compile_once):
    product, bias = compile_once(ng.grouped_gemm), torch.arange(48.0, device=device)
    for rows in (5, 8, 9, 200):
        call = random_gemm(device, "grouped", "group_block", [rows] * 7, 48, 384).but(bias=bias)
        assert_result_is_right(call, product(*call.args, bias=bias))


@pytest.mark.parametrize("pair", ["group_block", "tensor_int4", "row_int4g32"])
def test_linear_module(device, compile_once, pair):
    call = random_operation(device, "linear", pair, 400, 48, 256)
    layer, expected = compile_once(ng.nn.Linear(call.b, call.bias, call.input_scale)), call.run()
    for rows in BATCHES:
        out = layer(call.a[: 2 * rows].view(2, rows, 256).clone())
        assert torch.equal(out.flatten(0, 1), expected[: 2 * rows])


def whole_block(x, logits, experts):
    weights, ids = ng.route(logits, 2, scoring="sigmoid", scale=2.5)
    options = ng.Options(batch_invariant=True)
    shared = ng.moe(ng.quantize(x, ng.PER_GROUP), experts, weights, ids, options=options)
    gate_up, down = (ng.QTensor(w.data[0], w.scale[0], w.block) for w in (experts.gate_up, experts.down))
    x = ng.gemm(ng.act_and_mul(ng.linear(x, gate_up), block=ng.PER_GROUP), down)
    return ng.moe(x, experts, weights, ids, routed_scale=0.5, add=shared, out=shared)


def assert_matches_eager(compiled, device):
    experts = random_call(device).experts
    for tokens in (5, 8, 7, 200):
        x, logits = torch.randn(tokens, 272, device=device).bfloat16(), torch.randn(tokens, 6, device=device)
        assert_same_bits(compiled(x, logits, experts), whole_block(x, logits, experts))


def test_a_whole_block_with_an_in_place_layer(device, compile_once):
    assert_matches_eager(compile_once(whole_block), device)


def test_inductor():
    torch.compiler.reset()
    assert_matches_eager(torch.compile(whole_block, fullgraph=True, dynamic=True), torch.device("cpu"))


@pytest.mark.parametrize("option", ["expected_rows", "max_sms"])
def test_an_option_may_follow_the_batch(device, compile_once, option):
    experts = unit_call(device).experts
    layer = compile_once(
        lambda x, *routing: ng.moe(x, experts, *routing, options=ng.Options(**{option: x.shape[0]}))
    )
    for tokens in BATCHES:
        call = unit_call(device, repeat=tokens)
        assert_rows_equal(layer(call.x, call.weights, call.ids), 1.5)


def test_one_static_scale_for_a_stack_and_its_out(device, compile_once):
    @compile_once
    def quantize(x, scale, data):
        ng.quantize(x, ng.PER_TENSOR, scale=scale, out=ng.QTensor(data, scale, ng.PER_TENSOR))

    x, scale = torch.ones(3, 5, 16, device=device), torch.tensor(0.5, device=device)
    data = torch.zeros_like(x, dtype=torch.float8_e4m3fn)
    quantize(x, scale, data)
    assert (data.float() == 2).all()
    assert scale == 0.5


@pytest.mark.parametrize("strict", [False, True])
def test_export_returns_a_qtensor(device, strict):
    class Quantizer(torch.nn.Module):
        def forward(self, x):
            return ng.quantize(x, ng.PER_GROUP)

    x = torch.randn(3, 256, device=device)
    result, expected = torch.export.export(Quantizer(), (x,), strict=strict).module()(x), Quantizer()(x)
    assert (result.block, result.format) == (ng.PER_GROUP, "e4m3")
    assert_same_bits(result.dequantize(), expected.dequantize())
