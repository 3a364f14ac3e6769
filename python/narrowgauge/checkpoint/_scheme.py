"""How a matrix is stored, and which inputs it runs on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from narrowgauge._formats import MX_GROUP, NVFP4_BLOCK, weight_only_kind
from narrowgauge._qtensor import PER_GROUP, WHOLE_AXIS, Block

PER_MX_GROUP: Block = (1, MX_GROUP)
PER_MX_BLOCK: Block = (MX_GROUP, MX_GROUP)

# "int4" is two weights in a byte, and "-bytes" is one. The other kinds of integers are in _words.py.
Storage = Literal[
    "e4m3",
    "e2m1",
    "int4",
    "int4-bytes",
    "int4-words",
    "int4-awq",
    "int4-gptq",
    "int4-gptq_v2",
    "int8-bytes",
    "int8-words",
    "int8-gptq",
    "int8-gptq_v2",
]


class UnsupportedError(Exception):
    """Why a module cannot be run; the caller adds the tensor's name."""


@dataclass(frozen=True)
class Scheme:
    """How one matrix is stored, and how its publisher scales its inputs."""

    storage: Storage
    block: Block | None  # None: one scale, or one for each row
    inputs: Literal["dynamic", "static", "static if stored", "unquantised", "fp4"]
    exponent_scales: bool = False  # a scale stored as a byte b means 2^(b - 127)
    zero_points: bool = False
    wide_group: int | None = None  # the weights under one stored scale, if that is repeated for each block
    global_divides: bool = False  # NVFP4's global scale is stored as its reciprocal
    rounds_unasked: bool = False  # weight-only, but programs rely on its running on FP8 inputs
    quantize_inputs: bool | None = None  # what the caller asked for

    @property
    def format(self) -> str:
        """As QTensor calls it."""
        return self.storage.partition("-")[0]

    @property
    def is_mx(self) -> bool:
        """Whether every scale is a power of two, held in a byte."""
        return self.format != "int4" and self.block in (PER_MX_GROUP, PER_MX_BLOCK)

    @property
    def is_nvfp4(self) -> bool:
        return self.block == NVFP4_BLOCK

    @property
    def is_qweight(self) -> bool:
        """Whether it is AWQ's or GPTQ's, whose tensors have their outputs last."""
        return self.storage.endswith(("-awq", "-gptq", "-gptq_v2"))

    @property
    def weight_only_kind(self) -> str | None:
        return weight_only_kind(self.format, self.block, self.zero_points)

    @property
    def takes_fp8(self) -> bool:
        if self.quantize_inputs is not None:
            return self.quantize_inputs
        return not self.weight_only_kind and (
            self.rounds_unasked or self.inputs not in ("unquantised", "fp4")
        )


MXFP4 = Scheme("e2m1", PER_MX_GROUP, "unquantised")
MXFP8 = Scheme("e4m3", PER_MX_GROUP, "dynamic")
NVFP4 = Scheme("e2m1", NVFP4_BLOCK, "fp4")


def int4_scheme(storage: Storage, group: int, zero_points: bool) -> Scheme:
    """Weight-only, with a scale for each `group` weights; -1 is a whole row."""
    scheme = Scheme(storage, PER_GROUP, "unquantised", zero_points=zero_points)
    if group in (32, 64, 128):
        return replace(scheme, block=(1, group))
    if group == WHOLE_AXIS or _is_whole_blocks(group):
        return replace(scheme, wide_group=group)
    raise UnsupportedError(
        f"it has int4 weights with a scale per group of {group}; narrowgauge runs groups of 32, 64, "
        "a multiple of 128, or a whole row"
    )


def int8_scheme(storage: Storage, group: int, zero_points: bool) -> Scheme:
    """As `int4_scheme`."""
    if zero_points:
        raise UnsupportedError("it has asymmetric int8 weights, and only int4 may have zero points")
    if group in (WHOLE_AXIS, PER_GROUP[1]):
        return Scheme(storage, (1, group), "unquantised")
    if _is_whole_blocks(group):
        return Scheme(storage, PER_GROUP, "unquantised", wide_group=group)
    raise UnsupportedError(
        f"it has int8 weights with a scale per group of {group}; narrowgauge runs groups of "
        "a multiple of 128, or a whole row"
    )


def _is_whole_blocks(group: int) -> bool:
    return 0 < group < 2**31 and group % PER_GROUP[1] == 0


@dataclass(frozen=True)
class Format:
    name: str
    file: Path
    # Of a module whose weight is quantised, given that tensor's dtype. May raise UnsupportedError.
    scheme_of: Callable[[str, str], Scheme]
    obstacle: str | None = None  # why no module at all can be run, where the settings alone show it

    def with_inputs(self, quantize_inputs: bool | None) -> Format:
        """The same format, on the inputs that a caller asks for."""
        if quantize_inputs is None:
            return self

        def scheme_of(module: str, dtype: str) -> Scheme:
            scheme = self.scheme_of(module, dtype)
            if quantize_inputs and (kind := scheme.weight_only_kind):
                raise UnsupportedError(f"it is {kind}, which needs 16-bit inputs; leave out quantize_inputs")
            return replace(scheme, quantize_inputs=quantize_inputs)

        return replace(self, scheme_of=scheme_of)
