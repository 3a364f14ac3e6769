"""Whole blocks inside the real SGLang, given to `moe_block`. SGLang's own routing is the reference."""

import types
from unittest import mock

import pytest
import torch
from sglang.srt import batch_invariant_ops
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models import gpt_oss
from sglang.srt.models.qwen3_moe import Qwen3MoeSparseMoeBlock

from formats import EXPERTS, FORMATS, GROUP_FORMATS, HIDDEN, TOP_K, StoredGptOss, StoredMoE, on_two_ranks
from sglang_setup import engine, load_experts, load_gpt_oss, quant_config
from support.checks import assert_accurate

pytest_plugins = ["sglang_setup"]
pytestmark = pytest.mark.usefixtures("calls")


def routed_block(stored, renormalize=True):
    """Sets the routing of `stored` to SGLang's, on logits that are not rounded."""
    config = types.SimpleNamespace(
        num_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        hidden_size=HIDDEN,
        moe_intermediate_size=stored.intermediate,
        norm_topk_prob=renormalize,
    )
    with set_default_torch_dtype(torch.bfloat16):
        block = Qwen3MoeSparseMoeBlock(0, config, quant_config(stored.form), "model.layers.0.mlp")
    load_experts(block.experts, stored.tensors())
    logits = stored.x.float() @ block.gate.weight.normal_(std=0.1).float().T
    block.gate.forward, block.topk.forward = lambda x: (logits, None), block.topk.forward_native
    stored.weights, stored.ids, _ = block.topk(stored.x, logits)
    return block


@pytest.mark.parametrize(
    ("name", "renormalize"),
    [("block", True), ("block", False), ("static", True), ("w4afp8", True), ("ct_w4a16", True)],
)
def test_the_whole_block(one_rank, calls, name, renormalize):
    stored = StoredMoE((FORMATS | GROUP_FORMATS)[name])
    assert_accurate(routed_block(stored, renormalize)(stored.x), stored.expected())
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (
            lambda block: mock.patch.object(block.topk.topk_config, "fused_gate_packed_ids", True),
            "does not know",
        ),
        (
            lambda _: mock.patch.object(
                batch_invariant_ops.batch_invariant_ops, "_batch_invariant_MODE", True
            ),
            "alike",
        ),
        (
            lambda block: mock.patch.object(
                block.topk, "_resolve_routing_inputs", lambda *_: (torch.tensor(70), None)
            ),
            "padding",
        ),
    ],
)
def test_other_routing_stays_sglangs_even_if_strict(one_rank, policy, calls, change, reason):
    stored = StoredMoE(FORMATS["block"])
    block = routed_block(stored)
    with change(block):
        assert_accurate(block(stored.x), stored.expected())
    assert not calls and any(reason in line for line in policy.logged)


def test_sglang_routes_large_batches(one_rank, calls):
    stored = StoredMoE(FORMATS["block"])
    stored.x = stored.x.repeat(4, 1)
    assert_accurate(routed_block(stored)(stored.x), stored.expected())
    assert not calls


def test_tensor_parallelism(tmp_path, calls):
    def work(rank, address):
        with engine(address, rank, tp_size=2):
            stored = StoredMoE(FORMATS["block"])
            return routed_block(stored)(stored.x), stored.expected(), len(calls)

    (first, expected, count), (second, *_) = on_two_ranks(work, tmp_path)
    assert count == 1
    assert_accurate(first.float() + second, expected)


def test_gpt_oss(one_rank, calls):
    stored = StoredGptOss(96)
    config = types.SimpleNamespace(
        num_local_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        hidden_size=HIDDEN,
        intermediate_size=stored.intermediate,
        hidden_act="silu",
        swiglu_limit=7.0,
        dtype=torch.bfloat16,
    )
    with set_default_torch_dtype(torch.bfloat16):
        block = gpt_oss.GptOssSparseMoeBlock(0, config, quant_config(stored.form), "model.layers.0.mlp")
    load_gpt_oss(block.experts, stored)
    weight, bias = block.router.weight.normal_(std=0.02), block.router.bias.normal_()
    logits = stored.x.float() @ weight.float().T + bias
    stored.weights, stored.ids, _ = block.topk.forward_native(stored.x, logits)
    assert_accurate(block(stored.x), stored.expected())
    assert len(calls) == 1
