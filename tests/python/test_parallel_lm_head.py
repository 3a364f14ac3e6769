"""`ShardedLMHead` in real processes."""

import torch
import torch.distributed as dist

import narrowgauge as ng
from narrowgauge.parallel import TensorParallelMoE
from support import reference
from support.adapters import values_of
from support.calls import random_call, random_values
from support.checks import GEMM_ROW_ERROR, refused, row_errors
from support.parallel import HIDDEN, HOST, VOCABULARY, head_weight, inputs, own_tokens, sharded_head
from support.ranks import Cases, can_capture, place
from support.streams import captured

cases = Cases()
test_on_the_cpu, test_on_one_gpu = cases.tests()


def assert_logits(out, x, weight, logit_scale=1, softcap=None):
    assert (out.dtype, out.shape) == (torch.float32, (len(x), VOCABULARY)) and out.is_contiguous()
    if len(x) == 0:
        return
    bound = 1e-4  # so no 16-bit number lay on the way
    if isinstance(weight, ng.QTensor):
        bound = GEMM_ROW_ERROR
        x, weight = reference.activations(x, weight, None), values_of(weight)
    expected = logit_scale * x.double() @ weight[:VOCABULARY].double().T
    if softcap is not None:
        expected = softcap * (expected / softcap).tanh()
    assert row_errors(out.cpu(), expected).max() <= bound


@cases.add
def lm_head_with_16_bit_inputs(device):
    x = own_tokens([5, 0, 9, 1], place()[0])
    for layout in ("row", "int4g32z", "int8", "nvfp4", "nvfp4r"):
        weight = head_weight(layout)
        head = sharded_head(weight, device, quantize_inputs=False)
        assert_logits(head(x.to(device)), x, weight.dequantize(torch.float64))
    with refused("NVFP4", "quantize_inputs"):
        sharded_head(weight, device)


@cases.add
def lm_head_with_shared_tokens_and_with_own(device):
    rank, _ = place()
    for layout in ("block", "row", "int4", "mxfp4", "bfloat16"):
        weight = head_weight(layout)
        for owner, settings in [(0, {"same_tokens": True}), (rank, {}), (rank, {"max_tokens": 9})]:
            head = sharded_head(weight, device, **settings)
            for counts in ([5, 0, 9, 1], [0, 0, 0, 0]):
                x = own_tokens(counts, owner)
                assert_logits(head(x.to(device)), x, weight)
        x = own_tokens([3, 3, 2, 0], rank)
        head = sharded_head(weight, device, logit_scale=3, softcap=2.5)
        assert_logits(head(x.to(device)), x, weight, 3, 2.5)
    with refused("max_tokens", "10.*9"):
        sharded_head(weight, device, max_tokens=9)(own_tokens([10], 0).to(device))


@cases.add
def lm_head_ignores_gradients_and_autocast(device):
    x = own_tokens([3], 0)
    for layout in ("block", "bfloat16"):
        weight = head_weight(layout)
        for settings in ({"same_tokens": True}, {}, {"max_tokens": 9}):
            head = sharded_head(weight, device, **settings)
            with torch.autocast(device.type, torch.bfloat16):
                out = head(x.to(device, copy=True).requires_grad_())
            assert not out.requires_grad
            assert_logits(out, x, weight)


@cases.add
def lm_head_in_attention_sub_groups(device):
    rank, size = place()
    groups = (
        [dist.new_group(range(first, min(first + 2, size))) for first in range(0, size, 2)]
        if size > 2
        else [None]
    )
    weight, x = head_weight("block"), own_tokens([4, 7], rank // 2)
    assert_logits(sharded_head(weight, device, groups[rank // 2], same_tokens=True)(x.to(device)), x, weight)


@cases.add
def lm_head_and_tensor_parallel_are_replayed(device):
    if not can_capture(device):
        return
    rank, size = place()
    call, weight, results = random_call(HOST, hidden=HIDDEN, intermediate=48), head_weight("block"), []
    layer = TensorParallelMoE(call.experts.shard(rank, size).to(device), None)
    head = sharded_head(weight, device, max_tokens=64)
    x, weights, ids = inputs(call, device)
    head(layer(x, weights, ids))  # a first call may not be captured
    replay = captured(device, lambda: results.append(head(layer(x, weights, ids))))
    x.copy_(random_values(x.shape, HOST))
    replay()
    assert_logits(results[-1], layer(x, weights, ids).cpu(), weight)
