"""What the runner needs to know of a suite: its tables, their workloads, and the calls in those."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar, cast

import torch

import narrowgauge as ng
from narrowgauge.bench.models import Model
from narrowgauge.bench.operands import Scheme

Output = torch.Tensor | ng.QTensor
Step = Callable[[], Output]
Bound = functools.partial[Any]  # a step whose function and arguments can be seen

MAX_CALLS = 256


class Call(ABC):
    """The arguments of one timed call, and the right answer for a few of its rows."""

    @abstractmethod
    def bind(self) -> Bound:
        """The library's function with these arguments."""

    @abstractmethod
    def rows(self) -> tuple[list[int], ...]:
        """The index that picks the checked rows from the output."""

    @abstractmethod
    def expected(self) -> torch.Tensor:
        """Those rows in float32, from plain torch ops."""


_Call = TypeVar("_Call", bound=Call, covariant=True)


@dataclass(frozen=True)
class Workload(Generic[_Call]):
    """The calls that are timed one after another, and the least work that they need."""

    calls: Sequence[_Call]
    bytes_moved: list[int]  # by each call
    flop: int  # of the average call; 0 for a call that only converts
    cycled_bytes: int  # of weights read before any is read again; 0 if there are none
    tolerance: float  # on a row's relative L2 error
    options: ng.Options | None  # None for a call that takes none
    apart: bool = False  # another library's kernel runs between the calls, so that none overlaps the next

    def with_calls(self, change: Callable[[_Call], Call]) -> "Workload[Call]":
        """Other calls on the same operands, to time beside these."""
        return replace(cast(Workload[Call], self), calls=[change(call) for call in self.calls])


MakeWorkload = Callable[[int], Workload[Call]]


@dataclass(frozen=True)
class Series:
    """One table: a call at one shape and in one scheme, for several numbers of rows."""

    suite: str
    shape: str
    variant: str
    axis: str  # what the numbers of rows are called
    sizes: Sequence[int]
    make: MakeWorkload
    scheme: Scheme | None = None
    model: Model | None = None
    beside: Mapping[str, MakeWorkload] = field(default_factory=dict)  # other calls of the library's

    @property
    def peer_suite(self) -> str:
        """The suite by which peers know these calls."""
        return "dense" if self.suite == "small" else self.suite


def calls_in_graph(rows: int, device: torch.device) -> int:
    """The fewest: short calls need more, to hide the gap between replays."""
    return 4 if rows > 1024 or device.type == "cpu" else 8 if rows > 64 else 16


def cycle(fewest_calls: int, copy_bytes: int, cold_bytes: int) -> list[int]:
    """Which copy each call reads, so that `cold_bytes` are read before any is read again."""
    copies = min(max(-(-cold_bytes // copy_bytes), 1), MAX_CALLS)
    return list(range(copies)) * -(-fewest_calls // copies)
