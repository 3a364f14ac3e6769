"""The plug-ins' switches and decisions. tests/engines drives them through the real engines."""

import dataclasses
import logging
import os
import sys

import pytest
import torch

import narrowgauge as ng
from narrowgauge.plugins import _policy, sglang, vllm
from narrowgauge.plugins._hooks import checked_hooks
from narrowgauge.plugins._layers import GROUP_KINDS, W4A16, as_options, weight_only_obstacle
from narrowgauge.plugins._policy import NotTakenOver, Policy, requested_parts
from support.calls import random_experts
from support.checks import refused

CPU = torch.device("cpu")
HOOKS = {}


@pytest.fixture(autouse=True)
def clean_settings(monkeypatch, caplog):
    for name in (
        "NARROWGAUGE",
        "NARROWGAUGE_BLOCK",
        "NARROWGAUGE_STRICT",
        "NARROWGAUGE_ANY_DEVICE",
        "NARROWGAUGE_FP8_ACTIVATIONS",
    ):
        monkeypatch.delenv(name, raising=False)
    caplog.set_level(logging.INFO)


@pytest.mark.parametrize("value", ["", "0"])
def test_nothing_of_an_engine_is_touched_until_it_is_asked_for(monkeypatch, value):
    monkeypatch.setenv("NARROWGAUGE", value)
    before = set(sys.modules)
    sglang.register()
    vllm.register()
    assert set(sys.modules) == before


@pytest.mark.parametrize(
    ("value", "parts"), [("1", {"linear", "moe"}), ("moe", {"moe"}), ("linear", {"linear"})]
)
def test_the_switch_picks_the_parts(monkeypatch, value, parts):
    monkeypatch.setenv("NARROWGAUGE", value)
    assert set(requested_parts()) == parts


def test_a_mistyped_switch_stops_either_engine(monkeypatch):
    monkeypatch.setenv("NARROWGAUGE", "on")
    with refused("NARROWGAUGE", "'on'"):
        vllm.register()
    with pytest.raises(SystemExit, match="NARROWGAUGE is 'on'"):
        sglang.register()


def test_only_hopper_is_taken_over_unasked(device, monkeypatch):
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    assert Policy("Engine").takes("layers", device, lambda: None) == is_hopper
    monkeypatch.setenv("NARROWGAUGE_ANY_DEVICE", "1")
    assert Policy("Engine").takes("layers", device, lambda: None)
    assert not Policy("Engine").takes("layers", torch.device("meta"), lambda: None)


@pytest.mark.parametrize("capability", [(8, 9), (10, 0), (12, 0)])
def test_ada_and_blackwell_are_taken_over_only_on_request(monkeypatch, capability):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr("narrowgauge.init", lambda device: None)  # as if a back end served it
    assert not Policy("Engine").takes("layers", torch.device("cuda", 0), lambda: None)
    monkeypatch.setenv("NARROWGAUGE_ANY_DEVICE", "1")
    assert Policy("Engine").takes("layers", torch.device("cuda", 0), lambda: None)


def test_each_decision_is_logged_once(monkeypatch, caplog):
    monkeypatch.setenv("NARROWGAUGE_ANY_DEVICE", "1")
    policy = Policy("Engine")
    for _ in range(3):
        assert policy.takes("plain layers", CPU, lambda: None)
        assert not policy.takes("odd layers", CPU, lambda: "they are odd")
    assert not policy.takes("new layers", CPU, lambda: object().bias)
    assert not policy.takes("newer layers", CPU, lambda: len())
    taken, odd, new, newer = caplog.messages
    assert "differs from the tested one" in newer and "argument" in newer
    assert taken.endswith("runs plain layers on cpu")
    assert odd == "narrowgauge leaves odd layers to Engine: they are odd"
    assert "differs from the tested one" in new and "bias" in new


@pytest.mark.parametrize(("found", "is_tested"), [("1.2", True), ("2.0+cu130", True), ("2.0.1", False)])
def test_an_untested_version_gets_a_line_even_where_leaving_is_an_error(
    monkeypatch, caplog, found, is_tested
):
    monkeypatch.setenv("NARROWGAUGE_STRICT", "1")
    Policy("Engine").note_version(found, ("1.2", "2.0"))
    line = f"narrowgauge {ng.__version__} has been tested with Engine 1.2 and 2.0, and not with this version, {found}"
    assert caplog.record_tuples == ([] if is_tested else [("engine.narrowgauge", logging.WARNING, line)])


def test_the_strict_setting_makes_leaving_an_error(monkeypatch):
    monkeypatch.setenv("NARROWGAUGE_STRICT", "1")
    with pytest.raises(NotTakenOver, match="not a Hopper GPU"):
        Policy("Engine").takes("layers", CPU, lambda: None)


def test_an_extra_is_left_with_a_line_even_if_strict(monkeypatch, caplog):
    monkeypatch.setenv("NARROWGAUGE_STRICT", "1")
    monkeypatch.setenv("NARROWGAUGE_ANY_DEVICE", "1")
    assert not Policy("Engine").takes("routing", CPU, lambda: "it is odd", extra=True)
    line = "narrowgauge leaves routing to Engine: it is odd"
    assert caplog.record_tuples == [("engine.narrowgauge", logging.INFO, line)]


@pytest.mark.parametrize("kind", GROUP_KINDS)
def test_weight_only_layers_are_left_where_hopper_has_no_kernel_of_its_own(kind: str) -> None:
    assert weight_only_obstacle(kind, torch.bfloat16) is None
    assert (weight_only_obstacle(kind, torch.float16) is None) == (kind == W4A16)


def test_fp8_activations_are_a_request(monkeypatch):
    assert not Policy("Engine").fp8_activations
    monkeypatch.setenv("NARROWGAUGE_FP8_ACTIVATIONS", "1")
    assert Policy("Engine").fp8_activations
    monkeypatch.setenv("NARROWGAUGE_FP8_ACTIVATIONS", "yes")
    with refused("NARROWGAUGE_FP8_ACTIVATIONS", "'yes'"):
        Policy("Engine")


@pytest.mark.parametrize(
    ("target", "hook", "complaint"),
    [
        ("os.path.relpath", lambda original, path, start=None: None, None),
        ("os.path.relpath", lambda original, path, *args, **kwargs: None, None),
        ("os.path.relpath", lambda original, path: None, "takes (path, start), and not (path)"),
        ("os.path.relpath", lambda original, start, *args, **kwargs: None, "and not (start)"),
        ("os.path.renamed", lambda original: None, "renamed"),
        ("no_such_engine.apply", lambda original: None, "no_such_engine"),
    ],
)
def test_hooks_are_installed_all_or_none(monkeypatch, caplog, target, hook, complaint):
    hooks = {"os.path.basename": lambda original, p: None, target: hook}
    monkeypatch.setattr(sys.modules[__name__], "HOOKS", hooks)
    assert checked_hooks(Policy("Engine"), "every layer", __name__) == ({} if complaint else hooks)
    assert complaint in caplog.text if complaint else not caplog.text


def test_the_block_is_taken_with_the_moe_layers_unless_it_is_turned_off(monkeypatch):
    for parts, block in (("linear", False), ("moe", True), ("1", True)):
        monkeypatch.setenv("NARROWGAUGE", parts)
        assert Policy("Engine").block == block
    monkeypatch.setenv("NARROWGAUGE_BLOCK", "0")
    assert not Policy("Engine").block
    monkeypatch.setenv("NARROWGAUGE_BLOCK", "1")
    monkeypatch.setenv("NARROWGAUGE", "linear")
    with refused("NARROWGAUGE_BLOCK", "linear"):
        Policy("Engine")


def test_only_weight_only_experts_get_fast_accumulate():
    experts = random_experts(CPU, 2, 128, 128, "int4")
    assert as_options(False, None, experts, None) is None
    weight_only = dataclasses.replace(experts, quantize_inputs=False)
    assert as_options(False, None, weight_only, 7) == ng.Options(fast_accumulate=True, expected_rows=7)


@pytest.mark.parametrize(("ranks", "given", "expected"), [(1, None, None), (2, None, "0"), (2, "1", "1")])
def test_calls_do_not_start_early_where_there_are_collectives(monkeypatch, ranks, given, expected):
    environment = {"NARROWGAUGE_ANY_DEVICE": "1"} | ({"NARROWGAUGE_EARLY_START": given} if given else {})
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: ranks)
    assert Policy("vLLM").takes("layers", CPU, lambda: None)
    assert environment.get("NARROWGAUGE_EARLY_START") == expected


@pytest.mark.parametrize(
    ("back_end", "warns"),
    [
        ("sm90 (wgmma, TMA) on NVIDIA H100, 132 SMs", True),
        ("sm90 (wgmma, TMA) on NVIDIA H100, 132 SMs, without early starts", False),
        ("portable (mma.sync, cp.async) on NVIDIA L40S, 142 SMs", False),
    ],
)
def test_the_log_says_when_it_was_too_late_to_stop_early_starts(monkeypatch, caplog, back_end, warns):
    monkeypatch.setattr(os, "environ", {"NARROWGAUGE_ANY_DEVICE": "1"})
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(_policy, "describe_device", lambda _: back_end)
    assert Policy("vLLM").takes("layers", CPU, lambda: None)
    assert ("before NARROWGAUGE_EARLY_START was 0" in caplog.text) == warns
