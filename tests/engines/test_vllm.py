"""The plug-in inside the real vLLM: its discovery, layers and loaders, with products on the CPU back end."""

import copy
import dataclasses
import functools
import logging
from typing import Any
from unittest import mock

import pytest
import torch
import vllm
from vllm import envs
from vllm.config.quantization import resolve_quantization_config
from vllm.model_executor.kernels import linear as linear_kernels
from vllm.model_executor.kernels.linear.mixed_precision.cutlass import CutlassW4A8LinearKernel
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.modular_kernel import ExpertTokensMetadata, FusedMoEKernel
from vllm.model_executor.layers.fused_moe.oracle.fp8 import select_fp8_moe_backend
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation, get_input_quant_key
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_int8,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym, kFp8Static128BlockSym
from vllm.model_inspection import collect_layer_backends
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.ubatch_utils import SMControlContextManager

import narrowgauge as ng
from formats import (
    EXPERTS,
    FORMATS,
    HIDDEN,
    INT8,
    TOKENS,
    TOP_K,
    StoredLinear,
    StoredMoE,
    StoredOutlier,
    on_two_ranks,
    with_field,
)
from narrowgauge.plugins._policy import NotTakenOver
from narrowgauge.plugins.vllm import _TESTED_VERSIONS, register
from support import reference
from support.adapters import random_activations, values_of, watch_options
from support.calls import quantized
from support.checks import assert_accurate, row_errors
from support.memory import bits, poison_rows
from vllm_setup import (
    empty_linear_layer,
    empty_moe_layer,
    engine,
    forward,
    linear_layer,
    load_experts,
    moe_layer,
    quant_config,
)

pytest_plugins = ["vllm_setup"]

MOE = [name for name in FORMATS if name not in ("w8a8_fp8", "ue8m0")]
LINEAR = [name for name in FORMATS if name not in ("w8a8_fp8", "w4afp8")]
STATIC = ["static", "modelopt", "ct_static"]


def test_only_another_version_gets_a_line(monkeypatch):
    assert vllm.__version__ in _TESTED_VERSIONS
    monkeypatch.setattr(vllm, "__version__", "9.9.9")
    with mock.patch.object(logging.getLogger("vllm.narrowgauge"), "log") as log:
        register()
    assert log.call_args.args[1].endswith("and not with this version, 9.9.9")


def test_the_setting_keys_the_cache_of_compiled_graphs():
    assert "linear" in envs.compile_factors()["NARROWGAUGE"]


@pytest.mark.parametrize(
    "setting",
    [("NARROWGAUGE_ANY_DEVICE", "0"), ("NARROWGAUGE_FP8_ACTIVATIONS", "1"), ("NARROWGAUGE_BLOCK", "0")],
)
def test_the_other_settings_key_that_cache_too(monkeypatch, setting):
    before = envs.compile_factors()["NARROWGAUGE"]
    monkeypatch.setenv(*setting)
    with mock.patch.dict(envs.environment_variables):
        register()
        assert envs.compile_factors()["NARROWGAUGE"] != before


@pytest.fixture(autouse=True)
def no_dense_4_bit_kernel(monkeypatch):
    """vLLM has one for the CPU, which would get the W4A8 layers."""
    monkeypatch.setitem(linear_kernels._POSSIBLE_KERNELS, current_platform._enum, [])


@pytest.fixture
def options_seen(monkeypatch):
    from narrowgauge.plugins.vllm import _experts, _linear_kernels

    return watch_options(monkeypatch, (_linear_kernels, "gemm"), (_experts, "moe"))


def quantized_by_vllm(layer, stored):
    """vLLM's quantiser divides where ours multiplies by the inverse, so a few of its roundings differ."""
    method = getattr(layer, "scheme", layer.quant_method)
    kernel = next(getattr(method, name) for name in ("fp8_linear", "kernel") if hasattr(method, name))
    data, scale = kernel.quant_fp8(stored.x, getattr(layer, "input_scale", None))
    expected = stored.quantized_input(ng.PER_TENSOR if scale.numel() == 1 else ng.PER_ROW)
    torch.testing.assert_close(scale.flatten(), expected.scale.flatten())
    return ng.QTensor(data, scale.view(expected.scale.shape), expected.block)


@pytest.mark.parametrize("name", LINEAR)
def test_linear_layer(config, monkeypatch, name):
    stored = StoredLinear(FORMATS[name], torch.bfloat16 if name == "ct_w4a8" else torch.float32)
    monkeypatch.setattr(
        config.model_config.hf_config, "quantization_config", stored.form.config, raising=False
    )
    layer = linear_layer(stored)
    given = quantized_by_vllm(layer, stored)
    is_ours = stored.form.layout == "block" and "scale_fmt" not in stored.form.config
    stored.check(layer(stored.x)[0], ng.quantize(stored.x, ng.PER_GROUP) if is_ours else given)
    if key := get_input_quant_key(layer):  # as a fused quantiser hands it over
        stored.check(
            layer(QuantizedActivation(given.data, given.scale, stored.x.dtype, stored.x.shape, key))[0], given
        )
    assert key or name not in ("block", "ct_block", "ct_channel", "ct_static")
    if stored.form.layout != "int4":
        weight = layer.weight if stored.form.layout == "block" else layer.weight.T
        assert torch.equal(bits(weight), torch.cat([bits(part.data) for part in stored.parts]))


def test_block_layers_quantise_their_own_inputs(config, monkeypatch):
    stored = StoredLinear(FORMATS["block"])
    layer = linear_layer(stored)
    monkeypatch.setattr(layer.quant_method.fp8_linear, "quant_fp8", None)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    columns = torch.cat([stored.x, stored.x], 1)[None, :, :HIDDEN]
    stored.check(compiled(columns)[0][0], ng.quantize(stored.x, ng.PER_GROUP))
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with mock.patch("narrowgauge.plugins.vllm._linear_kernels.run_linear") as run:
        run.return_value = torch.empty(1, TOKENS, sum(stored.WIDTHS), dtype=stored.x.dtype)
        compiled(columns)
    assert run.call_args.args[-1] == ng.Options(batch_invariant=True)


@pytest.mark.parametrize("name", MOE)
def test_moe_layer(config, name):
    stored = StoredMoE(FORMATS[name])
    static = name != "w4afp8"  # vLLM drops this format's static scales
    assert_accurate(forward(config, moe_layer(stored), stored), stored.expected(static=static))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [({"swiglu_limit": 0.5}, {"limit": 0.5}), ({"activation": "gelu"}, {"activation": "gelu"})],
)
def test_activations(config, theirs, ours):
    stored = StoredMoE(FORMATS["block"])
    assert_accurate(forward(config, moe_layer(stored, **theirs), stored), stored.expected(**ours))


@pytest.mark.parametrize("name", STATIC)
def test_each_expert_has_its_own_static_scales(config: Any, name: str) -> None:
    stored = StoredOutlier(FORMATS[name])
    stored.check(forward(config, moe_layer(stored), stored))


def test_an_expert_that_was_never_calibrated_gets_the_largest_static_scales(config: Any) -> None:
    stored = StoredMoE(FORMATS["static"])
    stored.static_scales[:, 2] = 0
    layer = moe_layer(stored)
    stored.static_scales[:, 2] = stored.static_scales.amax(1)
    assert_accurate(forward(config, layer, stored), stored.expected())


def test_static_scales_move_with_their_experts(config: Any) -> None:
    stored = StoredOutlier(FORMATS["static"])
    layer, ids = moe_layer(stored), stored.ids
    for tensor in layer.routed_experts.get_expert_weights():  # what the load balancer moves
        bits(tensor).copy_(bits(tensor).flip(0))
    stored.ids = EXPERTS - 1 - ids
    out, stored.ids = forward(config, layer, stored), ids
    stored.check(out)


def test_a_dispatcher_of_batched_tokens_gets_one_static_scale(config: Any) -> None:
    stored = StoredOutlier(FORMATS["static"])
    layer = moe_layer(stored).routed_experts
    layer.quant_method.moe = with_deepep(layer.moe_config, "deepep_low_latency")[0]
    scales = layer.quant_method.get_fused_moe_quant_config(layer)
    assert torch.equal(scales.a1_scale, stored.static_scales[0].max())
    assert torch.equal(scales.a2_scale, stored.static_scales[1])


def plain_quantiser(x, scale=None, use_per_token_if_dynamic=False):
    if scale is None:
        return reference.quantize(x, ng.PER_ROW if use_per_token_if_dynamic else ng.PER_TENSOR)
    return reference.quantize(x, ng.PER_TENSOR, scale=scale.reshape(()))[0], scale


@pytest.mark.parametrize("name", ["fp8_per_tensor", "fp8_per_block", "fp8_per_channel"])
@mock.patch("vllm._custom_ops.scaled_fp8_quant", plain_quantiser)  # a CUDA kernel
def test_quantising_while_loading(config, name):
    """vLLM rounds the weights to FP8 in its own blocks, so the bounds are those of that rounding."""
    quantization = get_quantization_config("online")(resolve_quantization_config(name, None))
    linear, experts = StoredLinear(FORMATS["block"]), StoredMoE(FORMATS["block"])
    with set_default_torch_dtype(torch.bfloat16):
        layer = MergedColumnParallelLinear(HIDDEN, linear.WIDTHS, bias=False, quant_config=quantization)
    for index, part in enumerate(linear.parts):
        layer.weight.weight_loader(layer.weight, values_of(part).bfloat16(), index)
    layer.quant_method.process_weights_after_loading(layer)
    assert type(layer.quant_method.fp8_linear).__module__.startswith("narrowgauge.")
    expected = linear.x.double() @ torch.cat([values_of(part) for part in linear.parts]).T
    assert row_errors(layer(linear.x)[0], expected).max() < 0.06

    moe = moe_layer(experts, quantization=quantization, tensors=experts.unquantized_tensors())
    assert row_errors(forward(config, moe, experts), experts.expected()).median() < 0.1


def test_router_weights_on_the_input(config):
    stored = StoredMoE(FORMATS["ct_channel"])
    stored.weights, stored.ids = stored.weights[:, :1], stored.ids[:, :1]
    out = forward(config, moe_layer(stored, top_k=1, apply_router_weight_on_input=True), stored)
    x = stored.x * stored.weights.bfloat16()
    assert_accurate(out, reference.moe(x, stored.experts(), torch.ones(TOKENS, 1), stored.ids))


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_tensor_and_expert_parallelism(model_config, tmp_path, expert_parallel):
    """Two ranks cut the middle scale block of the first layer."""
    layers = [
        StoredMoE(FORMATS[name], size) for name, size in (("block", 384), ("static", 256), ("ct_w4a8", 512))
    ]

    def work(rank, address):
        with engine(model_config, address, rank, 2, enable_expert_parallel=expert_parallel) as config:
            return [
                forward(config, moe_layer(stored, f"model.layers.{index}.mlp.experts"), stored)
                for index, stored in enumerate(layers)
            ]

    for stored, *parts in zip(layers, *on_two_ranks(work, tmp_path), strict=True):
        assert not torch.equal(*parts)
        assert_accurate(sum(part.float() for part in parts), stored.expected())


def with_deepep(moe_config, mode):
    parallel = dataclasses.replace(
        moe_config.moe_parallel_config, use_ep=True, dp_size=2, all2all_backend=mode
    )
    changed = copy.copy(moe_config)
    changed.moe_parallel_config = parallel
    return changed, select_fp8_moe_backend(changed, kFp8Static128BlockSym, kFp8Dynamic128Sym)[1]


def run_between_dispatch_and_combine(kernel, layer, stored, x, counts=None, expert_map=None):
    """DeepEP itself needs GPUs, so vLLM's modular kernel is given what DeepEP would deliver."""
    weights = layer.w13_weight, layer.w2_weight
    routing = stored.weights, stored.ids, layer.activation, 2 * EXPERTS, EXPERTS, expert_map, False
    counts = ExpertTokensMetadata(counts, None)
    return kernel.impl._fused_experts(torch.bfloat16, x.data, x.scale, *weights, *routing, counts)


def test_deepep_high_throughput(config):
    stored = StoredMoE(FORMATS["block"])
    layer = moe_layer(stored).routed_experts
    moe_config, experts_class = with_deepep(layer.moe_config, "deepep_high_throughput")
    experts = experts_class(moe_config, layer.quant_method.moe_quant_config)
    assert not experts.expects_unquantized_inputs
    kernel = FusedMoEKernel(layer.quant_method.moe_kernel.prepare_finalize, experts)
    x = quantized(stored.x, ng.PER_GROUP)
    stored.ids, expert_map = torch.randint(8, (TOKENS, TOP_K)), torch.tensor([-1] * 4 + [0, 1, 2, 3]).int()
    out = run_between_dispatch_and_combine(kernel, layer, stored, x, expert_map=expert_map)
    assert_accurate(out, reference.moe(x, stored.experts(), stored.weights, stored.ids - 4))


@pytest.mark.parametrize(
    ("name", "block"),
    [("block", ng.PER_GROUP), ("ct_channel", ng.PER_ROW), ("static", ng.PER_TENSOR), ("ct_w4a8", ng.PER_ROW)],
)
def test_deepep_low_latency(config, name, block):
    stored = StoredMoE(FORMATS[name])
    layer = moe_layer(stored).routed_experts
    moe_config, experts_class = with_deepep(layer.moe_config, "deepep_low_latency")
    experts = experts_class(
        moe_config, layer.quant_method.moe_quant_config, max_num_tokens=20, num_dispatchers=2
    )
    kernel = FusedMoEKernel(BatchedPrepareAndFinalize(20, EXPERTS, 2, 0), experts)
    counts = torch.tensor([40, 0, 30, 1], dtype=torch.int32)
    x = random_activations((EXPERTS, 40, HIDDEN), "cpu", block)
    expected, live = reference.masked_moe(x, stored.experts(), counts), reference.live_rows(counts, 40)
    poison_rows(x, ~live)
    assert_accurate(run_between_dispatch_and_combine(kernel, layer, stored, x, counts)[live], expected[live])


def test_batch_invariance_and_sm_limits_become_options_even_after_compiling(
    config, options_seen, monkeypatch
):
    linear, experts = StoredLinear(FORMATS["static"]), StoredMoE(FORMATS["block"])
    layer, moe = linear_layer(linear), moe_layer(experts)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")

    def options_of_both():
        options_seen.clear()
        linear.check(compiled(linear.x)[0], quantized_by_vllm(layer, linear))
        forward(config, moe, experts)
        first, second = options_seen
        assert first == second
        return first

    assert options_of_both() is None
    overlap = object.__new__(SMControlContextManager)  # its constructor asks a GPU for its SMs
    vars(overlap).update(total_sms=132, comm_sms=20, compute_sms=112, set_comm_sms=id, set_compute_sms=id)
    with overlap:
        assert options_of_both() == ng.Options(max_sms=112)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert options_of_both() == ng.Options(batch_invariant=True)


def test_dense_w4a8_stays_with_a_kernel_of_vllms_even_if_strict(config, policy, monkeypatch):
    monkeypatch.setitem(linear_kernels._POSSIBLE_KERNELS, current_platform._enum, [CutlassW4A8LinearKernel])
    monkeypatch.setattr(type(current_platform), "is_cuda", lambda *_: True)
    monkeypatch.setattr(type(current_platform), "is_device_capability", lambda *_, **__: True)
    layer = empty_linear_layer(StoredLinear(FORMATS["ct_w4a8"]))
    assert type(layer.scheme.kernel) is CutlassW4A8LinearKernel
    reason = "its own dense 4-bit kernels are faster"
    assert policy.logged == {f"narrowgauge leaves W4A8 linear layers to vLLM: {reason}"}


def test_one_line_says_what_was_taken_over(config, policy):
    for _ in range(2):
        linear_layer(StoredLinear(FORMATS["block"]))
    assert policy.logged == {f"narrowgauge {ng.__version__} runs block FP8 linear layers on cpu"}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"activation": "swigluoai"}, "activation is swigluoai"), ({"has_bias": True}, "biases")],
)
def test_other_layers_stay_vllms(config, settings, reason):
    with pytest.raises(NotTakenOver, match=reason):
        moe_layer(StoredMoE(FORMATS["block"]), **settings)


def test_a_back_end_that_the_user_names_is_left_alone(config, policy, monkeypatch):
    monkeypatch.setattr(policy, "strict", False)
    monkeypatch.setattr(config.kernel_config, "linear_backend", "torch")
    kernel = empty_linear_layer(StoredLinear(FORMATS["static"])).quant_method.fp8_linear
    assert type(kernel).__module__.startswith("vllm.")
    (line,) = policy.logged
    assert line.endswith("linear layers to vLLM: --linear-backend is torch")


def test_weights_for_deep_gemms_einsum_stay_vllms(config):
    layer = empty_linear_layer(StoredLinear(FORMATS["block"]))
    layer.is_bmm = True
    with pytest.raises(NotTakenOver, match="einsum"):
        layer.quant_method.process_weights_after_loading(layer)


@pytest.mark.parametrize(
    ("build", "what"),
    [
        (
            lambda **given: MergedColumnParallelLinear(HIDDEN, [128], **given),
            "linear layers that use CompressedTensorsW8A8Int8",
        ),
        (
            lambda **given: RowParallelLinear(HIDDEN, 128, **given),
            "linear layers that use CompressedTensorsW8A8Int8",
        ),
        (
            lambda **given: ReplicatedLinear(HIDDEN, 128, **given),
            "linear layers that use CompressedTensorsW8A8Int8",
        ),
        (
            lambda **given: FusedMoEFactory(EXPERTS, TOP_K, HIDDEN, 128, **given),
            "MoE layers that use CompressedTensorsW8A8Int8MoEMethod",
        ),
    ],
)
@set_default_torch_dtype(torch.bfloat16)
def test_formats_that_are_not_hooked_are_reported(config, policy, monkeypatch, build, what):
    # vLLM has no int8 experts for this CPU.
    monkeypatch.setattr(
        compressed_tensors_moe_w8a8_int8, "select_int8_moe_backend", lambda *_, **__: (None, None)
    )
    build(prefix="model.layers.0.unquantised")
    with pytest.raises(NotTakenOver, match=what):
        build(prefix="model.layers.1.strict", quant_config=quant_config(INT8))
    monkeypatch.setattr(policy, "strict", False)
    build(prefix="model.layers.2.lenient", quant_config=quant_config(INT8))
    assert policy.logged == {
        f"narrowgauge leaves {what} to vLLM: it does not take over that quantisation method"
    }


def test_untested_formats_stay_vllms(config, monkeypatch):
    monkeypatch.setattr(config.model_config, "quantization", "quark")
    with pytest.raises(NotTakenOver, match="quark"):
        empty_linear_layer(StoredLinear(FORMATS["static"]))


@pytest.mark.parametrize("widths", [[128], [128, 256]])
@pytest.mark.parametrize("name", [name for name in LINEAR if name != "ue8m0"])
def test_a_reloaded_linear_layer_keeps_its_addresses(load_then_reload, monkeypatch, name, widths):
    monkeypatch.setattr(StoredLinear, "WIDTHS", widths)
    old, new = (StoredLinear(FORMATS[name], torch.bfloat16) for _ in range(2))
    layer = empty_linear_layer(old)
    loads = (functools.partial(stored.load_into, layer) for stored in (old, new))
    load_then_reload(layer, *loads)
    new.check(layer(new.x)[0], quantized_by_vllm(layer, new))


def test_a_reloaded_scale_arrives_at_the_same_address(load_then_reload, monkeypatch):
    monkeypatch.setattr(StoredLinear, "WIDTHS", [128])
    stored = StoredLinear(FORMATS["static"])
    layer = empty_linear_layer(stored)

    def load(scale):
        stored.parts[0].scale.fill_(scale)
        stored.load_into(layer)

    load_then_reload(layer, lambda: load(0.5), lambda: load(0.25))
    assert layer.weight_scale.item() == 0.25


# vLLM's layerwise loader fails on experts' static scales, before any hook runs.
@pytest.mark.parametrize(
    ("load_then_reload", "name"),
    [("direct", name) for name in MOE] + [("layerwise", name) for name in MOE if not FORMATS[name].static],
    indirect=["load_then_reload"],
)
def test_reloaded_experts_keep_their_addresses(config, load_then_reload, name):
    old, new = StoredMoE(FORMATS[name]), StoredMoE(FORMATS[name])
    if name != "ct_static":  # vLLM's loader refuses to change these
        new.static_scales = new.static_scales.flip(1)
    layer = empty_moe_layer(new)
    loads = (functools.partial(load_experts, layer.routed_experts, s.tensors()) for s in (old, new))
    load_then_reload(layer, *loads)
    assert_accurate(forward(config, layer, new), new.expected(static=name != "w4afp8"))


def test_experts_with_an_unknown_setting_stay_vllms(config):
    moe_config = empty_moe_layer(StoredMoE(FORMATS["block"])).moe_config
    keys = kFp8Static128BlockSym, kFp8Dynamic128Sym
    assert "Narrowgauge" in select_fp8_moe_backend(with_field(moe_config, "limit", None), *keys)[1].__name__
    with pytest.raises(NotTakenOver, match="does not know limit"):
        select_fp8_moe_backend(with_field(moe_config, "limit", 4.0), *keys)
    with pytest.raises(NotTakenOver, match="does not know symmetric"):
        select_fp8_moe_backend(moe_config, keys[0], dataclasses.replace(keys[1], symmetric=False))
    moe_config.moe_parallel_config = with_field(moe_config.moe_parallel_config, "ring_size", 2)
    with pytest.raises(NotTakenOver, match="does not know ring_size"):
        select_fp8_moe_backend(moe_config, *keys)


def test_layers_with_an_unknown_quantisation_setting_stay_vllms(config):
    class Later(get_quantization_config("fp8")):
        def __init__(self, rotation=None):
            super().__init__(True, weight_block_size=[128, 128])
            self.rotation = rotation

    def linear(quantization):
        with set_default_torch_dtype(torch.bfloat16):
            return ReplicatedLinear(256, 256, quant_config=quantization)

    def experts(quantization):
        return empty_moe_layer(
            StoredMoE(FORMATS["block"]), f"model.layers.0.{quantization.rotation}", quantization
        )

    for build in (linear, experts):
        build(Later())
        with pytest.raises(NotTakenOver, match="does not know rotation"):
            build(Later("hadamard"))


@pytest.mark.parametrize("name", ["block", "ct_w4a8"])
def test_experts_with_an_unknown_tensor_are_an_error(config, name):
    layer = empty_moe_layer(StoredMoE(FORMATS[name])).routed_experts
    layer.w13_zero_point = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(NotTakenOver, match="does not know w13_zero_point.*NARROWGAUGE=linear"):
        layer.quant_method.process_weights_after_loading(layer)


@pytest.mark.parametrize("name", ["block", "static"])
def test_a_linear_layer_with_an_unknown_tensor_is_an_error(config, name):
    layer = empty_linear_layer(StoredLinear(FORMATS[name]))
    layer.weight_zero_point = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(NotTakenOver, match="does not know weight_zero_point.*NARROWGAUGE=moe"):
        layer.quant_method.process_weights_after_loading(layer)


def test_a_linear_layer_with_an_unknown_setting_stays_vllms(config):
    settings = empty_linear_layer(StoredLinear(FORMATS["static"])).quant_method.fp8_linear.config
    choose = functools.partial(
        linear_kernels.choose_scaled_mm_linear_kernel,
        possible_kernels=linear_kernels._POSSIBLE_FP8_KERNELS,
        quantization="fp8",
    )
    assert "Narrowgauge" in choose(with_field(settings, "rotation", None)).__name__
    with pytest.raises(NotTakenOver, match="does not know rotation"):
        choose(with_field(settings, "rotation", "hadamard"))
    with pytest.raises(NotTakenOver, match="does not know rotation"):
        choose(settings, rotation="hadamard")


def test_what_shows_only_after_loading_is_an_error(config):
    stored = StoredMoE(FORMATS["block"])
    layer = moe_layer(stored)
    method = layer.routed_experts.quant_method
    experts = method.moe_kernel.fused_experts
    experts.apply = functools.partial(experts.apply, token_scale=torch.ones(1))
    with pytest.raises(NotTakenOver, match="does not know token_scale.*NARROWGAUGE=linear"):
        forward(config, layer, stored)
    method.moe_quant_config._w1.zp = torch.ones(1)
    with pytest.raises(NotTakenOver, match="does not know zp"):
        type(experts)(layer.moe_config, method.moe_quant_config)


def test_the_table_of_back_ends_names_narrowgauge(config):
    layers = [linear_layer(StoredLinear(FORMATS[name])) for name in ("block", "static", "ct_w4a8")]
    kinds = ("BlockKernel", "ScaledKernel", "Int4Kernel", "StandardExperts")
    rows = collect_layer_backends(torch.nn.ModuleList([*layers, moe_layer(StoredMoE(FORMATS["block"]))]))
    assert [row.backend for row in rows] == [f"Narrowgauge{kind}" for kind in kinds]
