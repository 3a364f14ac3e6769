"""vLLM's routers and shared experts, given to `moe_block`. vLLM's own routing on the CPU is the reference."""

import functools
from unittest import mock

import pytest
import torch
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.models.deepseek_v2 import DeepseekV2MLP
from vllm.model_executor.models.glm4_moe import Glm4MoeMLP
from vllm.model_executor.models.qwen3_moe import Qwen3MoeMLP
from vllm.utils.torch_utils import set_default_torch_dtype

import formats
import narrowgauge as ng
import vllm_setup
from formats import FORMATS, GROUP_FORMATS, HIDDEN, TOKENS, TOP_K, StoredMoE, on_two_ranks
from support import reference
from support.checks import assert_accurate, row_errors
from vllm_setup import engine, moe_layer, quant_config

pytest_plugins = ["vllm_setup"]

EXPERTS = 8
GROUPS = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}
BIAS = torch.linspace(-0.2, 0.2, EXPERTS)
BIASED = {"e_score_correction_bias": BIAS, "routed_scaling_factor": 2.5}
ROUTINGS = {
    "qwen3": {},
    "not_renormalised": {"renormalize": False},
    "deepseek_v2": GROUPS | {"renormalize": False, "routed_scaling_factor": 2.5},
    "deepseek_v3": GROUPS | BIASED | {"scoring_func": "sigmoid"},
    "deepseek_v4": BIASED | {"scoring_func": "sqrtsoftplus"},
    "minimax": BIASED | {"scoring_func": "sigmoid"},
}


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The keywords of each call of moe_block."""
    from narrowgauge.plugins.vllm import _block

    for module in (formats, vllm_setup):
        monkeypatch.setattr(module, "EXPERTS", EXPERTS)
    monkeypatch.setattr(_block, "moe_block", mock.Mock(wraps=ng.moe_block))
    with torch.compiler.set_stance("force_eager"):
        yield _block.moe_block.call_args_list


class Block:
    """A layer with the router that vLLM builds for a GPU, and its expected result."""

    def __init__(self, routing, name="block", has_gate=True, shared=None, **settings):
        self.stored, self.shared = StoredMoE((FORMATS | GROUP_FORMATS)[name]), shared
        self.gate = GateLinear(
            HIDDEN, EXPERTS, bias=True, params_dtype=torch.bfloat16, out_dtype=torch.float32
        )
        for parameter in self.gate.parameters():
            parameter.normal_(std=0.1)
        self.logits = self.stored.x.float() @ self.gate.weight.float().T + self.gate.bias
        router = router_factory.create_fused_moe_router(TOP_K, EXPERTS, **ROUTINGS[routing])
        if routing == "deepseek_v4":  # vLLM has only compiled kernels for this one
            chosen = reference.route(self.logits, TOP_K, scoring="sqrtsoftplus", bias=BIAS, scale=2.5)[:2]
        else:
            chosen = router.select_experts(self.stored.x, self.logits)
        self.stored.weights, self.stored.ids = chosen
        settings |= ROUTINGS[routing] | {
            "custom_routing_function": None,
            "shared_experts": shared and shared.mlp,
        }
        with mock.patch.object(router_factory, "current_platform", mock.Mock(is_cpu=lambda: False)):
            self.layer = moe_layer(self.stored, gate=self.gate if has_gate else None, **settings)

    def run(self, config, tokens=TOKENS, is_padding=None):
        x = self.stored.x[:tokens]
        with set_forward_context(None, config, num_tokens=tokens):
            get_forward_context().is_padding = is_padding
            return self.layer(x, self.logits[:tokens] if self.layer.gate is None else x)

    def expected(self, **settings):
        return self.stored.expected(**settings) + (self.shared.expected(self.stored.x) if self.shared else 0)


class Shared:
    def __init__(self, kind=DeepseekV2MLP, intermediate=256, has_gate=False):
        self.stored, gate = StoredMoE(FORMATS["block"], intermediate), {}
        with set_default_torch_dtype(torch.bfloat16):
            if has_gate:
                gate["expert_gate"] = ReplicatedLinear(HIDDEN, 1, bias=False)
                gate["expert_gate"].weight.normal_(std=0.1)
                gate["expert_gate"].quant_method.process_weights_after_loading(gate["expert_gate"])
            self.mlp = kind(HIDDEN, intermediate, "silu", quant_config(self.stored.form), False, **gate)
        self.stored.load_as_mlp(self.mlp)

    def expected(self, x):
        gate = getattr(self.mlp, "expert_gate", None)
        factor = torch.ones(len(x), 1) if gate is None else (x.float() @ gate.weight.float().T).sigmoid()
        return reference.moe(x, self.stored.experts(), factor, torch.zeros(len(x), 1, dtype=torch.int32))


@pytest.mark.parametrize("has_gate", [True, False])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_routing(config, calls, routing, has_gate):
    block = Block(routing, has_gate=has_gate)
    assert_accurate(block.run(config), block.expected())
    (call,) = calls
    assert (call.kwargs["logits"] is None) == has_gate


@pytest.mark.parametrize("name", ["static", "modelopt", "ct_channel", "ct_w4a8", "ct_w4a16"])
def test_other_formats(config, on_hopper, calls, name):
    block = Block("qwen3", name)
    assert_accurate(block.run(config), block.expected())
    assert len(calls) == 1


@pytest.mark.parametrize("mode", list(RoutedScaleMode))
@pytest.mark.parametrize(
    ("kind", "has_gate"),
    [(DeepseekV2MLP, False), (Glm4MoeMLP, False), (Qwen3MoeMLP, False), (Qwen3MoeMLP, True)],
)
def test_the_whole_block(config, calls, kind, has_gate, mode):
    block = Block("deepseek_v3", shared=Shared(kind, has_gate=has_gate), routed_scale_mode=mode)
    block.layer._forward_entry = torch.ops.vllm.moe_forward_shared  # as on a GPU
    assert_accurate(block.run(config), block.expected())
    assert calls[0].kwargs["shared"] is not None
    x = block.stored.x  # vLLM's own pass rounds gate and up to bfloat16
    assert row_errors(block.shared.mlp(x), block.shared.expected(x)).median() < 0.03


def test_forward_hooks_on_the_router_and_the_shared_expert_still_run(config, calls):
    block, hook = Block("deepseek_v3", shared=Shared()), mock.Mock(return_value=None)
    block.gate.quant_method.process_weights_after_loading(block.gate)
    for part in (block.gate, block.shared.mlp.down_proj):
        part.register_forward_hook(hook)
    block.run(config)
    assert hook.call_count == 2 and calls[0].kwargs["shared"] is None


class OtherMLP(DeepseekV2MLP):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("shared", "reason"),
    [
        (functools.partial(Shared, OtherMLP), "they are OtherMLPs"),
        (functools.partial(Shared, intermediate=128), "size"),
    ],
)
def test_vllm_runs_other_shared_experts_beside_the_block(config, policy, calls, shared, reason):
    block = Block("deepseek_v3", shared=shared(), routed_scale_mode=RoutedScaleMode.OUTPUT)
    assert_accurate(block.run(config), block.stored.expected() + block.shared.mlp(block.stored.x))
    assert calls[0].kwargs["shared"] is None and any(reason in line for line in policy.logged)


@pytest.mark.parametrize("has_own_input", [False, True])
def test_compiling_keeps_apart_a_shared_experts_own_input(config, calls, has_own_input):
    block = Block("deepseek_v3", shared=Shared())
    block.layer._forward_entry = torch.ops.vllm.moe_forward_shared
    x = block.stored.x

    def run(x):
        return block.layer(x.clone(), x, shared_experts_input=-x if has_own_input else None)

    def copying(graph, inputs):
        """As Inductor does, which writes the tokens once for each argument."""
        for node in graph.graph.nodes:
            if "moe_forward_shared" in str(node.target) and node.args[2] is not None:
                with graph.graph.inserting_before(node):
                    node.update_arg(2, graph.graph.call_function(torch.clone, (node.args[2],)))
        graph.recompile()
        return graph

    with torch.compiler.set_stance("default"), set_forward_context(None, config, num_tokens=TOKENS):
        out = torch.compile(run, fullgraph=True, backend=copying)(x)
    assert_accurate(
        out, block.stored.expected() + block.shared.mlp(-x) if has_own_input else block.expected()
    )
    assert (calls[0].kwargs["shared"] is None) == has_own_input


@pytest.mark.parametrize(("tokens", "live"), [(1, 1), (2, 2), (4, 3), (8, 5), (64, 60), (TOKENS, TOKENS)])
def test_padding_reads_no_experts(config, calls, tokens, live):
    block = Block("deepseek_v3", shared=Shared())
    block.layer.moe_config.max_capture_size = 64
    whole = block.run(config)
    block.stored.x[live:] = torch.nan
    out = block.run(config, tokens, torch.arange(tokens) >= live)
    assert row_errors(out[:live], whole[:live].double()).max() < 1e-2
    assert len(calls) == 2
    assert (out[live:] == 0).all()


def test_prefill_keeps_vllms_product_and_shared_expert(config, calls, monkeypatch):
    monkeypatch.setattr("narrowgauge.plugins.vllm._block.MOST_BLOCK_TOKENS", TOKENS - 1)
    block = Block("deepseek_v3", shared=Shared(), routed_scale_mode=RoutedScaleMode.OUTPUT)
    with mock.patch.object(block.gate, "forward", lambda x: (block.logits, None)):
        assert_accurate(block.run(config), block.stored.expected() + block.shared.mlp(block.stored.x))
    assert calls[0].kwargs["logits"] is block.logits and calls[0].kwargs["shared"] is None


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda layer, _: layer.router.set_capture_fn(id), "their choices are recorded"),
        (lambda layer, _: setattr(layer.router, "num_fused_shared_experts", 1), "num_fused_shared_experts"),
        (
            lambda layer, _: setattr(layer, "routed_output_transform", torch.nn.Identity()),
            "routed_output_transform",
        ),
        (lambda _, monkeypatch: monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1"), "alike in every batch"),
    ],
)
def test_other_routing_stays_vllms_even_if_strict(config, policy, calls, monkeypatch, change, reason):
    block = Block("deepseek_v3")
    change(block.layer, monkeypatch)
    with mock.patch.object(block.gate, "forward", lambda x: (block.logits, None)):
        assert_accurate(block.run(config), block.expected())
    assert not calls and any(reason in line for line in policy.logged)


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_two_ranks(model_config, tmp_path, calls, expert_parallel):
    def work(rank, address):
        with engine(model_config, address, rank, 2, enable_expert_parallel=expert_parallel) as config:
            block = Block("deepseek_v3", shared=Shared())
            return block.run(config), block.expected(), calls[0].kwargs["shared"] is not None

    (first, expected, is_whole), (second, *_) = on_two_ranks(work, tmp_path)
    assert is_whole != expert_parallel  # the shared expert is sliced, and the routed ones are not
    assert row_errors(first.float() + second, expected).median() < (6e-3 if is_whole else 0.02)
