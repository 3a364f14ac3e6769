"""Usage: python tests/python/measure_adapters.py [cpu]

Times a new process's first product, the first product of each later shape, and then each function of compat
against the native call that it stands for, in CUDA graphs whose replays take turns. With `cpu`, small shapes only
try the script out.
"""

import statistics
import sys
import time
from functools import partial

import torch

import narrowgauge as ng
from narrowgauge import _rows
from narrowgauge._gemm import banded_gemm
from narrowgauge.bench.timing import replay_of
from narrowgauge.compat import deep_gemm, sglang
from support.adapters import interleaved, pair
from support.calls import random_ids
from support.streams import synchronize

DEVICE = torch.device(sys.argv[1] if len(sys.argv) > 1 else "cuda")
FULL = DEVICE.type == "cuda"
HIDDEN, WIDTH, GROUPS, EXPERTS = (7168, 4096, 32, 256) if FULL else (512, 256, 2, 8)
MANY = 4096 if FULL else 16
CALLS = 4  # in one graph
ROUNDS = 6 if FULL else 1


def values(*shape):
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def empty(*shape, dtype=torch.int32):
    return torch.empty(shape, device=DEVICE, dtype=dtype)


def weight(block, *shape):
    data = empty(*shape, dtype=torch.uint8).random_(256).bitwise_and_(0xB7).view(torch.float8_e4m3fn)
    blocks = [1 if side < 0 else length // side for length, side in zip(shape[-2:], block, strict=True)]
    return ng.QTensor(data, torch.rand(*shape[:-2], *blocks, device=DEVICE) / 16, block)


def seconds(work):
    synchronize(DEVICE)
    start = time.perf_counter()
    work()
    synchronize(DEVICE)
    return time.perf_counter() - start


def first_calls():
    b, extra = weight(ng.PER_BLOCK, WIDTH, HIDDEN), []
    for rows in (1, 7, 16, 33, 64, 100, 129, 257, 1000, MANY):
        a, d = weight(ng.PER_GROUP, rows, HIDDEN), values(rows, WIDTH)
        first, second = (seconds(partial(deep_gemm.fp8_gemm_nt, pair(a), pair(b), d)) for _ in range(2))
        extra.append(first if rows == 1 else first - second)
    print(
        f"first call {extra[0] * 1e3:.1f} ms; a later new shape, at most {max(extra[1:]) * 1e3:.2f} ms extra"
    )


def compare(name, native, adapter):
    """Each is a call or, to keep weights out of L2, a list of calls."""
    steps = [calls if isinstance(calls, list) else [calls] * CALLS for calls in (native, adapter)]
    replays, rounds = [replay_of(calls, DEVICE) for calls in steps], []
    for _ in range(ROUNDS):
        # In this order, a steady drift of the clocks adds the same to both.
        first, second, third, fourth = (replays[which].times_us(runs=1)[0] for which in (0, 1, 1, 0))
        rounds.append(((first + fourth) / 2, (second + third) / 2))
    direct, adapted = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"{name:58}{direct:9.1f}{adapted:9.1f}{adapted / direct - 1:+9.1%}", flush=True)


def dense(rows):
    x, d = values(rows, HIDDEN), values(rows, WIDTH)
    a, ws = ng.quantize(x, ng.PER_GROUP), [weight(ng.PER_BLOCK, WIDTH, HIDDEN) for _ in range(CALLS)]
    tma = a.data, deep_gemm.get_mn_major_tma_aligned_tensor(a.scale)
    native = [partial(ng.gemm, a, w, out=d) for w in ws]
    compare(
        f"fp8_gemm_nt, {rows} rows", native, [partial(deep_gemm.fp8_gemm_nt, tma, pair(w), d) for w in ws]
    )
    c = torch.zeros(rows, WIDTH, device=DEVICE)
    # DeepGEMM adds in place, in float32. The library has no such product, so its callers add too.
    native = [lambda w=w, a=a: c.add_(ng.gemm(a, w, out_dtype=c.dtype)) for w in ws]
    adapter = [partial(deep_gemm.fp8_gemm_nt, tma, pair(w), c, c) for w in ws]
    compare(f"fp8_gemm_nt with c, {rows} rows, against gemm and add", native, adapter)
    compare(
        f"fp8_gemm_nt with c, {rows} rows, against gemm alone",
        [partial(ng.gemm, a, w, out=c) for w in ws],
        adapter,
    )
    a, ws = ng.quantize(x, ng.PER_ROW), [weight(ng.PER_ROW, WIDTH, HIDDEN) for _ in range(CALLS)]
    adapter = [partial(sglang.fp8_scaled_mm, a.data, w.data.T, a.scale, w.scale, x.dtype) for w in ws]
    compare(f"fp8_scaled_mm, {rows} rows", [partial(ng.gemm, a, w) for w in ws], adapter)
    adapter = [partial(sglang.apply_fp8_linear, x, w.data.T, w.scale) for w in ws]
    compare(f"apply_fp8_linear, {rows} rows", [partial(ng.linear, x, w) for w in ws], adapter)


def grouped(b, rows):
    def show(name, native, adapter):
        compare(f"{name}, {rows} rows each", native, adapter)

    counts, groups = empty(GROUPS).fill_(rows), torch.arange(GROUPS, device=DEVICE)
    a, d = weight(ng.PER_GROUP, GROUPS, 1024, HIDDEN), values(GROUPS, 1024, WIDTH)
    native = partial(ng.masked_gemm, a, b, counts, out=d, options=ng.Options(expected_rows=rows))
    show("masked", native, partial(deep_gemm.m_grouped_fp8_gemm_nt_masked, pair(a), pair(b), d, counts, rows))

    x, d = values(GROUPS * rows, HIDDEN), values(GROUPS * rows, WIDTH)
    a, offsets = ng.quantize(x, ng.PER_GROUP), torch.arange(GROUPS + 1, device=DEVICE).int() * rows
    if rows % 128 == 0:
        layout = groups.int().repeat_interleave(rows)
        adapter = partial(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, pair(a), pair(b), d, layout)
        show("contiguous", partial(banded_gemm, a, b, layout[::128].clone(), out=d), adapter)
    given = (
        d,
        *[None] * 5,
        a.data,
        b.data.mT,
        a.scale,
        b.scale.mT,
        *[None] * 5,
        counts[:, None],
        offsets,
        None,
    )
    adapter = partial(sglang.fp8_blockwise_scaled_grouped_mm, *given)
    show("fp8_blockwise_scaled_grouped_mm", partial(ng.grouped_gemm, a, b, offsets, out=d), adapter)
    given = (x, b.data, d, GROUPS, True, offsets, groups, True, None, b.scale, [128, 128])
    adapter = partial(sglang.grouped_gemm_triton, *given)
    show(
        "grouped_gemm_triton",
        lambda: ng.grouped_gemm(ng.quantize(x, ng.PER_GROUP), b, offsets, out=d),
        adapter,
    )


def int4_layer(count, intermediate):
    """The experts for the native call, and SGLang's arguments."""

    def stack(rows, columns):
        nibbles = empty(count, rows, columns // 2, dtype=torch.int8).random_(-128, 128)
        scale = torch.rand(count, rows, columns // 128, device=DEVICE) / 256
        return ng.pack_int4(nibbles, scale), nibbles, interleaved(scale)

    packed, nibbles, scales = zip(stack(2 * intermediate, HIDDEN), stack(HIDDEN, intermediate), strict=True)
    return ng.Experts(*packed), (*nibbles, *scales)


def layers():
    w1, w2 = weight(ng.PER_BLOCK, EXPERTS, 512, HIDDEN), weight(ng.PER_BLOCK, EXPERTS, HIDDEN, 256)
    fp8 = (w1.data.mT, w2.data.mT, w1.scale.mT, w2.scale.mT)
    int4 = int4_layer(EXPERTS, 256)
    for tokens in (1, 64, MANY):
        x, weights = values(tokens, HIDDEN), torch.rand(tokens, 8, device=DEVICE)
        routings = [random_ids(DEVICE, tokens, 8, EXPERTS) for _ in range(CALLS)]
        for name, experts, stored, unused in (
            ("cutlass_fused_experts_fp8", ng.Experts(w1, w2), fp8, 13),
            ("cutlass_w4a8_moe", *int4, 11),
        ):
            native = [partial(ng.moe, x, experts, weights, ids) for ids in routings]
            adapter = [
                partial(getattr(sglang, name), x, *stored, weights, ids, *[None] * unused) for ids in routings
            ]
            compare(f"{name}, {tokens} tokens", native, adapter)


def between_dispatch_and_combine():
    """One rank of eight under DeepEP, whose tokens each have one of their eight experts here."""
    experts, stored = int4_layer(GROUPS, WIDTH // 2)
    for tokens in (MANY // 8, MANY):
        x, weights = values(tokens, HIDDEN), torch.rand(tokens, 8, device=DEVICE)
        ids = empty(tokens, 8, dtype=torch.int64).fill_(-1)
        ids[:, 0] = torch.randint(GROUPS, (tokens,), device=DEVICE)
        adapter = partial(sglang.cutlass_w4a8_moe_deepep_normal, x, *stored, weights, ids, *[None] * 11)
        compare(
            f"cutlass_w4a8_moe_deepep_normal, {tokens} tokens",
            partial(ng.moe, x, experts, weights, ids),
            adapter,
        )

    capacity = MANY // 4
    x = weight(ng.PER_GROUP, GROUPS, capacity, HIDDEN)
    x = ng.QTensor(x.data, deep_gemm.get_mn_major_tma_aligned_tensor(x.scale), x.block)
    for rows in (4, 32) if FULL else (1, 4):
        counts = empty(GROUPS).fill_(rows)
        native = partial(ng.masked_moe, x, experts, counts, options=ng.Options(expected_rows=rows))
        given = (*pair(x), *stored, None, counts, *[None] * 11)
        adapter = partial(sglang.cutlass_w4a8_moe_deepep_ll, *given, expected_m=rows)
        compare(f"cutlass_w4a8_moe_deepep_ll, {rows} rows each", native, adapter)


def rows_and_quantisers(tokens):
    def show(name, native, adapter):
        compare(f"{name}, {tokens} tokens", native, adapter)

    x = values(tokens, HIDDEN)
    show("silu_and_mul", partial(ng.act_and_mul, x), partial(sglang.silu_and_mul, x))
    show(
        "scaled_fp8_quant",
        partial(ng.quantize, x, ng.PER_ROW),
        partial(sglang.scaled_fp8_quant, x, None, 17, True),
    )
    native = partial(ng.quantize, x, ng.PER_GROUP)
    adapter = partial(sglang.sglang_per_token_group_quant_fp8, x, 128, 1e-10, True, True)
    show("sglang_per_token_group_quant_fp8", native, adapter)
    show("per_token_cast_to_fp8", native, partial(deep_gemm.per_token_cast_to_fp8, x))
    show(
        "per_block_cast_to_fp8",
        partial(ng.quantize, x, ng.PER_BLOCK),
        partial(deep_gemm.per_block_cast_to_fp8, x),
    )

    ids, weights = random_ids(DEVICE, tokens, 8, GROUPS), torch.rand(tokens, 8, device=DEVICE)
    rows, offsets, sizes, sources = (
        empty(tokens, 8),
        empty(GROUPS + 1),
        empty(2, GROUPS, 3),
        empty(tokens * 8),
    )
    native = partial(_rows.sort_pairs, ids, GROUPS, rows, offsets=offsets, row_tokens=sources)
    adapter = partial(
        sglang.prepare_moe_input, ids, offsets, *sizes, sources, rows.view(-1), GROUPS, 256, HIDDEN
    )
    show("prepare_moe_input", native, adapter)
    show(
        "deepep_run_moe_deep_preprocess", native, partial(sglang.deepep_run_moe_deep_preprocess, ids, GROUPS)
    )

    live = ids.flatten().bincount(minlength=GROUPS).int()
    padded = live + -live % 128
    total, q = int(padded.sum()), ng.quantize(x, ng.PER_GROUP)
    moved, owners, results = weight(ng.PER_GROUP, total, HIDDEN), empty(total), values(total, HIDDEN)

    def scatter():
        _rows.sort_pairs(ids, GROUPS, rows, capacities=padded, row_buckets=owners)
        _rows.scatter_rows(q.data, rows, moved.data, scales=q.scale, out_scales=moved.scale)

    adapter = partial(
        sglang.ep_scatter, *pair(q), ids, padded, live, empty(GROUPS), *pair(moved), owners, rows
    )
    show("ep_scatter", scatter, adapter)
    native = partial(_rows.gather_rows, results, rows, x, weights=weights)
    show("ep_gather", native, partial(sglang.ep_gather, results, ids, weights, rows, x))


def main():
    first_calls()
    print(f"{'microseconds':58}{'native':>9}{'adapter':>9}")
    for rows in (1, 64, MANY):
        dense(rows)
    b = weight(ng.PER_BLOCK, GROUPS, WIDTH, HIDDEN)
    for rows in (16, 128):
        grouped(b, rows)
    layers()
    between_dispatch_and_combine()
    rows_and_quantisers(MANY)


if __name__ == "__main__":
    main()
