"""Formats with a scale for each 32 weights, and the experts that come in them, as their publishers store them."""

import pytest
import torch

import narrowgauge as ng
from narrowgauge import checkpoint
from narrowgauge.checkpoint import CheckpointError
from support.checkpoints import (
    EXPERTS,
    FP8_BLOCK,
    MXFP8,
    Files,
    assert_holds,
    compressed_tensors,
    in_groups_of_32,
    relative_error,
    weight_only,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*quantises weights only")

ROUNDING = 0.08
E8M0 = torch.float8_e8m0fnu
PACKED, DEEPSEEK = ("weight_packed", "weight_scale"), ("weight", "scale")
MXFP4 = weight_only("float", "mxfp4-pack-quantized")
BLOCKS_OF_32 = FP8_BLOCK | {"weight_block_size": [32, 32], "scale_fmt": "ue8m0"}
FORMATS = {
    "int4": (
        weight_only("int", "pack-quantized"),
        {"format": "int4", "leaves": PACKED, "dtypes": (None, torch.bfloat16)},
    ),
    "mxfp4": (MXFP4, {"format": "e2m1", "leaves": PACKED}),
    "mxfp8": (MXFP8, {"format": "e4m3", "leaves": ("weight", "weight_scale_inv")}),
    "modelopt": ({"quant_algo": "MXFP8"}, {"format": "e4m3", "leaves": ("weight", "weight_scale")}),
    "compressed-tensors mxfp8": (
        compressed_tensors({"type": "float", "num_bits": 8, "group_size": 32}),
        {"format": "e4m3", "leaves": ("weight", "weight_scale")},
    ),
    "32 x 32": (BLOCKS_OF_32, {"format": "e4m3", "leaves": DEEPSEEK, "dtypes": (None, E8M0), "rows": 32}),
}
FP4_EXPERTS = FP8_BLOCK | {"expert_dtype": "fp4"}
EXPERT_FORMATS = FORMATS | {
    "deepseek": (FP4_EXPERTS, {"format": "e2m1", "leaves": DEEPSEEK, "dtypes": (torch.int8, E8M0)})
}


def assert_layer(source, device, float64_expert, world=2):
    """Whole, and as the sum of two experts' ranks, each cut `world` ways."""
    x, weights = torch.randn(8, 128, dtype=torch.bfloat16), torch.rand(8, 2)
    wanted = sum(float64_expert(e, x.double(), weights[:, e, None]) for e in range(2))
    x, weights, ids = x.to(device), weights.to(device), torch.tensor([[0, 1]] * 8, device=device)
    assert relative_error(ng.moe(x, source.experts(EXPERTS, device=device), weights, ids), wanted) < ROUNDING
    total = 0
    for rank in range(world):
        for first in range(2):
            part = source.experts(
                EXPERTS, device=device, tensor_parallel=(rank, world), expert_parallel=(first, 2)
            )
            total += ng.moe(x, part, weights, ids - first).float()
    assert relative_error(total, wanted) < ROUNDING


def gated(files, function, roles=("gate_proj", "up_proj", "down_proj")):
    gate, up, down = files.expert_values(roles)
    return lambda e, x, weight: function(x @ gate[e].T, x @ up[e].T) @ down[e].T * weight


def swiglu(gate, up):
    return torch.nn.functional.silu(gate) * up


def swiglu_oai(gate, up, limit):
    gate = gate.clamp(max=limit)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-limit, limit) + 1)


@pytest.mark.parametrize("name", FORMATS)
def test_linears_whole_fused_and_sliced(device, tmp_path, name):
    settings, options = FORMATS[name]
    files = (
        Files(settings)
        .add_groups_of_32("a", (96, 192), **options)
        .add_groups_of_32("b", (32, 192), **options)
    )
    source, (a, b) = checkpoint.open(files.write(tmp_path)), files.values.values()
    layer, x = source.linear("a", "b", device=device), torch.randn(5, 192, dtype=torch.bfloat16)
    assert_holds(layer.w, torch.cat([a, b]))
    assert relative_error(layer(x.to(device)), x.double() @ torch.cat([a, b]).T) < ROUNDING
    stored = sum(tensor.nbytes for tensor in files.tensors.values())
    assert (
        layer.w.data.nbytes + layer.w.scale.nbytes == sum(found.nbytes for found in source.layers()) == stored
    )
    assert_holds(source.linear("a", "b", tensor_parallel=(1, 2)).w, torch.cat([a[48:], b[16:]]))
    assert_holds(source.linear("a", tensor_parallel=(1, 2), split="inputs").w, a[:, 96:])


@pytest.mark.parametrize("name", EXPERT_FORMATS)
def test_experts(device, tmp_path, name):
    settings, options = EXPERT_FORMATS[name]
    files = Files(settings).add_experts("add_groups_of_32", count=2, hidden=128, width=96, **options)
    source, (gate, up, down) = checkpoint.open(files.write(tmp_path)), files.expert_values()
    assert_holds(source.experts(EXPERTS).gate_up, torch.cat([gate, up], dim=1))
    assert_holds(source.experts(EXPERTS).down, down)
    assert_layer(source, device, gated(files, swiglu))


def test_scales_of_two_dtypes_are_not_rounded_to_either(tmp_path):
    settings, options = FORMATS["int4"]
    files = Files(settings).add_experts("add_groups_of_32", count=2, hidden=32, width=32, **options)
    name, factor = f"{EXPERTS}.1.down_proj", 1 + 2**-10
    files.tensors[f"{name}.weight_scale"] = files.tensors[f"{name}.weight_scale"].half() * factor
    files.values[name] *= factor
    assert_holds(checkpoint.open(files.write(tmp_path)).experts(EXPERTS).down, files.expert_values()[2])


def test_kimi_k3(device, tmp_path):
    text = {"model_type": "kimi_linear", "hidden_act": "situ", "quantization_config": MXFP4}
    text |= {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
    files, roles = Files(None, {"model_type": "kimi_k3", "text_config": text}), ("w1", "w3", "w2")
    files.add_experts("add_groups_of_32", count=2, hidden=128, roles=roles, **FORMATS["mxfp4"][1])
    for name in files.values:  # large enough to meet both caps
        files.tensors[f"{name}.weight_scale"] += 5
        files.values[name] *= 32

    def situ(gate, up):
        return 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()

    assert_layer(checkpoint.open(files.write(tmp_path)), device, gated(files, situ, roles))


def test_minimax_m3(device, tmp_path):
    config = {
        "model_type": "minimax_m3",
        "hidden_act": "swigluoai",
        "swiglu_alpha": 1.702,
        "swiglu_limit": 1.5,
    }
    files = Files(MXFP8, config).add_experts("add_groups_of_32", count=2, hidden=128, **FORMATS["mxfp8"][1])
    expert = gated(files, lambda gate, up: swiglu_oai(gate, up, 1.5))
    assert_layer(checkpoint.open(files.write(tmp_path)), device, expert)


def gpt_oss():
    files = Files(
        {"quant_method": "mxfp4"}, {"model_type": "gpt_oss", "hidden_act": "silu", "swiglu_limit": 1.5}
    )
    for stack, shape in (("gate_up_proj", (2, 192, 128)), ("down_proj", (2, 128, 96))):
        data, scale, values = in_groups_of_32(torch.randn(shape) / 16, "e2m1")
        name, bias = f"{EXPERTS}.{stack}", torch.randn(shape[:2]).bfloat16()
        files.tensors |= {
            f"{name}_blocks": data.unflatten(-1, (-1, 16)),
            f"{name}_scales": scale,
            f"{name}_bias": bias,
        }
        files.values[stack] = values.double(), bias.double()
    return files


def test_gpt_oss(device, tmp_path):
    files = gpt_oss()
    source, ((first, first_bias), (down, down_bias)) = (
        checkpoint.open(files.write(tmp_path)),
        files.values.values(),
    )

    def expert(e, x, weight):
        both = x @ first[e].T + first_bias[e]
        return (swiglu_oai(both[:, ::2], both[:, 1::2], 1.5) @ down[e].T + down_bias[e]) * weight

    assert_layer(source, device, expert, world=3)
    with pytest.raises(CheckpointError, match="down_proj_blocks is quantised"):
        source.tensor(f"{EXPERTS}.down_proj_blocks")


@pytest.mark.parametrize(
    ("leaf", "value", "cause"),
    [
        ("down_proj_scales", torch.full((2, 128, 3), 255, dtype=torch.uint8), "holds NaN"),
        ("down_proj_scales", torch.full((2, 128, 3), 0.3), "no power of two"),
        ("down_proj_scales", torch.ones(2, 128, 6, dtype=torch.uint8), r"need \[2, 128, 3\]"),
        ("down_proj_blocks", torch.ones(2, 128, 6, 8, dtype=torch.uint8), "three axes"),
        ("down_proj_bias", torch.ones(128), "2 x 128 floats"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faulty_stack(tmp_path, leaf, value, cause):
    files = gpt_oss()
    files.tensors[f"{EXPERTS}.{leaf}"] = value
    with pytest.raises(CheckpointError, match=f"{leaf} .*{cause}"):
        checkpoint.open(files.write(tmp_path)).experts(EXPERTS)


def test_order_of_rows_is_not_guessed(tmp_path):
    files = gpt_oss()
    files.config["model_type"] = "homemade"
    with pytest.raises(CheckpointError, match="gate_up_proj_blocks .* order is unknown"):
        checkpoint.open(files.write(tmp_path)).experts(EXPERTS)


def test_biases_of_each_expert_beside_padded_blocks(device, tmp_path):
    files = Files(FP8_BLOCK).add_experts("add_fp8", count=2, hidden=128, width=96)
    biases = {name: torch.randn(len(values)) for name, values in files.values.items()}
    files.tensors |= {f"{name}.bias": bias for name, bias in biases.items()}

    def expert(e, x, weight):
        def run(role, x):
            return x @ files.values[f"{EXPERTS}.{e}.{role}"].T + biases[f"{EXPERTS}.{e}.{role}"]

        return run("down_proj", swiglu(run("gate_proj", x), run("up_proj", x))) * weight

    assert_layer(checkpoint.open(files.write(tmp_path)), device, expert)


def test_llama4_weighs_the_token(device, tmp_path):
    files = Files(FP8_BLOCK, {"model_type": "llama4_text"}).add_experts("add_fp8", count=2, hidden=128)
    plain = gated(files, swiglu)
    assert_layer(checkpoint.open(files.write(tmp_path)), device, lambda e, x, weight: plain(e, x * weight, 1))


def test_nemotron_has_no_gate(device, tmp_path):
    files = Files(FP8_BLOCK, {"model_type": "nemotron_h", "mlp_hidden_act": "relu2"})
    files.add_experts("add_fp8", count=2, hidden=128, width=192)
    with pytest.raises(CheckpointError, match="0.gate_proj.weight cannot be applied"):
        checkpoint.open(files.write(tmp_path)).experts(EXPERTS)
    files.tensors = {name: tensor for name, tensor in files.tensors.items() if "gate_proj" not in name}
    expert = gated(files, lambda gate, up: up.relu().square())
    assert_layer(checkpoint.open(files.write(tmp_path)), device, expert)
