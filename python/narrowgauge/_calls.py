"""How the ops are called. bindings/torch has their schemas.

An eager call's host time matters. So whatever an op can check is left to it, and arguments are flattened from
the back, leaving out those that end in their defaults. An overload's `op` saves a Python frame, but
torch.compile cannot trace it.

Default factors and limits are ints throughout the package: a float makes torch.compile(dynamic=True) trace
the caller a second time, to specialise on it.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from narrowgauge._checks import require_tensor
from narrowgauge._library import ops

Arguments = tuple[Any, ...]


def write(op: Callable[..., object], arguments: Arguments, *outputs: Tensor | None) -> None:
    """Runs an op that writes `outputs`. The stable ABI cannot tell autograd of that, so this does."""
    written = [output for output in outputs if output is not None]
    for output in written:
        if output.requires_grad and is_grad_enabled():
            raise RuntimeError(
                "out requires a gradient, which would be wrong once it is overwritten, as the calls are not "
                "differentiable; it must be detached, or the call made under torch.no_grad()"
            )
    op(*arguments)
    if not is_dynamo_compiling():  # a compiled graph does so itself
        increment_version(written)


def runner(name: str) -> Callable[[Arguments, Tensor | None], Tensor]:
    """A function that runs the op of this name, into `out` if that is given."""
    allocating, writing = getattr(ops, name).default, getattr(ops, f"{name}_out").default
    eager = allocating.op

    def run(arguments: Arguments, out: Tensor | None) -> Tensor:
        if out is None:
            result: Tensor = (allocating if is_dynamo_compiling() else eager)(*arguments)
            return result
        require_tensor("out", out)
        write(writing, (out, *arguments), out)
        return out

    return run
