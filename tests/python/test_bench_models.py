"""Presets and config.json files become the right layer shapes."""

import json
from dataclasses import replace

import pytest
import torch

from narrowgauge.bench.models import PRESETS, Model, find_model
from narrowgauge.bench.operands import SCHEMES, Stock
from narrowgauge.bench.suites.moe import Layer

QWEN = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}


def sizes(model):
    return model.experts, model.hidden, model.rank_intermediate(), model.top_k


def model_of(folder, config, encoding="utf-8"):
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding=encoding, newline="\r\n")
    return find_model(str(folder))


def test_presets_ignore_case_and_take_another_split():
    assert sizes(find_model("DeepSeek-V3")) == (256, 7168, 256, 8)
    assert sizes(find_model("deepseek-v3", tp=1)) == (256, 7168, 2048, 8)
    assert sizes(find_model("qwen3-30b-a3b")) == (128, 2048, 768, 8)


@pytest.mark.parametrize("model", PRESETS.values(), ids=PRESETS)
def test_no_preset_is_padded_at_its_own_split(model):
    assert model.rank_intermediate() * model.tp == model.intermediate


@pytest.mark.parametrize(
    ("intermediate", "tp"), [(768, 2), (768, 4), (1408, 2), (1536, 8), (2880, 8), (144, 3)]
)
def test_a_split_is_as_wide_as_the_widest_shard(intermediate, tp):
    whole = Layer(Model("whole", 16, intermediate, 1, 1), Stock(torch.device("cpu"))).copy(0)
    widest = max(whole.shard(rank, tp).down.shape[2] for rank in range(tp))
    assert Model("split", 16, intermediate, 1, 1, tp).rank_intermediate() == widest


@pytest.mark.parametrize(("intermediate", "tp", "widest"), [(2304, 8, 288), (2880, 8, 384)])
def test_a_split_is_padded_only_to_its_formats_groups(intermediate, tp, widest):
    scheme = replace(SCHEMES["row"], format="mxfp4")
    whole = Layer(Model("whole", 32, intermediate, 1, 1), Stock(torch.device("cpu")), scheme).copy(0)
    assert max(whole.shard(rank, tp).down.shape[2] for rank in range(tp)) == widest
    assert Model("split", 32, intermediate, 1, 1, tp).rank_intermediate(32) == widest


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_reads_a_config_as_windows_saves_it(tmp_path, encoding):
    model = model_of(tmp_path, QWEN, encoding)
    assert (model.name, sizes(model)) == (tmp_path.name, (128, 2048, 768, 8))
    assert find_model(str(tmp_path / "config.json")) == model


@pytest.mark.parametrize(
    "config",
    [
        {"hidden_size": 64, "vision_config": {"hidden_size": 32}, "text_config": QWEN},
        {"thinker_config": {"text_config": QWEN}},
        QWEN | {"num_experts": None, "n_routed_experts": 128},
        QWEN | {"moe_intermediate_size": [768, 768], "hidden_size": 2048.0},
        {"hidden_size": 2048, "intermediate_size": 768, "num_local_experts": 128, "experts_per_token": 8},
        {"d_model": 2048, "ffn_config": {"ffn_hidden_size": 768, "moe_num_experts": 128, "moe_top_k": 8}},
    ],
)
def test_reads_each_familys_spelling(tmp_path, config):
    assert sizes(model_of(tmp_path, config)) == (128, 2048, 768, 8)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ([QWEN], "holds a list"),
        ({"hidden_size": 4096, "intermediate_size": 14336}, "does not describe an MoE model"),
        (QWEN | {"hidden_size": "2048"}, 'hidden_size is "2048"'),
        (QWEN | {"num_experts": True}, "num_experts is true"),
        (QWEN | {"num_experts_per_tok": 0}, "num_experts_per_tok is 0"),
        (QWEN | {"moe_intermediate_size": [768, 512]}, "one positive integer"),
        (QWEN | {"hidden_size": 2050}, "2050; it must be a multiple of 16"),
        (QWEN | {"num_experts": 2048}, "the most is 1024"),
        (QWEN | {"num_experts": 4}, "top-k is 8; it must be at most 4"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(tmp_path, config, message):
    with pytest.raises(ValueError, match=message):
        model_of(tmp_path, config)


def test_broken_json_is_refused_with_its_line(tmp_path):
    (tmp_path / "config.json").write_text('{\n"hidden_size": }')
    with pytest.raises(ValueError, match="not valid JSON.*line 2"):
        find_model(str(tmp_path))
