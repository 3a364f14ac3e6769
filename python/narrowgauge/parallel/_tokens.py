"""Quantising tokens ahead of the call that uses them, as that call would."""

from torch import Tensor

from narrowgauge._experts import Experts
from narrowgauge._qtensor import PER_BLOCK, PER_GROUP, PER_ROW, PER_TENSOR, Block, QTensor
from narrowgauge._quantize import quantize


def block_beside(weight: QTensor) -> Block:
    """How the library scales activations that meet this weight, where there is no static scale."""
    return PER_GROUP if weight.block == PER_BLOCK else PER_ROW


def quantize_tokens(x: Tensor, experts: Experts) -> QTensor:
    static = experts.input_scales[0]
    if static is None:
        return quantize(x, block_beside(experts.gate_up))
    return quantize(x, PER_TENSOR, scale=static.view(()))
