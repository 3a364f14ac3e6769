"""Models in their publishers' layouts give the logits that transformers gets from the exact weights."""

import copy
import gc
import json
import re
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

import narrowgauge as ng
from narrowgauge.cli import main
from support.checkpoints import relative_error

pytest.importorskip("transformers")

from narrowgauge.transformers import load, quantize  # noqa: E402
from narrowgauge.transformers._accuracy import _run_by_torch  # noqa: E402
from support.families import CONVERSIONS, FAMILIES, save_as_published, save_wide  # noqa: E402
from support.models import LOGITS_ERROR, logits, tiny_model  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*quantises weights only")

# With 16-bit inputs only bf16's rounding is left.
SAME_WEIGHTS = 0.03


def assert_matches(model, twin):
    wanted = logits(twin)
    assert relative_error(logits(model), wanted) < LOGITS_ERROR
    with _run_by_torch(model):
        assert relative_error(logits(model), wanted) < SAME_WEIGHTS


@pytest.mark.parametrize("family", FAMILIES)
def test_family(tmp_path, family):
    twin = save_as_published(family, tmp_path)
    model = load(tmp_path)
    assert_matches(model, twin)
    if family in ("gpt_oss", "kimi_k25"):  # weight-only
        assert relative_error(logits(model), logits(twin)) < SAME_WEIGHTS
    assert any(isinstance(m, ng.nn.Linear if family == "mistral3" else ng.nn.MoE) for m in model.modules())
    assert model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=2, min_new_tokens=2).shape == (1, 5)


@pytest.mark.parametrize("family", CONVERSIONS)
def test_conversion_to_4_bits(tmp_path, family):
    twin = save_as_published(family, tmp_path)
    model = load(tmp_path, quantize_inputs=False if family.startswith("deepseek_v4") else None)
    assert relative_error(logits(model), logits(twin)) < SAME_WEIGHTS
    assert {m.experts.quantize_inputs for m in model.modules() if isinstance(m, ng.nn.MoE)} == {False}


@pytest.mark.parametrize("family", ["llama4", "step", "gpt_oss", "nemotron_h", "minimax_m3"])
def test_experts_of_other_kinds_are_quantised_in_memory(device, tmp_path, family):
    twin = save_wide(family, tmp_path)
    model = quantize(load(tmp_path), "fp8-channel", device=device)
    assert sum(isinstance(module, ng.nn.MoE) for module in model.modules()) == 1
    assert relative_error(logits(model), logits(twin)) < LOGITS_ERROR


def test_what_is_no_plain_linear_is_dequantised_and_said_to_be(tmp_path, capsys, monkeypatch):
    twin = save_as_published("glm5", tmp_path, also=["model.embed_tokens", "model.layers.0.mlp.gate"])
    said = []
    monkeypatch.setattr(
        "narrowgauge.transformers._load.logger.warning", lambda text, *args: said.append(text % args)
    )
    model = load(tmp_path)
    assert_matches(model, twin)
    reasons = model.config.quantization_config.left_alone
    assert [name.rpartition(".")[2] for name in reasons] == ["embed_tokens", "gate", "weights_proj"]
    for name, reason in reasons.items():
        assert torch.equal(model.get_submodule(name).weight, twin.get_submodule(name).weight)
        assert f"{name} is dequantised, and torch runs it: {reason}" in said
    assert main(["check", str(tmp_path)]) == 0
    assert re.search(r"embed_tokens .* FP8 .*; dequantised +torch +24\.6 kB", capsys.readouterr().out)


def test_linear_whose_weight_the_model_reads_is_left_in_floats():
    model = quantize(tiny_model("mamba", num_hidden_layers=1, time_step_rank=16), "fp8-channel")
    reason = model.config.quantization_config.left_alone["backbone.layers.0.mixer.dt_proj"]
    assert reason == "MambaMixer reads its weight directly"
    assert logits(model).isfinite().all()


def test_config_that_holds_infinity(tmp_path):
    tiny_model("mamba2", num_hidden_layers=1, num_heads=4, n_groups=1).save_pretrained(tmp_path)
    assert list(load(tmp_path).config.time_step_limit) == [0, float("inf")]


def test_square_stack_that_is_stored_transposed_and_not_quantised(tmp_path):
    twin, file = save_wide("qwen3_vl", tmp_path), tmp_path / "model.safetensors"
    stacks = {
        name: tensor.mT.contiguous() for name, tensor in twin.state_dict().items() if ".experts." in name
    }
    save_file({name: tensor.clone() for name, tensor in load_file(file).items()} | stacks, file)
    assert torch.equal(logits(load(tmp_path)), logits(twin))
    for scheme in ("fp8-block", "fp8-channel"):
        assert main(["quantize", str(tmp_path), f"{tmp_path}-{scheme}", "--scheme", scheme]) == 0
        assert relative_error(logits(load(f"{tmp_path}-{scheme}")), logits(twin)) < LOGITS_ERROR


def test_text_settings_that_are_not_nested(tmp_path):
    twin, file = save_as_published("step", tmp_path), tmp_path / "config.json"
    config = json.loads(file.read_text())
    file.write_text(json.dumps(config.pop("text_config") | config))
    assert_matches(load(tmp_path), twin)


def test_check_leaves_out_a_vision_tower_that_is_not_loaded(tmp_path, capsys):
    save_as_published("qwen3_5", tmp_path)
    assert main(["check", str(tmp_path)]) == 0
    rows = [row for row in capsys.readouterr().out.splitlines() if row.startswith("model.")]
    assert {("visual" in row, "not loaded" in row) for row in rows} == {(True, True), (False, False)}


def test_num_parameters_counts_quantised_weights(tmp_path, capfd):
    twin = save_as_published("kimi_k2", tmp_path)
    capfd.readouterr()
    loaded = load(tmp_path)
    assert capfd.readouterr().err == ""  # a pipe gets no progress bar
    for model, wanted in ((loaded, twin), (quantize(tiny_model("llama"), "w4a8"), tiny_model("llama"))):
        assert copy.deepcopy(model).num_parameters() == wanted.num_parameters()
        assert model.num_parameters(exclude_embeddings=True) == wanted.num_parameters(exclude_embeddings=True)
        assert model.num_parameters(only_trainable=True) == 0


def test_counting_does_not_keep_a_model_alive():
    gc.disable()
    try:
        model = weakref.ref(quantize(tiny_model("llama"), "w4a8"))
        assert model() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(("scheme", "warns"), [("w4a8", True), ("fp8-block", False)])
def test_saving_warns_of_linears_that_transformers_joins(tmp_path, caplog, scheme, warns):
    save_wide("minimax_m3", tmp_path / "wide")
    assert main(["quantize", str(tmp_path / "wide"), str(tmp_path / "out"), "--scheme", scheme]) == 0
    assert ("joins some of" in caplog.text) == warns


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "minimax_m3"}, "only as part of 'minimax_m3_vl'"),
        ({"moe_apply_router_weight_on_input": True}, "router's weight on its input"),
    ],
    ids=["minimax_m3", "weight on input"],
)
def test_what_transformers_would_not_run_is_left_to_checkpoint_open(tmp_path, change, cause):
    save_as_published("minimax_m2", tmp_path)
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ng.checkpoint.CheckpointError, match=cause):
        load(tmp_path)
    assert "experts" in {layer.kind for layer in ng.checkpoint.open(tmp_path).layers()}
