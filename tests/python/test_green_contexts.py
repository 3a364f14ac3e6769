"""Promise 8 on a share of the GPU: no launch fails in a green context, whichever SMs it has."""

import pytest
import torch

from narrowgauge._rows import sort_pairs
from narrowgauge.selftest.green import SHARES, green_stream
from support.calls import MAIN_SCHEMES, WEIGHT_ONLY_SCHEMES, random_call
from support.checks import assert_result_is_right
from support.gemms import MAIN_PAIRS, OPERATIONS, WEIGHT_ONLY_PAIRS, random_operation
from support.streams import wait_for

pytestmark = pytest.mark.whole_gpu("they make green contexts of their own")


def assert_right_on(share, call):
    out = call.poisoned_out()
    torch.cuda.synchronize()
    with torch.cuda.stream(green_stream(share)):
        call.run(out)
        wait_for(call)
    assert_result_is_right(call, out)


@pytest.mark.parametrize("share", SHARES)
@pytest.mark.parametrize("pair", [*MAIN_PAIRS, *WEIGHT_ONLY_PAIRS])
def test_gemms(gpu, share, pair):
    for rows in (1, 16, 40, 300):
        assert_right_on(share, random_operation(gpu, "dense", pair, rows, 1024, 4096))
    for operation in OPERATIONS[1:]:
        assert_right_on(share, random_operation(gpu, operation, pair, 70, 256, 1024))


@pytest.mark.parametrize("share", SHARES)
@pytest.mark.parametrize("scheme", [*MAIN_SCHEMES, *WEIGHT_ONLY_SCHEMES])
def test_layers(gpu, share, scheme):
    for tokens in (1, 100):
        assert_right_on(share, random_call(gpu, tokens=tokens, scheme=scheme))


def test_a_graph_that_is_captured_there(gpu):
    call = random_operation(gpu, "dense", "group_block", 40, 1024, 4096)
    out, graph, stream = call.poisoned_out(), torch.cuda.CUDAGraph(), green_stream("left-over")
    with torch.cuda.graph(graph, stream=stream):
        call.run(out)
    with torch.cuda.stream(stream):
        graph.replay()
        wait_for(call)
    assert_result_is_right(call, out)


@pytest.mark.parametrize("share", SHARES)
def test_a_sort_that_would_take_a_cluster(gpu, share):
    ids = torch.randint(0, 16, (500, 8), device=gpu, dtype=torch.int32)
    rows = torch.full_like(ids, -1)
    torch.cuda.synchronize()
    with torch.cuda.stream(green_stream(share)):
        sort_pairs(ids, 16, rows=rows)
        torch.cuda.current_stream().synchronize()
    assert torch.equal(rows.flatten().long(), ids.flatten().argsort(stable=True).argsort())
