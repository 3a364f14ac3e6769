"""Checkpoints that do or do not make up their model: `load` and `narrowgauge check` give the same verdict."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from narrowgauge.checkpoint import CheckpointError
from narrowgauge.checkpoint._files import Tensors
from narrowgauge.cli import main
from support.checkpoints import EXPERTS, FP8_BLOCK, GPTQ, compressed_tensors

transformers = pytest.importorskip("transformers")

from narrowgauge.transformers import load  # noqa: E402
from support.models import logits, save_by_transformers, tiny_model  # noqa: E402


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A model of one layer in one file, with its bf16 source in bf16/."""
    folder = tmp_path_factory.mktemp("original")
    save_by_transformers(tiny_model("qwen3_moe", num_hidden_layers=1), folder)
    shards = list(folder.glob("*.safetensors"))
    tensors = {name: tensor.clone() for shard in shards for name, tensor in load_file(shard).items()}
    for file in (*shards, *folder.glob("*.index.json")):
        file.unlink()
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def assert_refused(folder, capsys, message):
    with pytest.raises(CheckpointError, match=message) as refusal:
        load(folder)
    assert main(["check", str(folder)]) == 1
    assert f"refused: {refusal.value}" in capsys.readouterr().out


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def add_layer(tensors, number, *, draft):
    first = {name: tensor for name, tensor in tensors.items() if "layers.0." in name}
    tensors |= {
        name.replace("layers.0.", f"layers.{number}."): tensor.clone() for name, tensor in first.items()
    }
    if draft:
        tensors[f"model.layers.{number}.eh_proj.weight"] = torch.ones(128, 256)


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def test_harmless_extras(folder, capsys):
    wanted = logits(load(folder))
    (folder / "code.py").write_text("raise AssertionError('this must never run')")
    extras = {"auto_map": {"AutoModelForCausalLM": "code.Model"}, "_attn_implementation": "no such thing"}
    edit_json(folder / "config.json", lambda config: config.update(extras, num_nextn_predict_layers=1))
    edit_json(folder / "generation_config.json", lambda config: config.update(eos_token_id=[7, 9]))
    for name in ("config.json", "generation_config.json"):
        (folder / name).write_text((folder / name).read_text(), encoding="utf-8-sig")

    def add_draft_layer_and_cache_scales(tensors):
        add_layer(tensors, 1, draft=True)
        del tensors["model.layers.1.self_attn.q_proj.weight_scale_inv"]
        tensors["model.layers.0.self_attn.k_scale"] = torch.tensor(2.0)
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(32)
        tensors["model.visual.norm.weight"] = torch.ones(8)

    edit_tensors(folder, add_draft_layer_and_cache_scales)
    model = load(folder)
    assert torch.equal(logits(model), wanted)
    assert model.generation_config.eos_token_id == [7, 9]
    assert main(["check", str(folder)]) == 0
    out = capsys.readouterr().out
    assert re.search(r"layers\.1\.mlp\.experts .* not loaded", out)
    assert re.search(r"visual\.norm .* not loaded", out)
    assert "in the 5 layers that narrowgauge runs" in out


def test_faulty_generation_config_is_named_before_a_layer_is_read(folder, capsys):
    edit_json(folder / "generation_config.json", lambda config: config.update(max_new_tokens=-1))
    with pytest.raises(CheckpointError, match="generation_config.json: .*max_new_tokens"):
        load(folder, progress=lambda layers: pytest.fail("layers were read"))
    assert_refused(folder, capsys, "generation_config.json")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "homemade"}, "own code is never run"),
        ({"vocab_size": 97}, r"has shape \[96, 128\]; by config.json it must be \[97, 128\]"),
        ({"num_key_value_heads": 1}, r"k_proj holds weights of shape \[128, 128\]"),
        ({"moe_intermediate_size": 256}, r"experts has \[E, H, I\] = \[3, 128, 128\]"),
        ({"vocab_size": 10**12}, r"it must be \[1000000000000, 128\]"),
        ({"num_hidden_layers": 10**7}, "num_hidden_layers is 10000000; it must be at most 1024"),
        ({"num_experts": 10**7}, "num_experts is 10000000; it must be at most"),
        ({"num_key_value_heads": 0}, "config.json: "),
        ({"attention_bias": True}, "has no bias"),
        ({"num_hidden_layers": 2}, r"layers\.1\..* is missing"),
    ],
)
def test_config_that_does_not_fit(folder, capsys, changes, message):
    edit_json(folder / "config.json", lambda config: config.update(changes))
    assert_refused(folder, capsys, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "model.norm.weight is missing"),
        (
            lambda tensors: tensors["model.layers.0.self_attn.v_proj.weight_scale_inv"].fill_(torch.nan),
            "v_proj.weight_scale_inv holds NaN",
        ),
        (
            lambda tensors: [
                t.fill_(torch.inf) for n, t in tensors.items() if "experts" in n and "scale" in n
            ],
            "experts.*scale_inv holds NaN or infinity",
        ),
        (
            lambda tensors: tensors.update({"model.norm.bias": torch.ones(128)}),
            "norm.bias cannot be applied",
        ),
        (
            lambda tensors: tensors.update({"model.layers.0.post_mlp_layernorm.weight": torch.ones(128)}),
            "model.safetensors: .*post_mlp_layernorm.weight cannot be applied",
        ),
        (
            lambda tensors: tensors.update(
                {
                    name.replace("self_attn.o_proj", "mlp.shared_expert.up_proj"): tensor.clone()
                    for name, tensor in tensors.items()
                    if "o_proj" in name
                }
            ),
            "model.safetensors: .*shared_expert.up_proj.weight cannot be applied",
        ),
    ],
)
def test_tensors_that_do_not_fit(folder, capsys, change, message):
    edit_tensors(folder, change)
    assert_refused(folder, capsys, message)


@pytest.mark.parametrize(
    ("declared", "drafts", "message"),
    [
        (None, [False], "layer 1 is not declared by num_nextn_predict_layers"),
        (0, [True], "layer 1 is not declared"),
        (1, [True, True], "layer 2 is not declared"),
        (1, [False], "layer 1 is not a draft layer"),
    ],
)
def test_model_is_never_cut_short(folder, capsys, declared, drafts, message):
    edit_json(folder / "config.json", lambda config: config.update(num_nextn_predict_layers=declared))
    edit_tensors(folder, lambda tensors: [add_layer(tensors, 1 + n, draft=d) for n, d in enumerate(drafts)])
    assert_refused(folder, capsys, f"model.safetensors: .* num_hidden_layers is 1 .*{message}")


def test_model_that_names_its_layers_otherwise_is_never_cut_short(tmp_path, capsys):
    tiny_model("gpt_neox").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(num_hidden_layers=1))
    assert_refused(tmp_path, capsys, r"gpt_neox\.layers\.1\..* cannot be applied")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, name: tensors.pop(name), "is missing"),
        (lambda tensors, name: tensors.update({name: torch.ones(64, 128)}), r"has shape \[64, 128\]"),
    ],
)
def test_faulty_expert_that_is_not_quantised(folder, capsys, change, message):
    name = f"{EXPERTS}.1.up_proj.weight"
    edit_tensors(folder / "bf16", lambda tensors: change(tensors, name))
    assert_refused(folder / "bf16", capsys, f"{name} {message}")


def test_check_reads_scales_but_no_weights(folder, monkeypatch):
    names, read = set(), Tensors.read
    monkeypatch.setattr(Tensors, "read", lambda self, name: names.add(name) or read(self, name))
    assert main(["check", str(folder)]) == 0
    assert names
    assert all(name.endswith("scale_inv") for name in names)


class TestHubModel:
    @pytest.fixture
    def requests(self, folder, monkeypatch):
        """What is asked of a hub that serves `folder` under any name."""
        patterns = []

        def download(hub_id, revision, allow_patterns):
            patterns.extend(allow_patterns)
            return str(folder)

        monkeypatch.setattr("huggingface_hub.snapshot_download", download)
        return patterns

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"model_type": "homemade"}, "own code is never run"),
            ({"model_type": "vit"}, "must be a causal language model"),
            ({"hidden_size": "wide"}, "hidden_size"),
            ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
            ({"quantization_config": FP8_BLOCK | {"fmt": "e5m2"}}, "e5m2"),
            ({"quantization_config": compressed_tensors({"num_bits": 8})}, "group_0 .* int8 weights"),
            ({"quantization_config": GPTQ | {"desc_act": True}}, "activation order"),
            ({"quantization_config": compressed_tensors(ignore=["re:.*q_proj"])}, "q_proj.* ignore list"),
        ],
    )
    def test_it_is_refused_before_its_weights_are_downloaded(
        self, folder, requests, capsys, changes, message
    ):
        edit_json(folder / "config.json", lambda config: config.update(changes))
        files = dict.fromkeys(load_file(folder / "model.safetensors"), "shard.safetensors")
        (folder / "model.safetensors").rename(folder / "shard.safetensors")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        with pytest.raises(CheckpointError, match=message):
            load("owner/name")
        assert main(["check", "owner/name"]) == 2
        assert re.search(message, capsys.readouterr().err)
        assert not any("safetensors" in pattern for pattern in requests)

    @pytest.mark.parametrize(
        ("words", "message"),
        [
            ("check --quantize w4a8", "already quantised"),
            ("check --device tpu", "--device is 'tpu'"),
            ("check --text absent.txt", "absent.txt"),
            ("generate --prompt untokenised", "has no tokenizer"),
        ],
    )
    def test_so_are_options_that_do_not_suit_it(self, requests, capsys, words, message):
        assert main([*words.split(), "owner/name"]) == 2
        assert message in capsys.readouterr().err
        assert not any("safetensors" in pattern for pattern in requests)

    def test_stale_index(self, folder, requests):
        wanted = logits(load(folder))
        (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "old.safetensors"}}')
        assert torch.equal(logits(load("owner/name")), wanted)
        assert "old.safetensors" not in requests
