"""`narrowgauge quantize` writes what we and plain transformers read, and never half of it."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import narrowgauge as ng
from narrowgauge.cli import main
from support.checkpoints import relative_error

transformers = pytest.importorskip("transformers")

from narrowgauge.transformers import load, quantize  # noqa: E402
from narrowgauge.transformers._accuracy import _run_by_torch  # noqa: E402
from narrowgauge.transformers._experts import stacks_of  # noqa: E402
from support.families import save_wide  # noqa: E402
from support.models import LOGITS_ERROR, logits, tiny_model  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*quantises weights only")

SCHEMES = ["fp8-block", "fp8-channel", "w4a8", "mxfp4"]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a wide model")
    tiny_model("deepseek_v3", tie_word_embeddings=True).save_pretrained(folder, max_shard_size="300KB")
    for name in ("tokenizer.json", "LICENSE", "pytorch_model.bin"):
        (folder / name).write_text(name)
    return folder


def save(source, out, scheme="fp8-block", *options):
    return main(["quantize", str(source), str(out), "--scheme", scheme, *options])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_same_state(model, wanted):
    found, wanted = model.state_dict(), wanted.state_dict()
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert torch.equal(found[name].float(), tensor.float()), name


def assert_plain_transformers_agrees(folder, model):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config["dequantize"] = True  # so that a machine with a GPU does the same
    theirs, report = type(model).from_pretrained(folder, config=config, output_loading_info=True)
    assert not any(report.values())
    theirs.apply(quantization.disable_quantization)  # some releases would round the inputs
    with _run_by_torch(model):
        assert relative_error(logits(theirs), logits(model)) < 0.03


@pytest.mark.parametrize("scheme", SCHEMES)
def test_files_hold_what_quantising_in_memory_gives(wide, tmp_path, scheme):
    before, skip = contents(wide), "*.0.mlp.*"
    assert save(wide, tmp_path, scheme, "--skip", skip) == 0
    assert contents(wide) == before
    others = {name: text for name, text in contents(tmp_path).items() if "safetensors" not in name}
    assert others.keys() == {"config.json", "generation_config.json", "tokenizer.json", "LICENSE"}
    assert others["tokenizer.json"] == before["tokenizer.json"]
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    model = load(tmp_path)
    assert_same_state(model, quantize(load(wide), scheme, skip=[skip]))

    assert_plain_transformers_agrees(tmp_path, model)


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("granite", "w4a8"),
        ("granite", "mxfp4"),
        ("llama4", "w4a8"),
        ("step", "fp8-block"),
        ("nemotron_h", "fp8-channel"),
    ],
)
def test_experts_that_come_in_stacks(tmp_path, family, scheme):
    save_wide(family, tmp_path / "in")
    assert save(tmp_path / "in", tmp_path / "out", scheme) == 0
    found, wanted = load(tmp_path / "out"), quantize(load(tmp_path / "in"), scheme)
    assert sum(isinstance(module, ng.nn.MoE) for module in found.modules()) == 1
    assert torch.equal(logits(found), logits(wanted))


@pytest.mark.parametrize(
    ("family", "scheme"), [("granite", "fp8-block"), ("granite", "fp8-channel"), ("llama4", "fp8-block")]
)
def test_plain_transformers_reads_fp8_stacks_without_a_rule(tmp_path, family, scheme):
    pytest.importorskip("compressed_tensors")
    twin = save_wide(family, tmp_path / "in")
    assert save(tmp_path / "in", tmp_path / "out", scheme) == 0
    theirs, report = type(twin).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not report["missing_keys"]
    assert all(".experts." in name and "_scale" in name for name in report["unexpected_keys"])
    ours = load(tmp_path / "out")
    (experts,) = (module.experts for module in ours.modules() if isinstance(module, ng.nn.MoE))
    (stacks,) = (module for name, module in theirs.named_modules() if name.endswith(".experts"))
    for found, wanted in zip(stacks_of(stacks), (experts.gate_up, experts.down), strict=True):
        assert torch.equal(found.float(), wanted.dequantize(torch.float32))
    assert relative_error(logits(theirs), logits(twin)) < LOGITS_ERROR
    assert relative_error(logits(ours), logits(twin)) < LOGITS_ERROR


@pytest.mark.parametrize(
    ("scheme", "factor"), [("fp8-block", 2**-4), ("fp8-block", 2**12), ("fp8-channel", 2**-4)]
)
def test_stacks_outside_the_range_of_fp8_keep_their_scales(tmp_path, scheme, factor):
    model = save_wide("granite", tmp_path / "in")
    model.model.layers[0].block_sparse_moe.experts.down_proj.mul_(factor)
    model.save_pretrained(tmp_path / "in")
    with mock.patch("narrowgauge.transformers._save.logger") as logger:
        assert save(tmp_path / "in", tmp_path / "out", scheme) == 0
    assert "no rule to dequantise" in logger.warning_once.call_args[0][0]
    assert_same_state(load(tmp_path / "out"), quantize(load(tmp_path / "in"), scheme))


def test_plain_transformers_reads_granite_once_it_has_a_rule_for_the_experts(tmp_path):
    from transformers import conversion_mapping as mapping
    from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter

    save_wide("granite", tmp_path / "in")
    assert save(tmp_path / "in", tmp_path / "out", "w4a8") == 0
    model, own = load(tmp_path / "out"), mapping.get_checkpoint_conversion_mapping("granitemoe")
    gate, up, down = (f"experts.*.{role}_proj.weight" for role in ("gate", "up", "down"))
    rules = [
        WeightConverter([gate, up], "experts.gate_up_proj", [MergeModulelist(dim=0), Concatenate(dim=1)]),
        WeightConverter(down, "experts.down_proj", [MergeModulelist(dim=0)]),
    ]
    mapping.register_checkpoint_conversion_mapping("granitemoe", own + rules, overwrite=True)
    try:
        assert_plain_transformers_agrees(tmp_path / "out", model)
    finally:
        mapping.register_checkpoint_conversion_mapping("granitemoe", own, overwrite=True)


def test_gpt_oss_is_saved_in_its_own_format(tmp_path, capsys):
    save_wide("gpt_oss", tmp_path / "in")
    assert save(tmp_path / "in", tmp_path / "out", "fp8-channel") == 2
    assert "only mxfp4" in capsys.readouterr().err
    assert save(tmp_path / "in", tmp_path / "out", "mxfp4") == 0
    model = load(tmp_path / "out")
    assert_same_state(model, quantize(load(tmp_path / "in"), "mxfp4", skip=["*.self_attn.*"]))
    assert_plain_transformers_agrees(tmp_path / "out", model)


def test_transformers_fp8_modules_take_the_stacks(tmp_path):
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    twin = save_wide("granite", tmp_path / "in")
    assert save(tmp_path / "in", tmp_path / "out") == 0
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):  # its demand for a GPU
        theirs, report = type(twin).from_pretrained(
            tmp_path / "out", experts_implementation="eager", output_loading_info=True
        )
    assert not any(report.values())
    ours, theirs = (
        model.model.layers[0].block_sparse_moe.experts for model in (load(tmp_path / "out"), theirs)
    )
    assert torch.equal(theirs.gate_up_proj.float(), ours.gate_up.float())
    assert torch.equal(theirs.down_proj_scale_inv, ours.down_scale)


def test_vision_tower_is_left_in_16_bits(tmp_path):
    save_wide("mistral3", tmp_path / "in")
    assert save(tmp_path / "in", tmp_path / "out", "fp8-channel") == 0
    ours = [
        name for name, module in load(tmp_path / "out").named_modules() if isinstance(module, ng.nn.Linear)
    ]
    assert len(ours) == 7
    ignored = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]["ignore"]
    assert "model.multi_modal_projector.linear_1" in ignored


def test_mistakes_are_named_and_nothing_is_written(wide, tmp_path, capsys):
    assert save(wide, tmp_path / "done") == 0
    before = contents(tmp_path / "done"), contents(wide)
    for words, message in (
        ((wide, tmp_path / "done"), "already holds"),
        ((wide, tmp_path / "done" / "config.json"), "is a file"),
        ((wide, wide), "never changed"),
        ((wide, wide / "inside"), "never changed"),
        ((tmp_path / "done", tmp_path / "new"), "already quantised"),
        ((wide, tmp_path / "new", "w4a8", "--skip", "q_prj"), "matches no layer"),
        ((wide, tmp_path / "new", "w4a8", "--skip", "*"), "no layer left"),
    ):
        assert save(*words) == 2
        assert message in capsys.readouterr().err
    assert (contents(tmp_path / "done"), contents(wide)) == before
    assert not (tmp_path / "new").exists()


def test_weight_that_is_not_finite(tmp_path, capsys):
    save_wide("granite", tmp_path / "in")
    file = tmp_path / "in" / "model.safetensors"
    tensors = {name: t.clone() for name, t in load_file(file).items()}
    tensors["model.layers.0.self_attn.v_proj.weight"][3, 5] = torch.nan
    save_file(tensors, file)
    assert save(tmp_path / "in", tmp_path / "out") == 2
    assert "v_proj.weight holds NaN" in capsys.readouterr().err
    assert contents(tmp_path / "out") == {}


def test_interruption_leaves_nothing_that_looks_whole(wide, tmp_path, monkeypatch):
    def interrupted(names, description):
        yield from names[:-1]
        (stage,) = tmp_path.iterdir()  # which a killed process would leave
        assert stage.name.startswith("unfinished-")
        assert (stage / "0").exists()
        assert not (stage / "config.json").exists()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("narrowgauge.cli.quantize.with_progress", interrupted)
        assert save(wide, tmp_path) == 130
    assert contents(tmp_path) == {}
    assert save(wide, tmp_path) == 0
