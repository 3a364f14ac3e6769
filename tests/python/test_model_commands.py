"""`narrowgauge generate` and `narrowgauge check`, and a real model's text."""

import copy
import math
import re
import shutil
from pydoc_data.topics import topics

import pytest
import torch

from narrowgauge.cli import main
from support.checkpoints import Files, compressed_tensors

transformers = pytest.importorskip("transformers")

from narrowgauge.transformers import load, quantize  # noqa: E402
from narrowgauge.transformers._accuracy import _run_by_torch  # noqa: E402
from support.models import save_by_transformers, tiny_model  # noqa: E402

WORDS = [f"w{number}" for number in range(96)]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """An FP8 folder, with its bf16 source in bf16/, and its dequantised twin."""
    import tokenizers

    folder, twin = tmp_path_factory.mktemp("a model"), tiny_model("qwen3_moe")
    save_by_transformers(twin, folder)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, unk_token="w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = "w9 {{ messages[0].content }} w8"
    for place in (folder, folder / "bf16"):
        tokenizer.save_pretrained(place)
    return folder, twin


def run(capsys, *words):
    status = main([str(word) for word in words])
    return status, *capsys.readouterr()


@pytest.mark.parametrize(("options", "prompt"), [([], [9, 1, 2, 8]), (["--raw"], [1, 2])])
def test_generate_prints_the_model_s_text_and_then_its_speed(device, saved, capsys, options, prompt):
    folder, _ = saved
    wanted = load(folder, device).generate(torch.tensor([prompt], device=device), max_new_tokens=3)[0, -3:]
    status, out, err = run(
        capsys, "generate", folder, "--prompt", "w1 w2", "--max-tokens", 3, "--device", device, *options
    )
    assert (status, out.split()) == (0, [WORDS[token] for token in wanted])
    assert re.search(rf"{len(prompt)} prompt tokens in [\d.]+ s; 3 new, [\d.]+ tokens/s on {device}", err)


def test_check_lists_the_layers_and_measures_against_the_twin(device, saved, capsys, tmp_path):
    folder, twin = saved
    ids = torch.randint(96, (2, 24))
    (tmp_path / "text").write_text("\r\n".join(WORDS[token] for token in [*ids.flatten(), 1, 2]), "utf-8-sig")
    options = ["--text", tmp_path / "text", "--context", 24, "--tokens", 48, "--device", device]
    status, out, _ = run(capsys, "check", folder, *options)
    assert status == 0
    assert re.search(
        r"layers\.\*\.mlp\.experts +2 +E = 3, H = 128, I = 128, FP8 in 128 x 128 .* narrowgauge +295\.0 kB",
        out,
    )
    assert re.search(r"lm_head +1 +BF16 +torch +24\.6 kB", out)
    assert re.search("over 46 tokens.*\nnot measured; name the 16-bit model with --original", out)

    ours, reference = map(float, re.search(r"perplexity +([\d.]+) against ([\d.]+)", out).groups())
    model = load(folder, device)  # a window at a time, since another batch may get another plan
    losses = [model(window, labels=window).loss for window in ids.to(device).split(1)]
    assert ours == pytest.approx(math.exp(sum(losses) / len(losses)), rel=2e-3)
    assert reference == pytest.approx(math.exp(twin(ids, labels=ids).loss), rel=1e-2)
    assert 1e-4 < float(re.search(r"KL divergence +([\d.]+)", out)[1]) < 0.02
    assert float(re.search(r"top-1 agreement +([\d.]+)%", out)[1]) > 60


def test_check_quantises_a_wide_model(saved, capsys):
    status, out, _ = run(capsys, "check", saved[0] / "bf16", "--quantize", "w4a8", "--device", "cpu")
    assert status == 0
    assert re.search(
        r"self_attn\.q_proj +2 +\[128, 128\], int4 in groups of 128, dynamic FP8 inputs +narrowgauge +17\.4 kB",
        out,
    )
    assert "it is a router" in out


@pytest.mark.parametrize("in_memory", [True, False])
def test_check_gives_the_loss_against_the_original_too(device, saved, capsys, tmp_path, in_memory):
    folder, ids = saved[0], torch.randint(96, (1, 48))
    (tmp_path / "text").write_text(" ".join(WORDS[token] for token in ids[0]))
    words = [folder / "bf16", "--quantize", "w4a8"] if in_memory else [folder, "--original", folder / "bf16"]
    status, out, _ = run(capsys, "check", *words, "--text", tmp_path / "text", "--device", device)
    whole, share = (map(float, row) for row in re.findall(r"([\d.]+) against ([\d.]+) \((.*)%\)", out))
    (ours, original, change), (same, dequantised, _) = whole, share
    assert (status, same) == (0, ours)
    wide, ids = load(folder / "bf16", device), ids.to(device)
    assert original == pytest.approx(math.exp(wide(ids, labels=ids).loss), rel=1e-4)
    assert original != dequantised
    assert change == pytest.approx(100 * (ours / original - 1), abs=0.01)


def test_check_shows_what_fp8_inputs_cost(saved, capsys, tmp_path):
    (tmp_path / "text").write_text(" ".join(WORDS[::2]))
    assert run(capsys, "quantize", saved[0] / "bf16", tmp_path / "out", "--scheme", "mxfp4")[0] == 0
    divergences = {}
    for flags, inputs in (([], "16-bit inputs"), (["--quantize-inputs"], "dynamic FP8 inputs")):
        status, out, _ = run(capsys, "check", tmp_path / "out", "--text", tmp_path / "text", *flags)
        assert status == 0 and out.count(f"MXFP4, {inputs}") == 5
        divergences[bool(flags)] = float(re.search(r"KL divergence +([\d.]+)", out)[1])
    assert divergences[False] < 3e-4 < 1e-3 < divergences[True]
    status, _, err = run(capsys, "check", saved[0] / "bf16", "--quantize-inputs")
    assert status == 2 and "is not quantised" in err


def test_check_fails_for_a_layer_that_is_not_run(capsys, tmp_path):
    Files(compressed_tensors({"actorder": "group"})).add_int4("a", (16, 128), words=True).write(tmp_path)
    status, out, _ = run(capsys, "check", tmp_path)
    assert status == 1
    assert re.search("refused: .*a.weight_packed .*activation order", out)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("generate {}/bf16 --prompt w1", "add --quantize"),
        ("generate {} --prompt w1 --quantize w4a8", "already quantised"),
        ("generate {} --prompt= --raw", "at least one token"),
        ("generate {} --prompt w1 --temperature nan", "0 or more"),
        ("generate {} --prompt w1 --device tpu", "--device is 'tpu'"),
        ("check {} --original {}/bf16", "--original needs --text"),
        ("check {} --original {} --text {}/config.json", "which is quantised"),
        ("check {}/absent", "no such folder"),
        ("check {} --text {}/absent", "No such file"),
        ("check {} --text {}/bf16/model.safetensors", "not UTF-8"),
        ("check {} --text {}/config.json --context 1", "at least 2"),
    ],
)
def test_mistakes_are_named(saved, capsys, words, message):
    status, out, err = run(capsys, *(word.replace("{}", str(saved[0])) for word in words.split()))
    assert (status, out) == (2, "")
    assert message in err


def test_folder_without_a_tokenizer(capsys, tmp_path):
    save_by_transformers(tiny_model("qwen3_moe", num_hidden_layers=1), tmp_path)
    status, _, err = run(capsys, "generate", tmp_path, "--prompt", "w1")
    assert status == 2
    assert "has no tokenizer" in err


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("tokenizer.json", "WhitespaceSplit", "Homemade", "has no tokenizer that transformers can load"),
        ("tokenizer.json", '"w1": 1,', '"w1": 96,', "gives token 96, but the model has only 96"),
        ("chat_template.jinja", "}}", "}", "chat template fails"),
    ],
)
def test_faulty_tokenizer(saved, capsys, tmp_path, file, old, new, message):
    path = shutil.copytree(saved[0], tmp_path / "model") / file
    path.write_text(path.read_text().replace(old, new))
    status, _, err = run(capsys, "generate", path.parent, "--prompt", "w1", "--device", "cpu")
    assert status == 2
    assert message in err


def predictions(model, ids):
    with torch.no_grad():
        return model(ids).logits[0, :-1].float().log_softmax(dim=1)


@pytest.fixture(scope="module")
def real():
    """The model, its tokenizer, some text, and its predictions of that."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.bfloat16)
    except OSError as error:
        pytest.skip(f"{REAL_MODEL} cannot be downloaded: {error}")
    ids = tokenizer(topics["objects"], return_tensors="pt")["input_ids"][:, :160]
    return model, tokenizer, ids, predictions(model, ids)


@pytest.mark.parametrize(("scheme", "bound"), [("fp8-block", 1.03), ("fp8-channel", 1.03), ("w4a8", 1.02)])
def test_real_model_keeps_its_answers_and_its_perplexity(real, scheme, bound):
    original, tokenizer, ids, wanted = real
    model = quantize(copy.deepcopy(original), scheme)
    assert list(model.config.quantization_config.left_alone) == ["lm_head"]
    prompt = tokenizer("The capital of Italy is Rome. The capital of France is", return_tensors="pt")
    assert tokenizer.decode(model.generate(**prompt, max_new_tokens=2)[0, -2:]) == " Paris."

    if scheme == "w4a8":  # is held to the same int4 weights with bf16 inputs
        with _run_by_torch(model):
            wanted = predictions(model, ids)
    lost = wanted - predictions(model, ids)
    # So short a text knows the ratio of perplexities only to about 2%, so it is allowed three standard errors.
    on_text = lost.gather(1, ids[0, 1:, None])
    assert on_text.mean() < math.log(bound) + 3 * on_text.std() / len(on_text) ** 0.5
    # Its expectation over the reference's own next tokens is far steadier, and is allowed none.
    expected = (wanted.exp() * lost).sum(dim=1).mean()
    assert expected < math.log(bound)
