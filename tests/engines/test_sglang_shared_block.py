"""SGLang's blocks that have a shared expert, given to `moe_block`. SGLang's own top-k is the reference."""

from unittest import mock

import pytest
import sglang
import torch
from sglang.srt.configs.shared_experts import SharedExpertsConfig
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models import deepseek_v2, glm4_moe, qwen2_moe
from sglang.srt.runtime_context import get_model
from transformers import PretrainedConfig

import formats
from formats import FORMATS, HIDDEN, StoredMoE, on_two_ranks
from sglang_setup import engine, load_experts, quant_config
from support import reference
from support.checks import assert_accurate, row_errors

pytest_plugins = ["sglang_setup"]
pytestmark = pytest.mark.usefixtures("calls")

ROUTED = 8
SIZES = {"num_experts_per_tok": 3, "hidden_size": HIDDEN, "moe_intermediate_size": 256, "hidden_act": "silu"}
GROUPED = SIZES | {
    "n_routed_experts": ROUTED,
    "n_shared_experts": 1,
    "n_group": 4,
    "topk_group": 2,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
SOFTMAX = SIZES | {"num_experts": ROUTED, "norm_topk_prob": True, "shared_expert_intermediate_size": 256}
MODELS = {
    "deepseek": (deepseek_v2.DeepseekV2MoE, GROUPED),
    "glm": (glm4_moe.Glm4MoeSparseMoeBlock, GROUPED),
    "qwen": (qwen2_moe.Qwen2MoeSparseMoeBlock, SOFTMAX),
}

reduces_apart = pytest.mark.skipif(sglang.__version__ == "0.5.23", reason="its block stays its own")
every_model = pytest.mark.parametrize("model", [pytest.param("deepseek", marks=reduces_apart), "glm", "qwen"])


def build(model, form, fused, changes):
    kind, settings = MODELS[model]
    is_appended = model == "qwen" and fused
    if is_appended and sglang.__version__ == "0.5.23":
        pytest.skip("it fuses only on a GPU")
    layout = SharedExpertsConfig(
        num_fused_shared_experts=fused, **{"appended_by_layer": True} if is_appended else {}
    )
    with set_default_torch_dtype(torch.bfloat16), get_model().override(shared_experts=layout):
        config = PretrainedConfig(**settings | changes)
        return kind(layer_id=0, config=config, quant_config=quant_config(form), prefix="model.layers.0.mlp")


class Block:
    """A model's block, with what SGLang's own top-k makes of a batch. The last stored expert is the shared one."""

    def __init__(self, model, name="block", fused=0, **changes):
        with mock.patch.object(formats, "EXPERTS", ROUTED + 1):
            self.stored = stored = StoredMoE(FORMATS[name])
        self.block = block = build(model, stored.form, fused, changes)
        load_experts(block.experts, (part for part in stored.tensors() if part[0] < ROUTED + fused))
        self.mlp = getattr(block, "shared_experts", None) or getattr(block, "shared_expert", None)
        if self.mlp is not None:
            stored.load_as_mlp(self.mlp, ROUTED)

        x, self.factor = stored.x, getattr(block, "routed_scaling_factor", 1.0)
        for parameter in block.gate.parameters():
            parameter.normal_(std=0.1)
        block.topk.forward = block.topk.forward_native
        stored.weights, stored.ids, _ = block.topk(x, x.float() @ block.gate.weight.float().T)
        if stored.ids.shape[1] == SIZES["num_experts_per_tok"] and (fused or self.mlp is not None):
            weight = torch.full((len(x), 1), 1 / self.factor)
            if model == "qwen":
                weight = (x.float() @ block.shared_expert_gate.weight.normal_(std=0.1).float().T).sigmoid()
            stored.weights = torch.cat([stored.weights, weight], 1)
            stored.ids = torch.nn.functional.pad(stored.ids, (0, 1), value=ROUTED)

    def run(self):
        return self.block(self.stored.x)

    def expected(self):
        return self.stored.expected(self.factor)


@every_model
@pytest.mark.parametrize(("name", "fused"), [("block", 1), ("block", 0), ("static", 1)])
def test_the_whole_block(one_rank, calls, model, name, fused):
    block = Block(model, name, fused)
    assert_accurate(block.run(), block.expected())
    assert len(calls) == 1 and calls[0].kwargs["shared"] is not None


@every_model
def test_a_block_without_a_shared_expert(one_rank, calls, model):
    block = Block(model, n_shared_experts=None, shared_expert_intermediate_size=0)
    assert_accurate(block.run(), block.expected())
    assert len(calls) == 1 and calls[0].kwargs["shared"] is None


@every_model
def test_sglangs_own_shared_expert_computes_the_same(one_rank, model):
    block = Block(model)
    x = block.stored.x
    alone = reference.moe(x, block.stored.experts(), torch.ones(len(x), 1), torch.full((len(x), 1), ROUTED))
    assert row_errors(block.mlp(x), alone).median() < 0.03  # it rounds gate and up to bfloat16


@every_model
def test_tensor_parallelism(tmp_path, calls, model):
    def work(rank, address):
        with engine(address, rank, tp_size=2):
            block = Block(model)
            return block.run(), block.expected(), len(calls), getattr(block.block, "reduce_results", False)

    (first, expected, count, reduces), (second, *_) = on_two_ranks(work, tmp_path)
    assert count == 1
    assert_accurate(first if reduces else first.float() + second, expected)


@reduces_apart
@pytest.mark.parametrize("method", ["forward_normal", "forward_normal_dual_stream"])
def test_deepseeks_caller_may_reduce(one_rank, calls, method):
    block = Block("deepseek")
    result = getattr(block.block, method)(block.stored.x, leave_output_sum=True)
    assert_accurate(result.get_merged(), block.expected())
    assert len(calls) == 1


@reduces_apart
@pytest.mark.parametrize(
    ("name", "changes", "change", "reason"),
    [
        ("block", {"norm_topk_prob": False}, lambda _: None, "do not renormalise"),
        ("static", {}, lambda _: None, "not plain block FP8"),
        ("block", {}, lambda block: setattr(block.block, "_shared_expert_tp1", True), "each rank has all"),
        ("block", {}, lambda block: setattr(block.mlp.down_proj, "reduce_results", True), "reduces its own"),
        ("block", {}, lambda block: setattr(block.mlp, "swiglu_limit", 7.0), "swiglu_limit"),
        (
            "block",
            {},
            lambda block: setattr(block.block.experts.moe_runner_config, "activation", "gelu"),
            "differs",
        ),
    ],
)
def test_other_blocks_stay_sglangs_even_if_strict(one_rank, policy, calls, name, changes, change, reason):
    block = Block("deepseek", name, **changes)
    change(block)
    block.mlp.forward = lambda x, **_: torch.zeros_like(x)  # SGLang has only a GPU kernel for a limit
    block.run()
    assert not calls and any(reason in line for line in policy.logged)


@pytest.mark.parametrize("part", ["gate", "topk", "experts", "shared_experts.down_proj"])
def test_a_forward_hook_on_a_part_still_runs(one_rank, policy, calls, part):
    block, hook = Block("glm"), mock.Mock(return_value=None)
    block.block.get_submodule(part).register_forward_hook(hook)
    block.run()
    assert hook.called and not calls and any("forward hooks" in line for line in policy.logged)


def test_an_offloader_still_wraps_the_experts(one_rank, calls):
    block = Block("glm")
    experts = block.block.experts
    experts.forward = mock.Mock(wraps=experts.forward)
    block.run()
    assert experts.forward.called and not calls


def test_an_offloaded_bias_is_declined(one_rank):
    from narrowgauge.plugins.sglang._routing import scoring_obstacle

    config = Block("glm").block.topk.topk_config
    assert scoring_obstacle(config, ROUTED, torch.device("cpu")) is None
    assert "offloaded" in scoring_obstacle(config, ROUTED, torch.device("cuda", 0))
