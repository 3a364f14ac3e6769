"""Kernels that start early keep stream order, and with NARROWGAUGE_EARLY_START=0 hold up no other stream."""

import pytest

from narrowgauge.cli import main
from narrowgauge.selftest.driver import has_pdl


@pytest.mark.whole_gpu("it makes streams of its own")
@pytest.mark.parametrize("part", ["order", "waiting"])
def test_calls_beside_foreign_kernels_that_trigger_early(gpu, capsys, part):
    if not has_pdl(gpu):
        pytest.skip("no kernel can start early before Hopper")
    status = main(["selftest", "--device", "cuda", "--workers", "0", "--part", part])
    text = capsys.readouterr().out
    assert status == 0 and "passed" in text, text
