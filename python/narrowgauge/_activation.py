"""The gated activation between an MLP's two GEMMs."""

from typing import overload

from torch import Tensor

from narrowgauge._checks import require_choice, require_flag, require_limit, require_out, require_tensor
from narrowgauge._library import ops
from narrowgauge._qtensor import (
    Block,
    QTensor,
    as_block,
    require_matrices,
    require_quantized_out,
    wrap_result,
)
from narrowgauge._stacks import stack, stack_counts, unstack, write_stacked

ACTIVATIONS = {"silu": 0, "gelu": 1, "gelu_tanh": 2}  # ng_activation

_act_and_mul = ops.act_and_mul.default
_act_and_mul_out = ops.act_and_mul_out.default
_act_and_quantize = ops.act_and_quantize.default
_act_and_quantize_out = ops.act_and_quantize_out.default


@overload
def act_and_mul(
    gate_up: Tensor,
    *,
    activation: str = ...,
    limit: float | None = ...,
    block: None = ...,
    counts: Tensor | None = ...,
    out: Tensor | None = ...,
) -> Tensor: ...


@overload
def act_and_mul(
    gate_up: Tensor,
    *,
    activation: str = ...,
    limit: float | None = ...,
    block: Block,
    counts: Tensor | None = ...,
    pow2: bool = ...,
    out: QTensor | None = ...,
) -> QTensor: ...


def act_and_mul(
    gate_up: Tensor,
    *,
    activation: str = "silu",
    limit: float | None = None,
    block: Block | None = None,
    counts: Tensor | None = None,
    pow2: bool = False,
    out: Tensor | QTensor | None = None,
) -> Tensor | QTensor:
    """act(gate) * up, computed in float32: [..., 2I] to [..., I].

    Args:
        gate_up: float32, bfloat16 or float16, the gate first. The result has its dtype.
        activation: "silu", "gelu" or "gelu_tanh".
        limit: with a limit l, the result is act(min(gate, l)) * clamp(up, -l, l).
        block: quantise the float32 values in these blocks, and return a QTensor.
        counts, pow2: as in `quantize`.
        out: where to write the result, with any strides.
    """
    require_tensor("gate_up", gate_up)
    if gate_up.dim() == 0 or gate_up.shape[-1] % 2:
        raise ValueError(f"gate_up has shape {list(gate_up.shape)}; it must be [..., 2I]")
    require_choice("activation", activation, ACTIVATIONS)
    require_limit("limit", limit)
    require_flag("pow2", pow2)
    settings = (ACTIVATIONS[activation], 0 if limit is None else limit, stack_counts(counts, gate_up))

    if block is None:
        if pow2:
            raise ValueError("pow2 is True without a block; it applies only to a quantised result")
        if out is None:
            return unstack(_act_and_mul(stack(gate_up), *settings), gate_up)
        out = require_out(out, gate_up.dtype, halved(gate_up))
        write_stacked(_act_and_mul_out, (out,), stack(gate_up), *settings)
        return out

    require_matrices("gate_up", gate_up)
    block = as_block(block)
    if out is None:
        data, scale = _act_and_quantize(stack(gate_up), *block, *settings, pow2)
        return wrap_result(unstack(data, gate_up), unstack(scale, gate_up), block)
    out = require_quantized_out(out, halved(gate_up), block)
    write_stacked(_act_and_quantize_out, (out.data, out.scale), stack(gate_up), *block, *settings, pow2)
    return out


def halved(x: Tensor) -> tuple[int, ...]:
    """The shape of `x` with half of its last axis."""
    return (*x.shape[:-1], x.shape[-1] // 2)
