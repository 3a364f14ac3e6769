"""The gated activation between an MLP's two products."""

from typing import overload

from torch import Tensor

from narrowgauge._checks import require_choice, require_flag, require_limit, require_tensor
from narrowgauge._library import ops
from narrowgauge._qtensor import Block, QTensor, as_block, require_matrices
from narrowgauge._stacks import stack, unstack

ACTIVATIONS = {"silu": 0, "gelu": 1, "gelu_tanh": 2}  # ng_activation

_act_and_mul = ops.act_and_mul.default
_act_and_quantize = ops.act_and_quantize.default


@overload
def act_and_mul(
    gate_up: Tensor,
    *,
    activation: str = ...,
    limit: float | None = ...,
    block: None = ...,
    counts: Tensor | None = ...,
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
) -> QTensor: ...


def act_and_mul(
    gate_up: Tensor,
    *,
    activation: str = "silu",
    limit: float | None = None,
    block: Block | None = None,
    counts: Tensor | None = None,
    pow2: bool = False,
) -> Tensor | QTensor:
    """act(gate) * up, computed in float32: [..., 2I] to [..., I].

    Args:
        gate_up: float32, bfloat16 or float16, the gate first. The result has its dtype.
        activation: "silu", "gelu" or "gelu_tanh".
        limit: with a limit l, the result is act(min(gate, l)) * clamp(up, -l, l).
        block: quantise the float32 values in these blocks, and return a QTensor.
        counts, pow2: as in `quantize`.
    """
    require_tensor("gate_up", gate_up)
    if gate_up.dim() == 0 or gate_up.shape[-1] % 2:
        raise ValueError(f"gate_up has shape {list(gate_up.shape)}; it must be [..., 2I]")
    require_choice("activation", activation, ACTIVATIONS)
    require_limit("limit", limit)
    require_flag("pow2", pow2)
    settings = (ACTIVATIONS[activation], 0 if limit is None else limit)

    if block is None:
        if pow2:
            raise ValueError("pow2 is True without a block; it applies only to a quantised result")
        matrices, counts = stack(gate_up, counts)
        return unstack(_act_and_mul(matrices, *settings, counts), gate_up)
    require_matrices("gate_up", gate_up)
    block = as_block(block)
    matrices, counts = stack(gate_up, counts)
    data, scale = _act_and_quantize(matrices, *block, *settings, counts, pow2)
    return QTensor(unstack(data, gate_up), unstack(scale, gate_up), block)
