"""Tiny transformers models, and checkpoints of them written by other people's tools."""

from unittest import mock

import torch
import transformers

COMMON = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 128**-0.5,
    "bos_token_id": None,
    "eos_token_id": None,
}
# Every token uses every expert, so no rounding can flip a router's choice.
ARCHITECTURES = {
    "llama": {"attention_bias": True, "tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 128},
    "mixtral": {"num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": {
        "n_routed_experts": 4,
        "num_experts_per_tok": 4,
        "n_group": 2,
        "topk_group": 2,
        "moe_intermediate_size": 128,
        "first_k_dense_replace": 1,
        "q_lora_rank": 128,
        "kv_lora_rank": 128,
        "qk_rope_head_dim": 128,
        "qk_nope_head_dim": 64,
        "v_head_dim": 64,
    },
}
# Rounding inputs to FP8 moves these models' logits by 5 to 10%; one misread matrix moves them by over 30%.
LOGITS_ERROR = 0.15


def tiny_model(architecture, **changes):
    config = transformers.AutoConfig.for_model(
        architecture, **COMMON | ARCHITECTURES.get(architecture, {}) | changes
    )
    torch.manual_seed(0)
    model = (
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        .eval()
        .requires_grad_(False)
    )
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            bias.normal_()
    return model


def logits(model):
    ids = torch.arange(0, 96, 6, device=model.device).view(2, 8)
    with torch.no_grad():
        return model(ids).logits


def save_by_transformers(model, folder, **options):
    """Saves `model` with transformers' FP8 quantiser, less its demand for a GPU, and returns their FP8 model.

    Leaves in `model` the weights that the files stand for.
    """
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    model.save_pretrained(folder / "bf16")
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        quantised = type(model).from_pretrained(
            folder / "bf16",
            quantization_config=transformers.FineGrainedFP8Config(),
            experts_implementation="eager",
        )
    quantised.save_pretrained(folder, max_shard_size="300KB", **options)
    for name, scale in quantised.named_parameters():
        if name.endswith("_scale_inv"):
            weight = name.removesuffix("_scale_inv")
            spread = scale.detach().repeat_interleave(128, dim=-1).repeat_interleave(128, dim=-2)
            model.get_parameter(weight).copy_(quantised.get_parameter(weight).detach().float() * spread)
    return quantised


def save_by_compressed_tensors(model, folder, preset, format=None, **weights):
    """Saves `model` in one of compressed-tensors' presets, and leaves in it the weights that the files stand for.

    `weights` changes the preset's settings for weights.
    """
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    if weights:
        scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | weights)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            rows, columns = (*module.weight_scale.shape, 1)[:2]
            blocks = module.weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
            second = getattr(module, "weight_global_scale", None)
            if second is not None:
                second.data.copy_(generate_gparam(blocks.min(), blocks.max()))
            bounds = blocks.amin(dim=(1, 3)), blocks.amax(dim=(1, 3))
            scale, zero = calculate_qparams(*bounds, scheme.weights, global_scale=second)
            if not scheme.weights.symmetric:
                module.weight_zero_point.data.copy_(zero)
            module.weight_scale.data.copy_(scale.view_as(module.weight_scale))
        if hasattr(module, "input_scale"):
            module.input_scale.data.fill_(1 / 8)
    compressor = ModelCompressor.from_pretrained_model(model, format)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    model.apply(quantization.disable_quantization)
