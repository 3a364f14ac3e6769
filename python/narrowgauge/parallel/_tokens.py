"""Rounding tokens ahead of the call that uses them: to FP8 as that call would, or to bf16."""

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


def require_shared_tokens(experts: Experts, reason: str) -> None:
    """Refuses experts that would each round a token in their own way. `reason` is why that must not be."""
    static = experts.input_scales[0]
    if static is None:
        return
    if has_own_token_scales(experts):
        raise ValueError(
            f"input_scales[0] has shape {list(static.shape)}; {reason}, so it must be one value or None"
        )
    if experts.weight_on_input:
        raise ValueError(
            f"weight_on_input is True and input_scales[0] is set; {reason}, so the scale must be None"
        )


def as_bfloat16(x: Tensor) -> Tensor:
    """A contiguous copy for weight-only experts, whose partial results then cannot overflow as fp16 ones could."""
    return x.new_empty(x.shape, dtype=torch.bfloat16).copy_(x.detach())


def quantize_tokens(x: Tensor, experts: Experts) -> QTensor:
    static = experts.input_scales[0]
    if static is None:
        return quantize(x, block_beside(experts.gate_up))
    return quantize(x, PER_TENSOR, scale=static.view(()))
