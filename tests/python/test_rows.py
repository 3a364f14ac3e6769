"""The row operations, against plain statements of what they do. Every result must match bit for bit."""

import itertools
import math

import pytest
import torch

from narrowgauge._rows import gather_rows, scatter_rows, sort_pairs
from narrowgauge.selftest.rival import holding_sms
from support.checks import assert_same_bits, refused
from support.memory import (
    bits,
    column_major,
    is_poison,
    misaligned,
    padded,
    poison,
    poisoned,
    relocated,
    surroundings_are_poison,
    unchanged,
)
from support.reference import E4M3
from support.streams import captured

REPEATS = ["separate", "shared", "dropped"]
LAYOUTS = [unchanged, padded, misaligned, column_major]
UNWRITTEN = -7
HIDDEN, INTERMEDIATE = 7168, 768


def sorted_by_hand(ids, buckets, labels, bucket_map=None, capacities=None, repeats="separate"):
    members = [[] for _ in range(buckets)]  # for each row, its token and the slots that use it
    for token, choices in enumerate(ids):
        for slot, bucket in enumerate(choices):
            if bucket_map is not None:
                bucket = bucket_map[bucket] if 0 <= bucket < len(bucket_map) else -1
            if not 0 <= bucket < buckets:
                continue
            if repeats == "separate" or not members[bucket] or members[bucket][-1][0] != token:
                members[bucket].append((token, [slot]))
            elif repeats == "shared":
                members[bucket][-1][1].append(slot)
    sizes = map(len, members) if capacities is None else (max(size, 0) for size in capacities)
    offsets = [min(end, 2**31 - 1) for end in itertools.accumulate(sizes, initial=0)]
    members = [pairs[: offsets[bucket + 1] - offsets[bucket]] for bucket, pairs in enumerate(members)]
    rows, row_tokens, row_buckets = [[-1] * len(choices) for choices in ids], [-1] * labels, [-1] * labels
    for bucket, pairs in enumerate(members):
        for row, (token, slots) in enumerate(pairs, offsets[bucket]):
            for slot in slots:
                rows[token][slot] = row
            if row < labels:
                row_tokens[row], row_buckets[row] = token, bucket
    counts = list(map(len, members))
    return {
        "gate_up_sizes": [[count, 2 * INTERMEDIATE, HIDDEN] for count in counts],
        "down_sizes": [[count, HIDDEN, INTERMEDIATE] for count in counts],
        "rows": rows,
        "counts": counts,
        "offsets": offsets,
        "row_tokens": row_tokens,
        "row_buckets": row_buckets,
    }


def sort_outputs(ids, buckets, labels, layout=unchanged):
    shapes = {"rows": ids.shape, "counts": [buckets], "offsets": [buckets + 1]}
    shapes |= {"row_tokens": [labels], "row_buckets": [labels]}
    shapes |= {"gate_up_sizes": [buckets, 3], "down_sizes": [buckets, 3]}
    return {name: layout(ids.new_full(shape, UNWRITTEN)) for name, shape in shapes.items()}


def assert_sorted(outputs, ids, buckets, **settings):
    plain = {name: value.tolist() if torch.is_tensor(value) else value for name, value in settings.items()}
    expected = sorted_by_hand(ids.tolist(), buckets, len(outputs["row_tokens"]), **plain)
    for name, tensor in outputs.items():
        assert torch.equal(tensor.cpu(), torch.tensor(expected[name]).view(tensor.shape).to(tensor.dtype)), (
            name
        )


def check_sort(ids, buckets, labels=None, layout=misaligned, **settings):
    outputs = sort_outputs(ids, buckets, ids.numel() + 3 if labels is None else labels, layout)
    poisoned((2**16,), torch.int32, ids.device)  # the allocator hands this back as the workspace
    sort_pairs(ids, buckets, **outputs, **settings, hidden=HIDDEN, intermediate=INTERMEDIATE)
    assert_sorted(outputs, ids, buckets, **settings)
    assert all(surroundings_are_poison(tensor) for tensor in outputs.values())


def stray_ids(device, tokens, top_k, limit, dtype=torch.int32):
    return torch.randint(-2, limit + 2, (tokens, top_k), device=device, dtype=dtype)


# On the GPU: one CTA, its limit, clusters, their limit, two kernels, and warps that load more than once.
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("tokens", "top_k", "buckets"),
    [
        (0, 8, 4),
        (1, 1, 1),
        (37, 3, 5),
        (128, 8, 256),
        (129, 8, 33),
        (257, 8, 257),
        (512, 8, 32),
        (513, 8, 1000),
        (900, 7, 1024),
        (130, 17, 9),
        (4200, 32, 40),
    ],
)
def test_sort_is_stable(device, tokens, top_k, buckets):
    check_sort(stray_ids(device, tokens, top_k, buckets), buckets)


@pytest.mark.parametrize("repeats", REPEATS)
@pytest.mark.parametrize(("tokens", "top_k"), [(50, 6), (700, 8), (70, 32), (300, 17)])
def test_sort_through_a_map_into_capacities(device, repeats, tokens, top_k):
    bucket_map = column_major(torch.randint(-1, 7, (20,), device=device))
    capacities = torch.tensor([tokens * top_k, 0, 5, -3, tokens, 128], device=device)
    ids = column_major(stray_ids(device, tokens, top_k, 20, torch.int64))
    check_sort(ids, 6, bucket_map=bucket_map, repeats=repeats, layout=column_major)
    for labels in (9, 3 * ids.numel()):
        check_sort(ids, 6, labels, bucket_map=bucket_map, capacities=capacities, repeats=repeats)


@pytest.mark.parametrize("tokens", [128, 512, 1024])
@pytest.mark.whole_gpu("the rival may take every SM of a green context")
def test_sort_finishes_beside_a_rival_on_nine_tenths_of_the_sms(gpu, tokens):
    ids = stray_ids(gpu, tokens, 8, 256)
    check_sort(ids, 256)  # a first allocation may wait for the whole device
    outputs = sort_outputs(ids, 256, ids.numel())
    with holding_sms(round(0.9 * torch.cuda.get_device_properties(gpu).multi_processor_count)) as still_held:
        sort_pairs(ids, 256, **outputs, hidden=HIDDEN, intermediate=INTERMEDIATE)
        torch.cuda.current_stream().synchronize()
        assert still_held()
    assert_sorted(outputs, ids, 256)


def test_sort_with_one_bucket_chosen_by_all(device):
    check_sort(torch.full((600, 8), 2, device=device), 4)


def test_sort_does_not_wrap_round(device):
    ids = torch.tensor([[2**32 + 1, 1, -(2**32), 0, 2, 3]] * 3, device=device)
    check_sort(ids, 4)
    check_sort(ids, 4, capacities=torch.tensor([2**31 - 3, 2**62, 2**63 - 1, 1], device=device))


def random_bits(shape, dtype, device):
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), device=device).byte().view(dtype)


def distinct_rows(device, tokens, top_k, count):
    """Some name no row of `count`, and some rows are not named."""
    return (torch.randperm(count + 8, device=device)[: tokens * top_k] - 4).view(tokens, top_k)


def scattered(x, rows, count):
    out = poisoned((count, x.shape[1]), x.dtype, x.device)
    tokens, slots = ((rows >= 0) & (rows < count)).nonzero().T
    bits(out)[rows[tokens, slots].long()] = bits(x)[tokens]
    return out


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "hidden", "top_k"), [(E4M3, 7168, 3), (torch.bfloat16, 1032, 40), (torch.float32, 131, 1)]
)
def test_scatter_copies_bits_to_the_named_rows_only(device, layout, dtype, hidden, top_k):
    count = 9 * top_k + 5
    x, rows = random_bits((9, hidden), dtype, device), distinct_rows(device, 9, top_k, count)
    scales = random_bits((9, math.ceil(hidden / 128)), torch.float32, device)
    out, out_scales = (layout(poisoned((count, t.shape[1]), t.dtype, device)) for t in (x, scales))
    scatter_rows(layout(x), layout(rows), out, scales=layout(scales), out_scales=out_scales)
    for actual, source in ((out, x), (out_scales, scales)):
        assert_same_bits(actual, scattered(source, rows, count))
        assert surroundings_are_poison(actual)


def test_scatter_into_deepep_layout(device):
    x, scales = random_bits((10, 512), E4M3, device), torch.rand(10, 4, device=device)
    rows = distinct_rows(device, 10, 2, 21).int()
    out = padded(poisoned((3, 7, 512), E4M3, device))
    out_scales = poisoned((3, 4, 7), torch.float32, device).mT
    scatter_rows(x, rows, out, scales=scales, out_scales=out_scales)
    assert_same_bits(out, scattered(x, rows, 21).view(3, 7, -1))
    assert_same_bits(out_scales, scattered(scales, rows, 21).view(3, 7, -1))
    assert surroundings_are_poison(out)


def gathered(x, rows, dtype, weights=None, ids=None):
    live = (rows >= 0) & (rows < len(x)) & (True if ids is None else ids >= 0)
    total = torch.zeros(len(rows), x.shape[1], device=x.device)
    for slot in range(rows.shape[1]):
        terms = x[rows[:, slot].clamp(0, len(x) - 1)].float()
        if weights is not None:
            terms = terms * weights[:, slot, None].float()
        total = torch.where(live[:, slot, None], total + terms, total)
    return total.to(dtype)


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "out_dtype", "hidden", "top_k"),
    [
        (torch.bfloat16, torch.bfloat16, 7168, 8),
        (torch.float16, torch.bfloat16, 776, 37),
        (torch.bfloat16, torch.float16, 8, 1),
        (torch.float32, torch.float32, 131, 5),
    ],
)
def test_gather_sums_in_fp32_in_order(device, layout, dtype, out_dtype, hidden, top_k):
    x, rows = torch.randn(12, hidden, device=device).to(dtype), stray_ids(device, 11, top_k, 12)
    for weights in (None, layout(torch.randn(11, top_k, device=device).to(out_dtype))):
        out = layout(poisoned((11, hidden), out_dtype, device))
        gather_rows(layout(x), layout(rows), out, weights=weights)
        assert_same_bits(out, gathered(x, rows, out_dtype, weights))
        assert surroundings_are_poison(out)


# On the GPU, this many pieces get a kernel of their own.
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gather_of_many_tokens_with_few_rows_each(device, dtype):
    x, rows = torch.randn(6, 2312, device=device).to(dtype), stray_ids(device, 2048, 3, 6)
    weights, out = torch.randn(2048, 3, device=device), padded(poisoned((2048, 2312), dtype, device))
    gather_rows(x, rows, out, weights=weights)
    assert_same_bits(out, gathered(x, rows, dtype, weights))
    assert surroundings_are_poison(out)


def test_gather_keeps_nan_where_it_belongs(device):
    x = torch.ones(3, 16, dtype=torch.bfloat16, device=device)
    poison(x[0])
    rows = torch.tensor([[1, -1], [2, 0], [2**32, 3], [0, 1]], device=device)
    ids = torch.tensor([[0, 0], [0, -1], [0, 0], [0, 0]], device=device)
    weights = torch.tensor([[2, math.nan], [3, 1], [math.nan, math.inf], [0, 1]], device=device)
    out = poisoned((4, 16), torch.bfloat16, device)
    gather_rows(x, rows, out, weights=weights, ids=ids)
    assert out[:3].tolist() == [[2] * 16, [3] * 16, [0] * 16]
    assert out[3].isnan().all()


def test_no_rows_and_no_tokens(device):
    some, none = (torch.ones(count, 16, dtype=torch.bfloat16, device=device) for count in (2, 0))
    rows = torch.zeros(2, 3, dtype=torch.int32, device=device)
    scatter_rows(some, rows, none)
    scatter_rows(none, rows[:0], some)
    gather_rows(some, rows[:0], none)
    assert (some == 1).all()
    gather_rows(none, rows, some)
    assert (some == 0).all()


def test_rows_that_are_more_than_32_bits_apart(device):
    x = torch.randn(2, 64, device=device).bfloat16()
    far = relocated(poisoned((3, 64), torch.bfloat16, device), (2**30 + 8, 1))
    rows = torch.tensor([[2], [0]], dtype=torch.int32, device=device)
    scatter_rows(x, rows, far)
    assert_same_bits(far, scattered(x, rows, 3))
    back = torch.empty_like(x)
    gather_rows(far, rows, back)
    assert_same_bits(back, x)


def round_trip(x, weights, ids):
    rows, counts = torch.empty_like(ids), ids.new_empty(5)
    spread, out = x.new_empty(ids.numel(), x.shape[1]), torch.empty_like(x)
    sort_pairs(ids, 5, rows, counts=counts)
    scatter_rows(x, rows, spread)
    gather_rows(spread, rows, out, weights=weights)
    return out, counts


def routed_tokens(device, tokens):
    x = torch.randn(tokens, 64, device=device).bfloat16()
    return x, torch.rand(tokens, 4, device=device), stray_ids(device, tokens, 4, 5)


def assert_round_trip(results, x, weights, ids):
    live = (ids >= 0) & (ids < 5)
    own_rows = torch.where(live, torch.arange(len(x), device=x.device)[:, None], -1)
    assert_same_bits(results[0], gathered(x, own_rows, x.dtype, weights))
    assert results[1].tolist() == ids[live].bincount(minlength=5).tolist()


@pytest.mark.parametrize("tokens", [20, 3000])
def test_a_graph_is_replayed_with_other_routing(device, tokens):
    inputs, results = routed_tokens(device, tokens), []
    replay = captured(device, lambda: results.append(round_trip(*inputs)))
    for _ in range(2):
        for tensor, values in zip(inputs, routed_tokens(device, tokens), strict=True):
            tensor.copy_(values)
        replay()
        assert_round_trip(results[-1], *inputs)


def test_compile_traces_them():
    compiled = torch.compile(round_trip, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (7, 30):
        inputs = routed_tokens("cpu", tokens)
        assert_round_trip(compiled(*inputs), *inputs)


def test_refusals_write_nothing(device):
    x, weights, ids = routed_tokens(device, 6)
    rows, out = poisoned((6, 4), torch.int32, device), poisoned((6, 64), torch.bfloat16, device)
    wide = ids.new_zeros(6, 33)
    cases = [
        ("buckets", "1025", lambda: sort_pairs(ids, 1025, rows)),
        ("ids", "33", lambda: sort_pairs(wide, 4, torch.empty_like(wide))),
        ("ids", "float32", lambda: sort_pairs(weights, 4, rows)),
        ("rows", r"\[5, 4\]", lambda: sort_pairs(ids, 4, rows[:5])),
        ("offsets", r"\[4\]", lambda: sort_pairs(ids, 4, rows, offsets=ids.new_empty(4))),
        ("down_sizes", r"\[6, 4\]", lambda: sort_pairs(ids, 4, rows, down_sizes=torch.empty_like(ids))),
        ("gate_up_sizes", "overlaps", lambda: sort_pairs(ids, 4, rows, gate_up_sizes=rows[:4, :3])),
        ("hidden", "-1", lambda: sort_pairs(ids, 4, rows, hidden=-1)),
        ("intermediate", str(2**30), lambda: sort_pairs(ids, 4, rows, intermediate=2**30)),
        ("bucket_map", "0", lambda: sort_pairs(ids, 4, rows, bucket_map=ids.new_empty(0))),
        ("counts", "overlaps", lambda: sort_pairs(ids, 4, rows, counts=rows[0])),
        ("out", "float16", lambda: scatter_rows(x, ids, out.view(torch.float16))),
        ("out", r"\[6, 32\]", lambda: scatter_rows(x, ids, out[:, :32])),
        ("out_scales", "required", lambda: scatter_rows(x, ids, out, scales=weights)),
        ("out_scales", r"\[5, 4\]", lambda: scatter_rows(x, ids, out, scales=ids, out_scales=rows[:5])),
        ("out", "overlaps", lambda: gather_rows(out, ids, out)),
        ("out", "stride", lambda: gather_rows(x, ids, out[:1].expand(6, 64))),
        ("weights", r"\[6, 3\]", lambda: gather_rows(x, ids, out, weights=weights[:, :3])),
    ]
    for argument, value, call in cases:
        with refused(argument, value):
            call()
    assert is_poison(rows) and is_poison(out)
