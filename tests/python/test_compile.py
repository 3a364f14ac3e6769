"""Promise 7: torch.compile traces every call as one graph with a dynamic batch."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import narrowgauge as ng
from support.calls import random_call, unit_call
from support.checks import assert_rows_equal, assert_same_bits

BATCHES = (5, 8, 3, 200)


@pytest.fixture
def compile_once():
    """Compiles with aot_eager, which needs no compiler, and afterwards checks that one graph served every call."""
    torch.compiler.reset()
    backend = CompileCounterWithBackend("aot_eager")
    yield lambda function: torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    assert backend.frame_count == 1


def test_function(device, compile_once):
    experts = unit_call(device).experts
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


def whole_block(x, logits, experts):
    weights, ids = ng.route(logits, 2, scoring="sigmoid", scale=2.5)
    options = ng.Options(batch_invariant=True)
    shared = ng.moe(ng.quantize(x, ng.PER_GROUP), experts, weights, ids, options=options)
    return ng.moe(x, experts, weights, ids, routed_scale=0.5, add=shared, out=shared)


def assert_matches_eager(compiled, device):
    experts = random_call(device).experts
    for tokens in (5, 8, 7, 200):
        x, logits = torch.randn(tokens, 272, device=device).bfloat16(), torch.randn(tokens, 6, device=device)
        assert_same_bits(compiled(x, logits, experts), whole_block(x, logits, experts))


def test_route_quantize_and_an_in_place_layer(device, compile_once):
    assert_matches_eager(compile_once(whole_block), device)


def test_inductor():
    torch.compiler.reset()
    assert_matches_eager(torch.compile(whole_block, fullgraph=True, dynamic=True), torch.device("cpu"))
