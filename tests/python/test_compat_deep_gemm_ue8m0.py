"""compat.deep_gemm with UE8M0 scales: exponents, four to an int32."""

import pytest
import torch

import narrowgauge as ng
import narrowgauge.compat.deep_gemm as deep_gemm
from support import reference
from support.adapters import assert_product, eager_and_replayed, values_of
from support.calls import random_values, random_weight
from support.checks import refused
from support.memory import is_poison, poisoned

N, K = 192, 640  # five scales to a row, so the second word is incomplete

pack = deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor


def operand(shape, device, block=ng.PER_GROUP):
    """Its scales differ from each group of columns to the next, and between neighbouring rows."""
    x = random_values(shape, device).float()
    x *= (
        2.0 ** (torch.arange(K, device=device) // 128)
        * 2.0 ** (torch.arange(shape[-2], device=device) % 3)[:, None]
    )
    return ng.QTensor(*reference.quantize(x, block, pow2=True), block)


def packed(q):
    return q.data, pack(q.scale)


def test_exponents_are_packed_from_the_low_byte_up(device):
    scale = torch.tensor([[1.0, 2, 0.5, 2.0**-126, 2.0**127], [4, 4, 4, 0.25, 1]], device=device)
    for words in eager_and_replayed(device, lambda: pack(scale)):
        assert words.dtype == torch.int32
        assert words.tolist() == [[0x017E807F, 0xFE], [0x7D818181, 0x7F]]


@pytest.mark.parametrize(("shape", "strides"), [((5, 9), (1, 8)), ((2, 6, 4), (8, 1, 8)), ((1, 1), (1, 4))])
@pytest.mark.parametrize("column_major", [False, True])
def test_packed_columns_are_contiguous_and_aligned(device, shape, strides, column_major):
    scale = 2.0 ** torch.randint(-9, 9, shape, device=device)
    words = pack(scale.mT.contiguous().mT if column_major else scale)
    assert words.stride() == strides
    exponents = torch.stack([words >> shift & 0xFF for shift in (0, 8, 16, 24)], dim=-1).flatten(-2)
    assert torch.equal(2.0 ** (exponents[..., : shape[-1]] - 127), scale)


@pytest.mark.parametrize(
    "recipe", [{}, {"recipe": (1, 1, 128)}, {"recipe_a": (1, 128), "recipe_b": (1, 128)}]
)
@pytest.mark.parametrize("rows", [1, 131])
def test_dense_gemm(device, rows, recipe):
    a, b = operand((rows, K), device), operand((N, K), device)

    def work():
        d = poisoned((rows, N), torch.bfloat16, device)
        deep_gemm.fp8_gemm_nt(packed(a), packed(b), d, **recipe)
        return d

    for d in eager_and_replayed(device, work):
        assert_product(d, values_of(a) @ values_of(b).T)


def test_the_casts_own_packed_scales_go_beside_float_block_scales(device):
    x, b = random_values((5, K), device), operand((N, K), device, ng.PER_BLOCK)
    a = ng.QTensor(*deep_gemm.per_token_cast_to_fp8(x, use_ue8m0=True), ng.PER_GROUP)
    d = poisoned((5, N), torch.bfloat16, device)
    deep_gemm.fp8_gemm_nt(
        deep_gemm.per_token_cast_to_fp8(x, True, use_packed_ue8m0=True), (b.data, b.scale), d
    )
    assert_product(d, values_of(a) @ values_of(b).T)


def test_grouped_gemms(device):
    a, b = operand((2, 128, K), device), operand((2, N, K), device)
    expected = values_of(a) @ values_of(b).mT
    rows = ng.QTensor(a.data.flatten(0, 1), a.scale.flatten(0, 1), a.block)
    groups = torch.arange(256, dtype=torch.int32, device=device) // 128
    counts = torch.tensor([128, 3], dtype=torch.int32, device=device)
    live = reference.live_rows(counts, 128)

    def work():
        contiguous, masked = poisoned((2, 2, 128, N), torch.bfloat16, device)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(packed(rows), packed(b), contiguous.flatten(0, 1), groups)
        data, words = packed(a)
        words.masked_fill_(~live[..., None], -1)  # 255 is NaN
        deep_gemm.m_grouped_fp8_gemm_nt_masked((data, words), packed(b), masked, counts, 64)
        return contiguous, masked

    for contiguous, masked in eager_and_replayed(device, work):
        assert_product(contiguous, expected)
        assert_product(masked[live], expected[live])
        assert is_poison(masked[~live])


def in_groups_of_32(shape, device, layout):
    """The pair as DeepGEMM has it, and its values."""
    q = random_weight(shape, device, layout)
    data = q.data.view(torch.int8) if layout == "mxfp4" else q.data
    return (data, pack(reference.scale_values(q.scale).float())), reference.weight_values(q)


@pytest.mark.parametrize(
    ("a_group", "b_layout"), [(128, "mxfp8"), (128, "mxfp4"), (32, "mxfp8"), (32, "mxfp4"), (32, None)]
)
def test_groups_of_32(device, a_group, b_layout):
    def either(shape, layout):
        if layout:
            return in_groups_of_32(shape, device, layout)
        q = ng.QTensor(
            *reference.quantize(random_values(shape, device), ng.PER_GROUP, pow2=True), ng.PER_GROUP
        )
        return packed(q), values_of(q)

    # Five groups of 32, so the last word is incomplete.
    (a, a_values), (b, b_values) = (
        either((2, 128, 160), a_group == 32 and "mxfp8"),
        either((2, 48, 160), b_layout),
    )
    recipes = {"recipe_a": (1, a_group), "recipe_b": (1, 32 if b_layout else 128)}
    groups = torch.arange(256, dtype=torch.int32, device=device) // 128
    counts = torch.tensor([128, 128], dtype=torch.int32, device=device)

    def work():
        results = dense, contiguous, masked = poisoned((3, 2, 128, 48), torch.bfloat16, device)
        for group in range(2):
            deep_gemm.fp8_fp4_gemm_nt([t[group] for t in a], [t[group] for t in b], dense[group], **recipes)
        rows = [tensor.flatten(0, 1) for tensor in a]
        deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous(rows, b, contiguous.flatten(0, 1), groups, **recipes)
        deep_gemm.m_grouped_fp8_fp4_gemm_nt_masked(a, b, masked, counts, 64, **recipes)
        return results

    for results in eager_and_replayed(device, work):
        for d in results:
            assert_product(d, a_values @ b_values.mT)


def test_the_cast_and_the_layout_in_groups_of_32(device):
    x = torch.tensor([3.0, 12, 0.75], device=device).repeat_interleave(32).expand(2, -1)
    data, words = deep_gemm.per_token_cast_to_fp8(x, True, gran_k=32, use_packed_ue8m0=True)
    assert (data.float() == 384).all() and words.tolist() == [[0x7F767A78]] * 2
    assert deep_gemm.transform_sf_into_required_layout(words, 2, 96, (1, 32)).stride() == (1, 4)


def test_transform_sf_keeps_packed_scales_packed():
    words = pack(operand((5, K), "cpu").scale)
    assert deep_gemm.transform_sf_into_required_layout(words, 5, K, (1, 128)) is words
    moved = deep_gemm.transform_sf_into_required_layout(words.contiguous(), 5, K, (1, 1, 128), is_sfa=False)
    assert moved.stride() == words.stride() and torch.equal(moved, words)


def test_mistakes_are_named():
    a = operand((4, K), "cpu")
    with refused("a", r"\[4, 5\].*needs \[4, 2\]"):
        deep_gemm.fp8_gemm_nt((a.data, a.scale.int()), packed(a), torch.empty(4, 4))
    with refused("sf", "torch.int32"):
        pack(pack(a.scale))


def test_a_scale_that_ue8m0_cannot_hold_shows_as_nan_in_its_own_row(device):
    a, b = (torch.ones(rows, 128, device=device).to(torch.float8_e4m3fn) for rows in (3, 16))
    scales, out = (
        torch.tensor([[0.75], [-1.0], [0.5]], device=device),
        poisoned((3, 16), torch.bfloat16, device),
    )
    deep_gemm.fp8_gemm_nt((a, pack(scales)), (b, torch.ones(1, 1, device=device)), out)
    assert out[:2].isnan().all() and (out[2] == 64).all()


def test_the_least_and_the_largest_scale_are_packed(device):
    scales = torch.tensor([[2.0**-127, 2.0**-126, 1.0, 2.0**127]], device=device)
    assert list(pack(scales).item().to_bytes(4, "little", signed=True)) == [0, 1, 127, 254]
