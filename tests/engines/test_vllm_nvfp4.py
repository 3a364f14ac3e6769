"""NVFP4 experts inside the real vLLM. Their gate and up have different global scales."""

import functools
from pathlib import Path
from typing import Any

import pytest
import torch

from formats import EXPERTS, NVFP4_FORMATS, StoredMoE, on_two_ranks, storages
from narrowgauge.plugins._policy import NotTakenOver
from support.checks import assert_accurate
from support.memory import bits
from vllm_setup import empty_moe_layer, engine, forward, load_experts, moe_layer

pytest_plugins = ["vllm_setup"]
pytestmark = pytest.mark.usefixtures("on_hopper")


@pytest.mark.parametrize("opted_in", [False, True])
@pytest.mark.parametrize("name", NVFP4_FORMATS)
def test_experts_run_in_16_bits_on_the_tensors_that_were_loaded(
    config: Any, policy: Any, monkeypatch: pytest.MonkeyPatch, name: str, opted_in: bool
) -> None:
    monkeypatch.setattr(policy, "fp8_activations", opted_in)
    stored = StoredMoE(NVFP4_FORMATS[name], 96)
    layer = empty_moe_layer(stored)
    experts, before = layer.routed_experts, storages(layer)
    load_experts(experts, stored.tensors())
    experts.quant_method.process_weights_after_loading(experts)
    assert len(storages(layer) - before) == 2  # the global scales
    (line,) = policy.logged
    assert line.endswith("runs NVFP4 MoE layers with 16-bit activations on cpu")
    assert_accurate(forward(config, layer, stored), stored.expected())


@pytest.mark.parametrize("name", NVFP4_FORMATS)
def test_reloaded_experts_keep_their_addresses(config: Any, load_then_reload: Any, name: str) -> None:
    old, new = StoredMoE(NVFP4_FORMATS[name]), StoredMoE(NVFP4_FORMATS[name])
    layer = empty_moe_layer(new)
    loads = (functools.partial(load_experts, layer.routed_experts, s.tensors()) for s in (old, new))
    load_then_reload(layer, *loads)
    assert_accurate(forward(config, layer, new), new.expected())


@pytest.mark.parametrize("name", NVFP4_FORMATS)
def test_the_gates_global_scale_serves_an_up_that_has_none(config: Any, name: str) -> None:
    stored = StoredMoE(NVFP4_FORMATS[name])
    for parts in stored.parts:
        parts["up"].global_scale.copy_(parts["gate"].global_scale)
    absent = {("up", "weight_scale_2"), ("up", "weight_global_scale")}
    layer = moe_layer(stored, tensors=[each for each in stored.tensors() if each[1:3] not in absent])
    assert_accurate(forward(config, layer, stored), stored.expected())


def test_global_scales_move_with_their_experts(config: Any) -> None:
    stored = StoredMoE(NVFP4_FORMATS["modelopt_nvfp4"])
    layer, expected = moe_layer(stored), stored.expected()
    for tensor in layer.routed_experts.get_expert_weights():  # what the load balancer moves
        bits(tensor).copy_(bits(tensor).flip(0))
    stored.ids = EXPERTS - 1 - stored.ids
    assert_accurate(forward(config, layer, stored), expected)


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_tensor_and_expert_parallelism(model_config: Any, tmp_path: Path, expert_parallel: bool) -> None:
    layers = [StoredMoE(form) for form in NVFP4_FORMATS.values()]

    def work(rank: int, address: str) -> list[torch.Tensor]:
        with engine(model_config, address, rank, 2, enable_expert_parallel=expert_parallel) as config:
            return [
                forward(config, moe_layer(stored, f"model.layers.{index}.mlp.experts"), stored)
                for index, stored in enumerate(layers)
            ]

    for stored, *parts in zip(layers, *on_two_ranks(work, tmp_path), strict=True):
        assert_accurate(sum(part.float() for part in parts), stored.expected())


def test_other_layers_stay_vllms(config: Any, monkeypatch: pytest.MonkeyPatch) -> None:
    stored = StoredMoE(NVFP4_FORMATS["modelopt_nvfp4"], 48)
    with pytest.raises(NotTakenOver, match="I = 48 is not a multiple of 32"):
        empty_moe_layer(stored)
    stored.intermediate, stored.x = 64, stored.x.half()
    monkeypatch.setattr(config.model_config, "dtype", torch.float16)
    with pytest.raises(NotTakenOver, match="activations are float16"):
        empty_moe_layer(stored)
