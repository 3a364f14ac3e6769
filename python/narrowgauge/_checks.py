"""Checks of what cannot reach the C ABI: Python types, names, and the zeros that mean "unset" there."""

from collections.abc import Mapping, Sequence

import torch

# Smaller limits would round to float32's zero, which the C ABI reads as no limit.
_SMALLEST_LIMIT = 2.0**-126


def wrong_type(name: str, value: object, wanted: str) -> TypeError:
    return TypeError(f"{name} has type {type(value).__name__}; it must be {wanted}")


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise wrong_type(name, value, "a torch.Tensor")


def require_optional_tensor(name: str, value: object) -> None:
    if value is not None and not isinstance(value, torch.Tensor):
        raise wrong_type(name, value, "a torch.Tensor or None")


def require_storage(name: str, tensor: torch.Tensor) -> None:
    """For a tensor that torch is about to copy, which would crash. The binding checks those that it is given."""
    if torch.compiler.is_compiling() or tensor.layout != torch.strided or tensor.numel() == 0:
        return
    try:
        held = tensor.untyped_storage().nbytes()
    except NotImplementedError:  # torch.func's wrappers have none
        return
    last = tensor.storage_offset() + sum(
        (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    needed = (last + 1) * tensor.element_size()
    if held < needed:
        raise ValueError(
            f"{name} has a storage of {held} bytes, which was freed or shrunk; it must have {needed}"
        )


def require_floats(name: str, tensor: torch.Tensor) -> None:
    require_tensor(name, tensor)
    if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"{name} has dtype {tensor.dtype}; it must be float32, bfloat16 or float16")


def require_out(out: object, dtype: torch.dtype, shape: Sequence[int], name: str = "out") -> torch.Tensor:
    if not isinstance(out, torch.Tensor):
        raise wrong_type(name, out, "a torch.Tensor or None")
    if out.dtype != dtype or out.shape != shape:
        raise ValueError(
            f"{name} has dtype {out.dtype} and shape {list(out.shape)}; it must have {dtype} and {list(shape)}"
        )
    return out


def require_number(name: str, value: object) -> None:
    if not isinstance(value, (float, int)):
        raise wrong_type(name, value, "a number")


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; it must be True or False")


def require_int(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; it must be an int")
    if not least <= value < 2**31:
        raise ValueError(f"{name} is {value}; it must be at least {least} and below 2^31")


def require_limit(name: str, value: float | None) -> None:
    if value is not None:
        require_number(name, value)
        if not value >= _SMALLEST_LIMIT:
            raise ValueError(f"{name} is {value}; it must be positive, or None")


def require_choice(name: str, value: object, choices: Mapping[str, object]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, choices))}")


def require_device(name: str, tensor: torch.Tensor, leader_name: str, leader: torch.Tensor) -> None:
    if tensor.device != leader.device:
        raise ValueError(
            f"{name} is on device {tensor.device}; it must be on {leader.device}, like {leader_name}"
        )


def require_bias(
    name: str,
    bias: torch.Tensor | None,
    axes: str,
    shape: Sequence[int],
    leader_name: str,
    leader: torch.Tensor,
) -> None:
    require_optional_tensor(name, bias)
    if bias is None:
        return
    require_floats(name, bias)
    if bias.shape != shape:
        raise ValueError(f"{name} has shape {list(bias.shape)}; it must be {axes} = {list(shape)}")
    require_device(name, bias, leader_name, leader)


def require_static_scale(
    name: str, scale: torch.Tensor | None, leader_name: str, leader: torch.Tensor, experts: int | None = None
) -> None:
    """With `experts`, there may also be one value for each."""
    require_optional_tensor(name, scale)
    if scale is None:
        return
    if scale.dtype != torch.float32 or (scale.numel() != 1 and scale.shape != (experts,)):
        each = "" if experts is None else f", or one for each expert, as [{experts}]"
        raise ValueError(
            f"{name} has dtype {scale.dtype} and shape {list(scale.shape)}; it must be one float32 value{each}"
        )
    require_device(name, scale, leader_name, leader)
