"""A DeepSeek-V3 layer on 131,072 tokens in one call: every row is right, and the time is linear in the tokens."""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import narrowgauge as ng
from narrowgauge.selftest.checks import first_fault, guard_check, moe_checks
from narrowgauge.selftest.layers import Call
from narrowgauge.selftest.memory import bits
from narrowgauge.selftest.operands import random_experts, random_ids, random_values
from narrowgauge.selftest.streams import synchronize
from narrowgauge.selftest.sweep import run_plans, slots_for
from narrowgauge.selftest.trial import Trial

TOKENS = 131_072
EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 256, 8, 7168, 256  # one of eight tensor-parallel ranks
DISTINCT_TOKENS = 2048  # the batch is drawn from these, so that the model can vouch for every row
_SCHEMES = ["block", "int4", "row"]
_PIECES = 8
_MOST_TIME_RATIO = 1.5  # of one call to _PIECES smaller ones; quadratic time would give _PIECES
_TIMINGS = 5

_FIXED_BYTES = 5 << 30  # the weights, the workspace and the model's temporaries
_BYTES_PER_ELEMENT = 6  # x, the output, and flags for its guards


def run(trial: Trial) -> str | None:
    device, scheme = trial.device, trial.in_turn(_SCHEMES)
    tokens = _tokens_that_fit(trial)
    if tokens < _PIECES * DISTINCT_TOKENS:
        return None
    x = random_values((DISTINCT_TOKENS, HIDDEN), device)
    weights = torch.rand(DISTINCT_TOKENS, TOP_K, device=device) * 0.75 + 0.25
    distinct = Call(x, _experts(device, scheme), weights, random_ids(device, DISTINCT_TOKENS, TOP_K, EXPERTS))
    expected = distinct.expected()

    picks = torch.randint(DISTINCT_TOKENS, (tokens,), device=device)
    call = distinct.but(x=x[picks], weights=weights[picks], ids=distinct.ids[picks])
    slots = slots_for(call, 1)
    out = slots.tensors[0]
    run_plans(trial, call, [None], slots)
    if fault := first_fault([guard_check(slots.strays())]):
        return f"{call}\n    {fault}"
    for start in range(0, tokens, DISTINCT_TOKENS):
        rows = slice(start, start + DISTINCT_TOKENS)
        if fault := first_fault(moe_checks(out[rows], expected[picks[rows]])):
            return f"{call}\n    counting rows from {start}: {fault}"

    # Both sides do the same work for as long, so a slow clock or a shared GPU costs them alike.
    step = tokens // _PIECES
    pieces = [(call.rows(start, start + step), out[start : start + step]) for start in range(0, tokens, step)]
    whole, apart = _best_times(
        device, lambda: call.run(out), lambda: [part.run(into) for part, into in pieces]
    )
    times = (
        f"{tokens:,} tokens in {whole * 1e3:.1f} ms, and {_PIECES} calls of {step:,} in {apart * 1e3:.1f} ms"
    )
    trial.notes.append(f"{scheme} weights: {times}")
    return f"{call}\n    the time is not linear: {times}" if whole > _MOST_TIME_RATIO * apart else None


def free_bytes(device: torch.device) -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def _tokens_that_fit(trial: Trial) -> int:
    free, tokens = free_bytes(trial.device), TOKENS
    while tokens and _FIXED_BYTES + _BYTES_PER_ELEMENT * HIDDEN * tokens > free:
        tokens //= 2
    if tokens < TOKENS:
        needed = _FIXED_BYTES + _BYTES_PER_ELEMENT * HIDDEN * TOKENS
        instead = f"cut to {tokens:,} tokens" if tokens >= _PIECES * DISTINCT_TOKENS else "not run"
        trial.notes.append(
            f"{instead}: {TOKENS:,} need {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free"
        )
    return tokens


def _experts(device: torch.device, scheme: str) -> ng.Experts:
    """A few at a time, because they are drawn in float32."""
    parts = [random_experts(device, EXPERTS // _PIECES, HIDDEN, INTERMEDIATE, scheme) for _ in range(_PIECES)]
    return ng.Experts(_joined([part.gate_up for part in parts]), _joined([part.down for part in parts]))


def _joined(parts: Sequence[ng.QTensor]) -> ng.QTensor:
    data: Tensor = torch.cat([bits(part.data) for part in parts]).view(parts[0].data.dtype)
    return ng.QTensor(data, torch.cat([part.scale for part in parts]), parts[0].block, parts[0].format)


def _best_times(device: torch.device, *works: Callable[[], object]) -> list[float]:
    """In seconds. The works take turns."""

    def seconds(work: Callable[[], object]) -> float:
        synchronize(device)
        start = time.perf_counter()
        work()
        synchronize(device)
        return time.perf_counter() - start

    rounds = [[seconds(work) for work in works] for _ in range(_TIMINGS)]
    return [min(times) for times in zip(*rounds, strict=True)]
