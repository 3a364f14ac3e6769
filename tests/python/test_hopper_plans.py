"""Plans that Hopper's cost model may choose for some shape, beyond the few that `plans` lists for each."""

import itertools

import pytest

from support.checks import assert_right
from support.products import PAIRS, QUANTIZED_KINDS, random_operation, varied_products

TILES = [f"width={w} columns={c}" for w, c in itertools.product([16, 32, 64, 128, 144], [128, 192, 256])]
TILES += [f"width=128 columns={c}" for c in [64, 96, 160, 224]]


def those_that_serve(*fields):
    """Returns a function that completes each combination of the fields, for a call that it can serve."""

    def plans(call):
        served = set()
        for combination in itertools.product(*fields):
            try:
                served.add(call.with_options(plan=" ".join(["sm90-gemm", *combination])).plans()[0])
            except ValueError as error:
                assert "cannot serve" in str(error)
        assert served, f"no plan serves {call}"
        return sorted(served)

    return plans


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("shape", [(5, 264, 1040), (70, 135, 1552), (200, 136, 1024)], ids=str)
def test_every_tile_split_and_pair(gpu, shape, pair):
    plans = those_that_serve(TILES, [f"split={split}" for split in range(1, 5)], ["pair=1", "pair=2"])
    assert_right(varied_products(gpu, "dense", pair, [shape]), plans=plans)


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("kind", [*QUANTIZED_KINDS, "masked_moe"])
def test_every_tile_with_a_short_pipeline_and_few_blocks(gpu, kind, pair):
    plans = those_that_serve(TILES, ["split=1"], ["stages=3 blocks=2", "stages=4 blocks=6 band=3"])
    call = random_operation(gpu, kind, pair, 530, 400, 656)
    assert_right(call.with_unused_parts_poisoned(), plans=plans)
