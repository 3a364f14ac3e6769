"""Reading a matrix's tensors, in the layout that the kernels take."""

from __future__ import annotations

import torch

from narrowgauge._formats import FORMATS
from narrowgauge._qtensor import QTensor
from narrowgauge.checkpoint._files import Tensors
from narrowgauge.checkpoint._matrix import Matrix, stored_grid
from narrowgauge.checkpoint._words import as_data, as_zeros

_DATA_DTYPES = {name: format.dtypes[0] for name, format in FORMATS.items()}


def read_scale(tensors: Tensors, name: str, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    stored = tensors.read(name)
    stored = stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored
    is_exponent = stored.dtype == torch.float8_e8m0fnu
    if not (stored.view(torch.uint8) != 255 if is_exponent else stored.float().isfinite()).all():
        raise tensors.error(name, "holds NaN or infinity")
    scale = stored.to(dtype)
    if dtype == torch.float8_e8m0fnu and not is_exponent and not torch.equal(scale.double(), stored.double()):
        raise tensors.error(
            name, "holds a value that is no power of two, as a scale of 32 FP8 or FP4 weights must be"
        )
    return scale


def read_data(tensors: Tensors, matrix: Matrix) -> torch.Tensor:
    if matrix.pieces:
        data = torch.empty(matrix.shape, dtype=torch.float8_e4m3fn)
        for rows, name in zip(
            data.view(len(matrix.pieces), -1, matrix.shape[-1]), matrix.pieces, strict=True
        ):
            rows.copy_(tensors.read(name))
        return data
    data = tensors.read(matrix.weight)
    if data.dtype == torch.int32:
        return as_data(matrix.scheme.storage, data)
    if matrix.transposed:
        return data.view(_DATA_DTYPES[matrix.format]).mT  # made contiguous as each expert is copied
    if matrix.scheme.storage == "int4-bytes":
        if data.min() < -8 or data.max() > 7:
            raise tensors.error(matrix.weight, "holds values outside -8 to 7, so it is not int4")
        data = data[:, 1::2] << 4 | data[:, ::2] & 15
    return data.view(_DATA_DTYPES[matrix.format]).view(*matrix.shape[:-1], -1)


def read_weight(tensors: Tensors, matrix: Matrix) -> QTensor:
    """The matrix on the CPU, with the values that are stored."""
    scale = read_scale(tensors, matrix.scale, matrix.scale_dtype)
    grid = stored_grid(matrix.scheme, matrix.shape, matrix.block)
    if scale.numel() == 1:
        scale = scale.reshape(()).expand(grid).contiguous()
    elif matrix.transposed:
        scale = scale.reshape(*grid[:-2], grid[-1], grid[-2]).mT.contiguous()
    else:
        scale = scale.reshape(grid)
    zero = read_zero(tensors, matrix)
    return QTensor(
        read_data(tensors, matrix),
        _for_each_block(matrix, scale),
        matrix.block,
        matrix.format,
        zero=None if zero is None else _for_each_block(matrix, zero),
        global_scale=read_global_scale(tensors, matrix),
    )


def _for_each_block(matrix: Matrix, stored: torch.Tensor) -> torch.Tensor:
    if (group := matrix.scheme.wide_group) is None:
        return stored
    starts = torch.arange(0, matrix.shape[-1], matrix.block[1])
    return stored[..., starts // (group if group > 0 else matrix.shape[-1])]


def read_zero(tensors: Tensors, matrix: Matrix) -> torch.Tensor | None:
    if matrix.zero is None:
        return None
    zero = tensors.read(matrix.zero)
    if zero.dtype == torch.int32:
        zero = as_zeros(matrix.scheme.storage, zero, matrix.shape[0])
    if matrix.format == "int4" and (zero.min() < -8 or zero.max() > 7):
        raise tensors.error(matrix.zero, "holds values outside -8 to 7, so they are no zero points of int4")
    if matrix.scheme.zero_points:
        return zero
    # Some readers would apply them, and others would not.
    if zero.any():
        middle = 8 if matrix.format == "int4" else 128
        raise tensors.error(
            matrix.zero,
            f"holds zero points other than {middle}, though by the checkpoint's settings the weights are symmetric",
        )
    return None


def read_global_scale(tensors: Tensors, matrix: Matrix) -> torch.Tensor | None:
    if matrix.global_scale is None:
        return None
    scale = read_scale(tensors, matrix.global_scale).flatten()
    if matrix.scheme.global_divides and not (scale := 1 / scale).isfinite().all():
        raise tensors.error(matrix.global_scale, "is 0 or nearly so, and the weights are divided by it")
    return scale


def read_input_scale(tensors: Tensors, matrices: list[Matrix]) -> torch.Tensor | None:
    """The static scale of an input that the matrices share: the largest magnitude of theirs, which clips none of them."""
    names = [matrix.input_scale for matrix in matrices if matrix.input_scale]
    if not names:
        return None
    largest = torch.cat([read_scale(tensors, name).flatten() for name in names]).abs().max()
    if largest == 0:
        raise tensors.error(names[0], "is 0.0; a static input scale must not be zero")
    return largest.reshape(1)
