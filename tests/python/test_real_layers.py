"""Promise 2 on trained weights and real activations, through examples/real_layers.py."""

import importlib.util
import os
from pathlib import Path

import pytest

from support.calls import Call
from support.checks import assert_accurate, outputs_by_plan

# What FP8 itself costs on these layers is about 5%. Weights that were loaded wrongly would be off by 100%.
MEDIAN_ERROR_AGAINST_UNQUANTISED = 0.08


@pytest.fixture(scope="module")
def example():
    path = Path(__file__).parents[2] / "examples" / "real_layers.py"
    spec = importlib.util.spec_from_file_location("real_layers", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def saved_layers(example, tmp_path_factory):
    if path := os.environ.get("NARROWGAUGE_REAL_LAYERS"):
        return Path(path)
    try:
        layers = example.download_layers(example.EXPORTED_LAYERS)
    except example.ModelUnavailableError as error:
        pytest.skip(str(error))
    path = tmp_path_factory.mktemp("real") / "layers.safetensors"
    example.save_layers(layers, path)
    return path


def test_real_layers(device, example, saved_layers):
    layers = example.load_layers(saved_layers)
    assert layers
    for layer in layers:
        call = Call(*layer.arguments(device))
        expected = call.expected()
        median, _ = example.median_and_worst_error(expected.cpu(), layer.unquantised)
        assert median < MEDIAN_ERROR_AGAINST_UNQUANTISED, layer.name
        for tokens, batch in [(64, 16), (len(call.ids), None)]:
            for plan, out in outputs_by_plan(call.rows(0, tokens), batch):
                assert_accurate(out, expected[:tokens], f"{plan} on {layer.name}")


def test_the_example_runs_from_a_small_file(example, saved_layers, capsys):
    assert saved_layers.stat().st_size < 25e6
    assert example.main(["--layers", str(saved_layers)]) == 0
    assert capsys.readouterr().out.count(" cpu ") == example.EXPORTED_LAYERS
