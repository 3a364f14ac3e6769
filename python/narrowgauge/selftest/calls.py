"""What every call that has plans can do: run, be varied, be described and be checked."""

import dataclasses
import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import Tensor

import narrowgauge as ng
from narrowgauge._plans import workspace_bytes
from narrowgauge._qtensor import tensors_of
from narrowgauge.selftest.checks import Checker
from narrowgauge.selftest.green import runnable
from narrowgauge.selftest.memory import Layout, poisoned

MOST_TERMS_FOR_EVERY_CPU_PLAN = 2**20

SomeCall = TypeVar("SomeCall", bound="AnyCall")


def summary(value: object) -> str:
    """Reads no data, so that it can still be printed after a GPU fault."""
    if isinstance(value, ng.QTensor):
        scales = (f"{name} {summary(part)}" for name, part in tensors_of(value).items() if name != "data")
        return f"{value.format} {summary(value.data)} in blocks {value.block}, {', '.join(scales)}"
    if isinstance(value, torch.Tensor):
        strides = "" if value.is_contiguous() else f" strides {value.stride()}"
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{strides}"
    if isinstance(value, ng.Options):
        return ", ".join(f"{name}={setting!r}" for name, setting in vars(value).items() if setting)
    return str(value)


@dataclasses.dataclass(frozen=True, repr=False)
class AnyCall(ABC):
    """A function of the library with its arguments, other than `out`."""

    most_plans: ClassVar[int] = 10**6

    options: ng.Options = dataclasses.field(default_factory=ng.Options, kw_only=True)

    if TYPE_CHECKING:  # a field of some subclasses

        @property
        def out_dtype(self) -> torch.dtype: ...

    @property
    @abstractmethod
    def function(self) -> Callable[..., Tensor]: ...

    @property
    @abstractmethod
    def args(self) -> tuple[Any, ...]: ...

    @property
    @abstractmethod
    def keywords(self) -> dict[str, Any]: ...

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @property
    @abstractmethod
    def out_shape(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def routing(self) -> Tensor:
        """The ids, counts or offsets."""

    @abstractmethod
    def with_routing(self, routing: Tensor) -> "AnyCall": ...

    @abstractmethod
    def with_weights(self, change: Callable[[ng.QTensor], ng.QTensor]) -> "AnyCall": ...

    @abstractmethod
    def with_layouts(self, layout: Layout, scale_layout: Layout = ...) -> "AnyCall":
        """Every tensor as a view into poison. Weights are only padded, because they are never copied."""

    @abstractmethod
    def with_unused_parts_poisoned(self) -> "AnyCall":
        """In place: whatever the routing leaves out."""

    @abstractmethod
    def tensors(self) -> list[Tensor]:
        """Its main inputs."""

    @abstractmethod
    def terms(self) -> int:
        """About how many products it sums."""

    @abstractmethod
    def checker(self) -> Checker:
        """Runs the float64 model, and returns what checks an output that was poisoned before the call."""

    def but(self: SomeCall, **changes: Any) -> SomeCall:
        return dataclasses.replace(self, **changes)

    def with_options(self: SomeCall, **changes: Any) -> SomeCall:
        return self.but(options=dataclasses.replace(self.options, **changes))

    def run(self, out: Tensor | None = None) -> Tensor:
        return self.function(*self.args, **self.keywords, out=out, options=self.options)

    def poisoned_out(self) -> Tensor:
        return poisoned(self.out_shape, self.out_dtype, self.device)

    def workspace_bytes(self) -> int:
        return workspace_bytes(self.function, *self.args, **self.keywords, options=self.options)

    def plans(self) -> list[str]:
        plans = ng.plans(self.function, *self.args, **self.keywords, options=self.options)
        return runnable(plans, self.device)

    def under_every_plan(self: SomeCall) -> list[tuple[str, SomeCall]]:
        """Pairs of a plan and this call forced to use it."""
        return [(plan, self.with_options(plan=plan)) for plan in self.plans_to_test()]

    def plans_to_test(self) -> list[str]:
        """All of them, unless the CPU would be slow (its last plan is plain C++) or `most_plans` is fewer."""
        chosen, *others = self.plans()
        if self.device.type == "cpu" and self.terms() > MOST_TERMS_FOR_EVERY_CPU_PLAN:
            return [chosen]
        if len(others) >= self.most_plans:
            others = random.Random(repr(self)).sample(others, self.most_plans - 1)
        return [chosen, *others]
