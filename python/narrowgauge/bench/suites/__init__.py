"""What can be timed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from narrowgauge.bench.suites import block, conversions, dense, expert_parallel, grouped, moe
from narrowgauge.bench.suites.request import Request
from narrowgauge.bench.workload import Series


@dataclass(frozen=True)
class Suite:
    """Some tables, and the command's options that not every suite takes."""

    series: Callable[[Request], Iterable[Series]]
    options: tuple[str, ...]


_PLANNED = ("format", "scheme", "plan", "all_plans", "batch_invariant")

SUITES = {
    "moe": Suite(moe.series, (*_PLANNED, "model", "tp", "routing")),
    "block": Suite(block.series, (*_PLANNED, "model", "tp")),
    "ep": Suite(expert_parallel.series, (*_PLANNED, "model")),
    "dense": Suite(dense.gemm_series, (*_PLANNED, "shape")),
    "linear": Suite(dense.linear_series, (*_PLANNED, "shape")),
    "small": Suite(dense.small_series, (*_PLANNED, "shape")),
    "plans": Suite(dense.plan_series, (*_PLANNED, "shape")),
    "masked": Suite(grouped.masked_series, (*_PLANNED, "shape", "counts")),
    "grouped": Suite(grouped.grouped_series, (*_PLANNED, "shape", "counts")),
    "quantize": Suite(conversions.quantize_series, ("format", "columns")),
    "act_and_mul": Suite(conversions.activation_series, ("columns",)),
}
