"""How the ops are called. bindings/torch has their schemas.

An eager call's host time matters. So whatever an op can check is left to it, and arguments are flattened from
the back, leaving out those that end in their defaults.

Default factors and limits are ints throughout the package: a float makes torch.compile(dynamic=True) trace
the caller a second time, to specialise on it.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from narrowgauge._checks import require_tensor
from narrowgauge._library import ops

Arguments = tuple[Any, ...]


def mark_written(*outputs: Tensor) -> None:
    """Tells autograd that an op changed these, which the stable ABI cannot. A compiled graph does so itself."""
    if not is_dynamo_compiling():
        increment_version(outputs)


def runner(name: str) -> Callable[[Arguments, Tensor | None], Tensor]:
    """A function that runs the op of this name, into `out` if that is given."""
    allocating, writing = getattr(ops, name).default, getattr(ops, f"{name}_out").default

    def run(arguments: Arguments, out: Tensor | None) -> Tensor:
        if out is None:
            result: Tensor = allocating(*arguments)
            return result
        require_tensor("out", out)
        writing(out, *arguments)
        mark_written(out)
        return out

    return run
