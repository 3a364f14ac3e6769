"""Whole models: loaded from other tools' checkpoints, quantised in memory, compiled, and refused."""

import pytest
import torch

import narrowgauge as ng
from narrowgauge import checkpoint
from narrowgauge.checkpoint import CheckpointError
from support.checkpoints import (
    EXPERTS,
    GPTQ,
    W4AFP8,
    Files,
    as_unsigned_int4,
    assert_holds,
    compressed_tensors,
    in_groups_of_32,
    relative_error,
)

transformers = pytest.importorskip("transformers")

from narrowgauge.transformers import load, quantize  # noqa: E402
from support.models import (  # noqa: E402
    ARCHITECTURES,
    LOGITS_ERROR,
    logits,
    save_by_compressed_tensors,
    save_by_transformers,
    tiny_model,
)

SCHEMES = ["fp8-block", "fp8-channel", "w4a8", "mxfp4"]
PRESETS = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W4AFP8", "W4A16", "MXFP4A16", "MXFP8"]
WEIGHT_ONLY_PRESETS = ["W4A16_ASYM", "NVFP4A16", "NVFP4"]
CHANNELS = {"strategy": "channel", "group_size": None}


def assert_only_the_output_layer_is_wide(model):
    matrices = {name for name, weight in model.named_parameters() if weight.dim() > 1}
    assert {name for name in matrices if not name.endswith("mlp.gate.weight")} <= {
        "model.embed_tokens.weight",
        "lm_head.weight",
    }


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_checkpoint_written_by_transformers(device, tmp_path, architecture):
    twin = tiny_model(architecture)
    save_by_transformers(twin, tmp_path)
    model = load(tmp_path, device)
    assert type(model) is type(twin)
    assert_only_the_output_layer_is_wide(model)
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {device.type}
    assert relative_error(logits(model), logits(twin)) < LOGITS_ERROR

    for name, module in model.named_modules():
        if isinstance(module, ng.nn.Linear):
            assert torch.equal(module.w.dequantize(twin.dtype).cpu(), twin.get_submodule(name).weight)
        if isinstance(module, ng.nn.MoE):
            gate_up = module.experts.gate_up.dequantize(twin.dtype).cpu()
            assert torch.equal(gate_up, twin.get_submodule(name).gate_up_proj)


def test_stacked_experts_written_by_transformers(tmp_path):
    save_by_transformers(tiny_model("mixtral"), tmp_path / "each")
    save_by_transformers(tiny_model("mixtral"), tmp_path / "stacked", save_original_format=False)
    for folder, tensor in (("each", "experts.0.w1.weight"), ("stacked", "experts.gate_up_proj")):
        assert tensor in (tmp_path / folder / "model.safetensors.index.json").read_text()
    assert torch.equal(logits(load(tmp_path / "stacked")), logits(load(tmp_path / "each")))


@pytest.mark.filterwarnings("ignore:.*quantises weights only")
@pytest.mark.parametrize(
    ("preset", "format"), [*((preset, None) for preset in PRESETS), ("W4AFP8", "pack-quantized")]
)
def test_checkpoint_written_by_compressed_tensors(tmp_path, preset, format):
    pytest.importorskip("compressed_tensors")
    twin = tiny_model("llama")
    save_by_compressed_tensors(twin, tmp_path, preset, format)
    model = load(tmp_path)
    assert_only_the_output_layer_is_wide(model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    for name, module in model.named_modules():
        if isinstance(module, ng.nn.Linear):
            assert torch.equal(module.w.dequantize(twin.dtype), twin.get_submodule(name).weight)
            assert module.input_scale == (1 / 8 if preset == "FP8" else None)
    assert relative_error(logits(model), logits(twin)) < LOGITS_ERROR


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        *(pytest.param(preset, {}, id=preset) for preset in WEIGHT_ONLY_PRESETS),
        pytest.param("W8A16", {}, id="int8"),
        pytest.param("W8A16", CHANNELS, id="int8-channels"),
        pytest.param("W8A16", CHANNELS | {"format": "int-quantized"}, id="int8-bytes"),
    ],
)
def test_compressed_tensors_formats_that_need_16_bit_inputs(tmp_path, preset, settings):
    pytest.importorskip("compressed_tensors")
    twin = tiny_model("llama", num_hidden_layers=1)
    save_by_compressed_tensors(twin, tmp_path, preset, **settings)
    model = load(tmp_path)
    assert_only_the_output_layer_is_wide(model)
    for name, module in model.named_modules():
        if isinstance(module, ng.nn.Linear):
            assert torch.equal(module.w.dequantize(twin.dtype), twin.get_submodule(name).weight)
    assert relative_error(logits(model), logits(twin)) < 0.02
    with pytest.raises(CheckpointError, match="needs 16-bit inputs"):
        load(tmp_path, quantize_inputs=True)


def test_gptq_model_in_fp16_whose_packer_added_biases_of_zero(device, tmp_path):
    twin = tiny_model("llama", num_hidden_layers=1, attention_bias=False, tie_word_embeddings=False).half()
    files = Files(GPTQ, twin.config.to_diff_dict() | {"dtype": "float16"})
    for name, weight in twin.state_dict().items():
        leaves, module = {"weight": weight}, name.removesuffix(".weight")
        if module.endswith("_proj"):
            leaves, values = as_unsigned_int4(weight, "gptq")
            leaves["bias"] = torch.zeros_like(weight.copy_(values)[:, 0])
        files.tensors |= {f"{module}.{leaf}": tensor for leaf, tensor in leaves.items()}
    model = load(files.write(tmp_path), device)
    assert model.dtype == torch.float16
    assert relative_error(logits(model), logits(twin)) < 0.003
    files.tensors["model.layers.0.mlp.up_proj.bias"][3] = 1
    with pytest.raises(CheckpointError, match="up_proj has a bias"):
        load(files.write(tmp_path))


@pytest.mark.parametrize("words", [False, True], ids=["w4afp8", "pack-quantized"])
def test_int4_experts(device, tmp_path, words):
    twin = tiny_model("qwen3_moe", num_hidden_layers=1)
    files = Files(compressed_tensors() if words else W4AFP8, twin.config.to_diff_dict())
    files.add_experts("add_int4", count=3, hidden=128, words=words)
    gate, up, down = files.expert_values()
    experts = twin.get_submodule(EXPERTS)
    experts.gate_up_proj.copy_(torch.cat([gate, up], dim=1))
    experts.down_proj.copy_(down)
    files.tensors |= {name: tensor for name, tensor in twin.state_dict().items() if EXPERTS not in name}

    model = load(files.write(tmp_path, shards=2), device)
    ours = model.get_submodule(EXPERTS).experts
    assert ours.down.data.nbytes == down.numel() // 2
    assert_holds(ours.gate_up, torch.cat([gate, up], dim=1))
    assert_holds(ours.down, down)
    assert relative_error(logits(model), logits(twin)) < LOGITS_ERROR


@pytest.mark.parametrize(("preset", "cause"), [("W8A8", "int8 activations"), ("W4A8", "int8 activations")])
def test_presets_that_are_not_run(tmp_path, preset, cause):
    pytest.importorskip("compressed_tensors")
    save_by_compressed_tensors(tiny_model("llama"), tmp_path, preset)
    with pytest.raises(CheckpointError, match=f"model.safetensors: .*weight(_packed)? .*{cause}"):
        load(tmp_path)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_quantize(device, architecture, scheme):
    twin, model = tiny_model(architecture), tiny_model(architecture)
    assert quantize(model, scheme, device=device) is model
    assert_only_the_output_layer_is_wide(model)
    for name, module in model.named_modules():
        if isinstance(module, ng.nn.Linear):
            pairs = {"weight": module.w}
        elif isinstance(module, ng.nn.MoE):
            pairs = {"gate_up_proj": module.experts.gate_up, "down_proj": module.experts.down}
        else:
            continue
        for leaf, weight in pairs.items():
            original = twin.get_parameter(f"{name}.{leaf}")
            assert relative_error(weight.dequantize(), original) < (
                0.04 if scheme.startswith("fp8") else 0.15
            )
            original.copy_(weight.dequantize())
    assert relative_error(logits(model), logits(twin)) < LOGITS_ERROR


def test_quantize_says_what_it_leaves_alone():
    model = tiny_model("llama", hidden_size=192, intermediate_size=160, num_hidden_layers=1)
    quantize(model, "w4a8", skip=["*.k_proj"])
    assert model.model.layers[0].self_attn.q_proj.w.block == (1, 64)
    assert model.config.quantization_config.left_alone == {
        "model.layers.0.self_attn.k_proj": "it is in skip",
        "model.layers.0.mlp.down_proj": "K is 160, not a multiple of 64",
        "lm_head": "it is the output layer",
    }


def test_quantize_leaves_what_the_model_keeps_in_fp32():
    """T5 casts the input of `wo` to the dtype of its weight, and in bf16 that weight is not widened."""
    config = transformers.T5Config(vocab_size=96, d_model=64, d_kv=32, d_ff=64, num_layers=1, num_heads=2)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config, dtype=torch.bfloat16)
    model._keep_in_fp32_modules_strict = {"decoder.*.SelfAttention.q.weight"}
    quantize(model, "fp8-channel")
    assert model.config.quantization_config.left_alone == {
        "encoder.block.0.layer.1.DenseReluDense.wo": "it is in the model's _keep_in_fp32_modules",
        "decoder.block.0.layer.2.DenseReluDense.wo": "it is in the model's _keep_in_fp32_modules",
        "decoder.block.0.layer.0.SelfAttention.q": "it is in the model's _keep_in_fp32_modules_strict",
        "lm_head": "it is the output layer",
    }
    ids = torch.tensor([[1, 2, 3]])
    assert model(ids, decoder_input_ids=ids).logits.isfinite().all()


def test_experts_get_the_gate_that_the_model_computes():
    def quantised(**changes):
        return quantize(tiny_model("mixtral", num_hidden_layers=1, **changes), "fp8-block")

    assert quantised(hidden_act="gelu_new").model.layers[0].mlp.experts.experts.activation == "gelu_tanh"
    assert quantised(hidden_act="gelu").model.layers[0].mlp.experts.experts.activation == "gelu"
    reasons = quantised(hidden_act="relu").config.quantization_config.left_alone
    assert "not SiLU, GELU" in reasons["model.layers.0.mlp.experts"]
    gpt_oss = quantize(tiny_model("gpt_oss", num_local_experts=4), "fp8-block")
    assert "rows alternate" in gpt_oss.config.quantization_config.left_alone["model.layers.0.mlp.experts"]


def test_quantize_refuses_before_it_changes_anything(tmp_path):
    model = tiny_model("llama")
    before = logits(model)
    with pytest.raises(ValueError, match="scheme is 'int8'"):
        quantize(model, "int8")
    with pytest.raises(ValueError, match="'q_prj', which matches no layer"):
        quantize(model, "w4a8", skip=["q_prj"])
    with pytest.raises(ValueError, match="dtype torch.float32"):
        quantize(tiny_model("llama").float(), "w4a8")
    assert torch.equal(logits(model), before)
    with pytest.raises(ValueError, match="already quantised"):
        quantize(quantize(model, "w4a8"), "fp8-block")
    with pytest.raises(ValueError, match="not serializable"):
        model.save_pretrained(tmp_path)


def test_generate_with_a_static_cache_is_one_graph(device, tmp_path):
    save_by_transformers(tiny_model("qwen3_moe", num_hidden_layers=1, num_experts_per_tok=2), tmp_path)
    model = load(tmp_path, device)
    graphs = []

    def backend(graph, inputs, **options):
        graphs.append(graph.code)
        return graph

    settings = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    settings._compile_all_devices = True
    options = {"max_new_tokens": 4, "do_sample": False, "cache_implementation": "static"}
    prompt = torch.tensor([[1, 2, 3]], device=device)
    eager = model.generate(prompt, disable_compile=True, **options)
    torch.compiler.reset()
    assert torch.equal(model.generate(prompt, compile_config=settings, **options), eager)
    (graph,) = graphs
    assert "narrowgauge.moe" in graph


def test_experts_implementation_reads_transformers_own_fp8_modules(device, tmp_path):
    theirs = save_by_transformers(tiny_model("qwen3_moe", hidden_act="gelu", swiglu_limit=1.5), tmp_path).to(
        device
    )
    theirs.set_experts_implementation("narrowgauge")
    x = torch.randn(5, 128, dtype=torch.bfloat16, device=device)
    weights, ids = torch.rand(5, 2, device=device), torch.randint(4, (5, 2), device=device)  # 3 is not local
    wanted = ng.moe(
        x, checkpoint.open(tmp_path).experts("model.layers.1.mlp.experts", device=device), weights, ids
    )
    experts = theirs.model.layers[1].mlp.experts
    assert torch.equal(torch.compile(experts, fullgraph=True, backend="eager")(x, ids, weights), wanted)
    assert torch.equal(experts(x, ids, weights), wanted)


def test_experts_implementation_runs_mxfp4_with_transformers_own_gate(device):
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts

    sizes = {"num_local_experts": 1, "hidden_size": 128, "intermediate_size": 128}
    config = transformers.MixtralConfig(**sizes, swiglu_alpha=1.5, swiglu_limit=1.0)
    module, values = FP8Experts(config, (128, 128), scale_fmt="ue8m0"), []
    for name in ("gate_up_proj", "down_proj"):
        data, scale, exact = in_groups_of_32(torch.randn(getattr(module, name).shape) / 8, "e2m1")
        setattr(module, name, torch.nn.Parameter(data.view(torch.int8), requires_grad=False))
        setattr(module, f"{name}_scale_inv", torch.nn.Parameter(scale, requires_grad=False))
        values.append(exact[0])
    x, weights, ids = torch.randn(5, 128, dtype=torch.bfloat16), torch.ones(5, 1), torch.zeros(5, 1).long()
    wanted = module._apply_gate(x.float() @ values[0].T) @ values[1].T
    run = torch.compile(ALL_FP8_EXPERTS_FUNCTIONS["narrowgauge"], fullgraph=True, backend="eager")
    assert relative_error(run(*(each.to(device) for each in (module, x, ids, weights))), wanted) < 0.08


def test_experts_implementation_does_not_quantise_by_stealth():
    model = tiny_model("qwen3_moe")
    model.set_experts_implementation("grouped_mm")
    wanted = logits(model)
    model.set_experts_implementation("narrowgauge")
    assert torch.equal(logits(model), wanted)
