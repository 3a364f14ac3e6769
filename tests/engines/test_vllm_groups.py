"""MXFP4, MXFP8 and W4A16 experts inside the real vLLM."""

import copy
import functools
import types
from typing import Any

import pytest
import torch
from vllm.config.quantization import resolve_quantization_config
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.models.gpt_oss import GptOssForCausalLM, GptOssModel, GptOssRoutedExperts
from vllm.model_inspection import collect_layer_backends

import narrowgauge as ng
from formats import (
    EXPERTS,
    GROUP_FORMATS,
    Format,
    StoredGptOss,
    StoredMoE,
    fp8,
    on_two_ranks,
    storages,
)
from narrowgauge.plugins._policy import NotTakenOver
from support.checks import assert_accurate
from vllm_setup import empty_moe_layer, engine, forward, load_experts, moe_layer

pytest_plugins = ["vllm_setup"]

FORMATS = GROUP_FORMATS | {
    "deepseek_v4": Format(fp8(weight_block_size=[128, 128], quant_method="deepseek_v4_fp8"), "mxfp4"),
    "modelopt_mxfp8": Format(
        {"quant_method": "modelopt_mxfp8", "quant_algo": "MXFP8", "ignore": []}, "mxfp8"
    ),
}


pytestmark = pytest.mark.usefixtures("on_hopper")


@pytest.mark.parametrize("name", FORMATS)
def test_experts_run_on_the_tensors_that_were_loaded(config, name):
    stored = StoredMoE(FORMATS[name], 128 if name == "ct_w4a16_g128" else 96)
    layer = empty_moe_layer(stored)
    experts, before = layer.routed_experts, storages(layer)
    load_experts(experts, stored.tensors())
    experts.quant_method.process_weights_after_loading(experts)
    assert storages(layer) == before and experts.w13_weight.shape[1] == 2 * stored.intermediate
    assert_accurate(forward(config, layer, stored), stored.expected())
    backend = "NarrowgaugeWeightOnlyExperts" if stored.form.weight_only else "NarrowgaugeStandardExperts"
    assert [row.backend for row in collect_layer_backends(layer)] == [backend]


@pytest.mark.parametrize("opted_in", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_activations_are_fp8_if_the_checkpoint_or_the_user_asks(
    config: Any, policy: Any, monkeypatch: pytest.MonkeyPatch, name: str, opted_in: bool
) -> None:
    monkeypatch.setattr(policy, "fp8_activations", opted_in)
    stored = StoredMoE(FORMATS[name])
    in_fp8 = opted_in or not stored.form.weight_only
    layer = moe_layer(stored)
    (line,) = policy.logged
    assert line.endswith(f"MoE layers with {'FP8' if in_fp8 else '16-bit'} activations on cpu")
    assert_accurate(forward(config, layer, stored), stored.expected(quantize_inputs=in_fp8))


def in_float16(config: Any, monkeypatch: pytest.MonkeyPatch, name: str) -> StoredMoE:
    monkeypatch.setattr(config.model_config, "dtype", torch.float16)
    stored = StoredMoE(FORMATS[name])
    stored.x = stored.x.half()
    return stored


@pytest.mark.parametrize("name", ["mxfp4", "ct_mxfp8_a16"])
def test_float16_stays_vllms_unless_it_is_quantised(
    config: Any, policy: Any, monkeypatch: pytest.MonkeyPatch, name: str
) -> None:
    monkeypatch.setattr(policy, "strict", False)
    stored = in_float16(config, monkeypatch, name)
    assert empty_moe_layer(stored).routed_experts.quant_method.experts_cls is MarlinExperts
    (line,) = policy.logged
    assert "to vLLM: their activations are float16" in line
    monkeypatch.setattr(policy, "fp8_activations", True)
    layer = moe_layer(stored, "model.layers.1.mlp.experts")
    assert_accurate(forward(config, layer, stored), stored.expected(quantize_inputs=True))


def test_w4a16_in_float16_has_the_float16_scales_that_hoppers_kernels_need(
    config: Any, monkeypatch: pytest.MonkeyPatch
) -> None:
    stored = in_float16(config, monkeypatch, "ct_w4a16")
    layer = moe_layer(stored)
    experts = layer.routed_experts
    assert experts.w13_weight_scale.dtype == experts.w2_weight_scale.dtype == torch.float16
    assert_accurate(forward(config, layer, stored), stored.expected())


@pytest.mark.parametrize("name", FORMATS)
def test_reloaded_experts_keep_their_addresses(config, load_then_reload, name):
    old, new = StoredMoE(FORMATS[name]), StoredMoE(FORMATS[name])
    layer = empty_moe_layer(new)
    loads = (functools.partial(load_experts, layer.routed_experts, s.tensors()) for s in (old, new))
    load_then_reload(layer, *loads)
    assert_accurate(forward(config, layer, new), new.expected())


@pytest.mark.parametrize(
    ("theirs", "ours", "module"),
    [
        (
            {
                "activation": "swigluoai_uninterleave",
                "swiglu_limit": 1.5,
                "swiglu_alpha": 1.7,
                "swiglu_beta": 1.0,
            },
            {"activation": "swiglu_oai", "limit": 1.5, "alpha": 1.7, "beta": 1.0},
            lambda: activation.SiluAndMulWithClamp(1.5, 1.7, 1.0),
        ),
        (
            {"activation": "situ", "activation_situ_beta": 0.5, "activation_situ_linear_beta": 2.0},
            {"activation": "situ", "alpha": 0.5, "beta": 2.0},
            lambda: activation.SituAndMul(0.5, 2.0),
        ),
        ({"swiglu_limit": 0.5}, {"limit": 0.5}, lambda: activation.SiluAndMulWithClamp(0.5)),
    ],
)
def test_activations(config, theirs, ours, module):
    stored, values = StoredMoE(FORMATS["modelopt_mxfp8"]), 2 * torch.randn(4, 64)
    torch.testing.assert_close(ng.act_and_mul(values, **ours), module().forward_native(values))
    assert_accurate(forward(config, moe_layer(stored, **theirs), stored), stored.expected(**ours))


def empty_gpt_oss_layer(stored):
    return empty_moe_layer(
        stored,
        quantization=get_quantization_config("gpt_oss_mxfp4")(),
        has_bias=True,
        activation="swigluoai",
        routed_experts_cls=GptOssRoutedExperts,
    )


def load_gpt_oss(config, layer, stored):
    """By the model's own loader, which gives each rank whole groups."""
    model = object.__new__(GptOssModel)
    torch.nn.Module.__init__(model)
    model.mlp = torch.nn.ModuleDict({"experts": layer})
    model.parallel_config = config.parallel_config
    model.config = types.SimpleNamespace(
        num_local_experts=EXPERTS,
        intermediate_size=stored.intermediate,
        quantization_config=stored.form.config,
    )
    named = ((f"mlp.experts.{name}", tensor) for name, tensor in stored.tensors())
    assert len(model.load_weights(GptOssForCausalLM.hf_to_vllm_mapper.apply(named))) == 6


@pytest.mark.parametrize("opted_in", [False, True])
def test_gpt_oss_is_reloaded(config, load_then_reload, policy, monkeypatch, opted_in):
    monkeypatch.setattr(policy, "fp8_activations", opted_in)
    old, new = StoredGptOss(96), StoredGptOss(96)
    layer = empty_gpt_oss_layer(new)
    load_then_reload(
        layer, *(functools.partial(load_gpt_oss, config, layer, stored) for stored in (old, new))
    )
    assert_accurate(forward(config, layer, new), new.expected(quantize_inputs=opted_in))


def test_tensor_parallelism(model_config, tmp_path):
    """Half of gpt-oss's 224 cuts a group: the ranks get 128 and 96."""
    gpt_oss = StoredGptOss(224)
    others = [StoredMoE(FORMATS[name]) for name in ("deepseek_v4", "ct_w4a16", "modelopt_mxfp8")]

    def work(rank, address):
        with engine(model_config, address, rank, 2) as config:
            layer = empty_gpt_oss_layer(gpt_oss)
            load_gpt_oss(config, layer, gpt_oss)
            layer.routed_experts.quant_method.process_weights_after_loading(layer.routed_experts)
            layers = [
                layer,
                *(moe_layer(s, f"model.layers.{i}.mlp.experts") for i, s in enumerate(others, 1)),
            ]
            return [forward(config, *pair) for pair in zip(layers, [gpt_oss, *others], strict=True)]

    for stored, *parts in zip([gpt_oss, *others], *on_two_ranks(work, tmp_path), strict=True):
        assert not torch.equal(*parts)
        assert_accurate(sum(part.float() for part in parts), stored.expected())


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"symmetric": False}, "zero points"),
        ({"num_bits": 8}, "not int4"),
    ],
)
def test_other_integer_weights_stay_vllms(config, change, reason):
    settings = copy.deepcopy(FORMATS["ct_w4a16"].config)
    settings["config_groups"]["0"]["weights"] |= change
    with pytest.raises(NotTakenOver, match=reason):
        empty_moe_layer(StoredMoE(Format(settings, "int4g32")))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"activation": "swigluoai"}, "activation is swigluoai"),
        ({"activation": "swiglustep"}, "activation is swiglustep"),
        ({"activation": "situ", "activation_situ_beta": 4.0}, "SiTU has the betas"),
        ({"swiglu_alpha": 1.702}, "is not act"),
    ],
)
def test_other_activations_stay_vllms(config, settings, reason):
    with pytest.raises(NotTakenOver, match=reason):
        empty_moe_layer(StoredMoE(FORMATS["mxfp4"]), **settings)


def test_the_users_choice_of_arithmetic_is_left_alone(config, monkeypatch):
    stored = StoredMoE(FORMATS["deepseek_v4"])
    monkeypatch.setenv("VLLM_HUMMING_INPUT_QUANT_CONFIG", '{"dtype": "int8"}')
    with pytest.raises(NotTakenOver, match="VLLM_HUMMING_INPUT_QUANT_CONFIG"):
        empty_moe_layer(stored)
    monkeypatch.setenv("VLLM_STRICT_QUANT_SCHEME", "1")
    with pytest.raises(NotTakenOver, match="VLLM_STRICT_QUANT_SCHEME"):
        empty_moe_layer(stored)
    choice = resolve_quantization_config(None, {"moe": {"activation": "mxfp8"}})
    monkeypatch.setattr(config.model_config, "quantization_config", choice)
    with pytest.raises(NotTakenOver, match="--quantization-config"):
        empty_moe_layer(stored)
