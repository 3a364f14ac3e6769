"""Tiny models of published families, saved with their publishers' names, layouts and settings."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import narrowgauge as ng
from support.checkpoints import (
    AWQ,
    FP8_BLOCK,
    GPTQ,
    MODELOPT_NVFP4,
    MXFP8,
    as_nvfp4,
    as_unsigned_int4,
    compressed_tensors,
    in_groups_of_32,
    weight_only,
)
from support.models import ARCHITECTURES, COMMON

TEXT = COMMON | {"num_hidden_layers": 1, "head_dim": 64, "pad_token_id": None}
MLA = ARCHITECTURES["deepseek_v3"] | {"first_k_dense_replace": 0, "head_dim": 128}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
DELTA_NET = {
    "num_experts": 2,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "shared_expert_intermediate_size": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 128}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [16, 8, 8]}}
INDEXER = {"index_n_heads": 2, "index_head_dim": 128, "index_topk": 8}
FP8_CHANNEL = compressed_tensors({"type": "float", "num_bits": 8, "strategy": "channel"})

# For each family: transformers' model_type, its text settings, and those of its vision tower.
FAMILIES = {
    "kimi_k2": ("deepseek_v3", MLA, None),
    "deepseek_v32": ("deepseek_v32", MLA | INDEXER | {"qk_rope_head_dim": 64}, None),
    "glm5": ("glm_moe_dsa", MLA | INDEXER | {"qk_rope_head_dim": 64}, None),
    "deepseek_v4": (
        "deepseek_v4",
        EXPERTS
        | INDEXER
        | {"n_routed_experts": 2, "num_key_value_heads": 1, "head_dim": 128, "q_lora_rank": 128}
        | {"o_groups": 2, "o_lora_rank": 128, "swiglu_limit": 1.0, "mlp_layer_types": ["moe"]},
        None,
    ),
    "minimax_m2": ("minimax_m2", {"num_local_experts": 2, "num_experts_per_tok": 2}, None),
    "qwen3_next": ("qwen3_next", EXPERTS | DELTA_NET, None),
    "qwen3_5": ("qwen3_5_moe", EXPERTS | DELTA_NET, QWEN_VISION),
    "qwen3_vl": ("qwen3_vl_moe", EXPERTS | MROPE | {"num_experts": 2, "hidden_size": 256}, QWEN_VISION),
    "llama4": (
        "llama4",
        {"num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size_mlp": 128},
        VISION | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 32),
    ),
    "mistral3": ("mistral3", {"model_type": "ministral3"}, VISION | {"head_dim": 16}),
    "step": (
        "step3p7",
        EXPERTS
        | {
            "n_routed_experts": 2,
            "num_local_experts": 2,
            "share_expert_dim": 128,
            "mlp_layer_types": ["sparse"],
        }
        | {"swiglu_limits": [0.5], "moe_router_scaling_factor": 3.0, "sliding_window": 8, "pad_token_id": 1},
        VISION,
    ),
    "granite": ("granitemoe", {"num_local_experts": 2, "num_experts_per_tok": 2}, None),
    "gpt_oss": (
        "gpt_oss",
        {"num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size": 96, "swiglu_limit": 1.0},
        None,
    ),
    "kimi_k25": ("kimi_k25", MLA, VISION),
    "minimax_m3": (
        "minimax_m3_vl",
        {
            "num_local_experts": 2,
            "num_experts_per_tok": 2,
            "shared_intermediate_size": 128,
            "swiglu_limit": 1.0,
        },
        VISION,
    ),
    "nemotron_h": (
        "nemotron_h",
        EXPERTS
        | {"n_routed_experts": 2, "moe_shared_expert_intermediate_size": 128, "moe_latent_size": 64}
        | {
            "mamba_num_heads": 4,
            "n_groups": 1,
            "ssm_state_size": 16,
            "chunk_size": 8,
            "use_mamba_kernels": False,
        }
        | {"num_hidden_layers": 3, "hybrid_override_pattern": "M*E"},
        None,
    ),
}
FAMILIES |= dict.fromkeys(("deepseek_v4_fp4", "deepseek_v4_blocks_of_32"), FAMILIES["deepseek_v4"])
# Other people's conversions of a family, with the modules that they change.
CONVERSIONS = {
    "kimi_k25+nvfp4": r"\.experts\.",
    "deepseek_v4+nvfp4": r"\.experts\.",
    "minimax_m2+nvfp4": r"\.experts\.",
    "nemotron_h+nvfp4": "experts|mixer.(in|out)_proj",
    "llama4+nvfp4": "expert",
    "qwen3_5+nvfp4": "expert",
    "qwen3_5+gptq": r"\.experts\.",
    "qwen3_next+awq": "",
}
_QUANTISED = re.compile(r"(_proj\w*|\.w[123]|\.w[qo]_[ab]|\.wkv?|put_linear)(\.weight)?$")
_LEFT = re.compile(r"vis(ion|ual)|projector|in_proj_(a|b|ba)\.|bias")


def save_wide(family, folder, **changes):
    """Saves a bf16 model, and returns transformers' own."""
    model_type, text, vision = FAMILIES[family]
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} does not have {model_type}")
    if model_type == "deepseek_v4" and transformers.__version__.startswith("5.17."):
        pytest.skip("transformers 5.17 cannot run its own deepseek_v4 in bf16")
    text, auto = TEXT | text | changes, transformers.AutoModelForCausalLM
    if vision:
        text = {"text_config": text, "vision_config": dict(vision), "tie_word_embeddings": False}
        auto = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **text), dtype=torch.bfloat16)
    for name, weight in model.requires_grad_(False).named_parameters():
        if weight.dim() > 1 and "conv" not in name:
            weight.normal_(std=weight.shape[-1] ** -0.5)
    for name, bias in model.state_dict().items() if changes else ():
        if name.endswith(("e_score_correction_bias", "router.bias")):
            bias.normal_(std=0.2)
    model.save_pretrained(folder)
    return model.eval()


def save_as_published(family, folder, also=(), **changes):
    """Saves a quantised model, with the modules `also` quantised, and returns transformers' model of the exact weights."""
    converted, (family, _, method) = CONVERSIONS.get(family), family.partition("+")
    model = save_wide(family, folder / "bf16", **changes)
    block, stored, exact = ng.PER_ROW if family == "llama4" else ng.PER_BLOCK, {}, {}
    for name, tensor in load_file(folder / "bf16" / "model.safetensors").items():
        exact[name] = tensor.clone()
        if not (_QUANTISED.search(name) or name.removesuffix(".weight") in also) or _LEFT.search(name):
            stored[name] = exact[name]
            continue
        if method and re.search(converted, name):
            found = _converted(method, name, tensor)
        elif method and family != "deepseek_v4":
            found = {name: tensor}, tensor
        else:
            found = _in_groups_of_32(family, name, tensor)
        if found:
            stored |= found[0]
            exact[name] = found[1].bfloat16().contiguous()
            continue
        is_llama4_stack = family == "llama4" and tensor.dim() == 3
        weight = ng.quantize(tensor.mT.contiguous() if is_llama4_stack else tensor, block, pow2=True)
        exact[name] = (
            (weight.dequantize().mT if is_llama4_stack else weight.dequantize()).bfloat16().contiguous()
        )
        stored |= _published(family, name, weight)
    if family.startswith("deepseek_v4"):
        stored = {name.removeprefix("model."): tensor for name, tensor in stored.items()}
    save_file(exact, folder / "bf16" / "model.safetensors", metadata={"format": "pt"})
    save_file({name: t.contiguous().clone() for name, t in stored.items()}, folder / "model.safetensors")
    config = json.loads((folder / "bf16" / "config.json").read_text())
    config |= _settings(family)
    if method:
        config["quantization_config"] = _settings_of_conversion(method, config, stored)
    (folder / "config.json").write_text(json.dumps(config))
    return type(model).from_pretrained(folder / "bf16", dtype=torch.bfloat16)


def _converted(method, name, tensor):
    if tensor.dim() == 3 and "feed_forward" in name:  # ModelOpt turns Llama 4's stacks back as it found them
        leaves, values = as_nvfp4(tensor.mT)
        leaves = {leaf: part.mT if part.dim() else part for leaf, part in leaves.items()}
        return {name: leaves.pop("weight")} | {f"{name}_{leaf}": t for leaf, t in leaves.items()}, values.mT
    if method == "nvfp4":
        leaves, values = as_nvfp4(tensor, second=2.0 ** -(9 + len(name) % 3))
    else:
        leaves, values = as_unsigned_int4(tensor, method, symmetric=method == "gptq")
    return {f"{name.removesuffix('.weight')}.{leaf}": part for leaf, part in leaves.items()}, values


def _settings_of_conversion(method, config, stored):
    if method != "nvfp4":
        return AWQ if method == "awq" else GPTQ | {"sym": True, "dynamic": {"-:.*attn.*": {}, "lm_head": {}}}
    modules = {re.sub(r"(\.\d+\.\w+)?\.weight_scale_2$", "", name) for name in stored if name.endswith("_2")}
    mixed = {"quant_algo": "MIXED_PRECISION", "quant_method": "modelopt"}
    if config["model_type"] == "qwen3_5_moe":
        return mixed | {"quantized_layers": {module: {"quant_algo": "W4A16_NVFP4"} for module in modules}}
    if config["model_type"] == "deepseek_v4":
        mixed |= {"moe_quant_algo": "NVFP4", "quantized_layers": dict.fromkeys(modules, MODELOPT_NVFP4)}
        return mixed | config["quantization_config"]
    return MODELOPT_NVFP4


def _in_groups_of_32(family, name, tensor):
    """The stored tensors and the values, unless the family has this weight in FP8 with larger blocks."""
    module, is_expert = name.removesuffix(".weight"), ".experts." in name
    if family in ("gpt_oss", "kimi_k25") and not is_expert:
        return {name: tensor}, tensor
    if family == "gpt_oss":
        data, scale, values = in_groups_of_32(tensor.mT, "e2m1")
        return {f"{name}_blocks": data.unflatten(-1, (-1, 16)), f"{name}_scales": scale}, values.mT
    if family == "kimi_k25":
        data, scale, values = in_groups_of_32(tensor, "int4")
        scale, shape = scale.view(torch.float8_e8m0fnu).bfloat16(), torch.tensor(tensor.shape).int()
        return {f"{name}_packed": data, f"{name}_scale": scale, f"{name}_shape": shape}, values
    if family == "minimax_m3":
        data, scale, values = in_groups_of_32(tensor, "e4m3")
        return {name: data, f"{name}_scale_inv": scale}, values
    if family == "deepseek_v4_blocks_of_32" or (family == "deepseek_v4_fp4" and is_expert):
        data, scale, values = in_groups_of_32(tensor, *(("e2m1", 1) if is_expert else ("e4m3", 32)))
        data = data.view(torch.int8) if is_expert else data
        return {name: data, f"{module}.scale": scale.view(torch.float8_e8m0fnu)}, values
    return None


def _published(family, name, weight):
    module, _, leaf = name.rpartition(".")
    if family.startswith("deepseek_v4"):
        return {name: weight.data, f"{module}.scale": weight.scale.to(torch.float8_e8m0fnu)}
    if family == "llama4" and leaf != "weight":
        roles = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        return {
            f"{module}.{expert}.{role}.{part}": piece
            for part, stack in (("weight", weight.data), ("weight_scale", weight.scale))
            for expert, matrix in enumerate(stack)
            for role, piece in zip(roles, matrix.chunk(len(roles)), strict=True)
        }
    if family == "qwen3_vl" and leaf != "weight":
        return {name: weight.data.mT, f"{name}_scale_inv": weight.scale.mT}
    if family in ("mistral3", "nemotron_h"):
        scale = weight.scale.amax()
        data = (weight.dequantize() / scale).to(weight.data.dtype)
        leaves = (
            ("weight_scale_inv", "activation_scale")
            if family == "mistral3"
            else ("weight_scale", "input_scale")
        )
        return {name: data, f"{module}.{leaves[0]}": scale, f"{module}.{leaves[1]}": torch.tensor(1 / 16)}
    return {name: weight.data, name + ("_scale" if family == "llama4" else "_scale_inv"): weight.scale}


def _settings(family):
    quantization = {
        "deepseek_v4": FP8_BLOCK | {"scale_fmt": "ue8m0"},
        "deepseek_v4_fp4": FP8_BLOCK | {"scale_fmt": "ue8m0"},
        "deepseek_v4_blocks_of_32": FP8_BLOCK | {"scale_fmt": "ue8m0", "weight_block_size": [32, 32]},
        "gpt_oss": {"quant_method": "mxfp4"},
        "kimi_k25": weight_only("int", "pack-quantized"),
        "minimax_m3": MXFP8,
        "nemotron_h": {"quant_method": "modelopt", "quant_algo": "FP8"},
        "minimax_m2": FP8_BLOCK | {"fmt": "float8_e4m3fn"},
        "llama4": FP8_CHANNEL,
        "mistral3": {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
    }
    others = {"kimi_k2": {"model_type": "kimi_k2"}, "deepseek_v4_fp4": {"expert_dtype": "fp4"}}
    return others.get(family, {}) | {"quantization_config": quantization.get(family, FP8_BLOCK)}
