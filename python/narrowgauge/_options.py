"""Settings of a single call."""

from dataclasses import dataclass

from narrowgauge._calls import Arguments
from narrowgauge._checks import require_flag, require_int, wrong_type


@dataclass(frozen=True)
class Options:
    """How a call may be computed.

    Attributes:
        batch_invariant: a token's output bits do not depend on the rest of the batch.
        fast_accumulate: allow sums that stay in the tensor core for more than 128 of K, and the rounding of
            weights that have zero points or are in a narrow weight-only layer.
        max_sms: use at most this many SMs (threads, on the CPU).
        expected_rows: live rows for each expert or group; a hint to the plan that never changes what is computed.
        plan: force one of the strings that `plans` returns for this call.
    """

    batch_invariant: bool = False
    fast_accumulate: bool = False
    max_sms: int | None = None
    expected_rows: int | None = None
    plan: str | None = None

    def __post_init__(self) -> None:
        require_flag("batch_invariant", self.batch_invariant)
        require_flag("fast_accumulate", self.fast_accumulate)
        if self.max_sms is not None:
            require_int("max_sms", self.max_sms, 1)
        if self.expected_rows is not None:
            require_int("expected_rows", self.expected_rows, 1)
        if self.plan is not None:
            if not isinstance(self.plan, str):
                raise wrong_type("plan", self.plan, "one of the strings that plans() returns, or None")
            if not self.plan or "\0" in self.plan:
                raise ValueError(f"plan is {self.plan!r}; it must be one of the strings that plans() returns")


def flatten_options(options: Options) -> Arguments:
    if not isinstance(options, Options):
        raise wrong_type("options", options, "an Options or None")
    return (
        options.batch_invariant,
        options.fast_accumulate,
        options.max_sms or 0,
        options.expected_rows or 0,
        options.plan,
    )


DEFAULT_OPTIONS = flatten_options(Options())
