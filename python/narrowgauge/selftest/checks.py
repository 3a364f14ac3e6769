"""Checks of results, with the tolerances of docs/numerics.md.

Making a check only enqueues work. An output may have a leading axis more than what is expected, to hold the
results of several runs.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import narrowgauge as ng
from narrowgauge.selftest.memory import bits, written

MEDIAN_ROW_ERROR = 6e-3
WORST_ROW_ERROR = 1e-1
WORST_WEIGHT_ONLY_ROW_ERROR = 1e-2
ROWS_FOR_A_MEDIAN = 64
GEMM_ROUNDING = 2.0**-8
GEMM_SUM_ERROR = 2e-2
GEMM_ROW_ERROR = 5e-3
COLUMNS_FOR_A_ROW_ERROR = 16


class Check(NamedTuple):
    """Flags on the device, and what to say if one of them is set."""

    wrong: Tensor
    explain: Callable[[], str]


Checker = Callable[[Tensor], list[Check]]


def failed(checks: Sequence[Check]) -> list[Check]:
    """Waits for the device once."""
    return list(itertools.compress(checks, torch.stack([check.wrong.any() for check in checks]).tolist()))


def first_fault(checks: Sequence[Check]) -> str | None:
    return next((check.explain() for check in failed(checks)), None)


def ranges(flags: Tensor) -> str:
    """Where a vector is true, as in "0-7, 64, 128-191"."""
    places = flags.nonzero().flatten().tolist()
    runs = [
        [place for _, place in run] for _, run in itertools.groupby(enumerate(places), lambda p: p[1] - p[0])
    ]
    names = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return ", ".join(
        names if len(names) <= 10 else [*names[:8], f"... ({len(places)} in all) ...", names[-1]]
    )


def locate(wrong: Tensor, actual: Tensor | None = None, expected: Tensor | None = None) -> str:
    """Says where `wrong` is true, and how the first such element differs."""
    axes = ["groups", "rows", "columns"][-wrong.dim() :]
    others = [
        [other for other in range(wrong.dim()) if other != axis]
        for axis in range(-len(axes) % wrong.dim(), wrong.dim())
    ]
    places = [
        f"{name} {ranges(wrong.any(dims) if dims else wrong)}"
        for name, dims in zip(axes, others, strict=True)
    ]
    text = f"{wrong.sum().item()} of {wrong.numel()} elements, in {'; '.join(places)}"
    if actual is not None and expected is not None:
        first = tuple(
            int(index) for index in torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape)
        )
        nans, unwritten = (
            (wrong & flags).sum().item() for flags in (actual.float().isnan(), ~written(actual))
        )
        text += f" ({nans} NaN, {unwritten} unwritten); at {first}, {actual[first].item():.8g} should be {expected.expand_as(actual)[first].item():.8g}"
    return text


def row_errors(out: Tensor, expected: Tensor) -> Tensor:
    """Relative L2. A row that should be zero must be exactly zero."""
    distances = (out.double() - expected).norm(dim=-1)
    errors = torch.where(distances == 0, 0.0, distances / expected.norm(dim=-1))
    return errors.nan_to_num(nan=math.inf, posinf=math.inf)


def rows_too_far(out: Tensor, expected: Tensor, bad_rows: Tensor, errors: Tensor, bound: float) -> str:
    """Points at the elements that are to blame: those that take more than their share of a bad row's error."""
    distances = (out.double() - expected).abs().nan_to_num(nan=math.inf, posinf=math.inf)
    to_blame = bad_rows[..., None] & (distances >= distances.amax(dim=-1, keepdim=True) / 8)
    worst = errors[bad_rows].max().item()
    return f"rows are further than {bound}, up to {worst:.2e}: {locate(to_blame, out, expected)}"


def element_check(
    what: str, wrong: Tensor, actual: Tensor | None = None, expected: Tensor | None = None
) -> Check:
    return Check(wrong, lambda: f"{what}: {locate(wrong, actual, expected)}")


def same_bits_check(what: str, actual: Tensor, expected: Tensor) -> Check:
    return element_check(what, bits(actual) != bits(expected), actual, expected)


def unwritten_check(out: Tensor, live: Tensor) -> Check:
    """Of an output that was poisoned."""
    return element_check("wrote rows of no group", written(out) & ~live[..., None])


def guard_check(strays: Tensor) -> Check:
    return Check(strays, lambda: f"wrote outside its output: {strays.sum().item()} elements")


def worst_row_error(experts: ng.Experts) -> float:
    return WORST_ROW_ERROR if experts.quantize_inputs else WORST_WEIGHT_ONLY_ROW_ERROR


def moe_checks(
    out: Tensor, expected: Tensor, live: Tensor | None = None, worst: float = WORST_ROW_ERROR
) -> list[Check]:
    """Promise 2. Rows of zeros do not flatter the median if enough others remain."""
    errors = row_errors(out, expected)
    if live is None:
        live = torch.ones_like(expected[..., 0], dtype=torch.bool)

    def rows_beyond(bound: float) -> str:
        return rows_too_far(out, expected, (errors > bound) & live, errors, bound)

    checks = [Check((errors > worst) & live, lambda: rows_beyond(worst))]
    if live.numel() >= ROWS_FOR_A_MEDIAN:
        nonzero = (expected.norm(dim=-1) > 0) & live
        counted = torch.where(nonzero.sum() >= ROWS_FOR_A_MEDIAN, nonzero, live)
        medians = errors.masked_fill(~counted, math.nan).flatten(-live.dim()).nanmedian(dim=-1).values
        checks.append(
            Check(
                (medians > MEDIAN_ROW_ERROR) & (counted.sum() >= ROWS_FOR_A_MEDIAN),
                lambda: (
                    f"the median row is off by {medians.max().item():.2e}; {rows_beyond(MEDIAN_ROW_ERROR)}"
                ),
            )
        )
    return checks


def gemm_checks(out: Tensor, expected: Tensor, magnitudes: Tensor, live: Tensor) -> list[Check]:
    """Promise 2. `magnitudes` is each element's sum of |a b|."""
    allowed = GEMM_ROUNDING * expected.abs() + GEMM_SUM_ERROR * magnitudes
    wrong = ~((out.double() - expected).abs() <= allowed) & live[..., None]
    checks = [element_check("outside the bound on elements", wrong, out, expected)]
    if out.shape[-1] >= COLUMNS_FOR_A_ROW_ERROR:
        errors = row_errors(out, expected)
        bad_rows = (errors > GEMM_ROW_ERROR) & live
        checks.append(Check(bad_rows, lambda: rows_too_far(out, expected, bad_rows, errors, GEMM_ROW_ERROR)))
    return checks


def exact_checks(out: Tensor, expected: Tensor, live: Tensor) -> list[Check]:
    return [element_check("not the exact result", (out != expected) & live[..., None], out, expected)]
