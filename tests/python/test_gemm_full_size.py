"""GEMMs of real models at their real sizes, which only a GPU runs in reasonable time."""

import pytest
import torch

from support.checks import assert_right, assert_rows_equal
from support.gemms import PAIRS, random_gemm, varied_gemms

every_main_loop = pytest.mark.parametrize("pair", PAIRS)

pytestmark = pytest.mark.usefixtures("release_memory")


@every_main_loop
@pytest.mark.parametrize("kind", ["dense", "linear"])
def test_dense_layers(gpu, kind, pair):
    shapes = [(1, 7168, 2048), (16, 2112, 7168), (64, 576, 7168), (128, 10944, 2048), (333, 4096, 4096)]
    shapes += [(4096, 4096, 1536), (2500, 7168, 256), (5, 128_256, 512), (70_000, 64, 128)]
    assert_right(varied_gemms(gpu, kind, pair, shapes))


@every_main_loop
@pytest.mark.parametrize("kind", ["grouped", "banded", "masked"])
def test_experts(gpu, kind, pair):
    def around(rows, groups):
        return torch.randint(rows // 2, rows * 3 // 2, (groups,)).tolist()

    shapes = [(around(16, 8), 4096, 7168), (around(64, 8), 7168, 2048), (around(400, 16), 1536, 2048)]
    assert_right(varied_gemms(gpu, kind, pair, shapes))


@pytest.mark.parametrize(("kind", "rows"), [("dense", 300_000), ("masked", [150_000] * 2)])
def test_more_than_2_31_elements(gpu, kind, rows):
    call = random_gemm(gpu, kind, "group_block", rows, 7168, 128, data="ones")
    factors = torch.arange(300_000, device=gpu) % 7 + 1
    call.a.scale.view(-1).copy_(factors)
    assert_rows_equal(call.run(call.poisoned_out()).view(-1, 7168), 128 * factors)
