"""Small inputs, worked out by hand, of kinds that have broken other libraries' FP8 and int4 GEMMs."""

import pytest
import torch

import narrowgauge as ng
from support.calls import stored
from support.checks import assert_rows_equal, run_into_poison
from support.gemms import Gemm, random_gemm, thinned


def ones(device, rows, n, k, kind="dense", pair="group_block"):
    return random_gemm(device, kind, pair, rows, n, k, data="ones")


def assert_rows_under_every_plan(call, values):
    for _, forced in [(None, call), *call.under_every_plan()]:
        assert_rows_equal(run_into_poison(forced), values, forced)


def test_decode_batches_go_through_the_same_entry_point(device):
    n = 4096 if device.type == "cuda" else 64
    for rows in (1, 8, 16, 33, 64):
        assert_rows_under_every_plan(ones(device, rows, n, 4096), 4096)


def test_groups_need_no_padding(device):
    call = ones(device, [1, 0, 129, 7], 256, 256, "grouped")
    assert call.out_shape == (137, 256)
    assert_rows_under_every_plan(call, 256)


def test_an_odd_number_of_tiles_in_each_group(device):
    call = ones(device, [384, 384], 384, 256, "grouped")
    call.b.scale[1] = 2
    assert_rows_under_every_plan(call, [256] * 384 + [512] * 384)


def test_k_shorter_than_the_pipeline(device):
    for k in thinned(device, range(128, 1281, 128), 3):
        assert_rows_under_every_plan(ones(device, 256, 256, k), k)


@pytest.mark.parametrize("kind", ["dense", "linear"])
def test_every_batch_size(device, kind):
    for rows in thinned(device, range(1, 301), 30):
        call = ones(device, rows, 192, 256, kind)
        assert_rows_equal(run_into_poison(call), 256, call)


@pytest.mark.parametrize("values", [[256, 640], [64, 64, 128, 128, 256, 256]], ids=["192-wide", "64-wide"])
def test_slices_of_k_that_cut_a_scale_block(device, values):
    # A slice is a view that starts where its first scale block does, with zeros in `a` before its own part.
    whole, width = ones(device, 1, 128, 384), 384 // len(values)
    whole.b.scale[:] = torch.tensor([1, 2, 4], device=device)
    for rank, value in enumerate(values):
        start, stop = rank * width, (rank + 1) * width
        blocks = slice(start // 128, -(-stop // 128))
        b = ng.QTensor(whole.b.data[:, 128 * blocks.start : stop], whole.b.scale[:, blocks], ng.PER_BLOCK)
        a = torch.arange(128 * blocks.start, stop, device=device)[None] >= start
        assert_rows_under_every_plan(Gemm("dense", stored(a.float(), 1, "group"), b), value)


@pytest.mark.parametrize("packed", [False, True])
def test_signed_int4_with_bf16_scales_and_a_static_input_scale(device, packed):
    # -8 is the low nibble and 7 the high one. Swapped, they would give -288.
    nibbles = torch.full((128, 64), 0x78, dtype=torch.int8, device=device)
    scale = torch.full((128, 1), 0.5, dtype=torch.bfloat16, device=device)
    w = ng.pack_int4(nibbles, scale) if packed else ng.QTensor(nibbles, scale.float(), (1, 128), "int4")
    x = torch.tensor([[1.0, 2.0] * 64], dtype=torch.bfloat16, device=device)
    assert_rows_under_every_plan(Gemm("linear", x, w, input_scale=torch.tensor(0.25, device=device)), 192)


def test_int4_groups_of_64(device):
    call = ones(device, 1, 128, 192, pair="group_int4g64")
    call.b.scale[:] = torch.tensor([1, 2, 4], device=device)
    assert_rows_under_every_plan(call, 448)


@pytest.mark.parametrize(
    ("pair", "groups", "rows", "n", "k"),
    [
        ("group_block", 16, 32, 4096, 7168),
        ("group_block", 16, 96, 4096, 7168),
        *(("tensor_int4", 8, 16, n, k) for n, k in [(512, 6144), (640, 6144), (6144, 256), (6272, 256)]),
        *(("tensor_int4", 8, rows, 7168, 2048) for rows in (16, 56, 64)),
    ],
)
@pytest.mark.usefixtures("release_memory")
def test_masked_shapes_that_other_kernels_tune_by_hand(gpu, pair, groups, rows, n, k):
    call = ones(gpu, [rows] * groups, n, k, "masked", pair)
    for _, forced in call.under_every_plan():
        assert_rows_equal(run_into_poison(forced).flatten(0, 1), k, forced)
