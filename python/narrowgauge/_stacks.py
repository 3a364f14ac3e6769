"""The C ABI takes a matrix or one stack of them. These turn other leading axes into that, and back."""

from torch import Tensor

from narrowgauge._checks import require_optional_tensor


def stack(x: Tensor, counts: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """`x` with two or three axes, and `counts` to match."""
    require_optional_tensor("counts", counts)
    axes = x.dim()
    if axes <= 3:
        return (x[None] if axes == 1 else x), counts
    if counts is not None:
        if counts.shape != x.shape[:-2]:
            raise ValueError(f"counts has shape {list(counts.shape)}; it must be {list(x.shape[:-2])}")
        counts = counts.flatten()
    return x.flatten(0, -3), counts


def unstack(result: Tensor, x: Tensor) -> Tensor:
    """`result`, which was computed from stack(x), with the leading axes of `x`."""
    axes = x.dim()
    if axes <= 3:
        return result[0] if axes == 1 else result
    return result.view(*x.shape[:-2], *result.shape[-2:])
