"""Whole MoE blocks, read from a checkpoint or fused in a model, against transformers' own in float32."""

import copy
import json

import pytest
import torch

import narrowgauge as ng
from narrowgauge import checkpoint
from narrowgauge.checkpoint import CheckpointError
from support.checkpoints import EXPERTS, FP8_BLOCK, Files
from support.exact import assert_rows_within

pytest.importorskip("transformers")

from narrowgauge.transformers import load, quantize  # noqa: E402
from narrowgauge.transformers._blocks import FusedBlock  # noqa: E402
from support.families import save_as_published  # noqa: E402
from support.models import ARCHITECTURES, logits, tiny_model  # noqa: E402

BLOCK = EXPERTS.removesuffix(".experts")
TOP_2 = {"num_experts_per_tok": 2}
GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
LOCAL, QWEN = TOP_2 | {"num_local_experts": 4}, TOP_2 | {"num_experts": 4}
ROUTERS = {
    "kimi_k2": GROUPS | {"n_shared_experts": 2, "routed_scaling_factor": 2.827},
    "kimi_k25": GROUPS | {"norm_topk_prob": False},  # its shared expert is in bf16
    "glm5": GROUPS,
    "deepseek_v4_fp4": TOP_2 | {"n_routed_experts": 4},
    "gpt_oss": LOCAL | {"swiglu_limit": 7.0},  # transformers 5.17 knows no other
    "qwen3_next": QWEN | {"norm_topk_prob": False},
    "qwen3_5+gptq": QWEN,  # so is this one, which is gated
    "qwen3_vl": QWEN,
    "minimax_m2": LOCAL,
    "minimax_m3": LOCAL,
    "llama4": LOCAL,
    "nemotron_h+nvfp4": GROUPS | {"moe_latent_size": None, "routed_scaling_factor": 2.5},
    "step": LOCAL | {"n_routed_experts": 4, "swiglu_limits_shared": [0.25]},
    "granite": LOCAL,
}


def first_block(model):
    return next(module for module in model.modules() if hasattr(module, "experts"))


def output(block, x):
    result = block(x[None])
    return (result[0] if isinstance(result, tuple) else result).reshape(x.shape)


@pytest.mark.parametrize("family", ROUTERS)
def test_block(tmp_path, family):
    theirs = first_block(save_as_published(family, tmp_path, **ROUTERS[family]).float())
    source = checkpoint.open(tmp_path)
    name = next(layer.name for layer in source.layers() if layer.kind == "experts").removesuffix(".experts")
    x = torch.randn(32, source.router(name).weight.shape[1], dtype=torch.bfloat16)
    with torch.no_grad():
        wanted = output(theirs, x.float()).double()

    block = source.moe_block(name, quantize_inputs=False)
    assert isinstance(block, ng.nn.MoEBlock)
    assert_rows_within(block(x), wanted, 1e-2)
    assert_rows_within(block(x, add=x), wanted + x, 1e-2)
    halves = (source.moe_block(name, tensor_parallel=(r, 2), quantize_inputs=False) for r in range(2))
    assert_rows_within(sum(half(x).float() for half in halves), wanted, 1e-2)
    fused = first_block(load(tmp_path, quantize_inputs=False))
    assert isinstance(fused, FusedBlock) and isinstance(fused, type(theirs))
    assert_rows_within(output(fused, x), wanted, 1e-2)


def block_files(**config):
    torch.manual_seed(0)
    files = Files(FP8_BLOCK, {"model_type": "deepseek_v3", "n_group": 1, "topk_group": 1} | TOP_2 | config)
    files.tensors[f"{BLOCK}.gate.weight"] = torch.randn(4, 32) / 4
    files.tensors[f"{BLOCK}.gate.e_score_correction_bias"] = torch.randn(4) / 4
    return files.add_experts("add_fp8", hidden=32, width=16)


def test_kimi_k3_s_router_is_read_though_its_latent_block_is_refused(device, tmp_path):
    files = block_files(model_type="kimi_linear", num_experts_per_tok=None, num_experts_per_token=3)
    files.config |= {
        "moe_renormalize": True,
        "moe_router_activation_func": "sigmoid",
        "routed_scaling_factor": 1.0,
    }
    files.tensors[f"{BLOCK}.routed_expert_down_proj.weight"] = torch.ones(32, 32)
    source = checkpoint.open(files.write(tmp_path))
    router = source.router(BLOCK, device=device)
    assert (router.top_k, router.scoring, router.renormalize, router.scale) == (3, "sigmoid", True, 1)
    assert torch.equal(router.bias.cpu(), files.tensors[f"{BLOCK}.gate.e_score_correction_bias"])
    with pytest.raises(CheckpointError, match="routed_expert_down_proj.weight .* latent experts"):
        source.moe_block(BLOCK)


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({"model_type": "homemade"}, {}, "model_type is 'homemade'"),
        ({"model_type": "deepseek_v4", "num_hash_layers": 1}, {}, "ids from a table"),
        ({}, {"gate.tid2eid": torch.ones(9, 2).long()}, "tid2eid is a table"),
        ({"scoring_func": "softmax"}, {}, "scoring_func is 'softmax'; .* 'sigmoid'"),
        ({"topk_method": "greedy"}, {}, "topk_method is 'greedy'"),
        ({"moe_top_k": 3}, {}, "moe_top_k is 3"),
        ({"num_experts_per_tok": None}, {}, "num_experts_per_tok is None"),
        ({"routed_scaling_factor": "2"}, {}, "routed_scaling_factor is '2'"),
        ({"routed_scaling_factor": None}, {}, "routed_scaling_factor is None; .* default of 2.5"),
        ({"router_logit_softcapping": 30}, {}, "router_logit_softcapping"),
        ({"n_group": 3}, {}, "gate.weight .* groups is 3"),
        ({"n_shared_experts": 1}, {}, "no shared expert, though n_shared_experts is 1"),
        (
            {"shared_expert_intermediate_size": 16},
            {"shared_expert.gate_proj.weight": torch.ones(1)},
            "gates its",
        ),
        ({"model_type": "mixtral"}, {}, "e_score_correction_bias cannot be applied"),
        ({}, {"gate.e_score_correction_bias": None}, "e_score_correction_bias is missing"),
        ({}, {"gate.scale": torch.ones(4)}, "gate.scale cannot be applied"),
        ({}, {"gate.weight": torch.ones(4, 64)}, r"router of shape \[4, 64\]"),
        ({}, {"shared_experts.gate_proj.weight": torch.ones(16, 32)}, "down_proj.weight is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_block_that_cannot_be_expressed(tmp_path, config, tensors, cause):
    files = block_files(**config)
    changed = files.tensors | {f"{BLOCK}.{name}": tensor for name, tensor in tensors.items()}
    files.tensors = {name: tensor for name, tensor in changed.items() if tensor is not None}
    with pytest.raises(CheckpointError, match=cause):
        checkpoint.open(files.write(tmp_path)).moe_block(BLOCK)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("deepseek_v2", ARCHITECTURES["deepseek_v3"] | GROUPS | {"topk_method": "group_limited_greedy"}),
        ("deepseek_v2", ARCHITECTURES["deepseek_v3"] | GROUPS | {"routed_scaling_factor": 16.0}),
        ("qwen3_moe", QWEN),
        ("mixtral", LOCAL),
    ],
)
def test_block_quantised_in_memory(device, architecture, changes):
    theirs = first_block(model := tiny_model(architecture, **changes))
    theirs = copy.deepcopy(theirs).float()
    ours = first_block(quantize(model, "fp8-channel", device=device, quantize_inputs=False))
    theirs.experts.gate_up_proj.copy_(ours.experts.experts.gate_up.dequantize())
    theirs.experts.down_proj.copy_(ours.experts.experts.down.dequantize())
    for name, module in ours.named_modules():
        if isinstance(module, ng.nn.Linear):
            theirs.get_submodule(name).weight.copy_(module.w.dequantize())
    x = torch.randn(32, 128, dtype=torch.bfloat16)
    assert isinstance(ours, FusedBlock)
    assert_rows_within(output(ours, x.to(device)).cpu(), output(theirs, x.float()).double(), 1e-2)


def test_fused_block_keeps_its_names_and_what_programs_do_with_them(tmp_path):
    model = quantize(tiny_model("qwen3_moe", num_hidden_layers=1, **QWEN), "fp8-block")
    block, x = first_block(model), torch.randn(1, 8, 128, dtype=torch.bfloat16)
    assert list(block.state_dict()) == [
        *(f"experts.{name}" for name in ("gate_up", "gate_up_scale", "down", "down_scale")),
        "gate.weight",
    ]
    fused = block(x)
    assert torch.equal(
        fused[0],
        ng.moe_block(x[0], ng.Router(block.gate.weight, 2, renormalize=False), block.experts.experts),
    )
    torch.save(block, tmp_path / "block")
    for again in (copy.deepcopy(block), torch.load(tmp_path / "block", weights_only=False)):
        assert torch.equal(again(x), fused)

    plain = logits(model)
    recorded = model(torch.arange(0, 96, 6).view(2, 8), output_router_logits=True)
    assert recorded.router_logits[0].shape == (16, 4) and torch.equal(recorded.logits, plain)
    assert torch.equal(logits(torch.compile(model, fullgraph=True, backend="eager")), plain)

    with block.gate.register_forward_hook(lambda module, inputs, out: (out[0], 0 * out[1], out[2])):
        assert not block(x).any()
    with block.experts.register_forward_hook(lambda module, inputs, out: 0 * out):
        assert not block(x).any()
    block.gate.top_k = 1
    _, weights, ids = block.gate(x)
    assert ids.shape == (8, 1) and torch.equal(block(x)[0], block.experts(x[0], ids, weights))


def test_a_programs_own_routing_is_kept_whenever_it_was_set(monkeypatch):
    x = torch.randn(1, 8, 128, dtype=torch.bfloat16)

    def block_after(change):
        model = tiny_model("qwen3_moe", num_hidden_layers=1, **QWEN)
        change(model, first_block(model))
        return first_block(quantize(model, "fp8-block"))

    def silenced(kind):
        return type("Silent", (kind,), {"forward": lambda self, x: 0 * kind.forward(self, x)})

    for change in (
        lambda model, block: setattr(block.gate, "top_k", 1),
        lambda model, block: setattr(block.gate, "norm_topk_prob", True),
        lambda model, block: setattr(model.config, "num_experts_per_tok", 1),
        lambda model, block: setattr(block, "__class__", silenced(type(block))),
        lambda model, block: setattr(block.gate, "__class__", silenced(type(block.gate))),
    ):
        assert not isinstance(block_after(change), FusedBlock)

    block, seen = block_after(lambda model, block: None), []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        block(x)
    assert block.gate in seen and block.experts in seen
    routed = block.gate(x)
    with monkeypatch.context() as patch:
        patch.setattr(type(block.gate), "forward", lambda self, x: (routed[0], 0 * routed[1], routed[2]))
        assert not block(x).any()
    monkeypatch.setattr(block.unfused, "forward", lambda self, x: 0 * x)
    assert not block(x).any()


def test_load_refuses_settings_that_transformers_would_drop_or_fail_on(tmp_path):
    save_as_published("kimi_k2", tmp_path, **GROUPS)
    config = json.loads((tmp_path / "config.json").read_text())
    for key, value, cause in [
        ("swiglu_limit", 0.1, "the limit 0.1"),
        ("scoring_func", "softmax", "scoring_func"),
        ("router_logit_softcapping", 0.1, "router_logit_softcapping"),
        ("num_experts_per_tok", 9, "picks 9"),
        ("n_group", 3, "2 of 3 equal groups"),
        ("n_group", 0, "2 of 0 equal groups"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config | {key: value}))
        with pytest.raises(CheckpointError, match=cause):
            load(tmp_path)


def test_blocks_that_moe_block_cannot_run_keep_their_own_steps(tmp_path):
    save_as_published("nemotron_h", tmp_path)  # its experts are latent
    assert not isinstance(first_block(load(tmp_path)), FusedBlock)
    save_as_published("deepseek_v4", tmp_path, mlp_layer_types=["hash_moe"])
    assert not isinstance(first_block(load(tmp_path)), FusedBlock)
    with pytest.raises(CheckpointError, match="tid2eid is a table"):
        checkpoint.open(tmp_path).router("layers.0.ffn")
