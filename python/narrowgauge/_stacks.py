"""The C ABI takes a matrix or one stack of them. These turn other leading axes into that, and back."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from narrowgauge._calls import write
from narrowgauge._checks import require_optional_tensor, require_storage


def stack(x: Tensor, name: str = "x") -> Tensor:
    """`x` with two or three axes."""
    axes = x.dim()
    if axes <= 3:
        return x[None] if axes == 1 else x
    require_storage(name, x)
    return x.flatten(0, -3)


def stack_counts(counts: Tensor | None, x: Tensor) -> Tensor | None:
    """The counts of stack(x)."""
    require_optional_tensor("counts", counts)
    if counts is None or x.dim() <= 3:
        return counts
    if counts.shape != x.shape[:-2]:
        raise ValueError(f"counts has shape {list(counts.shape)}; it must be {list(x.shape[:-2])}")
    require_storage("counts", counts)
    return counts.flatten()


def unstack(result: Tensor, x: Tensor) -> Tensor:
    """`result`, which was computed from stack(x), with the leading axes of `x`."""
    axes = x.dim()
    if axes <= 3:
        return result[0] if axes == 1 else result
    return result.view(*x.shape[:-2], *result.shape[-2:])


def write_stacked(op: Callable[..., None], outputs: tuple[Tensor, ...], *arguments: Any) -> None:
    """Runs an op that starts with its outputs, which have the same leading axes."""
    if outputs[0].dim() in (2, 3):
        write(op, outputs + arguments, *outputs)
        return
    stacks = [stack(output, "out") for output in outputs]
    write(op, (*stacks, *arguments), *outputs)
    for output, written in zip(outputs, stacks, strict=True):
        # Merging the leading axes may or may not have copied it.
        if output.dim() > 3 and not output.is_contiguous():
            output.detach().copy_(written.detach().view(output.shape).clone())
