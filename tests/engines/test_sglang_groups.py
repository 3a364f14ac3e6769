"""MXFP4, MXFP8 and W4A16 experts inside the real SGLang."""

import copy
import functools
import types
from typing import Any
from unittest import mock

import pytest
import sglang
import torch
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.layers.moe.token_dispatcher import standard
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import MoeA2ABackend, MoeRunnerBackend
from sglang.srt.layers.quantization import fp8 as fp8_module
from sglang.srt.layers.quantization import modelopt_quant, mxfp4_flashinfer_cutlass_moe
from sglang.srt.runtime_context import get_flags

import narrowgauge as ng
from formats import (
    GROUP_FORMATS,
    Format,
    StoredGptOss,
    StoredMoE,
    addresses,
    fp8,
    on_two_ranks,
    storages,
)
from narrowgauge.plugins._policy import NotTakenOver
from sglang_setup import empty_moe_layer, engine, forward, load_experts, load_gpt_oss, moe_layer, quant_config
from support import reference
from support.adapters import pair, random_activations
from support.checks import assert_accurate
from support.memory import poisoned

pytest_plugins = ["sglang_setup"]

FP4_IN_FP8 = functools.partial(Format, layout="mxfp4", scale_name="weight_scale_inv", scale_bytes=False)
FORMATS = {name: GROUP_FORMATS[name] for name in ("mxfp4", "ct_mxfp4", "ct_w4a16", "ct_w4a16_g128")} | {
    "deepseek_v4": FP4_IN_FP8(fp8(weight_block_size=[128, 128], scale_fmt="ue8m0")),
    "deepseek_v41": FP4_IN_FP8(fp8(weight_block_size=[32, 32], scale_fmt="ue8m0")),
    "mimo": FP4_IN_FP8(fp8(weight_block_size=[128, 128]), weight_only=True),
    "mxfp8": Format(fp8(quant_method="mxfp8"), "mxfp8", "weight_scale_inv"),
}
GPT_OSS = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0, "with_bias": True}

tells_who_chose = pytest.mark.skipif(
    sglang.__version__ == "0.5.23", reason="every runner counts as the user's"
)


@pytest.fixture
def choose_runner(one_rank, monkeypatch):
    """On Hopper, as SGLang does for some models or as the user does."""
    hopper = types.SimpleNamespace(is_sm90=True, is_sm100=False, is_sm120=False)
    monkeypatch.setattr(fp8_module, "get_platform", lambda: hopper)
    monkeypatch.setattr(mxfp4_flashinfer_cutlass_moe, "is_flashinfer_available", lambda: True)
    monkeypatch.setattr(modelopt_quant, "_worker_device_capability", lambda: (9, 0), raising=False)

    def choose(name, by_user=False):
        monkeypatch.setattr(get_flags().moe, "runner_backend", MoeRunnerBackend(name))
        if sglang.__version__ != "0.5.23":
            monkeypatch.setattr(get_flags().moe, "runner_backend_explicit", by_user)

    return choose


@pytest.mark.parametrize("name", FORMATS)
def test_experts_run_on_the_tensors_that_were_loaded_or_reloaded(one_rank, name):
    old, new = (
        StoredMoE(FORMATS[name], 128 if name in ("ct_w4a16_g128", "deepseek_v4", "mimo") else 96)
        for _ in range(2)
    )
    layer = empty_moe_layer(old, routed_scaling_factor=2.5)
    before = storages(layer), addresses(layer)
    for stored, tensors in ((old, old.tensors()), (new, new.tensors()), (new, [])):
        getattr(layer.quant_method, "restore_weights_before_loading", id)(layer)
        load_experts(layer, tensors)
        assert (storages(layer), addresses(layer)) == before
        assert_accurate(forward(layer, stored), stored.expected(2.5))
    assert all(parameter.is_contiguous() for parameter in layer.parameters())


@pytest.mark.parametrize("opted_in", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_activations_are_fp8_if_the_checkpoint_or_the_user_asks(
    one_rank: None, policy: Any, monkeypatch: pytest.MonkeyPatch, name: str, opted_in: bool
) -> None:
    monkeypatch.setattr(policy, "fp8_activations", opted_in)
    stored = StoredMoE(FORMATS[name])
    in_fp8 = opted_in or not stored.form.weight_only
    assert_accurate(forward(moe_layer(stored), stored), stored.expected(quantize_inputs=in_fp8))
    (line,) = policy.logged
    assert line.endswith(f"MoE layers with {'FP8' if in_fp8 else '16-bit'} activations on cpu")


@pytest.mark.parametrize("name", ["mxfp4", "mimo"])
def test_float16_stays_sglangs_unless_it_is_quantised(
    one_rank: None, policy: Any, monkeypatch: pytest.MonkeyPatch, name: str
) -> None:
    monkeypatch.setattr(policy, "strict", False)
    stored = StoredMoE(FORMATS[name])
    stored.x = stored.x.half()
    assert empty_moe_layer(stored).runner_backend is not None
    (line,) = policy.logged
    assert "to SGLang: their activations are float16" in line
    monkeypatch.setattr(policy, "fp8_activations", True)
    assert_accurate(forward(moe_layer(stored), stored), stored.expected(quantize_inputs=True))


def test_w4a16_in_float16_has_the_float16_scales_that_hoppers_kernels_need(one_rank: None) -> None:
    stored = StoredMoE(FORMATS["ct_w4a16"])
    stored.x = stored.x.half()
    layer = moe_layer(stored)
    assert layer.w13_weight_scale.dtype == layer.w2_weight_scale.dtype == torch.float16
    assert_accurate(forward(layer, stored), stored.expected())


def test_weight_only_experts_use_tokens_that_come_quantised(one_rank: None) -> None:
    stored = StoredMoE(FORMATS["mimo"])
    x, routing = (
        random_activations(stored.x.shape, "cpu"),
        StandardTopKOutput(stored.weights, stored.ids, None),
    )
    out = moe_layer(stored)(poisoned(x.shape, torch.bfloat16, "cpu"), routing, pre_quant_input=pair(x))
    assert_accurate(
        out, reference.moe(x.dequantize(torch.bfloat16), stored.experts(), stored.weights, stored.ids)
    )


@tells_who_chose
@pytest.mark.parametrize("runner", ["marlin", "flashinfer_mxfp4"])
def test_a_runner_that_sglang_picked_is_replaced(choose_runner, runner):
    choose_runner(runner)
    stored = StoredMoE(FORMATS["deepseek_v4"])
    layer = moe_layer(stored, routed_scaling_factor=2.5, swiglu_limit=1.0)
    assert (
        type(layer.quant_method) is fp8_module.Fp8MoEMethod and not layer.dispatcher.skip_local_expert_mapping
    )
    assert_accurate(forward(layer, stored), stored.expected(2.5, limit=1.0))


@pytest.mark.parametrize(("name", "runner"), [("deepseek_v4", "marlin"), ("mxfp4", "marlin")])
def test_a_runner_that_the_user_names_is_left_alone(choose_runner, name, runner):
    choose_runner(runner, by_user=True)
    with pytest.raises(NotTakenOver, match=f"--moe-runner-backend is {runner}"):
        empty_moe_layer(StoredMoE(FORMATS[name]))


@tells_who_chose
def test_mxfp8_experts_of_a_checkpoint_of_mixed_formats(choose_runner):
    choose_runner("marlin")
    layers = {"model.layers.0.mlp.experts": {"quant_algo": "MXFP8"}}
    config = modelopt_quant.ModelOptMixedPrecisionConfig.from_config(
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers, "packed_modules_mapping": {}}
    )
    stored = StoredMoE(FORMATS["mxfp8"])
    assert_accurate(forward(moe_layer(stored, config=config), stored), stored.expected())


def gpt_oss_layer(stored):
    return load_gpt_oss(empty_moe_layer(stored, **GPT_OSS), stored)


@pytest.mark.parametrize("opted_in", [False, True])
@pytest.mark.parametrize("runner", ["triton", pytest.param("marlin", marks=tells_who_chose)])
def test_gpt_oss(choose_runner, policy, monkeypatch, runner, opted_in):
    choose_runner(runner)
    monkeypatch.setattr(policy, "fp8_activations", opted_in)
    stored = StoredGptOss(96)
    assert_accurate(forward(gpt_oss_layer(stored), stored), stored.expected(quantize_inputs=opted_in))


def test_minimax_m3s_activation(one_rank):
    stored, values = StoredMoE(FORMATS["mxfp8"]), 2 * torch.randn(4, 64)
    ours = {"activation": "swiglu_oai", "alpha": 1.7, "limit": 1.5}
    with torch.compiler.set_stance("force_eager"):
        theirs = fused_moe.swiglu_no_interleaved_with_alpha_and_limit(values, 1.7, 1.5)
    torch.testing.assert_close(ng.act_and_mul(values, **ours), theirs)
    layer = moe_layer(
        stored, gemm1_alpha=1.7, gemm1_beta=1.0, gemm1_clamp_limit=1.5, gate_up_interleaved=False
    )
    assert_accurate(forward(layer, stored), stored.expected(**ours))


def test_kimi_k3s_activation(one_rank):
    stored = StoredMoE(FORMATS["ct_mxfp4"])
    layer = moe_layer(
        stored, activation="situ", gemm1_alpha=0.5, gemm1_clamp_limit=2.0, gate_up_interleaved=False
    )
    assert_accurate(forward(layer, stored), stored.expected(activation="situ", alpha=0.5, beta=2.0))


@pytest.mark.parametrize("ep_size", [1, 2])
def test_tensor_and_expert_parallelism(tmp_path, ep_size):
    """Half of gpt-oss's 224 cuts a group: the ranks get 128 and 96."""
    layers = [StoredGptOss(224), *(StoredMoE(FORMATS[name]) for name in ("deepseek_v4", "ct_w4a16", "mxfp8"))]

    def work(rank, address):
        torch.compiler.set_stance("force_eager")
        on_the_cpu = mock.patch.object(standard, "get_device", return_value="cpu")
        with engine(address, rank, tp_size=2, ep_size=ep_size), on_the_cpu:
            built = [gpt_oss_layer(layers[0]), *map(moe_layer, layers[1:])]
            return [forward(*pair) for pair in zip(built, layers, strict=True)]

    for stored, *parts in zip(layers, *on_two_ranks(work, tmp_path), strict=True):
        assert not torch.equal(*parts)
        assert_accurate(sum(part.float() for part in parts), stored.expected())


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("mxfp8", {"gemm1_alpha": 1.7, "gemm1_clamp_limit": 7.0}, "may be interleaved"),
        ("mxfp4", GPT_OSS | {"gemm1_beta": 0.5}, "is not act"),
        ("mxfp4", {"gemm1_clamp_limit": 7.0}, "is not act"),
        ("mxfp4", {"activation": "situ", "gemm1_alpha": 4.0}, "activation is situ"),
        ("deepseek_v4", {"with_bias": True}, "biases"),
        ("ct_w4a16", {"use_weight_loader_fused": True}, "stacks the experts"),
    ],
)
def test_other_layers_stay_sglangs(one_rank, name, settings, reason):
    with pytest.raises(NotTakenOver, match=reason):
        empty_moe_layer(StoredMoE(FORMATS[name]), **settings)


def test_other_settings_are_left_alone(one_rank, monkeypatch):
    settings = copy.deepcopy(FORMATS["ct_w4a16"].config)
    settings["config_groups"]["0"]["weights"]["symmetric"] = False
    with pytest.raises(NotTakenOver, match="zero points"):
        empty_moe_layer(StoredMoE(Format(settings, "int4g32")))
    stored = StoredMoE(FORMATS["deepseek_v4"])
    config = quant_config(stored.form)
    config.dequant_fp4_to_fp8 = True
    with pytest.raises(NotTakenOver, match="requantise"):
        empty_moe_layer(stored, config=config)
    monkeypatch.setattr(get_flags().moe, "a2a_backend", MoeA2ABackend.DEEPEP)
    with pytest.raises(NotTakenOver, match="--moe-a2a-backend is deepep"):
        empty_moe_layer(stored)
