"""`TensorParallelMoE` in real processes."""

import torch

import narrowgauge as ng
from narrowgauge.parallel import TensorParallelMoE
from support.calls import random_call, static_scales
from support.checks import assert_same_bits, row_errors
from support.exact import assert_rows_within
from support.parallel import HOST, SCHEMES, WEIGHT_ONLY, assert_layer_output, inputs
from support.ranks import Cases, place
from support.settings import with_setting

cases = Cases()
test_on_the_cpu, test_on_one_gpu = cases.tests()


def check_tensor_parallel(call, device, note, options=None, **settings):
    rank, size = place()
    shards = [call.experts.shard(other, size) for other in range(size)]
    layer = TensorParallelMoE(shards[rank], None, **settings).to(device)
    out = layer(*inputs(call, device), options=options)
    assert_layer_output(out, call, lambda: sum(call.but(experts=shard).expected() for shard in shards), note)
    # The model that is not split rounds its hidden activations in other groups.
    assert row_errors(out.cpu(), call.expected()).max() < 0.1, note
    return layer, out


@cases.add
def tensor_parallel_with_shards_that_cut_scale_blocks(device):
    for scheme in SCHEMES:
        intermediate = 384 if scheme.startswith(("int4", "mx")) else 144
        call = random_call(HOST, experts=3, hidden=128, intermediate=intermediate, scheme=scheme)
        check_tensor_parallel(call, device, scheme)
    call = random_call(HOST, experts=3, hidden=128, intermediate=384, scheme="mxfp4")
    for setting in ("gpt-oss", "weight on input, own static scales"):
        check_tensor_parallel(with_setting(call, setting), device, setting)
    call = random_call(HOST, experts=3, hidden=144, dtype=torch.float16)
    check_tensor_parallel(call, device, "a narrow all-reduce", sum_in_fp32=False)

    options = ng.Options(batch_invariant=True)
    layer, out = check_tensor_parallel(call, device, "batch invariant", options)
    assert_same_bits(layer(*inputs(call.rows(5, 8), device), options=options), out[5:8])
    assert layer(*inputs(call.rows(0, 0), device)).shape == (0, call.x.shape[1])


@cases.add
def tensor_parallel_with_16_bit_inputs(device):
    for scheme, dtype in zip(WEIGHT_ONLY, (torch.float16, torch.bfloat16, torch.float16), strict=True):
        call = random_call(HOST, tokens=9, experts=3, hidden=128, intermediate=96, scheme=scheme, dtype=dtype)
        call = call.with_experts(quantize_inputs=False)
        out = TensorParallelMoE(call.experts.shard(*place()), None).to(device)(*inputs(call, device))
        assert out.dtype == dtype
        assert_rows_within(out.cpu(), call.expected(), 1e-2, scheme)


@cases.add
def tensor_parallel_parts_may_exceed_fp16(device):
    """Each rank's part is 2^17 or more in size, and their sum is 2^14."""
    rank, size = place()
    if size == 1:
        return

    def filled(shape, scale):
        data = torch.ones(shape).to(torch.float8_e4m3fn)
        return ng.QTensor(data, torch.tensor(scale), ng.PER_TENSOR)

    # Gate and up are 32, so each of the 16 hidden activations is 2^10, and a part is 2^14 times this.
    share = 1.0 + 8 * (size - 1) if rank == 0 else -8.0
    x, weights = torch.ones(3, 32, dtype=torch.float16), torch.ones(3, 1)
    arguments = [tensor.to(device) for tensor in (x, weights, torch.zeros(3, 1, dtype=torch.int32))]
    for scales in ((None, None), static_scales(HOST, 1.0, 4.0)):
        experts = ng.Experts(filled((1, 32, 32), 1.0), filled((1, 32, 16), share), input_scales=scales)
        for in_fp32, invariant in [(True, False), (False, False), (True, True)]:
            layer = TensorParallelMoE(experts.to(device), None, sum_in_fp32=in_fp32)
            out = layer(*arguments, options=ng.Options(batch_invariant=invariant))
            assert_same_bits(out.cpu(), torch.full_like(x, 2**14))
    wide = ng.Experts(experts.gate_up, experts.down, quantize_inputs=False)
    assert_same_bits(TensorParallelMoE(wide.to(device), None)(*arguments).cpu(), torch.full_like(x, 2**14))
    assert layer(*(tensor[:0] for tensor in arguments)).dtype == torch.float16
