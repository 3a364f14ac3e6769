"""The sum over top-k, when CTAs start and finish at very different times. On Hopper, that of sm90-experts."""

import pytest
import torch

from support.calls import random_call
from support.checks import assert_accurate, assert_same_bits, run_beside_a_rival, run_into_poison
from support.streams import captured

pytestmark = pytest.mark.whole_gpu("it needs more SMs than one expert has tiles")


def call_with_live_experts(gpu, live):
    """Sixteen tokens that pick the same few experts. The rest of their top-k are another rank's."""
    call = random_call(gpu, tokens=16, experts=8, top_k=8, hidden=7168, intermediate=256)
    slots = torch.arange(8, device=gpu)
    call.ids.copy_(slots.where(slots < live, -1))
    return call.with_options(plan="sm90-experts") if call.plans()[0].startswith("sm90") else call


def least_time(call):
    """The least of many, since other tests may share the GPU."""
    out = run_into_poison(call)
    replay = captured(call.device, lambda: [call.run(out) for _ in range(8)])
    times = []
    for _ in range(50):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return min(times)


def test_one_live_expert_takes_no_longer_than_eight(gpu):
    one, eight = (least_time(call_with_live_experts(gpu, live)) for live in (1, 8))
    assert one < 1.25 * eight


@pytest.mark.parametrize("live", [0, 1, 8])
def test_the_sum_is_whole_whichever_ctas_stay(gpu, live):
    call = call_with_live_experts(gpu, live)
    call = call.but(add=call.x)
    alone = run_into_poison(call)
    assert_accurate(alone, call.expected())
    sms = torch.cuda.get_device_properties(gpu).multi_processor_count
    for held in (1, 5, sms // 4, sms // 2, sms - 1):
        assert_same_bits(run_beside_a_rival(call, held), alone, f"beside {held} held SMs")
