"""The plug-in inside the real SGLang: its discovery, layers and loaders, with products on the CPU back end."""

import collections
from unittest import mock

import deep_gemm
import pytest
import sglang
import torch
from sglang.srt import batch_invariant_ops
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.linear import MergedColumnParallelLinear, RowParallelLinear
from sglang.srt.layers.moe.ep_moe.layer import DeepEPMoE
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import (
    DeepEPLLDispatchOutput,
    DeepEPNormalDispatchOutput,
    StandardDispatchOutput,
    standard,
)
from sglang.srt.layers.moe.topk import PackedTopKOutput, StandardTopKOutput
from sglang.srt.layers.moe.utils import MoeA2ABackend, MoeRunnerBackend, filter_moe_weight_param_global_expert
from sglang.srt.layers.quantization import get_quantization_config
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import get_flags

import narrowgauge as ng
from formats import (
    EXPERTS,
    FORMATS,
    HIDDEN,
    INT8,
    STATIC_SCALES,
    TOKENS,
    TOP_K,
    Format,
    StoredLinear,
    StoredMoE,
    StoredOutlier,
    addresses,
    on_two_ranks,
    with_field,
)
from narrowgauge.plugins._policy import NotTakenOver
from narrowgauge.plugins.sglang import _TESTED_VERSIONS
from sglang_setup import (
    empty_linear_layer,
    empty_moe_layer,
    engine,
    forward,
    linear_layer,
    load_experts,
    moe_layer,
    quant_config,
)
from support import reference
from support.adapters import assert_product, pair, random_activations, values_of, watch_options
from support.calls import quantized, random_values, random_weight
from support.checks import assert_accurate
from support.memory import bits, poison_rows, poisoned

pytest_plugins = ["sglang_setup"]

LINEAR = [name for name, form in FORMATS.items() if form.layout != "int4"]
MOE = [name for name in FORMATS if name != "ue8m0"]
STATIC = [name for name in MOE if FORMATS[name].static]


def test_every_hook_was_applied():
    assert HookRegistry._patched == set(HookRegistry._hooks) != set()


def test_this_version_counts_as_tested():
    assert sglang.__version__ in _TESTED_VERSIONS


@pytest.fixture
def options_seen(monkeypatch):
    from narrowgauge.plugins.sglang import _experts, _linear

    return watch_options(monkeypatch, (_linear, "linear"), (_experts, "moe"))


@pytest.mark.parametrize("name", LINEAR)
def test_linear_layer(one_rank, name):
    stored = StoredLinear(FORMATS[name])
    layer = linear_layer(stored)
    stored.check(layer(stored.x)[0])
    weight = layer.weight if stored.form.layout == "block" else layer.weight.T
    assert torch.equal(bits(weight), torch.cat([bits(part.data) for part in stored.parts]))
    given = stored.quantized_input()  # as a fused quantiser hands it over
    stored.check(layer(pair(given))[0], given)


def test_a_linear_layer_takes_packed_scales_of_its_input(one_rank):
    stored = StoredLinear(FORMATS["ue8m0"])
    given = stored.quantized_input()
    words = deep_gemm.pack_ue8m0_to_int(torch.nn.functional.pad(given.scale, (0, 2), value=1))
    stored.check(linear_layer(stored)((given.data, words))[0], given)


def test_a_layer_that_is_stored_fused_has_one_scale(one_rank):
    stored = StoredLinear(FORMATS["static"])
    stored.parts[1].scale.copy_(stored.parts[0].scale)

    def load_into(layer):
        tensors = stored.form.tensors(stored.parts[0], STATIC_SCALES[0]) | {"bias": stored.bias}
        for name, tensor in (tensors | {"weight": torch.cat([part.data for part in stored.parts])}).items():
            getattr(layer, name).weight_loader(getattr(layer, name), tensor)

    stored.load_into = load_into
    stored.check(linear_layer(stored)(stored.x)[0])


def test_a_linear_layer_compiles_whole(one_rank):
    stored = StoredLinear(FORMATS["block"])
    layer = linear_layer(stored)
    stored.check(torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")(stored.x)[0])


@pytest.mark.parametrize("name", MOE)
def test_moe_layer(one_rank, name):
    stored = StoredMoE(FORMATS[name])
    assert_accurate(forward(moe_layer(stored, routed_scaling_factor=2.5), stored), stored.expected(2.5))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [({"swiglu_limit": 0.5}, {"limit": 0.5}), ({"activation": "gelu"}, {"activation": "gelu"})],
)
def test_activations(one_rank, theirs, ours):
    stored = StoredMoE(FORMATS["block"])
    assert_accurate(forward(moe_layer(stored, **theirs), stored), stored.expected(**ours))


@pytest.mark.parametrize("name", STATIC)
def test_each_expert_has_its_own_static_scales(one_rank: None, name: str) -> None:
    stored = StoredOutlier(FORMATS[name])
    stored.check(forward(moe_layer(stored), stored))


@pytest.mark.parametrize("name", STATIC)
def test_an_expert_that_was_never_calibrated_gets_the_largest_static_scales(
    one_rank: None, name: str
) -> None:
    stored = StoredMoE(FORMATS[name])
    stored.static_scales[:, 2] = 0
    layer = moe_layer(stored)
    stored.static_scales[:, 2] = stored.static_scales.amax(1)
    assert_accurate(forward(layer, stored), stored.expected())


def test_static_scales_move_with_their_experts(one_rank: None) -> None:
    stored = StoredOutlier(FORMATS["static"])
    layer = moe_layer(stored)
    for name, parameter in layer.named_parameters():  # as the models choose them for the load balancer
        if filter_moe_weight_param_global_expert(name, parameter, EXPERTS):
            bits(parameter.data).copy_(bits(parameter.data).flip(0))
    stored.check(layer(stored.x, StandardTopKOutput(stored.weights, EXPERTS - 1 - stored.ids, None)))


def test_a_factor_that_the_router_has_applied_is_not_applied_again(one_rank):
    stored = StoredMoE(FORMATS["block"])
    layer = moe_layer(stored, routed_scaling_factor=2.5)
    layer.should_fuse_routed_scaling_factor_in_topk = True  # as with --moe-runner-backend cutlass
    assert_accurate(forward(layer, stored), stored.expected())


def test_int4_is_packed_in_place(one_rank):
    stored = StoredMoE(FORMATS["w4afp8"])
    layer = empty_moe_layer(stored)
    before = [parameter.data_ptr() for parameter in (layer.w13_weight, layer.w2_weight_scale_inv)]
    load_experts(layer, stored.tensors())
    assert [parameter.data_ptr() for parameter in (layer.w13_weight, layer.w2_weight_scale_inv)] == before


def test_quantising_a_linear_layer_while_loading(one_rank):
    x, weight = random_values((5, HIDDEN), "cpu"), random_values((128, HIDDEN), "cpu")
    config = get_quantization_config("fp8")()
    layer = MergedColumnParallelLinear(HIDDEN, [128], False, params_dtype=torch.bfloat16, quant_config=config)
    layer.weight.weight_loader(layer.weight, weight, 0)
    layer.quant_method.process_weights_after_loading(layer)
    rounded = layer.weight.double() * layer.weight_scale
    assert_product(layer(x)[0], reference.rounded_to_fp8(x, None, ng.PER_ROW) @ rounded)


def test_quantising_experts_while_loading(one_rank):
    stored = StoredMoE(FORMATS["tensor"])
    layer = empty_moe_layer(stored, config=get_quantization_config("fp8")())
    load_experts(layer, stored.unquantized_tensors())
    experts = stored.experts()
    gate_up, down = (
        quantized(values_of(weight).bfloat16(), ng.PER_TENSOR) for weight in (experts.gate_up, experts.down)
    )
    expected = reference.moe(stored.x, ng.Experts(gate_up, down), stored.weights, stored.ids)
    assert_accurate(forward(layer, stored), expected)


def deepep_layer(stored, monkeypatch):
    """DeepEP's own dispatcher needs GPUs. The layer is built without it, and is given its kind of output."""
    layer = empty_moe_layer(stored, DeepEPMoE, routed_scaling_factor=2.5)
    monkeypatch.setattr(get_flags().moe, "a2a_backend", MoeA2ABackend.DEEPEP)
    return layer


@pytest.fixture
def deep_gemm_enabled(monkeypatch):
    monkeypatch.setattr(deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True)  # as on Hopper


@pytest.mark.parametrize("fp8_tokens", [True, False])
@pytest.mark.parametrize("name", ["block", "static", "w8a8_fp8", "w4afp8"])
def test_deepep_modes(one_rank, deep_gemm_enabled, monkeypatch, name, fp8_tokens):
    stored = StoredMoE(FORMATS[name])
    layer, experts = load_experts(deepep_layer(stored, monkeypatch), stored.tensors()), stored.experts()

    def delivered(x):
        if not fp8_tokens:
            return x, (x, None)
        q = quantized(x, ng.PER_GROUP)
        return q, pair(q)

    ids = stored.ids.long().where(torch.rand(TOKENS, TOP_K) < 0.7, -1)
    for rows in (TOKENS, 0):
        x, sent = delivered(stored.x)
        sent = [None if tensor is None else tensor[:rows] for tensor in sent]
        result = layer.run_moe_core(DeepEPNormalDispatchOutput(*sent, ids[:rows], stored.weights[:rows], []))
        assert result.format.value == "deepep_normal"
        assert_accurate(result.hidden_states, reference.moe(x, experts, stored.weights, ids)[:rows])

    counts = torch.tensor([40, 0, 30, 1], dtype=torch.int32)
    (x, sent), live = delivered(random_values((EXPERTS, 40, HIDDEN), "cpu")), reference.live_rows(counts, 40)
    expected = reference.masked_moe(x, experts, counts)
    poison_rows(x, ~live)
    result = layer.run_moe_core(DeepEPLLDispatchOutput(*sent, ids, stored.weights, counts, 18))
    assert result.format.value == "deepep_ll" and result.topk_ids is ids
    assert_accurate(result.hidden_states[live], expected[live])


@pytest.mark.parametrize("ep_size", [1, 2])
def test_tensor_and_expert_parallelism(tmp_path, ep_size):
    layers = [StoredMoE(FORMATS[name]) for name in ("block", "static", "w8a8_fp8", "w4afp8")]
    layers.append(StoredMoE(FORMATS["block"], 384))  # two ranks cut its middle scale block

    def work(rank, address):
        torch.compiler.set_stance("force_eager")
        on_the_cpu = mock.patch.object(standard, "get_device", return_value="cpu")
        with engine(address, rank, tp_size=2, ep_size=ep_size), on_the_cpu:
            return [forward(moe_layer(stored), stored) for stored in layers]

    for stored, *parts in zip(layers, *on_two_ranks(work, tmp_path), strict=True):
        assert not torch.equal(*parts)
        assert_accurate(sum(part.float() for part in parts), stored.expected())


def test_deep_gemms_products(one_rank):
    a = random_activations((2, 128, HIDDEN), "cpu")
    b = random_weight((2, 192, HIDDEN), "cpu")
    expected = values_of(a) @ values_of(b).mT
    dense, contiguous, masked = torch.zeros(3, 2, 128, 192, dtype=torch.bfloat16)
    for group in range(2):
        deep_gemm_wrapper.gemm_nt_f8f8bf16(*((q.data[group], q.scale[group]) for q in (a, b)), dense[group])
    rows, groups = [tensor.flatten(0, 1) for tensor in pair(a)], torch.arange(256, dtype=torch.int32) // 128
    deep_gemm_wrapper.grouped_gemm_nt_f8f8bf16_contig(rows, pair(b), contiguous.flatten(0, 1), groups)
    counts = torch.tensor([128, 128], dtype=torch.int32)
    deep_gemm_wrapper.grouped_gemm_nt_f8f8bf16_masked(pair(a), pair(b), masked, counts, 128)
    for out in (dense, contiguous, masked):
        assert_product(out, expected)
    with pytest.raises(NotTakenOver, match="overlap signals"):
        deep_gemm_wrapper.grouped_gemm_nt_f8f8bf16_masked(pair(a), pair(b), masked, counts, 1, object())
    packed = [(q.data[0], q.scale[0, :, :1].int()) for q in (a, a)]
    with pytest.raises(NotTakenOver, match="packed"):
        deep_gemm_wrapper.gemm_nt_f8f8bf16(*packed, dense[0])


def test_deterministic_mode_and_sm_limits_become_options(one_rank, options_seen):
    linear, experts = StoredLinear(FORMATS["block"]), StoredMoE(FORMATS["block"])
    layers = linear_layer(linear), moe_layer(experts)

    def options_of_both():
        layers[0](linear.x)
        forward(layers[1], experts)
        assert options_seen[-2] == options_seen[-1]
        return options_seen[-1]

    limited_to = deep_gemm_wrapper.configure_deep_gemm_num_sms
    with limited_to(100), limited_to(None):
        assert options_of_both() == ng.Options(max_sms=100)
    with mock.patch.object(batch_invariant_ops.batch_invariant_ops, "_batch_invariant_MODE", True):
        assert options_of_both() == ng.Options(batch_invariant=True)
    assert options_of_both() is None


def test_one_line_says_what_was_taken_over(one_rank, policy, caplog):
    for _ in range(2):
        moe_layer(StoredMoE(FORMATS["block"]))
    lines = [line for line in caplog.messages if "narrowgauge" in line]
    assert lines == [f"narrowgauge {ng.__version__} runs block FP8 MoE layers on cpu"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0}, "activation is not act"),
        ({"activation": "situ"}, "activation is situ"),
        ({"with_bias": True}, "biases"),
        ({"apply_router_weight_on_input": True}, "router's weights"),
        ({"no_combine": True, "inplace": False}, "do not sum"),
    ],
)
def test_other_layers_stay_sglangs(one_rank, policy, monkeypatch, caplog, settings, reason):
    stored = StoredMoE(FORMATS["block"])
    with pytest.raises(NotTakenOver, match=reason):
        moe_layer(stored, **settings)
    monkeypatch.setattr(policy, "strict", False)
    layer = moe_layer(stored, **settings)
    assert reason in caplog.text
    with mock.patch.object(layer.quant_method.runner, "run") as run_in_triton:
        assert layer.run_moe_core(mock.Mock()) is run_in_triton.return_value


@pytest.mark.parametrize("name", ["block", "ct_channel", "ct_w4a8"])
def test_experts_whose_method_is_wrapped_stay_sglangs(one_rank: None, name: str) -> None:
    """A wrapper that offloads experts leaves only some of them in the layer's tensors."""
    layer = empty_moe_layer(StoredMoE(FORMATS[name]))
    inner, layer.quant_method = layer.quant_method, mock.Mock()
    with pytest.raises(NotTakenOver, match="offloaded"):
        inner.process_weights_after_loading(layer)


def test_other_block_sizes_stay_sglangs(one_rank):
    form = FORMATS["block"]
    config = quant_config(Format(form.config | {"weight_block_size": [32, 32]}, "block"))
    layer = MergedColumnParallelLinear(HIDDEN, [128, 128], params_dtype=torch.bfloat16, quant_config=config)
    with pytest.raises(NotTakenOver, match=r"blocks of \[32, 32\]"):
        layer.quant_method.process_weights_after_loading(layer)


@pytest.mark.parametrize(
    ("form", "linear_method", "moe_method"),
    [
        (Format({"quant_method": "w8a8_int8"}, "row"), "W8A8Int8LinearMethod", "W8A8Int8MoEMethod"),
        (INT8, "CompressedTensorsW8A8Int8", None),
    ],
)
def test_formats_that_are_not_hooked_are_reported(
    one_rank, policy, monkeypatch, form, linear_method, moe_method
):
    def linear():
        return MergedColumnParallelLinear(
            HIDDEN, [128], params_dtype=torch.bfloat16, quant_config=quant_config(form)
        )

    builds = {f"linear layers that use {linear_method}": linear}
    if moe_method:
        builds[f"MoE layers that use {moe_method}"] = lambda: empty_moe_layer(StoredMoE(form))
    for what, build in builds.items():
        with pytest.raises(NotTakenOver, match=what):
            build()
    monkeypatch.setattr(policy, "strict", False)
    for build in builds.values():
        build()
    reason = "it does not take over that quantisation method"
    assert policy.logged == {f"narrowgauge leaves {what} to SGLang: {reason}" for what in builds}


def test_layers_that_are_not_quantised_get_no_line(one_rank, policy):
    MergedColumnParallelLinear(HIDDEN, [128], params_dtype=torch.bfloat16)
    FusedMoE(EXPERTS, HIDDEN, 128, layer_id=0, top_k=TOP_K, params_dtype=torch.bfloat16)
    assert not policy.logged


def test_deep_gemms_einsum_is_reported(policy, monkeypatch):
    a = pair(random_weight((2, 128, HIDDEN), "cpu"))
    arguments = ("bhr,hdr->bhd", a, a, torch.empty(2, 128, 128, dtype=torch.bfloat16))
    with pytest.raises(NotTakenOver, match="fp8_einsum"):
        deep_gemm.fp8_einsum(*arguments)
    monkeypatch.setattr(policy, "strict", False)
    with mock.patch.object(deep_gemm, "_C") as kernels:  # they need a GPU
        deep_gemm.fp8_einsum(*arguments)
    kernels.fp8_einsum.assert_called_once()
    (line,) = policy.logged
    assert "fp8_einsum" in line


@pytest.mark.parametrize("chosen_by", ["user", "layer"])
def test_down_gemm_overlap_stays_sglangs(one_rank, deep_gemm_enabled, monkeypatch, chosen_by):
    stored = StoredMoE(FORMATS["block"])
    layer = deepep_layer(stored, monkeypatch)
    monkeypatch.setattr(get_flags().moe, "sbo_enabled", True)
    settings = get_flags().moe if chosen_by == "user" else layer.moe_runner_config
    monkeypatch.setattr(settings, "runner_backend", MoeRunnerBackend.DEEP_GEMM)
    with pytest.raises(NotTakenOver, match="single-batch overlap"):
        load_experts(layer, stored.tensors())


@pytest.mark.parametrize("widths", [[128], [128, 256]])
@pytest.mark.parametrize("name", ["tensor", "static", "modelopt", "ct_static"])
def test_an_alias_of_a_scale_keeps_what_was_loaded(one_rank, monkeypatch, name, widths):
    """Kimi's models keep one of kv_b_proj's."""
    monkeypatch.setattr(StoredLinear, "WIDTHS", widths)
    stored = StoredLinear(FORMATS[name])
    layer = empty_linear_layer(stored)
    stored.load_into(layer)
    alias = layer.weight_scale
    address = alias.data_ptr()
    layer.quant_method.process_weights_after_loading(layer)
    assert alias.data_ptr() == address and alias.tolist() == [part.scale.item() for part in stored.parts]
    stored.check(layer(stored.x)[0])


@pytest.mark.parametrize("name", ["block", "ct_block"])
def test_a_reloaded_linear_layer_keeps_its_addresses(one_rank, name):
    layer, new = linear_layer(StoredLinear(FORMATS[name])), StoredLinear(FORMATS[name])
    before = addresses(layer)
    new.load_into(layer)
    layer.quant_method.process_weights_after_loading(layer)
    assert addresses(layer) == before
    new.check(layer(new.x)[0])


@pytest.mark.parametrize("name", [name for name in MOE if name != "ct_w4a8"])
def test_reloaded_experts_keep_their_addresses(one_rank, name):
    layer, new = moe_layer(StoredMoE(FORMATS[name])), StoredMoE(FORMATS[name])
    new.static_scales = new.static_scales.flip(1)
    before = addresses(layer)
    for tensors in (new.tensors(), []):
        load_experts(layer, tensors)
        assert addresses(layer) == before
        assert_accurate(forward(layer, new), new.expected())


def test_experts_that_cannot_be_reloaded_lose_their_loaders_as_in_sglang(one_rank):
    stored = StoredMoE(FORMATS["ct_w4a8"])
    layer = moe_layer(stored)
    before = addresses(layer)
    load_experts(layer, [])  # an update of other layers still processes this one
    assert addresses(layer) == before
    assert_accurate(forward(layer, stored), stored.expected())
    with pytest.raises(AttributeError, match="weight_loader"):
        load_experts(layer, stored.tensors())


def dispatched(stored, **fields):
    routing = StandardTopKOutput(stored.weights, stored.ids, None)
    return StandardDispatchOutput(stored.x, None, routing)._replace(**fields)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_tokens_that_come_quantised_are_used_and_the_others_are_not_read(one_rank, dtype):
    stored = StoredMoE(FORMATS["block"])
    layer = moe_layer(stored, routed_scaling_factor=2.5)
    padded = random_activations((TOKENS + 2, HIDDEN), "cpu")
    x = ng.QTensor(padded.data[:TOKENS], padded.scale[:TOKENS], padded.block)
    routing = StandardTopKOutput(stored.weights, stored.ids, None)
    out = layer(poisoned(x.shape, dtype, "cpu"), routing, pre_quant_input=pair(padded))
    assert out.dtype == dtype
    assert_accurate(out, reference.moe(x, stored.experts(), stored.weights, stored.ids, routed_scale=2.5))


def with_extra(record, value):
    """A NamedTuple as a later SGLang might have it."""
    fields = collections.namedtuple("Later", [*record._fields, "extra"], defaults=[None])
    return type("Later", (fields,), {"format": record.format})(*record, value)


UNKNOWN_CALLS = {
    "extra": lambda given: with_extra(given, torch.ones(1)),
    "extra, set in Later": lambda given: given._replace(topk_output=with_extra(given.topk_output, 0.5)),
    "PackedTopKOutput": lambda given: given._replace(
        topk_output=PackedTopKOutput(given.topk_output.topk_ids, None)
    ),
    "hidden_states_scale": lambda given: given._replace(hidden_states_scale=torch.ones(TOKENS, 8)),
    "hidden_states_pre_quant": lambda given: given._replace(
        hidden_states_pre_quant=(given.hidden_states.to(torch.float8_e4m3fn), torch.ones(TOKENS, 8))
    ),
}


@pytest.mark.parametrize("reason", UNKNOWN_CALLS)
def test_a_call_with_something_unknown_is_not_computed_here(one_rank, policy, monkeypatch, caplog, reason):
    monkeypatch.setattr(policy, "strict", False)
    block, other = StoredMoE(FORMATS["block"]), StoredMoE(FORMATS["tensor"])
    layer = moe_layer(block)
    with mock.patch.object(layer.quant_method.runner, "run") as run_in_triton:
        assert layer.run_moe_core(UNKNOWN_CALLS[reason](dispatched(block))) is run_in_triton.return_value
    assert reason in caplog.text
    with pytest.raises(NotTakenOver, match=f"{reason}.*NARROWGAUGE=linear"):
        moe_layer(other).run_moe_core(UNKNOWN_CALLS[reason](dispatched(other)))


def test_a_new_field_at_its_default_changes_nothing(one_rank):
    stored = StoredMoE(FORMATS["block"])
    result = moe_layer(stored).run_moe_core(with_extra(dispatched(stored), None))
    assert_accurate(result.hidden_states, stored.expected())


def test_a_layer_with_an_unknown_setting_stays_sglangs(one_rank):
    stored = StoredMoE(FORMATS["block"])
    layer = empty_moe_layer(stored)
    layer.moe_runner_config = with_field(layer.moe_runner_config, "output_limit", 4.0)
    with pytest.raises(NotTakenOver, match="does not know output_limit"):
        load_experts(layer, stored.tensors())


def test_layers_with_an_unknown_quantisation_setting_stay_sglangs(one_rank):
    class Later(get_quantization_config("fp8")):
        def __init__(self, rotation=None):
            super().__init__(True, weight_block_size=[128, 128])
            self.rotation = rotation

    for build, stored in ((linear_layer, StoredLinear), (moe_layer, StoredMoE)):
        build(stored(FORMATS["block"]), config=Later())
        with pytest.raises(NotTakenOver, match="does not know rotation"):
            build(stored(FORMATS["block"]), config=Later("hadamard"))


def test_fp8_layers_of_a_checkpoint_of_mixed_formats(one_rank):
    layers = {f"model.layers.0.mlp.{name}": {"quant_algo": "FP8"} for name in ("gate_up_proj", "experts")}
    config = get_quantization_config("modelopt_mixed").from_config(
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers, "packed_modules_mapping": {}}
    )
    linear, experts = StoredLinear(FORMATS["modelopt"]), StoredMoE(FORMATS["modelopt"])
    linear.check(linear_layer(linear, config)(linear.x)[0])
    assert_accurate(forward(moe_layer(experts, config=config), experts), experts.expected())


def test_layers_with_an_unknown_tensor_stay_sglangs(one_rank):
    form = FORMATS["block"]
    for layer in (empty_linear_layer(StoredLinear(form)), empty_moe_layer(StoredMoE(form))):
        layer.zero_point = torch.nn.Parameter(torch.zeros(1))
        with pytest.raises(NotTakenOver, match="does not know zero_point"):
            layer.quant_method.process_weights_after_loading(layer)


def test_a_linear_input_of_an_unknown_kind_is_an_error(one_rank):
    stored = StoredLinear(FORMATS["block"])
    swizzled = collections.namedtuple("Swizzled", ["data", "scale"])(*pair(stored.quantized_input()))
    with pytest.raises(NotTakenOver, match="Swizzled.*NARROWGAUGE=moe"):
        linear_layer(stored)(swizzled)


@pytest.mark.parametrize("name", MOE)
def test_a_model_may_call_the_quantisation_method_itself(one_rank, name):
    stored = StoredMoE(FORMATS[name])
    layer = moe_layer(stored)
    assert_accurate(layer.quant_method.apply(layer, dispatched(stored)).hidden_states, stored.expected())


def test_experts_compile_whole(one_rank):
    stored = StoredMoE(FORMATS["block"])
    run = torch.compile(moe_layer(stored).run_moe_core, fullgraph=True, backend="aot_eager")
    assert_accurate(run(dispatched(stored)).hidden_states, stored.expected())


def test_experts_that_end_in_part_of_a_scale_block_are_padded(one_rank):
    stored = StoredMoE(FORMATS["block"])
    for parts in stored.parts:  # so the first 192 of I make the same layer
        parts["up"].data.view(torch.uint8)[192:] = 0

    def cut(projection, name, tensor):
        return tensor.narrow(int(projection == "down"), 0, 192) if name == "weight" else tensor

    stored.intermediate = 192
    tensors = [(expert, *rest[:2], cut(*rest)) for expert, *rest in stored.tensors()]
    layer = load_experts(empty_moe_layer(stored), tensors)
    assert_accurate(forward(layer, stored), stored.expected())


@pytest.mark.skipif(
    sglang.__version__ == "0.5.23", reason="its FP8 layers cannot write into a caller's tensor"
)
@pytest.mark.parametrize("name", ["ct_block", "ct_channel", "ct_static"])
def test_a_linear_layer_writes_into_the_callers_tensor(one_rank, monkeypatch, name):
    monkeypatch.setattr(StoredLinear, "WIDTHS", [128])
    stored = StoredLinear(FORMATS[name])
    layer = RowParallelLinear(
        HIDDEN, 128, params_dtype=torch.bfloat16, quant_config=quant_config(stored.form), prefix="down_proj"
    )
    for key, tensor in (
        stored.form.tensors(stored.parts[0], STATIC_SCALES[0]) | {"bias": stored.bias}
    ).items():
        getattr(layer, key).weight_loader(getattr(layer, key), tensor)
    layer.quant_method.process_weights_after_loading(layer)
    for x in (stored.x, pair(stored.quantized_input())):
        out = poisoned((5, 128), torch.bfloat16, "cpu")
        assert layer.quant_method.apply_into(layer, x, out, bias=layer.bias) is out
        stored.check(out)


def test_a_bare_copy_of_a_linear_layer_is_taken_over(one_rank):
    """As context parallelism makes of the query projection."""
    stored = StoredLinear(FORMATS["block"])
    layer, replica = linear_layer(stored), torch.nn.Module()
    replica.weight, replica.weight_scale_inv = layer.weight, layer.weight_scale_inv
    replica.orig_dtype = torch.bfloat16
    layer.quant_method.process_weights_after_loading(replica)
    stored.check(layer.quant_method.apply(replica, stored.x, stored.bias))
