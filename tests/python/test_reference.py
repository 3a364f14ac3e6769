"""The float64 model and the checks are what every other test trusts, so they are checked too."""

import math

import pytest
import torch
from torch.nn import functional

from support import reference
from support.calls import random_call, unit_call
from support.checks import assert_accurate

ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda gate: functional.gelu(gate, approximate="tanh"),
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_batched_model_equals_a_loop_over_tokens(device, activation):
    call = random_call(device, tokens=12, experts=5, top_k=3).with_experts(activation=activation)
    call.ids[::2, 0] = 0
    call.ids[1::4, 1] = -1
    gate_up, down = (
        reference.dequantize(w.data, w.scale, w.block) for w in (call.experts.gate_up, call.experts.down)
    )
    tokens = reference.rounded_to_fp8(call.x, None)
    expected = torch.zeros_like(tokens)
    for token, experts in enumerate(call.ids.tolist()):
        for slot, expert in enumerate(experts):
            if expert >= 0:
                gate, up = (gate_up[expert] @ tokens[token]).chunk(2)
                hidden = reference.rounded_to_fp8((ACTIVATIONS[activation](gate) * up)[None], None)[0]
                expected[token] += call.weights[token, slot] * (down[expert] @ hidden)
    torch.testing.assert_close(call.expected(), expected, rtol=1e-6, atol=1e-6)


def test_the_model_gives_the_values_worked_out_by_hand(device):
    expected = unit_call(device, [[0, 1], [2, 2], [3, -1]]).expected()
    assert expected[:, 0].tolist() == pytest.approx([1.5, 3, 2], rel=1e-6)


@pytest.mark.parametrize(
    ("rows", "factor"), [(slice(7, 8), 1.11), (slice(7, 8), math.nan), (slice(None), 1.007)]
)
def test_the_accuracy_check_fails_just_outside_each_tolerance(rows, factor):
    expected = torch.ones(64, 16, dtype=torch.float64)
    out = expected.clone()
    out[rows] *= factor
    with pytest.raises(AssertionError, match="some plan"):
        assert_accurate(out, expected, "some plan")
