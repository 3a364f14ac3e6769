"""compat.sglang's sort, scatter, gather, activation and quantisers, against plain statements of SGLang's."""

import pytest
import torch
from torch.nn.functional import silu

import narrowgauge as ng
from narrowgauge.compat import sglang
from support import reference
from support.adapters import assert_product, eager_and_replayed
from support.calls import random_values
from support.checks import assert_same_bits, refused
from support.memory import bits, is_poison, poison_where, poisoned

IDS = [[3, 0], [-1, 3], [-1, -1], [0, 1], [3, -1]]
EXPERTS = 4


def integers(shape, device):
    return torch.full(shape, 12345, dtype=torch.int32, device=device)


def test_prepare_moe_input(device):
    ids = torch.tensor(IDS, dtype=torch.int32, device=device)

    def work():
        outputs = [integers(shape, device) for shape in ((5,), (4, 3), (4, 3), (10,), (10,), (5,))]
        sglang.prepare_moe_input(ids, *outputs[:5], EXPERTS, 256, 512, outputs[5])
        return outputs

    for offsets, sizes1, sizes2, tokens, rows, padded_offsets in eager_and_replayed(device, work):
        assert offsets.tolist() == [0, 2, 3, 3, 6]
        assert sizes1.tolist() == [[count, 512, 512] for count in (2, 1, 0, 3)]
        assert sizes2.tolist() == [[count, 512, 256] for count in (2, 1, 0, 3)]
        assert tokens[:6].tolist() == [0, 3, 3, 0, 1, 4]
        assert rows.tolist() == [3, 0, -1, 4, -1, -1, 1, 2, 5, -1]
        assert padded_offsets.tolist() == [0, 128, 256, 256, 384]


@pytest.mark.parametrize("lowest", [-1, 0])
def test_deepep_preprocess(device, lowest):
    ids = torch.randint(lowest, EXPERTS, (300, 3), device=device)
    in_order, pairs = ids.flatten().sort(stable=True)
    skipped = int((ids < 0).sum())
    rows = pairs.argsort() - skipped
    starts = torch.searchsorted(in_order, torch.arange(EXPERTS + 1, device=device)) - skipped
    eager, *replayed = eager_and_replayed(device, lambda: sglang.deepep_run_moe_deep_preprocess(ids, EXPERTS))
    for found, expected in zip(eager, (in_order[skipped:], rows, starts), strict=True):
        assert_same_bits(found, expected)
    for results in replayed:
        for found, expected in zip(
            results, (in_order.roll(-skipped), rows.clamp(min=-1), starts), strict=True
        ):
            assert_same_bits(found, expected)


@pytest.mark.parametrize(("fp8", "first_expert"), [(True, 0), (False, 8)])
def test_ep_scatter(device, fp8, first_expert):
    ids = torch.tensor(IDS, device=device) + first_expert
    x, scale = random_values((5, 256), device), None
    if fp8:
        x, scale = reference.quantize(x, ng.PER_GROUP)
    padded, live = torch.tensor([[128, 128, 0, 128], [2, 1, 0, 3]], dtype=torch.int32, device=device)

    def work():
        out, out_scale = poisoned((384, 256), x.dtype, device), poisoned((2, 384), torch.float32, device).T
        ends, m_indices, rows = (integers(shape, device) for shape in ((4,), (384,), (5, 2)))
        outputs = (ends, out, out_scale, m_indices, rows)
        sglang.ep_scatter(x, scale, ids, padded, live, *outputs, expert_start=first_expert)
        return outputs

    filled, tokens = [0, 1, 128, 256, 257, 258], [0, 3, 3, 0, 1, 4]
    for ends, out, out_scale, m_indices, rows in eager_and_replayed(device, work):
        assert ends.tolist() == [2, 129, 256, 259]
        assert rows.tolist() == [[256, 0], [-1, 257], [-1, -1], [1, 128], [258, -1]]
        assert m_indices[filled].tolist() == [0, 0, 1, 3, 3, 3] and (m_indices == -1).sum() == 384 - 6
        assert torch.equal(bits(out)[filled], bits(x)[tokens]) and is_poison(bits(out)[m_indices < 0])
        assert torch.equal(out_scale[filled], scale[tokens]) if fp8 else is_poison(out_scale)


@pytest.mark.parametrize(("settings", "columns"), [({"quant_block_size": 32}, 8), ({"scale_ue8m0": True}, 1)])
def test_ep_scatter_moves_scales_of_each_layout(settings, columns):
    x, ids = torch.zeros(5, 256, dtype=torch.float8_e4m3fn), torch.tensor(IDS)
    padded, live = torch.tensor([[128, 128, 0, 128], [2, 1, 0, 3]], dtype=torch.int32)
    ends, m_indices, rows = (integers(shape, "cpu") for shape in ((4,), (384,), (5, 2)))

    scale = torch.randint(99, (5, columns), dtype=torch.int32 if "scale_ue8m0" in settings else torch.float32)
    out, out_scale = x.new_empty(384, 256), scale.new_zeros(384, columns)
    sglang.ep_scatter(x, scale, ids, padded, live, ends, out, out_scale, m_indices, rows, **settings)
    assert torch.equal(out_scale[[0, 1, 128]], scale[[0, 3, 3]])


@pytest.mark.parametrize("factor", [None, 1.0, 2.5])
def test_ep_gather_skips_negative_ids_whatever_their_rows_and_weights(device, factor):
    ids = torch.tensor(IDS, device=device)
    x, weights = random_values((9, 256), device), torch.rand(5, 2, device=device)
    rows = torch.randint(9, (5, 2), dtype=torch.int32, device=device)
    expected = (factor or 1) * (x.double()[rows] * (weights * (ids >= 0))[..., None]).sum(dim=1)
    poison_where(weights, ids < 0)

    def work():
        out = poisoned((5, 256), torch.bfloat16, device)
        sglang.ep_gather(x, ids, weights, rows, out, factor)
        return out

    for out in eager_and_replayed(device, work):
        assert_product(out, expected)


def swiglu(x):
    gate, up = x.double().chunk(2, dim=-1)
    return silu(gate) * up


def test_silu_and_mul(device):
    x = random_values((2, 5, 256), device)

    def work():
        out = poisoned((2, 5, 128), x.dtype, device)
        assert sglang.silu_and_mul(x, out) is out
        return out, sglang.silu_and_mul(x)

    for given, made in eager_and_replayed(device, work):
        assert_product(given, swiglu(x))
        assert_same_bits(made, given)


@pytest.mark.parametrize("padding", [None, 17])
@pytest.mark.parametrize("mode", ["static", "tensor", "token"])
def test_scaled_fp8_quant(device, mode, padding):
    x, rows = random_values((5, 200), device), padding or 5
    static = torch.tensor([0.004], device=device) if mode == "static" else None
    data, scale = reference.quantize(x, ng.PER_ROW if mode == "token" else ng.PER_TENSOR, scale=static)
    for q, s in eager_and_replayed(
        device, lambda: sglang.scaled_fp8_quant(x, static, padding, mode != "tensor")
    ):
        assert (q.shape, s.shape) == ((rows, 200), (rows, 1) if mode == "token" else (1,))
        assert_same_bits(q[:5], data)
        assert torch.equal(s[:5].flatten(), scale.flatten())


def test_scaled_fp8_quant_with_a_negative_scale(device):
    x = torch.tensor([[1.0, -2, 3, 4]], device=device)
    data, scale = sglang.scaled_fp8_quant(x, torch.tensor([-0.5], device=device))
    assert torch.equal(data.float() * scale, x)


def test_a_tie_between_subnormal_codes_goes_to_one_of_the_two(device):
    """amax / 65536 is 3.5 steps of 2^-9. The last bit of the scale decides, here as in SGLang's kernels."""
    x = torch.zeros(128, 128, device=device)
    x[:, 0] = torch.arange(128, 256, device=device) / 256
    x[:, 1] = x[:, 0] / 65536
    data, _ = sglang.sglang_per_token_group_quant_fp8(x.bfloat16(), 128)
    assert set((512 * data.float()[:, 1]).tolist()) == {3, 4}


def by_groups(x, size, pow2=False):
    data, scale = reference.quantize(x.reshape(-1, size), ng.PER_ROW, pow2=pow2)
    return data.view(x.shape), scale.view(*x.shape[:-1], -1)


@pytest.mark.parametrize(
    ("size", "keywords", "strides"),
    [
        (128, {}, (3, 1)),
        (128, {"column_major_scales": True}, (1, 5)),
        (128, {"column_major_scales": True, "scale_tma_aligned": True}, (1, 8)),
        (128, {"scale_ue8m0": True}, (3, 1)),
        (64, {"column_major_scales": True}, (1, 5)),
        (384, {}, (1, 1)),
    ],
)
def test_group_quantiser(device, size, keywords, strides):
    x = random_values((5, 384), device)
    x[1] = 0
    data, scale = by_groups(x, size, keywords.get("scale_ue8m0", False))
    for q, s in eager_and_replayed(
        device, lambda: sglang.sglang_per_token_group_quant_fp8(x, size, **keywords)
    ):
        assert_same_bits(q, data)
        assert torch.equal(s, scale) and s.stride() == strides


def test_group_quantiser_packs_column_major_powers_of_two(device):
    x = random_values((5, 1024), device)
    data, scale = by_groups(x, 128, pow2=True)
    q, words = sglang.sglang_per_token_group_quant_fp8(x, 128, 1e-10, True, True, True)
    assert_same_bits(q, data)
    assert (words.dtype, words.shape, words.stride()) == (torch.int32, (5, 2), (1, 8))
    assert torch.equal(words.contiguous().view(torch.uint8).int(), torch.frexp(scale).exponent + 126)


@pytest.mark.parametrize("size", [128, 64])
def test_group_quantiser_activates_the_live_rows_into_given_tensors(device, size):
    counts = torch.tensor([6, 0, 2], dtype=torch.int32, device=device)
    x, live = random_values((3, 6, 512), device), reference.live_rows(counts, 6)
    expected = swiglu(x)[live]
    poison_where(x, ~live)

    def work():
        q = poisoned((3, 6, 256), torch.float8_e4m3fn, device)
        s = poisoned((3, 256 // size, 6), torch.float32, device).mT
        given = {"fuse_silu_and_mul": True, "masked_m": counts, "output_q": q, "output_s": s}
        sglang.sglang_per_token_group_quant_fp8(x, size, **given)
        return q, s

    for q, s in eager_and_replayed(device, work):
        torch.testing.assert_close(s[live], by_groups(expected, size)[1], rtol=2**-8, atol=0)
        scale = s[live].repeat_interleave(size, dim=-1)
        half_a_step = (2**-4 + 2**-8) * expected.abs() + 2**-10 * scale
        assert ((q.float()[live] * scale - expected).abs() <= half_a_step).all()
        assert is_poison(q.view(torch.uint8)[~live].view(q.dtype)) and is_poison(s[~live])


def test_quantisers_take_no_rows(device):
    x = torch.empty(0, 256, dtype=torch.bfloat16, device=device)
    assert [t.shape for t in sglang.sglang_per_token_group_quant_fp8(x, 128)] == [(0, 256), (0, 2)]
    assert [t.shape for t in sglang.scaled_fp8_quant(x, use_per_token_if_dynamic=True)] == [(0, 256), (0, 1)]


def test_group_quantiser_names_mistakes():
    x = torch.ones(4, 256)
    with refused("group_size", "96"):
        sglang.sglang_per_token_group_quant_fp8(x, 96)
    with refused("eps", "0.0001"):
        sglang.sglang_per_token_group_quant_fp8(x, 128, eps=1e-4)
    with refused("output_s", r"\[4, 1\]"):
        sglang.sglang_per_token_group_quant_fp8(x, 128, output_s=torch.ones(4, 1))


@pytest.mark.parametrize("size", [32, 128])
def test_group_quantiser_refuses_outputs_of_other_dtypes(size):
    x = torch.ones(2, 128)
    with refused("output_q", "int8"):
        sglang.sglang_per_token_group_quant_fp8(x, size, output_q=x.to(torch.int8))
    with refused("output_s", "uint8"):
        sglang.sglang_per_token_group_quant_fp8(x, size, scale_ue8m0=True, output_s=x[:, ::size].byte())


def test_group_quantiser_refuses_packed_scales_that_would_be_broadcast():
    with refused("output_s", r"\[4, 2\]"):
        sglang.sglang_per_token_group_quant_fp8(
            torch.ones(4, 256), 128, scale_ue8m0=True, output_s=integers((4, 2), "cpu")
        )
