"""Rounding tokens ahead of the call that uses them: to FP8 as that call would, or to bf16."""

import warnings

import torch
from torch import Tensor

from narrowgauge._experts import Experts
from narrowgauge._qtensor import PER_BLOCK, PER_GROUP, PER_ROW, PER_TENSOR, Block, QTensor
from narrowgauge._quantize import quantize


def block_beside(weight: QTensor) -> Block:
    """How the library scales activations that meet this weight, where there is no static scale."""
    return PER_GROUP if weight.block == PER_BLOCK else PER_ROW


def has_own_token_scales(experts: Experts) -> bool:
    static = experts.input_scales[0]
    return static is not None and static.numel() > 1


def shared_token_scale(experts: Experts) -> Tensor | None:
    """The static scale of a token that is rounded once for all its experts. None of their own would suit the others."""
    return None if has_own_token_scales(experts) else experts.input_scales[0]


def require_shared_tokens(experts: Experts, reason: str) -> None:
    """Refuses experts that would each round a token in their own way. `reason` is why that must not be."""
    if experts.weight_on_input and shared_token_scale(experts) is not None:
        raise ValueError(
            f"weight_on_input is True and input_scales[0] is set; {reason}, so the scale must be None"
        )
    if has_own_token_scales(experts) and not torch.compiler.is_compiling():
        warnings.warn(
            f"each expert has its own input_scales[0], but {reason}; it gets dynamic scales instead",
            stacklevel=3,
        )


def as_bfloat16(x: Tensor) -> Tensor:
    """A contiguous copy for weight-only experts, whose partial results then cannot overflow as fp16 ones could."""
    return x.new_empty(x.shape, dtype=torch.bfloat16).copy_(x.detach())


def quantize_tokens(x: Tensor, experts: Experts) -> QTensor:
    static = shared_token_scale(experts)
    if static is None:
        return quantize(x, block_beside(experts.gate_up))
    return quantize(x, PER_TENSOR, scale=static.view(()))
