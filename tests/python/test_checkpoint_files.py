"""Files as people have them load alike, and faulty ones get an error with the file, the tensor and the cause."""

import json
import re
import sys

import pytest
import torch

import narrowgauge as ng
from narrowgauge import checkpoint
from narrowgauge.checkpoint import CheckpointError
from support.checkpoints import (
    AWQ,
    E4M3,
    EXPERTS,
    FP8_BLOCK,
    FP8_DYNAMIC,
    FP8_STATIC,
    GPTQ,
    W4AFP8,
    Files,
    assert_holds,
    compressed_tensors,
)

INDEX = "model.safetensors.index.json"


def raises(*words):
    return pytest.raises(CheckpointError, match="(?s)" + ".*".join(map(re.escape, words)))


@pytest.fixture
def files():
    return Files(FP8_BLOCK).add_fp8("a", (256, 384))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(files, tmp_path, encoding):
    folder = files.write(tmp_path / "My Models" / "ünï [v2]", shards=2)
    for name in ("config.json", INDEX):
        (folder / name).write_text((folder / name).read_text(), encoding=encoding, newline="\r\n")
    assert_holds(checkpoint.open(str(folder)).linear("a").w, files.values["a"])


def test_hub_cache_of_links(files, tmp_path):
    blobs, snapshot = files.write(tmp_path / "blobs", shards=2), tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for number, file in enumerate(list(blobs.iterdir())):
        file.rename(blobs / str(number))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    assert_holds(checkpoint.open(snapshot).linear("a").w, files.values["a"])


def test_hub_id_downloads_settings_and_then_only_the_listed_shards(files, tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    requests = []

    def download(hub_id, revision, allow_patterns):
        requests.append((hub_id, revision, sorted(p for p in allow_patterns if "safetensors" in p)))
        return str(tmp_path)

    monkeypatch.setattr(hub, "snapshot_download", download)
    files.write(tmp_path, shards=2)
    assert_holds(checkpoint.open("owner/name", revision="v2").linear("a").w, files.values["a"])
    single, shards = (
        ["act_scales.safetensors", "model.safetensors"],
        ["model-0.safetensors", "model-1.safetensors"],
    )
    assert requests == [("owner/name", "v2", patterns) for patterns in ([], single, shards)]

    for settings, cause in (
        ({"quant_method": "hqq"}, "hqq"),
        (compressed_tensors({"num_bits": 8}), "int8"),
    ):
        Files(settings).write(tmp_path)
        requests.clear()
        with raises("config.json", cause):
            checkpoint.open("owner/name")
        assert requests == [("owner/name", None, [])]


@pytest.mark.parametrize("old_shards_remain", [False, True])
def test_single_file_wins_over_an_index(files, tmp_path, old_shards_remain):
    Files(FP8_BLOCK).add_fp8("a", (256, 384)).write(tmp_path, shards=2)
    if not old_shards_remain:
        for shard in tmp_path.glob("model-*"):
            shard.unlink()
    assert_holds(checkpoint.open(files.write(tmp_path)).linear("a").w, files.values["a"])


@pytest.mark.parametrize("key", ["modules_to_not_convert", "ignored_layers"])
def test_skipped_layers(tmp_path, key):
    files = Files(FP8_BLOCK | {key: ["mlp.gate"]}).add_fp8("mlp.gate_proj", (16, 16))
    files.tensors["mlp.gate.weight"] = torch.ones(4, 16, dtype=torch.bfloat16)
    source = checkpoint.open(files.write(tmp_path))
    assert [layer.kind for layer in source.layers()] == ["unquantised", "linear"]
    with raises("model.safetensors", "mlp.gate.weight", "BF16, not quantised"):
        source.linear("mlp.gate")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [[], [1], [1, 1], [48], [48, 1]], ids=str)
def test_shapes_and_dtypes_of_scales(tmp_path, shape, dtype):
    block = ng.PER_ROW if 48 in shape else ng.PER_TENSOR
    files = Files(FP8_DYNAMIC).add_fp8("a", (48, 48), block, "weight_scale")
    files.tensors["a.weight_scale"] = files.tensors["a.weight_scale"].reshape(shape).to(dtype)
    assert_holds(checkpoint.open(files.write(tmp_path)).linear("a").w, files.values["a"])


def test_only_the_shards_of_a_layer_are_needed(tmp_path):
    files = Files(FP8_BLOCK).add_fp8("a", (16, 16)).add_fp8("b", (16, 16))
    (files.write(tmp_path, shards=4) / "model-3.safetensors").unlink()
    source = checkpoint.open(tmp_path)
    assert_holds(source.linear("a").w, files.values["a"])
    with raises("model-3.safetensors", "b.weight_scale_inv", "missing"):
        source.linear("b")


@pytest.mark.parametrize("kept", [0, 5, 40, -1])
def test_truncated_shard(files, tmp_path, kept):
    shard = files.write(tmp_path, shards=2) / "model-0.safetensors"
    shard.write_bytes(shard.read_bytes()[:kept])
    with raises(str(shard), "a.weight", "truncated"):
        checkpoint.open(tmp_path).linear("a")


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("../model/model-0.safetensors", "outside"),
        ("{folder}/model-0.safetensors", "outside"),
        ("pytorch_model.bin", "only .safetensors"),
        ("model-1.safetensors", "puts it in this file"),
    ],
)
def test_index_that_misleads(files, tmp_path, file, cause):
    folder = files.write(tmp_path / "model", shards=2)
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"]["a.weight"] = file.format(folder=folder)
    (folder / INDEX).write_text(json.dumps(index))
    with raises(str(folder), "a.weight", cause):
        checkpoint.open(folder).linear("a")


def test_what_is_not_a_checkpoint(files, tmp_path):
    with raises("absent", "no such folder"):
        checkpoint.open(tmp_path / "absent")
    with raises("config.json", "No such file"):
        checkpoint.open(tmp_path)
    with raises("model.safetensors", "name the folder"):
        checkpoint.open(files.write(tmp_path) / "model.safetensors")
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with raises("pickled weights are never read"):
        checkpoint.open(tmp_path)
    (tmp_path / "config.json").write_text("{,}")
    with raises("config.json", "not valid JSON", "line 1"):
        checkpoint.open(tmp_path)


@pytest.mark.parametrize(
    ("leaf", "value", "cause"),
    [
        ("weight_scale_inv", None, "missing"),
        ("weight_scale_inv", torch.ones(3, 2), "[3, 2]; weights of shape [256, 384] need [2, 3]"),
        ("weight_scale_inv", torch.ones(6), "need [2, 3]"),
        ("weight_scale_inv", torch.ones(256, 1), "need [2, 3]"),
        ("weight_scale_inv", torch.ones(2, 3, dtype=torch.uint8), "must be a float"),
        ("weight_scale_inv", torch.full((2, 3), torch.nan), "NaN"),
        ("weight_scale", torch.ones(2, 3), "only one"),
        ("weight", None, "missing"),
        ("weight", torch.ones(256, 384, dtype=torch.bfloat16), "F8_E4M3"),
        ("weight", torch.ones(256, 384).to(torch.float8_e5m2), "F8_E5M2"),
        ("weight", torch.ones(256, 380).to(E4M3), "multiple of 16"),
        ("bias", torch.ones(255), "256 floats"),
        ("weight_zero_point", torch.ones(2, 3), "zero points"),
        ("weight_g_idx", torch.zeros(384, dtype=torch.int32), "activation order"),
        ("pre_quant_scale", torch.ones(384), "cannot be applied"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faulty_tensor(files, tmp_path, leaf, value, cause):
    files.tensors[f"a.{leaf}"] = value
    if value is None:
        del files.tensors[f"a.{leaf}"]
    with raises(str(tmp_path), f"a.{leaf}", cause):
        checkpoint.open(files.write(tmp_path)).linear("a")


@pytest.mark.parametrize(
    ("scale", "cause"), [(None, "missing"), (0.0, "not be zero"), ([1.0, 2.0], "one float")]
)
def test_faulty_static_scale(tmp_path, scale, cause):
    files = Files(FP8_STATIC).add_fp8("a", (16, 16), ng.PER_TENSOR, input_scale=scale)
    with raises("model.safetensors", "a.input_scale", cause):
        checkpoint.open(files.write(tmp_path)).linear("a")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (compressed_tensors(inputs={"symmetric": False}), "zero points"),
        (compressed_tensors({"actorder": "group"}), "activation order"),
        (compressed_tensors(inputs={"type": "int"}), "int8 activations"),
        (compressed_tensors({"group_size": 16}), "per group of 16"),
        (
            compressed_tensors({"type": "float", "strategy": "tensor_group", "group_size": 8}),
            "tensor_group of 8",
        ),
        (compressed_tensors({"num_bits": 8}), "int8 weights"),
        (compressed_tensors({"type": "float"}), "float4 weights"),
        (compressed_tensors(ignore=["re:a$"]), "ignore list"),
        (None, "no quantization_config"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_scheme_that_is_not_run(tmp_path, settings, cause):
    source = checkpoint.open(Files(settings).add_int4("a", (16, 128), words=True).write(tmp_path))
    with raises("model.safetensors", "a.weight_packed", "config.json", cause):
        source.linear("a")
    (layer,) = source.layers()
    assert layer.kind == "refused"
    assert cause in layer.description


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"quant_method": "hqq"}, "quant_method is 'hqq'"),
        (AWQ | {"version": "gemv"}, "version is 'gemv'"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, "format is 'gptq_v2'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation is 'hadamard'"),
        ({"load_in_4bit": True}, "quant_method is None"),
        ({"quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size is 32"),
        ({"quant_algo": "FP8", "moe_quant_algo": "NVFP4"}, "moe_quant_algo is 'NVFP4'"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "INT8"}}}, "INT8"),
        (FP8_BLOCK | {"weight_block_size": [1, 64]}, "weight_block_size is [1, 64]"),
        ({"quant_method": "mxfp8", "moe_quant_algo": "NVFP4"}, "moe_quant_algo is 'NVFP4'"),
        (FP8_BLOCK | {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        (compressed_tensors(transform_config={"config_groups": {}}), "transform_config"),
        (compressed_tensors(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config.format"),
        (compressed_tensors(ignore=["re:("]), "not a regular expression"),
        (compressed_tensors(ignore="lm_head"), "must be list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_settings_that_are_not_run(files, tmp_path, settings, key):
    files.quantization = settings
    with raises("config.json", key):
        checkpoint.open(files.write(tmp_path))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda f: f.config.update(num_experts=5), ["4.gate_proj.weight", "missing"]),
        (lambda f: f.config.update(hidden_act="relu"), ["hidden_act is 'relu'"]),
        (lambda f: f.config.update(swiglu_alpha=1.702), ["swiglu_alpha"]),
        (lambda f: f.config.update(swiglu_limit="7"), ["config.json", "swiglu_limit is '7'"]),
        (lambda f: f.config.update(swiglu_limit=-7), ["config.json", "swiglu_limit is -7"]),
        (lambda f: f.tensors.pop(f"{EXPERTS}.2.up_proj.weight"), ["2.up_proj.weight", "missing"]),
        (
            lambda f: f.add_int4(f"{EXPERTS}.3.up_proj", (128, 128)),
            ["3.up_proj.weight", "must be [128, 256]"],
        ),
        (lambda f: f.tensors.update({f"{EXPERTS}.1.down_proj.bias": torch.ones(255)}), ["1.down_proj.bias"]),
        (lambda f: f.tensors.update({f"{EXPERTS}.1.norm.weight": torch.ones(128)}), ["1.norm.weight"]),
        (
            lambda f: f.tensors.update({f"{EXPERTS}.1.w2.input_scale": torch.ones(1)}),
            ["no static input_scale"],
        ),
    ],
)
def test_faulty_experts(tmp_path, change, words):
    files = Files(W4AFP8).add_experts("add_int4")
    change(files)
    with raises(str(tmp_path), *words):
        checkpoint.open(files.write(tmp_path)).experts(EXPERTS)


def test_int8_is_not_taken_for_int4(tmp_path):
    tensors = {"a.weight": torch.full((16, 128), 8, dtype=torch.int8), "a.weight_scale": torch.ones(16, 1)}
    with raises("a.weight", "not int4"):
        checkpoint.open(
            Files(compressed_tensors(format="naive-quantized"), {}, tensors).write(tmp_path)
        ).linear("a")


def test_stacks_that_fit_neither_way_round(tmp_path):
    files = Files(FP8_BLOCK)
    for name, (rows, columns) in (("gate_up_proj", (2, 2)), ("down_proj", (2, 2))):
        files.tensors[f"{EXPERTS}.{name}"] = torch.ones(2, 128 * rows, 128 * columns).to(E4M3)
        files.tensors[f"{EXPERTS}.{name}_scale_inv"] = torch.ones(2, rows, columns)
    with raises("gate_up_proj", "[2, 256, 256]", "[2, 512, 256]"):
        checkpoint.open(files.write(tmp_path)).experts(EXPERTS)


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({"tensor_parallel": (2, 2)}, "rank < world"),
        ({"tensor_parallel": (0, 3)}, "must divide the 256 outputs"),
        (
            {"tensor_parallel": (0, 2), "split": "inputs"},
            "192 inputs of a.weight; that must be a multiple of 128",
        ),
        ({"split": "rows"}, "split is 'rows'"),
    ],
)
def test_bad_slices(files, tmp_path, options, rule):
    with pytest.raises(ValueError, match=rule):
        checkpoint.open(files.write(tmp_path)).linear("a", **options)


def test_work_grows_linearly_with_the_tensors(tmp_path):
    def lines_run(layers):
        files = Files(FP8_BLOCK)
        for layer in range(layers):
            for role in ("gate_proj", "up_proj", "down_proj"):
                files.add_fp8(f"layers.{layer}.experts.0.{role}", (16, 16))
        folder, count = files.write(tmp_path / str(layers), shards=2), 0

        def trace(frame, event, argument):
            nonlocal count
            count += 1
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            source = checkpoint.open(folder)
            for layer in source.layers():
                source.experts(layer.name)
        finally:
            sys.settrace(previous)
        return count

    lines_run(1)  # fills caches
    few, some, many = map(lines_run, (10, 20, 30))
    assert many - some == pytest.approx(some - few, rel=0.01)


def test_offline_cache_that_lacks_a_file_of_no_use(files, tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")

    def download(hub_id, revision, allow_patterns):
        assert hub.utils.are_progress_bars_disabled()
        if "*.txt" in allow_patterns or not (tmp_path / "model.safetensors").exists():
            error = FileNotFoundError("the cached snapshot is incomplete")
            error.snapshot_path = str(tmp_path)
            raise error
        return str(tmp_path)

    monkeypatch.setattr(hub, "snapshot_download", download)
    files.write(tmp_path)
    before = hub.utils.are_progress_bars_disabled()
    assert_holds(checkpoint.open("owner/name").linear("a").w, files.values["a"])
    assert hub.utils.are_progress_bars_disabled() == before
    (tmp_path / "model.safetensors").unlink()
    with raises("owner/name", "incomplete"):
        checkpoint.open("owner/name")
