"""The float64 model and the checks are what every other test trusts, so they are checked too."""

import math

import pytest
import torch
from torch.nn import functional

from support import reference
from support.calls import random_call, random_masked_call, unit_call
from support.checks import assert_accurate, assert_right, first_fault, gemm_checks
from support.gemms import Gemm, random_gemm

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


def test_the_masked_model_equals_the_routed_one(device):
    call = random_masked_call(device, [3, 0, 5], scheme="int4g64")
    live = call.live_rows()
    ids = live.nonzero()[:, :1]
    routed = reference.moe(call.x[live], call.experts, torch.ones_like(ids), ids)
    torch.testing.assert_close(call.expected()[live], routed, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("columns", "factor"), [(slice(3, 4), 1.025), (slice(3, 4), math.nan), (slice(None), 1.0051)]
)
def test_the_check_of_gemms_fails_just_outside_each_tolerance(columns, factor):
    expected, live = torch.ones(2, 256, dtype=torch.float64), torch.ones(2, dtype=torch.bool)
    out = expected * 1.0049
    assert first_fault(gemm_checks(out, expected, expected, live)) is None
    out[1, columns] = factor
    assert "rows 1;" in first_fault(gemm_checks(out, expected, expected, live))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda out: out[2, 1:4, 8:16].add_(64), "24 of .* groups 2; rows 1-3; columns 8-15"),
        (lambda out: out[0, 4].zero_(), "rows of no group: .* groups 0; rows 4; columns 0-23"),
        (lambda out: out.as_strided((1,), (1,), out.storage_offset() - 1).zero_(), "outside its output"),
    ],
)
def test_a_wrong_gemm_is_reported_with_its_shape_plan_and_place(monkeypatch, spoil, message):
    def run_and_spoil(call, out):
        spoil(run(call, out))
        return out

    call, run = random_gemm(torch.device("cpu"), "masked", "row_row", 5, 24, 32), Gemm.run
    monkeypatch.setattr(Gemm, "run", run_and_spoil)
    with pytest.raises(pytest.fail.Exception, match=f"(?s)M, N, K = 5, 24, 32.*{call.plans()[0]}.*{message}"):
        assert_right(call)
