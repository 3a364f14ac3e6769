"""Every format gives exactly the values that are stored, whole, fused and sliced."""

import json

import pytest
import torch
from safetensors.torch import save_file

import narrowgauge as ng
from narrowgauge import checkpoint
from support.checkpoints import (
    EXPERTS,
    FP8_BLOCK,
    FP8_DYNAMIC,
    FP8_STATIC,
    W4AFP8,
    Files,
    assert_holds,
    compressed_tensors,
    relative_error,
)

# Rounding the inputs to FP8 costs a product about 3%, and an expert about 5%. A misread costs about 100%.
ROUNDING = 0.08
SCALAR = {"block": ng.PER_TENSOR, "scale_name": "weight_scale"}
BY_ROW = {"block": ng.PER_ROW, "scale_name": "weight_scale"}
FORMATS = {
    "fp8 block": (FP8_BLOCK, "add_fp8", {}),
    "fp8 static": (FP8_STATIC, "add_fp8", SCALAR | {"input_scale": 0.25}),
    "fp8 dynamic": (FP8_DYNAMIC, "add_fp8", SCALAR),
    "modelopt": ({"quant_algo": "FP8"}, "add_fp8", SCALAR | {"input_scale": 0.25}),
    "modelopt channel": ({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "add_fp8", BY_ROW),
    "pack-quantized": (compressed_tensors(), "add_int4", {"words": True}),
}
EXPERT_FORMATS = FORMATS | {"w4afp8": (W4AFP8, "add_int4", {})}


def dense_files(name, **shapes):
    settings, add, options = FORMATS[name]
    files = Files(settings)
    for module, shape in shapes.items():
        getattr(files, add)(module, shape, **options)
    return files


def expert_files(name, **sizes):
    settings, add, options = EXPERT_FORMATS[name]
    return Files(settings).add_experts(add, **sizes, **options)


def routed(device, count=4):
    x = torch.randn(8, 256, dtype=torch.bfloat16, device=device)
    return x, torch.rand(8, 2, device=device), torch.randint(count, (8, 2), device=device)


def float64_moe(files, x, weights, ids):
    gate, up, down = (stack[ids.cpu()] for stack in files.expert_values())
    tokens = x.double().cpu()[:, None, :, None]
    hidden = torch.nn.functional.silu(gate @ tokens) * (up @ tokens)
    return ((down @ hidden)[..., 0] * weights.cpu()[..., None]).sum(dim=1)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("rows", [(256, 128, 64), (192, 64, 128)], ids=["whole blocks", "ragged"])
def test_fused_parts_keep_their_own_scales(device, tmp_path, name, rows):
    files = dense_files(name, **{module: (n, 256) for module, n in zip("qkv", rows, strict=True)})
    files.tensors |= {"q.bias": torch.randn(rows[0]).bfloat16(), "v.bias": torch.randn(rows[2]).bfloat16()}
    layer = checkpoint.open(files.write(tmp_path, shards=3)).linear("q", "k", "v", device=device)

    values = torch.cat(list(files.values.values()))
    bias = torch.cat([files.tensors["q.bias"], torch.zeros(rows[1]), files.tensors["v.bias"]])
    assert_holds(layer.w, values)
    assert torch.equal(layer.bias.cpu(), bias)
    x = torch.randn(5, 256, dtype=torch.bfloat16)
    assert relative_error(layer(x.to(device)), x.double() @ values.T + bias) < ROUNDING


def test_fusing_whole_blocks_keeps_the_fast_layout(tmp_path):
    source = checkpoint.open(dense_files("fp8 block", a=(128, 144), b=(64, 144)).write(tmp_path))
    assert source.linear(["a", "b"]).w.block == ng.PER_BLOCK


def test_shared_input_takes_the_largest_static_scale(tmp_path):
    files = Files(FP8_STATIC)
    for module, scale in (("q", 0.25), ("k", 0.75), ("v", 0.5)):
        files.add_fp8(module, (32, 64), input_scale=scale, **SCALAR)
    source = checkpoint.open(files.write(tmp_path))
    assert source.linear("q", "k", "v").input_scale.item() == 0.75
    assert source.linear("q").input_scale.item() == 0.25


@pytest.mark.parametrize("name", FORMATS)
def test_tensor_parallel_slices_of_a_linear(tmp_path, name):
    files = dense_files(name, gate=(384, 256), up=(256, 256))
    files.tensors["gate.bias"] = bias = torch.randn(384)
    source = checkpoint.open(files.write(tmp_path))
    for rank in range(2):
        layer = source.linear("gate", "up", tensor_parallel=(rank, 2))
        assert_holds(layer.w, torch.cat([values.chunk(2)[rank] for values in files.values.values()]))
        assert torch.equal(layer.bias[:192], bias.chunk(2)[rank])
        layer = source.linear("gate", tensor_parallel=(rank, 2), split="inputs")
        assert_holds(layer.w, files.values["gate"].chunk(2, dim=1)[rank])
        assert torch.equal(layer.bias, bias) if rank == 0 else layer.bias is None


@pytest.mark.parametrize("name", EXPERT_FORMATS)
def test_experts_whole_and_in_parallel(device, tmp_path, name):
    files = expert_files(name, width=256)
    source = checkpoint.open(files.write(tmp_path, shards=2))
    gate, up, down = files.expert_values()
    whole = source.experts(EXPERTS, device=device)
    assert_holds(whole.gate_up, torch.cat([gate, up], dim=1))
    assert_holds(whole.down, down)

    x, weights, ids = routed(device)
    total = 0
    for tp, ep in ((0, 0), (0, 1), (1, 0), (1, 1)):
        part = source.experts(EXPERTS, device=device, tensor_parallel=(tp, 2), expert_parallel=(ep, 2))
        assert part.down.shape == (2, 256, 128)
        total += ng.moe(x, part, weights, ids - 2 * ep).float()
    assert relative_error(total, float64_moe(files, x, weights, ids)) < ROUNDING


@pytest.mark.parametrize("world", [1, 2])
def test_experts_whose_width_cuts_a_block(device, tmp_path, world):
    files = expert_files("fp8 block", width=192)
    source = checkpoint.open(files.write(tmp_path))
    x, weights, ids = routed(device)
    parts = (source.experts(EXPERTS, device=device, tensor_parallel=(rank, world)) for rank in range(world))
    total = sum(ng.moe(x, part, weights, ids).float() for part in parts)
    assert relative_error(total, float64_moe(files, x, weights, ids)) < ROUNDING


def test_mixtral_names(tmp_path):
    roles = ("w1", "w3", "w2")
    files = Files(FP8_BLOCK).add_experts("add_fp8", roles=roles)
    experts = checkpoint.open(files.write(tmp_path)).experts(EXPERTS)
    gate, up, down = files.expert_values(roles)
    assert_holds(experts.gate_up, torch.cat([gate, up], dim=1))
    assert_holds(experts.down, down)


@pytest.mark.parametrize("name", ["fp8 block", "fp8 static"])
def test_stacked_experts(tmp_path, name):
    files = expert_files(name)
    scale = "weight_scale_inv" if name == "fp8 block" else "weight_scale"

    def stack(leaf, *roles):
        return torch.stack(
            [torch.cat([files.tensors[f"{EXPERTS}.{e}.{r}.{leaf}"] for r in roles]) for e in range(4)]
        )

    stacked = Files(files.quantization)
    for target, roles in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
        stacked.tensors[f"{EXPERTS}.{target}"] = stack("weight", *roles)
        stacked.tensors[f"{EXPERTS}.{target}_scale_inv"] = stack(scale, *roles)
        if name == "fp8 static":
            stacked.tensors[f"{EXPERTS}.{target}_activation_scale"] = torch.tensor([1.0, 4, 2, 3])
    experts = checkpoint.open(stacked.write(tmp_path)).experts(EXPERTS, expert_parallel=(1, 2))
    gate, up, down = (values[2:] for values in files.expert_values())
    assert_holds(experts.gate_up, torch.cat([gate, up], dim=1))
    assert_holds(experts.down, down)
    for scale in experts.input_scales:
        assert scale.tolist() == [2, 3] if name == "fp8 static" else scale is None


def test_w4afp8_as_published(tmp_path):
    files = (
        Files(None).add_experts("add_int4").add_fp8("model.layers.0.mlp.shared_experts.up_proj", (128, 256))
    )
    files.write(tmp_path, shards=2)
    (tmp_path / "hf_quant_config.json").write_text(
        json.dumps({"quantization": {"quant_algo": "MIXED_PRECISION"}})
    )
    bases = {"w1": 1.0, "w3": 2.0, "w2": 10.0}
    scales = {f"{EXPERTS}.{e}.{w}.input_scale": torch.tensor([bases[w] + e]) for w in bases for e in range(4)}
    save_file(scales, tmp_path / "act_scales.safetensors")

    source = checkpoint.open(tmp_path)
    assert source.format == "w4afp8"
    assert [layer.kind for layer in source.layers()] == ["experts", "linear"]
    experts = source.experts(EXPERTS, expert_parallel=(0, 2))
    assert [scale.tolist() for scale in experts.input_scales] == [[2, 3], [10, 11]]
    assert_holds(experts.down, files.expert_values()[2][:2])
    assert source.linear("model.layers.0.mlp.shared_experts.up_proj").w.block == ng.PER_BLOCK


def test_w4afp8_may_keep_a_layer_of_experts_in_fp8(tmp_path):
    files = Files(W4AFP8).add_experts("add_fp8", count=1)
    assert_holds(checkpoint.open(files.write(tmp_path)).experts(EXPERTS).down, files.expert_values()[2])


def test_modelopt_blocks(tmp_path):
    files = Files(None).add_fp8("a", (256, 384), scale_name="weight_scale")
    files.tensors["a.weight_scale"] = files.tensors["a.weight_scale"].view(2, 1, 3, 1)
    files.write(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8_PB_WO"}}))
    assert_holds(checkpoint.open(tmp_path).linear("a").w, files.values["a"])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_scales_stored_as_exponents(tmp_path, dtype):
    files = Files(FP8_BLOCK | {"scale_fmt": "ue8m0"}).add_fp8("a", (128, 256))
    files.tensors["a.weight_scale_inv"] = torch.tensor([[120, 128]], dtype=torch.uint8).view(dtype)
    assert checkpoint.open(files.write(tmp_path)).linear("a").w.scale.tolist() == [[2**-7, 2]]


def test_each_layer_gets_its_own_group(tmp_path):
    settings = compressed_tensors()
    fp8 = compressed_tensors({"type": "float", "num_bits": 8, "strategy": "channel"})["config_groups"][
        "group_0"
    ]
    settings["config_groups"]["attention"] = fp8 | {"targets": ["re:.*attn", "named"]}
    files = Files(settings).add_int4("x.mlp", (16, 128), words=True)
    files.add_fp8("x.attn.q", (16, 128), **BY_ROW).add_fp8("named", (16, 128), **BY_ROW)
    source = checkpoint.open(files.write(tmp_path))
    for module, values in files.values.items():
        assert_holds(source.linear(module).w, values)


def test_weight_only_checkpoint_says_that_its_inputs_are_rounded(tmp_path):
    settings = compressed_tensors()
    settings["config_groups"]["group_0"]["input_activations"] = None
    source = checkpoint.open(Files(settings).add_int4("a", (16, 128), words=True).write(tmp_path))
    assert "16-bit inputs" in source.layers()[0].description
    with pytest.warns(UserWarning, match="rounds their inputs to FP8"):
        source.linear("a")


def test_activation_comes_from_the_config(tmp_path):
    files = expert_files("fp8 block", count=1)
    files.config = {"text_config": {"hidden_act": "gelu_pytorch_tanh", "swiglu_limit": 10.0}}
    experts = checkpoint.open(files.write(tmp_path)).experts(EXPERTS)
    assert (experts.activation, experts.limit) == ("gelu_tanh", 10)


def test_layers_are_described_with_the_memory_that_they_take(tmp_path):
    files = (
        expert_files("w4afp8").add_fp8("model.layers.10.q", (192, 256)).add_fp8("model.layers.9.q", (16, 16))
    )
    files.tensors["norm.weight"] = torch.ones(256, dtype=torch.bfloat16)
    layers = checkpoint.open(files.write(tmp_path)).layers()
    assert [(layer.name, layer.kind, layer.nbytes) for layer in layers] == [
        (EXPERTS, "experts", 4 * 3 * (128 * 256 // 2 + 256 * 4)),
        ("model.layers.9.q", "linear", 16 * 16 + 4),
        ("model.layers.10.q", "linear", 192 * 256 + 4 * 4),
        ("norm", "unquantised", 512),
    ]


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        (FP8_BLOCK | {"fmt": "float8_e4m3fn"}, "weight_scale_inv"),
        (FP8_BLOCK | {"quant_method": "FP8", "weight_block_size": [128.0, 128.0]}, "qscale_weight"),
        ({"quant_algo": "fp8_pb_wo"}, "weight_scale"),
        (FP8_BLOCK | {"scale_fmt": "ue8m0"}, "scale"),
    ],
)
def test_other_spellings(tmp_path, settings, scale):
    files = Files(settings).add_fp8("a", (256, 384), scale_name=scale)
    files.tensors |= {"norm.weight": torch.ones(4), "norm.scale": torch.ones(1)}
    source = checkpoint.open(files.write(tmp_path))
    assert_holds(source.linear("a").w, files.values["a"])
    assert [layer.kind for layer in source.layers()] == ["linear", "unquantised"]


def test_modelopt_with_a_kind_of_fp8_for_each_layer(tmp_path):
    kinds = {"a": "FP8", "b": "fp8_per_channel_per_token", EXPERTS: "FP8_PB_WO"}
    layers = {name: {"quant_algo": kind} for name, kind in kinds.items()}
    files = Files({"quant_algo": "MIXED_PRECISION", "quantized_layers": layers})
    files.add_fp8("a", (16, 16), input_scale=0.5, **SCALAR).add_fp8("b", (16, 16), **BY_ROW)
    source = checkpoint.open(files.add_experts("add_fp8").add_fp8("c", (16, 16)).write(tmp_path))
    assert_holds(source.experts(EXPERTS).down, files.expert_values()[2])
    for name, input_scale in (("a", 0.5), ("b", None)):
        assert_holds(source.linear(name).w, files.values[name])
        assert source.linear(name).input_scale == input_scale
    with pytest.raises(checkpoint.CheckpointError, match="c.weight .* quantized_layers does not list it"):
        source.linear("c")


@pytest.mark.parametrize(
    "targets", [("re:x.*", "re:.*q$"), ("re:.*q$", "re:x.*"), ("Linear", "re:x"), ("re:.*", "x.q")]
)
def test_overlapping_targets_are_matched_as_compressed_tensors_does(tmp_path, targets):
    match = pytest.importorskip("compressed_tensors.utils.match")
    winner = match.match_targets("x.q", torch.nn.Linear(1, 1), targets)[0]
    group = compressed_tensors({"type": "float", "num_bits": 8, "strategy": "channel"})["config_groups"][
        "group_0"
    ]
    static = {"input_activations": group["input_activations"] | {"dynamic": False}}
    groups = {t: group | {"targets": [t]} | (static if t == winner else {}) for t in targets}
    files = Files(compressed_tensors(config_groups=groups)).add_fp8(
        "x.q", (16, 16), input_scale=0.5, **BY_ROW
    )
    assert checkpoint.open(files.write(tmp_path)).linear("x.q").input_scale == 0.5


STEP, GRANITE = "model.layers.0.moe", "model.layers.0.block_sparse_moe"
GATE_UP, DOWN = ("gate_proj", "up_proj"), ("down_proj",)
STACKED = {
    "transposed": (EXPERTS, {f"{EXPERTS}.gate_up_proj": GATE_UP, f"{EXPERTS}.down_proj": DOWN}),
    "step": (f"{STEP}.experts", {f"{STEP}.{role}.weight": (role,) for role in GATE_UP + DOWN}),
    "granite": (
        f"{GRANITE}.experts",
        {f"{GRANITE}.input_linear.weight": GATE_UP, f"{GRANITE}.output_linear.weight": DOWN},
    ),
}


@pytest.mark.parametrize("width", [128, 256], ids=["H = 2I", "H = I"])
@pytest.mark.parametrize("name", ["fp8 block", "modelopt channel"])
@pytest.mark.parametrize("layout", STACKED)
def test_other_stacks(tmp_path, layout, name, width):
    files, (module, stacks) = expert_files(name, count=2, width=width), STACKED[layout]
    stacked, scale = Files(files.quantization), "_scale_inv" if name == "fp8 block" else "_scale"
    for target, roles in stacks.items():
        for suffix in ("", scale):
            each = [
                [files.tensors[f"{EXPERTS}.{e}.{role}.weight{suffix}"] for role in roles] for e in range(2)
            ]
            stack = torch.stack([torch.cat(parts) for parts in each])
            stacked.tensors[target + suffix] = stack.mT.contiguous() if layout == "transposed" else stack
    source, (gate, up, down) = checkpoint.open(stacked.write(tmp_path)), files.expert_values()
    assert [(layer.name, layer.kind) for layer in source.layers()] == [(module, "experts")]
    assert_holds(source.experts(module).gate_up, torch.cat([gate, up], dim=1))
    assert_holds(source.experts(module).down, down)
    if width == 256:
        assert_holds(source.experts(module, tensor_parallel=(1, 2)).down, down[..., 128:])


def test_transposed_stacks_with_one_scale_for_all_experts(tmp_path):
    files = Files({"quant_algo": "FP8"})
    for name, shape in (("gate_up_proj", (2, 48, 32)), ("down_proj", (2, 16, 48))):
        files.tensors[f"{EXPERTS}.{name}"] = torch.randn(shape).to(torch.float8_e4m3fn)
        files.tensors[f"{EXPERTS}.{name}_weight_scale"] = torch.tensor(0.5)
        files.tensors[f"{EXPERTS}.{name}_input_scale"] = torch.tensor(2.0)
    experts = checkpoint.open(files.write(tmp_path)).experts(EXPERTS)
    assert_holds(experts.down, files.tensors[f"{EXPERTS}.down_proj"].double().mT / 2)
    assert experts.input_scales == (2, 2)


def test_unquantised_tensors_are_read_as_they_are_stored(device, tmp_path):
    files = Files(FP8_BLOCK).add_fp8("a", (16, 16))
    plain = {
        "gate.weight": torch.randn(4, 16).bfloat16(),
        "gate.tid2eid": torch.arange(6),
        "a.bias": torch.randn(16),
    }
    files.tensors |= plain
    source = checkpoint.open(files.write(tmp_path, shards=2))
    for name, wanted in plain.items():
        torch.testing.assert_close(source.tensor(name, device=device), wanted.to(device), rtol=0, atol=0)
    with pytest.raises(checkpoint.CheckpointError, match="a.weight is quantised; read it with `linear`"):
        source.tensor("a.weight")
    with pytest.raises(
        checkpoint.CheckpointError, match=r"gate is missing; gate has \['tid2eid', 'weight'\]"
    ):
        source.tensor("gate")
