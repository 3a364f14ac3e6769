"""NVFP4, AWQ, GPTQ, int8 and int4 with zero points, and which inputs each checkpoint runs on."""

import json
import warnings

import pytest
import torch

import narrowgauge as ng
from narrowgauge import checkpoint
from narrowgauge.checkpoint import CheckpointError
from narrowgauge.checkpoint._scheme import UnsupportedError
from support.checkpoints import (
    ASYMMETRIC,
    AWQ,
    COMPRESSED_NVFP4,
    E4M3,
    EXPERTS,
    FP8_STATIC,
    GPTQ,
    GPTQ_INT8,
    MODELOPT_NVFP4,
    Files,
    as_nvfp4,
    assert_holds,
    compressed_tensors,
    relative_error,
    w8a16,
    weight_only,
)
from support.exact import assert_rows_within

SIXTEEN_BITS = 1e-2  # FP8 inputs would cost 3% or more
FORMATS = {
    "modelopt": (MODELOPT_NVFP4, "add_nvfp4", {}),
    "compressed nvfp4": (COMPRESSED_NVFP4, "add_nvfp4", {"writer": "compressed-tensors"}),
    "asymmetric": (ASYMMETRIC, "add_unsigned_int4", {"writer": "compressed-tensors"}),
    "awq": (AWQ, "add_unsigned_int4", {"writer": "awq"}),
    "awq symmetric": (AWQ | {"zero_point": False}, "add_unsigned_int4", {"writer": "awq", "symmetric": True}),
    "gptq": (GPTQ, "add_unsigned_int4", {"writer": "gptq"}),
    "gptq v2": (GPTQ | {"checkpoint_format": "gptq_v2"}, "add_unsigned_int4", {"writer": "gptq_v2"}),
    "gptq symmetric": (GPTQ | {"sym": True}, "add_unsigned_int4", {"writer": "gptq", "symmetric": True}),
    "int8": (w8a16(), "add_int8", {}),
    "int8 bytes": (w8a16("int-quantized"), "add_int8", {"writer": "int-quantized"}),
    "int8 gptq": (GPTQ_INT8 | {"group_size": -1}, "add_int8", {"writer": "gptq"}),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def dense_files(name, **shapes):
    settings, add, options = FORMATS[name]
    files = Files(settings)
    for module, shape in (shapes or {"a": (16, 128)}).items():
        getattr(files, add)(module, shape, **options)
    return files


@pytest.mark.parametrize("name", FORMATS)
def test_linears_whole_fused_and_sliced(device, tmp_path, name):
    files = dense_files(name, a=(48, 256), b=(16, 256))
    source, (a, b) = checkpoint.open(files.write(tmp_path, shards=2)), files.values.values()
    x = torch.randn(5, 256, dtype=torch.bfloat16)
    for names, options, values, columns in [
        ("a", {}, a, x),
        ("ab", {}, torch.cat([a, b]), x),
        ("ab", {"tensor_parallel": (3, 4)}, torch.cat([a[36:], b[12:]]), x),
        ("ab", {"tensor_parallel": (1, 2), "split": "inputs"}, torch.cat([a, b])[:, 128:], x[:, 128:]),
    ]:
        layer = source.linear(*names, device=device, **options)
        assert_holds(layer.w, values)
        assert_rows_within(layer(columns.to(device)).cpu(), columns.double() @ values.T, SIXTEEN_BITS)
    weight = source.linear("a").w
    held = sum(part.nbytes for part in (weight.data, weight.scale, weight.zero) if part is not None)
    assert source.layers()[0].nbytes == held


@pytest.mark.parametrize("name", FORMATS)
def test_experts_whole_and_in_parallel(device, tmp_path, name):
    settings, add, options = FORMATS[name]
    files = Files(settings).add_experts(add, count=2, hidden=128, width=192, **options)
    source, (gate, up, down) = checkpoint.open(files.write(tmp_path)), files.expert_values()
    whole = source.experts(EXPERTS, device=device)
    assert_holds(whole.gate_up, torch.cat([gate, up], dim=1))
    assert_holds(whole.down, down)

    x, weights = torch.randn(8, 128, dtype=torch.bfloat16), torch.rand(8, 2)
    hidden = torch.nn.functional.silu(x.double() @ gate.mT) * (x.double() @ up.mT)
    wanted = (hidden @ down.mT * weights.T[..., None]).sum(dim=0)
    x, weights, ids = x.to(device), weights.to(device), torch.tensor([[0, 1]] * 8, device=device)
    total = 0
    for rank in range(8):  # slices of 48 cut the groups
        part = source.experts(
            EXPERTS, device=device, tensor_parallel=(rank // 2, 4), expert_parallel=(rank % 2, 2)
        )
        total += ng.moe(x, part, weights, ids - rank % 2).float()
    for found in (ng.moe(x, whole, weights, ids), total):
        assert_rows_within(found.cpu(), wanted, SIXTEEN_BITS)


def test_known_words(tmp_path):
    """Eight outputs hold 0 to 7 in every column, with zero points of 1 to 8 and a scale of 2."""
    scales, wanted = torch.full((1, 8), 2.0), torch.full((8, 64), -2.0).double()
    awq = {"qweight": torch.full((64, 1), 0x75316420), "qzeros": torch.tensor([[0x86427531]])}
    gptq = {"qweight": 0x11111111 * torch.arange(8).repeat(8, 1), "qzeros": torch.tensor([[0x76543210]])}
    for settings, words in ((AWQ, awq), (GPTQ, gptq)):
        tensors = {f"a.{leaf}": tensor.int() for leaf, tensor in words.items()} | {"a.scales": scales}
        assert_holds(checkpoint.open(Files(settings, {}, tensors).write(tmp_path)).linear("a").w, wanted)


@pytest.mark.parametrize(("stated", "group"), [(32, 32), (256, 256), (-1, 512)])
def test_other_groups(tmp_path, stated, group):
    settings = GPTQ | {"dynamic": {"-:b": True, "+:a": {"group_size": stated}, ".*": {"bits": 3}}}
    files = Files(settings).add_unsigned_int4("a", (16, 512), writer="gptq", group=group)
    source = checkpoint.open(files.add_unsigned_int4("c", (16, 64), writer="gptq").write(tmp_path))
    assert_holds(source.linear("a").w, files.values["a"])
    with pytest.raises(CheckpointError, match="c.qweight .* int3 weights"):
        source.linear("c")


@pytest.mark.parametrize("group", [128, 256])
@pytest.mark.parametrize("writer", ["pack-quantized", "int-quantized", "gptq", "gptq_v2"])
def test_int8_in_groups(tmp_path, writer, group):
    settings = w8a16(writer, strategy="group", group_size=group)
    if writer.startswith("gptq"):
        settings = GPTQ_INT8 | {"group_size": group, "checkpoint_format": writer}
    files = Files(settings).add_experts(
        "add_int8", count=1, hidden=512, width=256, writer=writer, group=group
    )
    source, (gate, up, down) = checkpoint.open(files.write(tmp_path)), files.expert_values()
    assert source.layers()[0].description.endswith("int8 in groups of 128, 16-bit inputs")
    experts = source.experts(EXPERTS, tensor_parallel=(1, 2))
    assert_holds(experts.gate_up, torch.cat([gate[:, 128:], up[:, 128:]], dim=1))
    assert_holds(experts.down, down[..., 128:])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (w8a16(symmetric=False), "asymmetric int8 weights"),
        (GPTQ_INT8 | {"sym": False}, "asymmetric int8 weights"),
        (w8a16(strategy="group", group_size=64), "int8 weights with a scale per group of 64"),
        (w8a16(strategy="tensor"), "int8 weights with a scale per tensor"),
        (compressed_tensors({"num_bits": 8}), "int8 weights and float8 activations"),
        (compressed_tensors({"num_bits": 8}, {"type": "int"}), "int8 weights and int8 activations"),
        (AWQ | {"bits": 8}, "int8 weights; narrowgauge runs AWQ's int4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_int8_that_is_not_run(tmp_path, settings, cause):
    with pytest.raises(CheckpointError, match=cause):
        checkpoint.open(Files(settings).add_int8("a", (16, 128)).write(tmp_path)).linear("a")


def test_nvfp4_stacks_with_a_global_scale_for_each_expert(tmp_path):
    files, block = Files(MODELOPT_NVFP4), "model.layers.0.moe"
    for role, shape in (("gate_proj", (2, 32, 64)), ("up_proj", (2, 32, 64)), ("down_proj", (2, 64, 32))):
        leaves, values = as_nvfp4(torch.randn(shape))
        factors = torch.randint(1, 9, (2,)).float()
        leaves["weight_scale_2"] = leaves["weight_scale_2"] * factors
        files.tensors |= {f"{block}.{role}.{leaf}": tensor for leaf, tensor in leaves.items()}
        files.values[role] = values * factors[:, None, None]
    experts = checkpoint.open(files.write(tmp_path)).experts(f"{block}.experts", expert_parallel=(1, 2))
    gate, up, down = (values[1:] for values in files.values.values())
    assert_holds(experts.gate_up, torch.cat([gate, up], dim=1))
    assert_holds(experts.down, down)


def test_activation_order_is_refused_unless_it_was_undone(tmp_path):
    files = dense_files("gptq")
    files.quantization = GPTQ | {"desc_act": True}
    with pytest.raises(CheckpointError, match=r"activation order \(desc_act\)"):
        checkpoint.open(files.write(tmp_path)).linear("a")
    files.quantization |= {"static_groups": True}
    assert_holds(checkpoint.open(files.write(tmp_path)).linear("a").w, files.values["a"])


@pytest.mark.parametrize(
    ("name", "leaf", "value", "cause"),
    [
        ("gptq", "g_idx", torch.arange(128).int() % 2, "activation order"),
        ("gptq", "g_idx", torch.zeros(64).int(), r"must be I32 \[128\]"),
        ("gptq", "qzeros", None, "is missing"),
        ("gptq symmetric", "qzeros", torch.zeros(2, 2).int(), "the weights are symmetric"),
        ("awq", "qzeros", torch.zeros(2, 1).int(), r"must be I32 \[2, 2\]"),
        ("awq", "scales", torch.ones(16, 2), r"need \[2, 16\]"),
        ("awq", "weight_scale", torch.ones(2, 16), "cannot be applied"),
        ("asymmetric", "weight_zero_point", None, "is missing"),
        ("int8", "weight_zero_point", torch.ones(16, 1, dtype=torch.int8), "no such zero points"),
        ("int8", "weight_scale", torch.ones(16, 2), r"need \[16, 1\]"),
        ("int8 bytes", "weight", torch.ones(16, 128, dtype=torch.uint8), "must be a matrix of I8"),
        ("int8 bytes", "weight", torch.ones(16, 24, dtype=torch.int8), "multiple of 16"),
        ("int8 gptq", "qzeros", torch.zeros(1, 4).int(), "other than 128"),
        ("modelopt", "weight_scale_2", None, "is missing"),
        ("modelopt", "weight_scale_2", torch.ones(2), "must be one float"),
        ("modelopt", "weight_scale_2", torch.tensor(torch.inf), "infinity"),
        ("modelopt", "weight_scale", torch.ones(16, 8), "must be F8_E4M3"),
        ("modelopt", "weight_scale", torch.full((16, 8), torch.nan).to(E4M3), "NaN"),
        ("modelopt", "weight_global_scale", torch.ones(1), "cannot be applied"),
        ("modelopt", "pre_quant_scale", torch.ones(128), "cannot be applied"),
        ("modelopt", "weight", torch.ones(16, 24, dtype=torch.uint8), "multiple of 32"),
        ("compressed nvfp4", "weight_global_scale", torch.zeros(1), "is 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faulty_tensor(tmp_path, name, leaf, value, cause):
    files = dense_files(name)
    files.tensors = {n: t for n, t in (files.tensors | {f"a.{leaf}": value}).items() if t is not None}
    with pytest.raises(CheckpointError, match=f"a.{leaf} .*{cause}"):
        checkpoint.open(files.write(tmp_path)).linear("a")


def test_parts_with_and_without_zero_points_are_not_fused(tmp_path):
    files = Files(GPTQ | {"dynamic": {"b": {"sym": True}}}).add_unsigned_int4("a", (8, 64), writer="gptq")
    files.add_unsigned_int4("b", (8, 64), writer="gptq", symmetric=True)
    with pytest.raises(CheckpointError, match="b.qweight is int4 .* but a.qweight .* with zero points"):
        checkpoint.open(files.write(tmp_path)).linear("a", "b")


def test_gptq_is_symmetric_unless_it_says_otherwise(tmp_path):
    files = Files({key: value for key, value in GPTQ.items() if key != "sym"})
    files.add_unsigned_int4("a", (8, 64), writer="gptq", symmetric=True)
    files.add_unsigned_int4("b", (8, 64), writer="gptq")
    source = checkpoint.open(files.write(tmp_path))
    assert_holds(source.linear("a", quantize_inputs=True).w, files.values["a"])
    with pytest.raises(CheckpointError, match="b.qzeros .* symmetric"):
        source.linear("b")


@pytest.mark.parametrize("stated", [None, GPTQ], ids=["all", "some"])
def test_gptq_settings_in_their_own_file(tmp_path, stated):
    files = Files(stated).add_unsigned_int4("a", (8, 64), writer="gptq_v2")
    file = files.write(tmp_path) / "quantize_config.json"
    settings = {"bits": 4, "group_size": 64, "sym": False, "checkpoint_format": "gptq_v2"}
    file.write_text(json.dumps(settings))
    assert_holds(checkpoint.open(tmp_path).linear("a").w, files.values["a"])
    file.write_text(json.dumps(settings | {"rotation": "hadamard"}))
    with pytest.raises(CheckpointError, match="quantize_config.json: rotation"):
        checkpoint.open(tmp_path)


def test_preset_by_name_is_what_compressed_tensors_spells_out(tmp_path):
    presets = pytest.importorskip("compressed_tensors.quantization.quant_scheme")

    def scheme(groups):
        files = Files({"quant_method": "compressed-tensors", "config_groups": groups})
        try:
            return checkpoint.open(files.add_fp8("a", (8, 128)).write(tmp_path))._format.scheme_of("a", "I32")
        except (CheckpointError, UnsupportedError):
            return None

    for name in presets.PRESET_SCHEMES:
        group = presets.preset_name_to_scheme(name, ["Linear"]).model_dump(mode="json")
        assert scheme({name: ["Linear"]}) == scheme({"group_0": group}), name


def test_preset_is_read_or_refused_by_name(tmp_path):
    files = Files({"quant_method": "compressed-tensors", "config_groups": {"W4A16": ["Linear"]}})
    files.add_int4("a", (16, 128), words=True)
    assert_holds(
        checkpoint.open(files.write(tmp_path)).linear("a", quantize_inputs=False).w, files.values["a"]
    )
    files.quantization["config_groups"] = {"W8A8": ["Linear"]}
    with pytest.raises(CheckpointError, match="config_groups.W8A8 .* names a preset"):
        checkpoint.open(files.write(tmp_path))


def without_inputs(weights):
    settings = compressed_tensors(weights)
    settings["config_groups"]["group_0"]["input_activations"] = None
    return Files(settings)


def in_groups(number, format):
    files = Files(weight_only(number, "pack-quantized"))
    return files.add_groups_of_32(
        "a", (16, 128), format, ("weight_packed", "weight_scale"), (None, torch.float32)
    )


W8A16 = {"type": "float", "num_bits": 8, "strategy": "channel"}
# Whether the inputs are FP8 by default, and whether that is warned of.
DEFAULTS = {
    "int4 g128": (lambda: without_inputs({}).add_int4("a", (16, 128), words=True), True, True),
    "fp8": (lambda: without_inputs(W8A16).add_fp8("a", (16, 128), ng.PER_ROW), True, True),
    "static": (lambda: Files(FP8_STATIC).add_fp8("a", (16, 128), ng.PER_ROW, input_scale=0.1), True, False),
    "int4 g32": (lambda: in_groups("int", "int4"), False, False),
    "mxfp4": (lambda: in_groups("float", "e2m1"), False, False),
    "gptq": (lambda: dense_files("gptq symmetric"), False, False),
}


@pytest.mark.parametrize("name", DEFAULTS)
def test_inputs_by_default_and_on_request(tmp_path, name):
    make, rounds, warns = DEFAULTS[name]
    files, x = make(), torch.randn(8, 128, dtype=torch.bfloat16)
    source, wanted = checkpoint.open(files.write(tmp_path)), x.double() @ files.values["a"].T
    assert ("FP8 inputs" in source.layers()[0].description) == rounds
    for asked in (None, True, False):
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            error = relative_error(source.linear("a", quantize_inputs=asked)(x), wanted)
        assert 0.01 < error < 0.05 if (rounds if asked is None else asked) else error < 0.003
        assert bool(said) == (warns and asked is None)
    with pytest.raises(TypeError, match="quantize_inputs"):
        source.linear("a", quantize_inputs="yes")


@pytest.mark.parametrize(
    ("name", "kind"), [("modelopt", "NVFP4"), ("awq", "int4 with zero points"), ("int8", "int8")]
)
def test_fp8_inputs_are_refused_where_they_cannot_run(tmp_path, name, kind):
    settings, add, options = FORMATS[name]
    source = checkpoint.open(Files(settings).add_experts(add, count=1, **options).write(tmp_path))
    with pytest.raises(CheckpointError, match=f"{kind}, which needs 16-bit inputs"):
        source.experts(EXPERTS, quantize_inputs=True)
    assert not source.experts(EXPERTS).quantize_inputs
