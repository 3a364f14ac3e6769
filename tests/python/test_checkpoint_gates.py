"""A setting that changes what an expert computes is honoured or refused."""

import pytest
import torch

import narrowgauge as ng
from narrowgauge import checkpoint
from narrowgauge.checkpoint import CheckpointError
from support.checkpoints import E4M3, EXPERTS, FP8_BLOCK, FP8_STATIC, ROLES, W4AFP8, Files, relative_error


def unit_layers(folder, **config):
    """Two layers in which gate and up are 16 for a token of ones, and expert e then returns e + 1."""
    files = Files(FP8_BLOCK, config)
    for layer in range(2):
        for expert in range(2):
            for role, scale in zip(ROLES, (1 / 8, 1 / 8, (expert + 1) / 32768), strict=True):
                module = f"model.layers.{layer}.mlp.experts.{expert}.{role}"
                files.tensors[f"{module}.weight"] = torch.ones(128, 128).to(E4M3)
                files.tensors[f"{module}.weight_scale_inv"] = torch.full((1, 1), scale)
    return checkpoint.open(files.write(folder))


@pytest.mark.parametrize(
    ("config", "wanted"),
    [
        ({"swiglu_limits": [0, 4]}, [1.5, 0.09375]),
        ({"text_config": {"swiglu_limits": [None, 1.0, 7]}}, [1.5, 1.5 / 256]),
        ({"expert_swiglu_limit_list": [4, 0]}, [0.09375, 1.5]),
        ({"swiglu_limit": 4, "limit_after_act": True}, [0.09375] * 2),
        ({"swiglu_limit": 4}, [0.09375 * torch.tensor(4.0).sigmoid().item()] * 2),
        ({"per_layer_config": {"1": {"hidden_act": "relu2", "swiglu_limit": 2}}}, [1.5, 1.5 * 8 / 256]),
        ({"model_type": "deepseek_v4"}, [1.5 * 100 / 256] * 2),
        ({"hidden_act": "relu2", "swiglu_limit": 2}, [1.5 * 8 / 256] * 2),
        ({"model_type": "minimax_m3_vl", "text_config": {"hidden_act": "silu"}}, [1.5 * 7 * 8 / 256] * 2),
        ({"swiglu_limits": [0, 0], "swiglu_limits_shared": [1, 1], "final_logit_softcapping": 1}, [1.5] * 2),
    ],
    ids=str,
)
def test_limits(device, tmp_path, config, wanted):
    source = unit_layers(tmp_path, **config)
    x = torch.ones(1, 128, dtype=torch.float16, device=device)
    weights, ids = torch.full((1, 2), 0.5, device=device), torch.tensor([[0, 1]], device=device)
    for layer, value in enumerate(wanted):
        experts = source.experts(f"model.layers.{layer}.mlp.experts", device=device)
        assert ng.moe(x, experts, weights, ids).flatten().tolist() == pytest.approx([value] * 128, rel=5e-3)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize(
    ("settings", "add", "options"),
    [
        (FP8_BLOCK, "add_fp8", {"width": 192}),
        (FP8_STATIC, "add_fp8", {"block": ng.PER_TENSOR, "input_scale": 1 / 64}),
        (W4AFP8, "add_int4", {}),
    ],
    ids=["blocks", "static", "int4"],
)
def test_limit_after_the_activation_matches_float64(device, tmp_path, settings, add, options, world):
    files = Files(settings, {"swiglu_limits": [0.25]}).add_experts(add, count=1, **options)
    source = checkpoint.open(files.write(tmp_path))
    x = torch.randn(8, 256, dtype=torch.bfloat16)
    gate, up, down = (stack[0] for stack in files.expert_values())
    hidden = torch.nn.functional.silu(x.double() @ gate.T).clamp(max=0.25) * (x.double() @ up.T).clamp(
        -0.25, 0.25
    )
    routing = torch.ones(8, 1, device=device), torch.zeros(8, 1, dtype=torch.int32, device=device)
    parts = (source.experts(EXPERTS, device=device, tensor_parallel=(rank, world)) for rank in range(world))
    found = sum(ng.moe(x.to(device), part, *routing).float() for part in parts)
    assert relative_error(found, hidden @ down.T) < 0.2


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"hidden_act": "situ"}, "activation_situ_beta is None"),
        ({"hidden_act": "silu", "mlp_hidden_act": "relu"}, "mlp_hidden_act is 'relu'"),
        ({"llm_config": {"hidden_act": "swigluoai", "swiglu_beta": 2}}, "llm_config.swiglu_beta"),
        ({"activation_situ_beta": 4.0}, "activation_situ_beta"),
        ({"activation_clamp_value": 8}, "activation_clamp_value"),
        ({"activation_func_clamp_value": 8}, "activation_func_clamp_value"),
        ({"per_layer_config": {"1": {"glu_linear_offset": 1}}}, "glu_linear_offset"),
        ({"mlp_up_softcap": 25.0}, "mlp_up_softcap"),
        ({"moe_swiglu_limit": 7}, "moe_swiglu_limit"),
        ({"clamp_limit": 3.0}, "clamp_limit"),
        ({"hidden_clamp": 3.0}, "hidden_clamp"),
        ({"moe_gated": False}, "moe_gated"),
        ({"hidden_act": "silu", "expert_act_fn": "relu"}, "expert_act_fn is 'relu'"),
        ({"ffn_config": {"ffn_act_fn": {"name": "relu"}}}, "ffn_config.ffn_act_fn.name is 'relu'"),
        ({"ffn_config": {"ffn_act_fn": {"name": "gelu", "approximate": "tanh"}}}, "nothing else"),
        ({"ffn_config": {"swiglu_limit": 7}}, "ffn_config.swiglu_limit"),
        ({"model_type": "muse_spark"}, "'muse_spark'; its experts have a norm"),
        ({"swiglu_limits": [4]}, "no entry for model.layers.1"),
        ({"swiglu_limits": [0, "4"]}, "positive number"),
        ({"swiglu_limits": [0, 4], "swiglu_limit": 7}, "beside swiglu_limits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_gates_are_refused_by_name(tmp_path, config, cause):
    source = unit_layers(tmp_path, **config)
    with pytest.raises(CheckpointError, match=f"config.json: .*{cause}"):
        source.experts("model.layers.1.mlp.experts")
    assert source.layers()[1].kind == "refused"


@pytest.mark.parametrize(
    ("config", "wanted"),
    [
        ({"ffn_config": {"ffn_act_fn": {"name": "gelu"}}}, ("gelu", False)),
        ({"hidden_act": "silu", "moe_activation": "gelu"}, ("gelu", False)),
        ({"mlp_activation": "relu2", "moe_router_activation_func": "sigmoid"}, ("relu2", False)),
        ({"moe_apply_router_weight_on_input": True}, ("silu", True)),
        (
            {"ffn_activation": "swiglu", "moe_gated": True, "clip_qkv": 8, "time_step_limit": [0, 1]},
            ("silu", False),
        ),
    ],
    ids=str,
)
def test_other_spellings(tmp_path, config, wanted):
    experts = unit_layers(tmp_path, **config).experts(EXPERTS)
    assert (experts.activation, experts.weight_on_input) == wanted


def test_each_expert_keeps_its_own_static_scales(device, tmp_path):
    """Expert 0's hidden values are 4096 times the other's, so its scale would leave that one few bits."""
    files = Files(FP8_STATIC).add_experts("add_fp8", count=2, block=ng.PER_TENSOR, input_scale=1 / 64)
    for name, leaf in (("up_proj", "weight_scale_inv"), ("down_proj", "input_scale")):
        files.tensors[f"{EXPERTS}.0.{name}.{leaf}"] *= 4096
    experts = checkpoint.open(files.write(tmp_path)).experts(EXPERTS, device=device)
    assert [scale.tolist() for scale in experts.input_scales] == [[1 / 64], [64, 1 / 64]]
    x = torch.randn(8, 256, dtype=torch.bfloat16)
    gate, up, down = (stack[1] for stack in files.expert_values())
    wanted = (torch.nn.functional.silu(x.double() @ gate.T) * (x.double() @ up.T)) @ down.T
    routing = torch.ones(8, 1, device=device), torch.ones(8, 1, dtype=torch.int32, device=device)
    assert relative_error(ng.moe(x.to(device), experts, *routing), wanted) < 0.08


def test_expert_that_calibration_never_reached_takes_the_largest_scale(tmp_path):
    files = Files(FP8_STATIC).add_experts("add_fp8", count=3, block=ng.PER_TENSOR, input_scale=1.0)
    for expert, scale in enumerate((2.0, 0.0)):
        files.tensors[f"{EXPERTS}.{expert}.down_proj.input_scale"] = torch.tensor(scale)
    assert checkpoint.open(files.write(tmp_path)).experts(EXPERTS).input_scales[1].tolist() == [2, 2, 1]


def test_negative_static_scale_counts_by_its_magnitude(tmp_path):
    files = Files(FP8_STATIC).add_experts("add_fp8", count=2, block=ng.PER_TENSOR, input_scale=0.125)
    for role in ("gate_proj", "down_proj"):
        files.tensors[f"{EXPERTS}.0.{role}.input_scale"] = torch.tensor(-1.0)
    source = checkpoint.open(files.write(tmp_path))
    assert [scale.tolist() for scale in source.experts(EXPERTS).input_scales] == [[1, 0.125]] * 2
    assert source.linear(f"{EXPERTS}.0.gate_proj", f"{EXPERTS}.0.up_proj").input_scale.item() == 1


def test_router_takes_its_own_layers_settings(tmp_path):
    config = {"model_type": "qwen3_moe", "num_experts_per_tok": 2, "norm_topk_prob": True}
    own = {"per_layer_config": {"1": {"num_experts_per_tok": 1, "norm_topk_prob": False}}}
    files, blocks = (
        Files(FP8_BLOCK, config | own),
        ["model.layers.0.mlp", "model.layers.1.mlp", "mtp.layers.1.mlp"],
    )
    files.add_experts("add_fp8", count=4)
    files.tensors |= {f"{block}.gate.weight": torch.ones(4, 256) for block in blocks}
    routers = map(checkpoint.open(files.write(tmp_path)).router, blocks)
    assert [(router.top_k, router.renormalize) for router in routers] == [(2, True), (1, False), (2, True)]


def test_own_static_scales_take_a_released_state_dict_and_a_lone_expert_the_largest_for_tokens(tmp_path):
    files = Files(FP8_STATIC).add_experts("add_fp8", count=2, block=ng.PER_TENSOR, input_scale=1.0)
    for name in ("up_proj", "down_proj"):
        files.tensors[f"{EXPERTS}.1.{name}.input_scale"] = torch.tensor(2.0)
    source = checkpoint.open(files.write(tmp_path))
    assert [scale.item() for scale in source.experts(EXPERTS, expert_parallel=(0, 2)).input_scales] == [2, 1]
    module = ng.nn.MoE(source.experts(EXPERTS))
    module.load_state_dict(
        module.state_dict() | dict.fromkeys(("token_scale", "hidden_scale"), torch.tensor([3.0]))
    )
    assert module.token_scale.tolist() == module.hidden_scale.tolist() == [3, 3]
