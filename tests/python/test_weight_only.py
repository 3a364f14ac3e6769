"""Sixteen-bit activations beside every format of weights, NVFP4, int8, and int4 with zero points."""

import dataclasses
import itertools

import pytest
import torch
from torch.nn.functional import linear
from torch.utils import _pytree

import narrowgauge as ng
from support import exact, reference
from support.calls import (
    SCALE_DTYPES,
    random_experts,
    random_ids,
    random_values,
    random_weight,
    whole_groups,
    with_scale_dtype,
)
from support.checks import assert_same_bits, refused
from support.exact import assert_rows_within, repeatably
from support.memory import Guarded, is_poison, poison_rows, poisoned, transposed

FORMATS = [
    "block",
    "row",
    "tensor",
    "mxfp8",
    "mxfp8b32",
    "int4",
    "int4g32",
    "int4z",
    "int4g64z",
    "int4g32z",
    "mxfp4",
    "nvfp4",
    "nvfp4r",
    "int8",
    "int8g128",
]
ELEMENTS = ["block", "int4g32", "int4g32z", "mxfp4", "nvfp4", "int8"]
HALVES = [torch.bfloat16, torch.float16]
LAYER_ERROR = 1e-2  # promise 2


def weight_only_experts(device, count, hidden, intermediate, layout, **settings):
    sizes = (whole_groups(size, layout) for size in (hidden, intermediate))
    return dataclasses.replace(
        random_experts(device, count, *sizes, layout), quantize_inputs=False, **settings
    )


def routing(device, tokens, top_k, count):
    return torch.rand(tokens, top_k, device=device) + 0.1, random_ids(device, tokens, top_k, count)


def tokens_for(experts, *leading, dtype=torch.bfloat16):
    return random_values((*leading, experts.down.shape[1]), experts.down.data.device, dtype)


def each_plan(call, *args, **kwargs):
    """With those that fast_accumulate adds: on Hopper, its own kernels for zero points and narrow layers."""
    usual = exact.each_plan(call, *args, **kwargs)
    fast = exact.each_plan(call, *args, **kwargs, options=ng.Options(fast_accumulate=True))
    return usual + [dataclasses.replace(one, fast_accumulate=True) for one in fast if one not in usual]


def assert_products(out, product, x, w, note, bias=0):
    """Against product(x, weights) + bias: the exact ones, or on a GPU those rounded once to the dtype of x."""
    values = reference.weight_values(w)
    # A scale that is wider than that dtype can send a weight near a tie the other way.
    low, high = ((values * factor).to(x.dtype).double() for factor in (1 - 2**-15, 1 + 2**-15))
    rounded, doubt = product(x.double(), low) + bias, product(x.double().abs(), (high - low).abs())
    beyond_doubt = ((out - rounded).abs() - doubt).clamp(min=0)
    if not (x.is_cuda and (beyond_doubt.norm(dim=-1) <= 1e-5 * rounded.norm(dim=-1)).all()):
        assert_rows_within(out, product(x.double(), values) + bias, 1e-5, note)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("layout", FORMATS)
def test_identity_gives_every_weight(device, layout, dtype):
    w = random_weight((150, whole_groups(272, layout)), device, layout)
    x = torch.eye(w.shape[1], device=device, dtype=dtype)
    expected = reference.weight_values(w)
    torch.testing.assert_close(w.dequantize(torch.float64), expected, rtol=1e-12, atol=0)
    may_round = device.type == "cuda" and not layout.startswith(("mx", "nv", "int8"))
    error = 0.51 * torch.finfo(dtype).eps if may_round else 2e-6
    for options in each_plan(ng.gemm, x, w):
        out = ng.gemm(x, w, out_dtype=torch.float32, options=options)
        assert ((out.T - expected).abs() <= error * expected.abs()).all(), options


@pytest.mark.parametrize("dtype", HALVES)
def test_every_code_with_every_zero_point_and_nvfp4_scale_is_exact(device, dtype):
    nibbles = torch.arange(32, device=device).remainder(16).sub(8).repeat(256, 1)
    data, each_byte = reference.to_nibbles(nibbles), torch.arange(256, device=device).to(torch.uint8)
    ones = torch.ones(256, 1, device=device)
    scales = torch.stack([each_byte, each_byte.flip(0)], dim=1)
    scales[scales & 127 == 127] = 0  # NaN would reach the whole row
    codes = torch.zeros(256, 32, dtype=torch.uint8, device=device).copy_(scales[:, :1])
    for w in (
        ng.QTensor(data, ones, (1, 32), "int4", zero=each_byte.view(torch.int8)[:, None]),
        ng.QTensor(data.view(torch.uint8), scales.view(reference.E4M3), (1, 16), "e2m1"),
        ng.QTensor(codes.view(reference.E4M3), ones, ng.PER_ROW),
        ng.QTensor(data.view(torch.uint8), each_byte.clamp(20, 240).view(reference.E8M0), (1, 32), "e2m1"),
    ):
        out = ng.gemm(torch.eye(32, device=device, dtype=dtype), w, out_dtype=torch.float32)
        assert torch.equal(out.double().T, reference.weight_values(w)), (w.format, w.block)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_int8_in_every_place_is_exact(device, dtype):
    data = (torch.arange(256, device=device)[:, None] + 37 * torch.arange(144, device=device)).to(torch.int8)
    w = ng.QTensor(data, torch.ones(256, device=device), ng.PER_ROW, format="int8")
    x = torch.eye(144, device=device, dtype=dtype)
    for options in each_plan(ng.gemm, x, w):
        assert torch.equal(ng.gemm(x, w, out_dtype=torch.float32, options=options).T, data.float()), options


@pytest.mark.parametrize("layout", FORMATS)
def test_dense_gemms_under_every_plan(device, layout):
    shapes = [(1, 40, 2064), (17, 257, 656), (131, 130, 144), (460, 300, 1296)]
    for (m, n, k), dtype in zip(shapes, itertools.cycle(HALVES), strict=False):
        w = random_weight((n, whole_groups(k, layout)), device, layout)
        x, bias = random_values((m, w.shape[1]), device, dtype), torch.randn(n, device=device)
        for options in each_plan(ng.gemm, x, w, bias=bias):
            out = Guarded((m, n), torch.float32, device)
            ng.gemm(x, w, bias=bias, out=out.tensor, options=options)
            assert out.intact()
            assert_products(out.tensor, linear, x, w, options, bias)
        assert_same_bits(
            ng.linear(x, w, bias, quantize_inputs=False), ng.gemm(x, w, bias=bias, out_dtype=dtype)
        )


@pytest.mark.parametrize("layout", ["block", "row", "int4z", "int4g32z", "int8", "int8g128"])
def test_scales_of_any_dtype_and_strides(device, layout):
    w, x = random_weight((200, 640), device, layout), random_values((9, 640), device)
    for dtype in SCALE_DTYPES[: 4 if w.format == "e4m3" else 3]:
        other = with_scale_dtype(w, dtype)
        zero = None if w.zero is None else transposed(w.zero)
        for b in (other, dataclasses.replace(other, scale=transposed(other.scale), zero=zero)):
            for a in (x, x.half()):
                for options in each_plan(ng.gemm, a, b):
                    out = ng.gemm(a, b, out_dtype=torch.float32, options=options)
                    assert_products(out, linear, a, b, (dtype, options))


@pytest.mark.parametrize("layout", [*ELEMENTS, "nvfp4r", "int8g128"])
def test_grouped_and_masked_gemms(device, layout):
    b, bias = (
        random_weight((3, 136, 288 if layout != "block" else 272), device, layout),
        torch.randn(3, 136, device=device),
    )
    x, counts = random_values((3, 70, b.shape[2]), device), torch.tensor([70, 0, 9], device=device)
    live = reference.live_rows(counts, 70)

    row_bias = bias[:, None].expand(-1, 70, -1)[live]

    def product(rows, values):
        return (rows @ values.mT)[live]

    packed, offsets = x[live], torch.tensor([0, 70, 70, 79], device=device)
    poison_rows(x, ~live)
    for options in each_plan(ng.masked_gemm, x, b, counts, bias=bias):
        out = ng.masked_gemm(
            x, b, counts, bias=bias, out=poisoned((3, 70, 136), torch.float32, device), options=options
        )
        assert_products(out[live], product, x, b, options, row_bias)
        assert is_poison(out[~live])
    assert_products(
        ng.grouped_gemm(packed, b, offsets, bias=bias, out_dtype=torch.float32), product, x, b, "", row_bias
    )


@pytest.mark.parametrize("layout", FORMATS)
def test_layers_under_every_plan(device, layout):
    experts = weight_only_experts(device, 5, 528, 272, layout)
    for tokens, dtype in ((1, torch.float16), (11, torch.bfloat16), (150, torch.bfloat16)):
        x, chosen = tokens_for(experts, tokens, dtype=dtype), routing(device, tokens, 3, 5)
        expected = reference.moe(x, experts, *chosen)
        for options in each_plan(ng.moe, x, experts, *chosen):
            assert_rows_within(ng.moe(x, experts, *chosen, options=options), expected, LAYER_ERROR, options)

    x, counts = tokens_for(experts, 5, 70), torch.tensor([70, 0, 9, 1, 17], device=device)
    live, expected = reference.live_rows(counts, 70), reference.masked_moe(x, experts, counts)
    poison_rows(x, ~live)
    for options in each_plan(ng.masked_moe, x, experts, counts):
        out = ng.masked_moe(x, experts, counts, out=poisoned(x.shape, x.dtype, device), options=options)
        assert_rows_within(out[live], expected[live], LAYER_ERROR, options)
        assert is_poison(out[~live])


@pytest.mark.parametrize("scale_dtype", SCALE_DTYPES[:3])
@pytest.mark.parametrize("layout", ["int4", "int4g64z", "int8g128"])
def test_fp16_layers_with_scales_of_any_dtype(device, layout, scale_dtype):
    experts = weight_only_experts(device, 3, 384, 256, layout)
    narrow = {name: with_scale_dtype(getattr(experts, name), scale_dtype) for name in ("gate_up", "down")}
    experts = dataclasses.replace(experts, **narrow)
    for tokens in (9, 150):
        x, chosen = tokens_for(experts, tokens, dtype=torch.float16), routing(device, tokens, 2, 3)
        expected = reference.moe(x, experts, *chosen)
        for options in each_plan(ng.moe, x, experts, *chosen):
            assert_rows_within(ng.moe(x, experts, *chosen, options=options), expected, LAYER_ERROR, options)
    x, counts = tokens_for(experts, 3, 70, dtype=torch.float16), torch.full((3,), 70, device=device)
    assert_rows_within(
        ng.masked_moe(x, experts, counts), reference.masked_moe(x, experts, counts), LAYER_ERROR
    )


@pytest.mark.parametrize("layout", ["int4g32", "mxfp4"])
def test_a_large_scale_changes_no_other_row(device, layout):
    w, x = random_weight((300, 384), device, layout), random_values((40, 384), device)
    w = with_scale_dtype(w, torch.bfloat16) if w.format == "int4" else w
    scale = w.scale.float()
    scale[::7] *= 2.0**40
    large = dataclasses.replace(w, scale=scale.to(w.scale.dtype))
    for options in each_plan(ng.gemm, x, w):
        expected = ng.gemm(x, w, out_dtype=torch.float32, options=options)
        expected[:, ::7] *= 2.0**40
        assert_same_bits(ng.gemm(x, large, out_dtype=torch.float32, options=options), expected)


@pytest.mark.parametrize("tokens", [5, 33])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("layout", ["row", "int4g32z", "mxfp4", "nvfp4r", "int8"])
def test_the_settings_of_experts(device, layout, dtype, tokens):
    plain = weight_only_experts(device, 4, 288, 96, layout)
    biases = torch.randn(4, 192, device=device), torch.randn(4, 288, device=device)
    x, (weights, ids) = tokens_for(plain, tokens, dtype=dtype), routing(device, tokens, 2, 6)
    rest = {
        "expert_map": torch.tensor([3, -1, 0, 1, -1, 2], device=device),
        "routed_scale": 2.5,
        "add": torch.randn_like(x),
    }
    for settings in (
        {"activation": "swiglu_oai", "limit": 7, "interleaved": True, "biases": biases},
        {"weight_on_input": True},
        {"gate_up": random_weight((4, 96, 288), device, layout), "gated": False, "activation": "relu2"},
    ):
        experts = dataclasses.replace(plain, **settings)
        expected = reference.moe(x, experts, weights, ids, **rest)
        for options in each_plan(ng.moe, x, experts, weights, ids):
            assert_rows_within(
                ng.moe(x, experts, weights, ids, **rest, options=options),
                expected,
                LAYER_ERROR,
                settings.keys(),
            )


@pytest.mark.parametrize("layout", ELEMENTS)
def test_an_outlier_a_million_times_the_rest_leaves_them_their_precision(device, layout):
    w = random_weight((64, 256), device, layout)
    if w.zero is not None:
        w.zero[:, 0] = 0
    w.data.view(torch.uint8)[:, 0] = 0  # so that the result depends on the rest alone
    x = random_values((8, 256), device)
    x[:, 0] = 1e6
    assert_rows_within(
        ng.linear(x, w, quantize_inputs=False), x.double() @ reference.weight_values(w).T, 4e-3
    )

    experts, chosen = weight_only_experts(device, 4, 1024, 256, layout), routing(device, 8, 2, 4)
    x = tokens_for(experts, 8)
    x[:, 0] = 1e6
    assert_rows_within(ng.moe(x, experts, *chosen), reference.moe(x, experts, *chosen), LAYER_ERROR)


@pytest.mark.parametrize("layout", ["block", "int4", "int4g32", "mxfp4", "nvfp4"])
@pytest.mark.parametrize(("hidden", "intermediate"), [(64, 64), (128, 512), (1024, 32)])
def test_no_row_of_a_narrow_layer_is_left_to_chance(device, layout, hidden, intermediate):
    """Weights that are rounded to bf16 take about one of these rows in a thousand past the bound."""
    experts = weight_only_experts(device, 8, hidden, intermediate, layout, activation="relu2")
    x, chosen = tokens_for(experts, 8000), routing(device, 8000, 1, 8)
    assert_rows_within(ng.moe(x, experts, *chosen), reference.moe(x, experts, *chosen), LAYER_ERROR)
    x, counts = x.view(8, 1000, -1), torch.full((8,), 1000, device=device)
    assert_rows_within(
        ng.masked_moe(x, experts, counts), reference.masked_moe(x, experts, counts), LAYER_ERROR
    )


@pytest.mark.parametrize("layout", ELEMENTS)
def test_fp16_near_its_largest_value_overflows_nowhere_inside(device, layout):
    experts, (weights, ids) = weight_only_experts(device, 4, 1024, 256, layout), routing(device, 8, 2, 4)
    x = (torch.rand(8, 1024, device=device) * 130_000 - 65_000).half()
    weights *= 1e-7  # the hidden activations are about 1e9
    assert_rows_within(ng.moe(x, experts, weights, ids), reference.moe(x, experts, weights, ids), LAYER_ERROR)


@pytest.mark.parametrize("layout", ELEMENTS)
def test_bits_repeat_and_a_token_depends_on_no_other(device, layout):
    experts, (weights, ids) = weight_only_experts(device, 6, 1024, 256, layout), routing(device, 200, 2, 6)
    x, invariant = tokens_for(experts, 200), ng.Options(batch_invariant=True)
    eager = repeatably(device, lambda: ng.moe(x, experts, weights, ids, options=invariant))
    assert_same_bits(ng.moe(x[:3], experts, weights[:3], ids[:3], options=invariant), eager[:3])
    x[5] = torch.nan
    out, others = ng.moe(x, experts, weights, ids, out=x, options=invariant), torch.arange(200) != 5
    assert out[5].isnan().all()
    assert_same_bits(out[others], eager[others])


@pytest.mark.parametrize(
    ("layout", "world"),
    [("int4g32z", 2), ("int4z", 4), ("nvfp4", 2), ("nvfp4r", 4), ("nvfp4", 6), ("int8", 4)],
)
def test_shards_sum_to_the_layer(device, layout, world):
    experts = weight_only_experts(device, 3, 128, 96, layout)
    x, chosen = tokens_for(experts, 9), routing(device, 9, 2, 3)
    shards = [experts.shard(rank, world) for rank in range(world)]
    expected = reference.moe(x, experts, *chosen)
    assert_rows_within(sum(reference.moe(x, shard, *chosen) for shard in shards), expected, 1e-12)
    assert_rows_within(sum(ng.moe(x, shard, *chosen).double() for shard in shards), expected, LAYER_ERROR)


@pytest.mark.parametrize("interleaved", [False, True])
def test_int8_shards_are_cut_only_where_a_group_ends(device, interleaved):
    experts = weight_only_experts(device, 2, 144, 288, "int8g128", interleaved=interleaved)
    x, chosen = tokens_for(experts, 9), routing(device, 9, 2, 2)
    shards = [experts.shard(rank, 3) for rank in range(3)]
    assert [shard.down.shape[2] for shard in shards] == [128, 256, 256]
    expected = reference.moe(x, experts, *chosen)
    assert_rows_within(sum(ng.moe(x, shard, *chosen).double() for shard in shards), expected, LAYER_ERROR)


@pytest.mark.parametrize("layout", ["mxfp4", "int4g32z", "nvfp4", "int8"])
def test_modules_load_their_state_and_compile(device, layout):
    def modules():
        linear = ng.nn.Linear(random_weight((128, 128), device, layout), quantize_inputs=False)
        return torch.nn.ModuleList([linear, ng.nn.MoE(weight_only_experts(device, 3, 128, 64, layout))])

    saved, loaded = modules(), modules().half()
    loaded.load_state_dict(saved.state_dict())
    x, chosen = random_values((5, 128), device), routing(device, 5, 2, 3)
    expected = ng.moe(ng.linear(x, saved[0].w, quantize_inputs=False), saved[1].experts, *chosen)

    def run(x):
        return loaded[1](loaded[0](x), *chosen)

    assert_same_bits(run(x), expected)
    assert_same_bits(torch.compile(run, fullgraph=True, backend="aot_eager")(x), expected)
    torch.compiler.reset()


def test_global_scales_may_leave_out_axes_and_travel_with_their_tensor():
    w = random_weight((3, 32, 64), torch.device("cpu"), "nvfp4")
    for given, held in (((), (3, 1, 1)), ((1, 1, 1), (3, 1, 1)), ((3,), (3, 1, 1)), ((3, 32), (3, 32, 1))):
        other = dataclasses.replace(w, global_scale=torch.rand(given))
        assert other.global_scale.shape == held
        leaves, tree = _pytree.tree_flatten(other.to("cpu"))
        assert torch.equal(_pytree.tree_unflatten(leaves, tree).dequantize(), other.dequantize())


def test_what_cannot_be_honoured_is_refused(device):
    x, scale = random_values((4, 128), device), torch.ones(1, device=device)
    nvfp4, zeros, mxfp4 = (
        random_weight((2, 128, 128), device, layout) for layout in ("nvfp4", "int4z", "mxfp4")
    )
    offsets = torch.tensor([0, 2, 4], device=device)
    for w, kind in ((nvfp4, "NVFP4"), (zeros, "zero points")):
        first = _pytree.tree_map(lambda tensor: tensor[0], w)
        for attempt in (
            lambda: ng.linear(x, first),  # noqa: B023
            lambda: ng.nn.Linear(first),  # noqa: B023
            lambda: ng.grouped_gemm(ng.quantize(x, ng.PER_ROW), w, offsets),  # noqa: B023
            lambda: ng.Experts(w, w, gated=False),  # noqa: B023
        ):
            with refused("16-bit", kind):
                attempt()
    with refused("zero", "int4"):
        dataclasses.replace(mxfp4, zero=zeros.zero)
    with refused("global_scale", "NVFP4"):
        dataclasses.replace(mxfp4, global_scale=scale)
    with refused("zero", "torch.uint8"):
        dataclasses.replace(zeros, zero=zeros.zero.view(torch.uint8))
    with refused("global_scale", r"\[5\]"):
        dataclasses.replace(nvfp4, global_scale=scale.repeat(5))
    with refused("a", "float32"):
        ng.grouped_gemm(x.float(), mxfp4, offsets)
    with refused("quantize_inputs", "scale"):
        ng.linear(x, random_weight((8, 128), device), input_scale=scale, quantize_inputs=False)
    experts = ng.Experts(mxfp4, mxfp4, gated=False, quantize_inputs=False)
    with refused("quantize_inputs", "input_scales"):
        dataclasses.replace(experts, input_scales=(None, scale))
    with refused("quantize_inputs", "e4m3"):
        ng.moe(ng.quantize(x, ng.PER_ROW), experts, *routing(device, 4, 1, 2))


def test_int8_is_symmetric_weights_for_16_bit_activations(device):
    x, w = random_values((4, 128), device), random_weight((128, 128), device, "int8g128")
    stack, int4 = (random_weight((2, 128, 128), device, layout) for layout in ("int8g128", "int4"))
    for attempt in (
        lambda: ng.linear(x, w),
        lambda: ng.nn.Linear(w),
        lambda: ng.gemm(ng.quantize(x, ng.PER_ROW), w),
        lambda: ng.Experts(stack, stack, gated=False),
    ):
        with refused("16-bit", "int8"):
            attempt()
    with refused("a", "int8"):
        ng.gemm(w, random_weight((8, 128), device))
    with refused("zero", "int4"):
        dataclasses.replace(w, zero=torch.zeros_like(w.scale, dtype=torch.int8))
    with refused("block", "PER_ROW"):
        dataclasses.replace(w, scale=w.scale.repeat(1, 2), block=(1, 64))
    with refused("scale", "e8m0"):
        with_scale_dtype(w, reference.E8M0)
    for down in (int4, random_weight((2, 128, 128), device, "int8")):
        with refused("down", "'int8'"):
            ng.Experts(stack, down, gated=False, quantize_inputs=False)
    module = ng.nn.Linear(random_weight((128, 128), device, "int4"))
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        module.load_state_dict(ng.nn.Linear(w, quantize_inputs=False).state_dict())


def test_nvfp4_needs_a_multiple_of_32_columns(device):
    w, x = random_weight((16, 64), device, "nvfp4"), random_values((1, 48), device)
    with pytest.raises(ValueError, match="NVFP4 and has 48 columns; they must be a multiple of 32"):
        ng.gemm(x, ng.QTensor(w.data[:, :24], w.scale[:, :3], w.block, w.format))


def test_weights_with_zero_points_are_rounded_only_on_request(device):
    w, x = random_weight((136, 256), device, "int4z"), random_values((300, 256), device)
    expected = x.double() @ reference.weight_values(w).T
    for options in exact.each_plan(ng.gemm, x, w):
        assert_rows_within(ng.gemm(x, w, out_dtype=torch.float32, options=options), expected, 1e-5, options)


def test_a_router_weight_on_the_input_gives_a_bf16_token(device):
    experts = weight_only_experts(device, 3, 256, 128, "mxfp4")
    x, (weights, ids) = tokens_for(experts, 40), routing(device, 40, 1, 3)
    invariant = ng.Options(batch_invariant=True)
    weighted = ng.moe(x, dataclasses.replace(experts, weight_on_input=True), weights, ids, options=invariant)
    by_hand = ng.moe((x * weights).bfloat16(), experts, torch.ones_like(weights), ids, options=invariant)
    assert_same_bits(weighted, by_hand)
