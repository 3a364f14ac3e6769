"""Seeded random operands, made on the device once for each shape."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

import narrowgauge as ng
from narrowgauge._qtensor import Block, scale_shape, tensors_of

E4M3_MAX = 448.0

# The largest of a block's normal values lies about this many deviations out, and is stored as 448, 7 or 6.
_E4M3_DEVIATION = E4M3_MAX / 4
_INT4_DEVIATION = 7 / 2.75
_E2M1_DEVIATION = 6 / 3
_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)  # between its magnitudes
_BINADES = (-2, 2)  # of an e8m0 scale around its mean, without the second
_E8M0_BIAS = 127
_NVFP4_SCALE = 128  # the mean of the e4m3 scales; the global one does the rest
_FILL_STEP = 2**26  # elements

_Made = TypeVar("_Made")


@dataclass(frozen=True)
class GroupFormat:
    """Weights with a scale for each row and group of K, in the dtype that checkpoints have."""

    elements: str  # QTensor's format
    group: int
    scale_dtype: torch.dtype
    global_scale: bool = False  # one for each matrix; such weights take only 16-bit activations


GROUP_FORMATS = {
    "int4": GroupFormat("int4", 128, torch.bfloat16),
    "int4-g32": GroupFormat("int4", 32, torch.bfloat16),
    "mxfp4": GroupFormat("e2m1", 32, torch.float8_e8m0fnu),
    "mxfp8": GroupFormat("e4m3", 32, torch.float8_e8m0fnu),
    "nvfp4": GroupFormat("e2m1", 16, torch.float8_e4m3fn, global_scale=True),
}


@dataclass(frozen=True)
class Scheme:
    """How a GEMM's operands are scaled and summed."""

    name: str
    activations: Block | None  # None: they stay in bf16
    fp8_weights: Block
    fast_accumulate: bool = False
    format: str = "fp8"  # of the weights

    @property
    def group(self) -> int | None:
        """Of a format in GROUP_FORMATS."""
        return None if self.format == "fp8" else GROUP_FORMATS[self.format].group

    @property
    def weight_only(self) -> bool:
        """Whether the activations are multiplied as they are."""
        return self.activations is None

    @property
    def label(self) -> str:
        """The name, and the weights' format."""
        return f"{self.format} {self.name}"

    def input_scale(self, amax: float, device: torch.device) -> torch.Tensor | None:
        """The static scale of activations that reach `amax`, if the scheme has one."""
        return torch.tensor(amax / E4M3_MAX, device=device) if self.activations == ng.PER_TENSOR else None


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("block", ng.PER_GROUP, ng.PER_BLOCK),
        Scheme("row", ng.PER_ROW, ng.PER_ROW),
        Scheme("tensor", ng.PER_TENSOR, ng.PER_TENSOR),
        Scheme("row-fast", ng.PER_ROW, ng.PER_ROW, fast_accumulate=True),
        Scheme("tensor-fast", ng.PER_TENSOR, ng.PER_TENSOR, fast_accumulate=True),
        Scheme("bf16", None, ng.PER_BLOCK),
    )
}
NORMAL_AMAX = 6.0  # which one normal value in 500 million passes


def bytes_of(tensor: torch.Tensor | ng.QTensor) -> int:
    """Of the values and their scales."""
    if isinstance(tensor, torch.Tensor):
        return tensor.nbytes
    return sum(part.nbytes for part in tensors_of(tensor).values())


def first_rows(rows: torch.Tensor | ng.QTensor, count: int) -> torch.Tensor | ng.QTensor:
    """A view of what `Stock.activations` made."""
    if isinstance(rows, torch.Tensor):
        return rows[:count]
    return ng.QTensor(rows.data[:count], rows.scale[:count], rows.block)


class Stock:
    """Keeps what it makes. Each `copy` of a tensor has its own memory; schemes differ only in their scales."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._made: dict[tuple[Any, ...], Any] = {}

    def normal(self, shape: tuple[int, ...], copy: int = 0) -> torch.Tensor:
        """Standard normal bf16 values."""
        return self._once(
            ("normal", shape, copy),
            lambda seeded: torch.randn(shape, dtype=torch.bfloat16, device=self.device, generator=seeded),
        )

    def activations(self, shape: tuple[int, ...], scheme: Scheme) -> torch.Tensor | ng.QTensor:
        """Values with a deviation of about 1, quantised if the scheme says so."""
        if scheme.activations is None:
            return self.normal(shape)
        return self._e4m3(shape, scheme.activations, torch.float32, 1.0, copy=-1)

    def weights(self, shape: tuple[int, ...], scheme: Scheme, copy: int) -> ng.QTensor:
        """Weights [..., N, K] that keep the deviation of the rows that they multiply."""
        deviation = 1 / math.sqrt(shape[-1])
        if scheme.group is None:
            return self._e4m3(shape, scheme.fp8_weights, torch.float32, deviation, copy)
        format, block = GROUP_FORMATS[scheme.format], (1, scheme.group)
        if format.elements == "e4m3":
            return self._e4m3(shape, block, format.scale_dtype, deviation, copy)

        def make(seeded: torch.Generator) -> ng.QTensor:
            halved = (*shape[:-1], shape[-1] // 2)
            if format.elements == "e2m1":
                codes = self._fill(halved, torch.uint8, _draw_e2m1, seeded)
                mean, second = deviation / _E2M1_DEVIATION, None
                if format.global_scale:
                    second = self._scales(shape, ng.PER_TENSOR, torch.float32, mean / _NVFP4_SCALE, seeded)
                    mean = _NVFP4_SCALE
                scale = self._scales(shape, block, format.scale_dtype, mean, seeded)
                return ng.QTensor(codes, scale, block, "e2m1", global_scale=second)
            nibbles = self._fill(halved, torch.int8, _draw_int4, seeded)
            scale = self._scales(shape, block, format.scale_dtype, deviation / _INT4_DEVIATION, seeded)
            return ng.pack_int4(nibbles, scale, out=nibbles)

        return self._once((scheme.format, shape, copy), make)

    def bias(self, shape: tuple[int, ...], copy: int) -> torch.Tensor:
        """bf16, and large enough that a call without it fails its check."""
        return self._once(("bias", shape, copy), lambda _: self.normal(shape, copy) * 0.3)

    def _e4m3(
        self, shape: tuple[int, ...], block: Block, scale_dtype: torch.dtype, deviation: float, copy: int
    ) -> ng.QTensor:
        data = self._once(
            ("e4m3", shape, copy), lambda seeded: self._fill(shape, torch.float8_e4m3fn, _draw_e4m3, seeded)
        )
        return self._once(
            ("scaled", shape, copy, block),
            lambda seeded: ng.QTensor(
                data, self._scales(shape, block, scale_dtype, deviation / _E4M3_DEVIATION, seeded), block
            ),
        )

    def _once(self, key: tuple[Any, ...], make: Callable[[torch.Generator], _Made]) -> _Made:
        if key not in self._made:
            # Seeded by the key, so that a tensor does not depend on what else a run times.
            self._made[key] = make(torch.Generator(self.device).manual_seed(zlib.crc32(repr(key).encode())))
        return cast(_Made, self._made[key])

    def _fill(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        draw: Callable[[int, torch.Generator], torch.Tensor],
        seeded: torch.Generator,
    ) -> torch.Tensor:
        data = torch.empty(shape, dtype=dtype, device=self.device)
        for part in data.view(-1).split(_FILL_STEP):
            part.copy_(draw(len(part), seeded))
        return data

    def _scales(
        self, shape: tuple[int, ...], block: Block, dtype: torch.dtype, mean: float, seeded: torch.Generator
    ) -> torch.Tensor:
        # They differ from block to block, so that a GEMM that reads the wrong one fails its check.
        if dtype == torch.float8_e8m0fnu:
            least, end = (_E8M0_BIAS + math.floor(math.log2(mean)) + step for step in _BINADES)
            exponents = torch.empty(scale_shape(shape, block), dtype=torch.uint8, device=self.device)
            return exponents.random_(least, end, generator=seeded).view(dtype)
        scale = torch.empty(scale_shape(shape, block), device=self.device)
        return scale.uniform_(0.75 * mean, 1.25 * mean, generator=seeded).to(dtype)


def _draw_e4m3(count: int, seeded: torch.Generator) -> torch.Tensor:
    values = torch.empty(count, device=seeded.device).normal_(std=_E4M3_DEVIATION, generator=seeded)
    return values.clamp_(-E4M3_MAX, E4M3_MAX)


def _draw_e2m1(count: int, seeded: torch.Generator) -> torch.Tensor:
    values = torch.empty(2, count, device=seeded.device).normal_(std=_E2M1_DEVIATION, generator=seeded)
    magnitudes = torch.bucketize(values.abs(), values.new_tensor(_E2M1_MIDPOINTS), out_int32=True)
    halves = magnitudes.to(torch.uint8) | (values < 0).to(torch.uint8) << 3
    return halves[0] | halves[1] << 4


def _draw_int4(count: int, seeded: torch.Generator) -> torch.Tensor:
    values = torch.empty(2, count, device=seeded.device).normal_(std=_INT4_DEVIATION, generator=seeded)
    # Not -8, which `quantize_int4` never gives, and which would put Humming on a slower path.
    halves = values.round_().clamp_(-7, 7).to(torch.int8)
    return (halves[0] & 15) | (halves[1] * 16)
