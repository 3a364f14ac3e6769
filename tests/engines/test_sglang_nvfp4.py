"""NVFP4 experts inside the real SGLang. Their gate and up have different global scales."""

import types
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
import torch
from sglang.srt.layers.moe.token_dispatcher import standard
from sglang.srt.layers.moe.utils import MoeRunnerBackend
from sglang.srt.layers.quantization import modelopt_quant
from sglang.srt.runtime_context import get_flags

from formats import NVFP4_FORMATS, StoredMoE, addresses, on_two_ranks, storages
from narrowgauge.plugins._policy import NotTakenOver
from sglang_setup import empty_moe_layer, engine, forward, load_experts, moe_layer
from support.checks import assert_accurate

pytest_plugins = ["sglang_setup"]


@pytest.fixture(autouse=True)
def on_hopper(monkeypatch: pytest.MonkeyPatch) -> None:
    """There SGLang picks Marlin. Each version asks in its own way."""
    answers = {
        "is_cuda": lambda: True,
        "get_platform": lambda: types.SimpleNamespace(is_blackwell=False),
        "get_device_capability": lambda: (9, 0),
        "_worker_device_capability": lambda: (9, 0),
        "swizzle_blockscale": torch.empty_like,  # it moves its result to a GPU
    }
    for name, answer in answers.items():
        monkeypatch.setattr(modelopt_quant, name, answer, raising=False)


@pytest.mark.parametrize("opted_in", [False, True])
@pytest.mark.parametrize("name", NVFP4_FORMATS)
def test_experts_run_in_16_bits_on_the_tensors_that_were_loaded(
    one_rank: None, policy: Any, monkeypatch: pytest.MonkeyPatch, name: str, opted_in: bool
) -> None:
    monkeypatch.setattr(policy, "fp8_activations", opted_in)
    stored = StoredMoE(NVFP4_FORMATS[name], 96)
    layer = empty_moe_layer(stored, routed_scaling_factor=2.5)
    loaded = {t.data_ptr() for name, t in layer.state_dict().items() if "swizzled" not in name}
    load_experts(layer, stored.tensors())
    assert loaded <= storages(layer) and len(storages(layer) - loaded) == 2  # the global scales
    (line,) = policy.logged
    assert line.endswith("runs NVFP4 MoE layers with 16-bit activations on cpu")
    assert_accurate(forward(layer, stored), stored.expected(2.5))


@pytest.mark.parametrize("name", NVFP4_FORMATS)
def test_reloaded_experts_keep_their_addresses(one_rank: None, name: str) -> None:
    layer, new = moe_layer(StoredMoE(NVFP4_FORMATS[name])), StoredMoE(NVFP4_FORMATS[name])
    before = addresses(layer)
    for tensors in (new.tensors(), []):
        load_experts(layer, tensors)
        assert addresses(layer) == before
        assert_accurate(forward(layer, new), new.expected())


@pytest.mark.parametrize("ep_size", [1, 2])
def test_tensor_and_expert_parallelism(tmp_path: Path, ep_size: int) -> None:
    layers = [StoredMoE(form) for form in NVFP4_FORMATS.values()]

    def work(rank: int, address: str) -> list[torch.Tensor]:
        torch.compiler.set_stance("force_eager")
        on_the_cpu = mock.patch.object(standard, "get_device", return_value="cpu")
        with engine(address, rank, tp_size=2, ep_size=ep_size), on_the_cpu:
            return [forward(moe_layer(stored), stored) for stored in layers]

    for stored, *parts in zip(layers, *on_two_ranks(work, tmp_path), strict=True):
        assert_accurate(sum(part.float() for part in parts), stored.expected())


def test_other_layers_stay_sglangs(one_rank: None, monkeypatch: pytest.MonkeyPatch) -> None:
    stored = StoredMoE(NVFP4_FORMATS["modelopt_nvfp4"])
    for name, value, reason in (
        ("inference_moe_w13_interleaved", True, "are interleaved"),
        ("runner_backend", MoeRunnerBackend.FLASHINFER_CUTLASS, "loaded for flashinfer_cutlass"),
        ("params_dtype", torch.float16, "activations are float16"),
    ):
        layer = empty_moe_layer(stored)
        setattr(layer, name, value)
        with pytest.raises(NotTakenOver, match=reason):
            load_experts(layer, [])
    monkeypatch.setattr(get_flags().moe, "runner_backend", MoeRunnerBackend.MARLIN)
    if hasattr(get_flags().moe, "runner_backend_explicit"):
        monkeypatch.setattr(get_flags().moe, "runner_backend_explicit", True)
    with pytest.raises(NotTakenOver, match="--moe-runner-backend is marlin"):
        moe_layer(stored)
