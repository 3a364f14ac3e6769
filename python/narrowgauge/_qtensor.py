"""Quantised tensors and their scale layouts."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final

import torch
from torch.utils import _pytree

from narrowgauge._checks import require_choice, require_device, require_storage, require_tensor, wrong_type
from narrowgauge._formats import FORMATS, FP8_BLOCKS, as_bytes, weight_only_kind
from narrowgauge._library import Device

Block = tuple[int, int]

WHOLE_AXIS: Final = -1
BLOCK_SIDE: Final = 128

PER_TENSOR: Final[Block] = (WHOLE_AXIS, WHOLE_AXIS)
PER_ROW: Final[Block] = (1, WHOLE_AXIS)
PER_GROUP: Final[Block] = (1, BLOCK_SIDE)
PER_BLOCK: Final[Block] = (BLOCK_SIDE, BLOCK_SIDE)


def as_block(block: Sequence[int], format: str = "e4m3", choices: Collection[Block] = FP8_BLOCKS) -> Block:
    """By default, one that the quantiser can make."""
    is_pair = isinstance(block, (tuple, list)) and len(block) == 2
    if not (is_pair and isinstance(block[0], int) and isinstance(block[1], int)):
        raise TypeError(f"block is {block!r}; it must be a pair of ints, such as PER_BLOCK")
    rows, columns = block
    if (rows, columns) not in choices:
        raise ValueError(f"block is {block}; format {format!r} needs {any_of(choices)}")
    return rows, columns


def any_of(blocks: Iterable[Block]) -> str:
    """For a message."""
    names = {PER_TENSOR: "PER_TENSOR", PER_ROW: "PER_ROW", PER_BLOCK: "PER_BLOCK"}
    return " or ".join(f"{names[block]} {block}" if block in names else str(block) for block in blocks)


def any_dtype(dtypes: Iterable[torch.dtype]) -> str:
    return " or ".join(map(str, dtypes))


def require_matrices(name: str, tensor: torch.Tensor) -> None:
    require_tensor(name, tensor)
    if tensor.dim() < 2:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must have at least two axes")


def scale_shape(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    *leading, rows, columns = shape
    return (
        *leading,
        1 if block[0] == WHOLE_AXIS else (rows + block[0] - 1) // block[0],
        1 if block[1] == WHOLE_AXIS else (columns + block[1] - 1) // block[1],
    )


def has_repeats(scale: torch.Tensor) -> bool:
    """Whether one stored value stands for several, so that `scale` cannot be written to."""
    return any(stride == 0 and length > 1 for length, stride in zip(scale.shape, scale.stride(), strict=True))


def as_scale(
    scale: torch.Tensor,
    name: str,
    data: torch.Tensor,
    shape: Sequence[int],
    block: Block,
    dtypes: tuple[torch.dtype, ...] = (torch.float32,),
    called: str = "scale",
) -> torch.Tensor:
    """A view of `scale` with one axis for each of `data`'s, whose values have `shape`."""
    require_tensor(called, scale)
    if scale.dtype not in dtypes:
        raise ValueError(
            f"{called} has dtype {scale.dtype}; beside {name} of dtype {data.dtype} in blocks of {block} "
            f"it must be {any_dtype(dtypes)}"
        )
    require_device(called, scale, name, data)
    wanted = scale_shape(shape, block)
    if tuple(scale.shape) == wanted:
        return scale
    if scale.dim() < len(wanted):
        if block == PER_TENSOR and scale.numel() == 1:
            return scale.expand(wanted)
        # Leaving out axes of length 1 cannot change which value belongs to which block.
        if [n for n in scale.shape if n != 1] == [n for n in wanted if n != 1]:
            return scale.view(wanted)
    raise ValueError(
        f"{called} has shape {list(scale.shape)}; "
        f"{name} of shape {list(shape)} in blocks of {block} needs {list(wanted)}"
    )


@dataclass(frozen=True, eq=False)
class QTensor:
    """value = (data - zero) * scale * global_scale, where one scale covers a (rows, cols) `block` of the last two axes.

    Wraps its tensors without copying. For values of shape [..., R, C], `scale` is
    [..., ceil(R / rows), ceil(C / cols)]; axes of length 1 may be left out of it. `format` is one of:

    - "e4m3": `data` is float8_e4m3fn [..., R, C]. Each side of `block` is 1, 128 or -1, the whole axis,
      and `scale` is float32, bfloat16, float16 or float8_e8m0fnu. Or it is MXFP8: `block` is (1, 32) or
      (32, 32), and `scale` is float8_e8m0fnu.
    - "int4": `data` is int8 [..., R, C / 2], in two's complement with the even column in the low nibble.
      `block` is (1, 32), (1, 64) or (1, 128), and `scale` is float32, bfloat16 or float16. `zero` is
      optional: int8 in the shape of `scale`.
    - "int4-packed": the same, in the order that `pack_int4` gives.
    - "e2m1": `data` is uint8 or float4_e2m1fn_x2 [..., R, C / 2], with the even column in the low nibble.
      In MXFP4, `block` is (1, 32) and `scale` is float8_e8m0fnu. In NVFP4 they are (1, 16) and float8_e4m3fn,
      and `global_scale` is optional: float32, one value, one for each matrix or one for each row.
    - "int8": `data` is int8 [..., R, C]. `block` is PER_ROW or (1, 128), and `scale` is float32, bfloat16 or
      float16.

    The groups of the 4-bit formats and MXFP8 divide C. NVFP4, int8, and int4 with `zero` need 16-bit
    activations. Quantised activations are e4m3 with float32 scales.
    """

    data: torch.Tensor
    scale: torch.Tensor
    block: Block
    format: str = "e4m3"
    zero: torch.Tensor | None = field(default=None, kw_only=True)
    global_scale: torch.Tensor | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        data, format = self.data, self.format
        require_choice("format", format, FORMATS)
        require_matrices("data", data)
        rules = FORMATS[format]
        if data.dtype not in rules.dtypes:
            raise ValueError(
                f"data has dtype {data.dtype}; format {format!r} needs {any_dtype(rules.dtypes)}"
            )
        block, shape = as_block(self.block, format, rules.blocks), self.shape
        scales = rules.blocks[block]
        if scales.whole_groups and shape[-1] % block[1]:
            raise ValueError(
                f"data has shape {list(data.shape)}, so {shape[-1]} values to a row; "
                f"that must be a multiple of the group in block {block}"
            )
        object.__setattr__(self, "block", block)
        object.__setattr__(self, "scale", as_scale(self.scale, "data", data, shape, block, scales.dtypes))
        for name, owner in (("zero", "int4"), ("global_scale", "NVFP4")):
            if getattr(self, name) is not None and scales.extra != name:
                raise ValueError(
                    f"{name} is set, and the format is {format!r} in blocks of {block}; only {owner} has it"
                )
        if self.zero is not None:
            object.__setattr__(
                self, "zero", as_scale(self.zero, "data", data, shape, block, (torch.int8,), "zero")
            )
        if (second := self.global_scale) is not None:
            require_tensor("global_scale", second)
            cover = PER_TENSOR if second.numel() in (1, math.prod(shape[:-2])) else PER_ROW
            if second.numel() == 1:
                second = second.reshape(())
            object.__setattr__(
                self, "global_scale", as_scale(second, "data", data, shape, cover, called="global_scale")
            )

    @property
    def shape(self) -> torch.Size:
        """The shape of the values. 4-bit formats have two in each element of `data`."""
        shape, packing = self.data.shape, FORMATS[self.format].values_per_element
        return shape if packing == 1 else torch.Size((*shape[:-1], packing * shape[-1]))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The values, multiplied in float32 (in float64 for that dtype) and then rounded to `dtype`."""
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise ValueError(f"dtype is {dtype!r}; it must be a floating-point torch.dtype")
        require_storages(self)
        values = (
            FORMATS[self.format]
            .decode(self.data)
            .to(torch.float64 if dtype == torch.float64 else torch.float32)
        )
        if self.zero is not None:
            values = values - self._for_each_value(self.zero)
        values = values * self._for_each_value(self.scale.float())
        return (values if self.global_scale is None else values * self.global_scale).to(dtype)

    def _for_each_value(self, blocks: torch.Tensor) -> torch.Tensor:
        for axis, side in zip((-2, -1), self.block, strict=True):
            if side > 1:
                blocks = blocks.repeat_interleave(side, dim=axis).narrow(axis, 0, self.shape[axis])
        return blocks

    def to(self, device: Device) -> QTensor:
        """The same tensor on `device`."""
        if not isinstance(device, Device):
            raise TypeError(f"device is {device!r}; it must be a device (dequantize changes the dtype)")
        require_storages(self)
        moved: dict[str, Any] = {name: _moved(tensor, device) for name, tensor in tensors_of(self).items()}
        return replace(self, **moved)


def tensors_of(tensor: QTensor) -> dict[str, Any]:
    """By the name of their fields."""
    optional = {"zero": tensor.zero, "global_scale": tensor.global_scale}
    return {"data": tensor.data, "scale": tensor.scale} | {
        name: value for name, value in optional.items() if value is not None
    }


def require_storages(tensor: QTensor) -> None:
    for name, part in tensors_of(tensor).items():
        require_storage(name, part)


def extra_of(weight: QTensor) -> torch.Tensor | None:
    """As the ops take them: no format has both."""
    return weight.global_scale if weight.zero is None else weight.zero


def require_takes_fp8(name: str, weight: QTensor, remedy: str) -> None:
    if kind := weight_only_kind(weight.format, weight.block, weight.zero is not None):
        raise ValueError(f"{name} is {kind}, which needs 16-bit activations; {remedy}")


def _moved(tensor: torch.Tensor, device: Device) -> torch.Tensor:
    stored = as_bytes(tensor)
    moved = stored.to(device)
    if moved is stored:
        return tensor
    return moved if stored is tensor else moved.view(tensor.dtype)


def wrap_result(
    data: torch.Tensor, scale: torch.Tensor, block: Block, format: str = "e4m3", **extras: torch.Tensor
) -> QTensor:
    """A QTensor without its checks, which would add half to the host time of the op that made it."""
    if torch.compiler.is_dynamo_compiling():
        return QTensor(data, scale, block, format, **extras)
    result = object.__new__(QTensor)
    result.__dict__.update(data=data, scale=scale, block=block, format=format, **extras)
    return result


def _flatten(tensor: QTensor) -> tuple[list[Any], list[Any]]:
    tensors = tensors_of(tensor)
    return list(tensors.values()), [*tensor.block, tensor.format, *list(tensors)[2:]]


def _flatten_with_keys(tensor: QTensor) -> tuple[list[tuple[Any, Any]], list[Any]]:
    keyed = [(_pytree.GetAttrKey(name), leaf) for name, leaf in tensors_of(tensor).items()]
    return keyed, _flatten(tensor)[1]


def _unflatten(leaves: Any, context: list[Any]) -> QTensor:
    data, scale, *others = leaves  # a tree's leaves may be mapped to anything, so they are not checked
    return wrap_result(
        data, scale, (context[0], context[1]), context[2], **dict(zip(context[3:], others, strict=True))
    )


_pytree.register_pytree_node(
    QTensor,
    _flatten,
    _unflatten,
    serialized_type_name="narrowgauge.QTensor",
    flatten_with_keys_fn=_flatten_with_keys,
)


def require_quantized_out(out: object, shape: Sequence[int], block: Block) -> QTensor:
    if not isinstance(out, QTensor):
        raise wrong_type("out", out, "a QTensor or None")
    if out.format != "e4m3" or out.block != block or out.data.shape != shape:
        raise ValueError(
            f"out has format {out.format!r}, shape {list(out.shape)} and block {out.block}; "
            f"it must have 'e4m3', {list(shape)} and {block}"
        )
    if out.scale.dtype is not torch.float32:
        raise ValueError(f"out.scale has dtype {out.scale.dtype}; it must be torch.float32")
    return out
