"""Time what expert parallelism adds to one rank of eight, other than the transport, and the row kernels alone.

One process plays the rank: it runs the layer's own packing and combining steps, and its experts get the tokens
that all eight would send. Each step is replayed by itself in a CUDA graph, so small inputs are in L2, as they
are when the step before has just written them.

    python examples/parallel_overhead.py            # DeepSeek-V3's sizes, on a GPU
    python examples/parallel_overhead.py --tiny     # small enough for a CPU
"""

import argparse
import itertools
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import narrowgauge as ng
from narrowgauge._bounds import MAX_TOP_K
from narrowgauge._rows import gather_rows, scatter_rows, sort_pairs
from narrowgauge.bench.timing import replay_of
from narrowgauge.parallel._messages import MessageFormat
from narrowgauge.parallel._packing import combine, pack_for_all, pack_for_experts, pack_for_ranks

RANKS, LOCAL_EXPERTS, TOP_K = 8, 32, 8
EXPERTS = RANKS * LOCAL_EXPERTS
ROUTERS = {"uniform": {}, "4 of 8 ranks": {"groups": 8, "top_groups": 4}}  # the second is DeepSeek's
CALLS_PER_GRAPH = 8

Step = Callable[[], object]


@dataclass(frozen=True)
class Sizes:
    hidden: int
    intermediate: int
    decode: int  # tokens for each rank
    prefill: int


def time_us(step: Step, device: torch.device) -> float:
    calls, runs = (CALLS_PER_GRAPH, 3) if device.type == "cuda" else (1, 1)
    return statistics.median(replay_of([step] * calls, device).times_us(runs))


def random_experts(format: str, sizes: Sizes, device: torch.device) -> ng.Experts:
    def weight(rows: int, columns: int) -> ng.QTensor:
        w = torch.randn(LOCAL_EXPERTS, rows, columns, dtype=torch.bfloat16, device=device).mul_(columns**-0.5)
        return ng.quantize(w, ng.PER_BLOCK) if format == "fp8" else ng.quantize_int4(w)

    return ng.Experts(weight(2 * sizes.intermediate, sizes.hidden), weight(sizes.hidden, sizes.intermediate))


def random_batch(
    tokens: int, hidden: int, router: str, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device=device)
    return x, *ng.route(torch.randn(tokens, EXPERTS, device=device), TOP_K, **ROUTERS[router])


def tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """Each expert's rank, and its id on rank 0."""
    ids = torch.arange(EXPERTS, dtype=torch.int32, device=device)
    return ids // LOCAL_EXPERTS, ids.masked_fill(ids >= LOCAL_EXPERTS, -1)


def normal_steps(
    experts: ng.Experts, batches: Sequence[tuple[Tensor, ...]], options: ng.Options
) -> list[Step]:
    x, layout = batches[0][0], MessageFormat(experts, TOP_K)
    rank_of_expert, local_id = tables(x.device)
    sent = [pack_for_ranks(layout, *batch, rank_of_expert, RANKS) for batch in batches]
    arrived = layout.read(torch.cat([messages[: packed.counts[0]] for messages, packed in sent]))
    own = sent[0][1]
    returned = torch.randn(int(own.counts.sum()), x.shape[1], dtype=x.dtype, device=x.device)
    return [
        lambda: pack_for_ranks(layout, *batches[0], rank_of_expert, RANKS),
        lambda: ng.moe(
            arrived.tokens, experts, arrived.weights, arrived.ids, expert_map=local_id, options=options
        ),
        lambda: combine(returned, own.rows, x.dtype),
    ]


def low_latency_steps(
    experts: ng.Experts, batches: Sequence[tuple[Tensor, ...]], options: ng.Options, max_top_k: int
) -> list[Step]:
    x, layout = batches[0][0], MessageFormat(experts, max_top_k)
    _, local_id = tables(x.device)
    capacities = local_id.new_full((LOCAL_EXPERTS,), RANKS * len(x))
    returned_rows = torch.arange(RANKS * len(x), dtype=torch.int32, device=x.device).view(RANKS, -1).T
    own_rows = returned_rows[:, :1]
    arrived = layout.read(torch.cat([pack_for_all(layout, *batch, own_rows) for batch in batches]))
    tokens, packed = pack_for_experts(arrived, local_id, capacities)
    results = ng.masked_moe(tokens, experts, packed.counts, options=options)
    return [
        lambda: (
            pack_for_all(layout, *batches[0], own_rows),
            pack_for_experts(arrived, local_id, capacities),
        ),
        lambda: ng.masked_moe(tokens, experts, packed.counts, out=results, options=options),
        lambda: combine(combine(results, packed.rows, x.dtype, arrived.weights), returned_rows, x.dtype),
    ]


def report_overhead(sizes: Sizes, device: torch.device) -> None:
    print(
        "weights  routing       mode                       tokens  pack us  combine us  experts us  overhead"
    )
    cases: list[tuple[str, Callable[..., list[Step]], int]] = [
        (f"low_latency, max_top_k={TOP_K}", partial(low_latency_steps, max_top_k=TOP_K), sizes.decode),
        (
            f"low_latency, max_top_k={MAX_TOP_K}",
            partial(low_latency_steps, max_top_k=MAX_TOP_K),
            sizes.decode,
        ),
        ("normal", normal_steps, sizes.decode),
        ("normal", normal_steps, sizes.prefill),
    ]
    for format in ("fp8", "int4"):
        experts = random_experts(format, sizes, device)
        for router, (mode, steps, tokens) in itertools.product(ROUTERS, cases):
            batches = [random_batch(tokens, sizes.hidden, router, device) for _ in range(RANKS)]
            options = ng.Options(expected_rows=max(1, tokens * TOP_K // LOCAL_EXPERTS))
            pack, compute, finish = (time_us(step, device) for step in steps(experts, batches, options))
            print(
                f"{format:8} {router:13} {mode:26} {tokens:6} {pack:8.1f} {finish:11.1f} {compute:11.1f} "
                f"{(pack + finish) / compute:9.1%}"
            )


def report_row_kernels(tokens: int, hidden: int, device: torch.device) -> None:
    x, weights, ids = random_batch(tokens, hidden, "uniform", device)
    rows, offsets = torch.empty_like(ids), ids.new_empty(EXPERTS + 1)
    fp8, results = ng.quantize(x, ng.PER_GROUP), x.repeat(TOP_K, 1)
    spread, copied = ng.quantize(results, ng.PER_GROUP), torch.empty_like(results)
    # Each step, and the bytes that it must read and write.
    steps = {
        "copy": (lambda: copied.copy_(results), 2 * results.nbytes),
        "sort": (lambda: sort_pairs(ids, EXPERTS, rows, offsets=offsets), 0),
        "scatter": (
            lambda: scatter_rows(fp8.data, rows, spread.data, scales=fp8.scale, out_scales=spread.scale),
            (1 + TOP_K) * (fp8.data.nbytes + fp8.scale.nbytes),
        ),
        "gather": (lambda: gather_rows(results, rows, x, weights=weights), (1 + TOP_K) * x.nbytes),
    }
    rates = {}
    for name, (step, nbytes) in steps.items():
        elapsed = time_us(step, device)
        rates[name] = nbytes / elapsed / 1e3
        rate = f" {rates[name]:7.0f} {rates[name] / rates['copy']:8.0%}" if nbytes else ""
        print(f"{name:8} {tokens:6} {elapsed:8.1f}{rate}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tiny", action="store_true", help="small sizes, on the CPU")
    tiny = parser.parse_args(argv).tiny
    if not tiny and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --tiny runs on the CPU")
    sizes, device = (
        (Sizes(128, 128, 2, 4), torch.device("cpu"))
        if tiny
        else (Sizes(7168, 2048, 128, 4096), torch.device("cuda", 0))
    )
    torch.manual_seed(0)
    print(
        f"{'CPU' if tiny else torch.cuda.get_device_name(device)}, H = {sizes.hidden}, I = {sizes.intermediate}"
    )
    print("kernel   tokens       us    GB/s  of copy")
    for tokens in (1, sizes.decode, sizes.prefill):
        report_row_kernels(tokens, sizes.hidden, device)
    report_overhead(sizes, device)
    return 0


if __name__ == "__main__":
    sys.exit(main())
