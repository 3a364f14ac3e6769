"""The gated activation between an MLP's two GEMMs."""

from typing import Final, overload

from torch import Tensor

from narrowgauge._calls import Arguments
from narrowgauge._checks import (
    require_choice,
    require_flag,
    require_limit,
    require_number,
    require_out,
    require_tensor,
)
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

# Those that their name alone defines, so that an engine's word for one can be passed on.
ACTIVATIONS: Final = {"silu": 0, "gelu": 1, "gelu_tanh": 2}
WITH_PARAMETERS: Final = {"swiglu_oai": 4, "situ": 5}
ACTIVATION_CODES: Final = ACTIVATIONS | {"relu2": 3} | WITH_PARAMETERS  # ng_activation
# Added to those: see bindings/torch/activation.hpp.
LIMIT_AFTER, INTERLEAVED, UNGATED, WEIGHT_ON_INPUT, WEIGHT_ONLY = 256, 512, 1024, 2048, 4096

_LEAST_NORMAL, _LARGEST = 2.0**-126, (2 - 2.0**-23) * 2.0**127  # of float32

_OP_NAMES = ("act_and_mul{}", "act_and_mul{}_out", "act_and_quantize{}", "act_and_quantize{}_out")
_OPS, _OPS_WITH_PARAMETERS = (
    tuple(getattr(ops, name.format(extras)).default for name in _OP_NAMES) for extras in ("", "_extras")
)


@overload
def act_and_mul(
    gate_up: Tensor,
    *,
    activation: str = ...,
    limit: float | None = ...,
    limit_after: bool = ...,
    alpha: float | None = ...,
    beta: float | None = ...,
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
    limit_after: bool = ...,
    alpha: float | None = ...,
    beta: float | None = ...,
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
    limit_after: bool = False,
    alpha: float | None = None,
    beta: float | None = None,
    block: Block | None = None,
    counts: Tensor | None = None,
    pow2: bool = False,
    out: Tensor | QTensor | None = None,
) -> Tensor | QTensor:
    """act(gate) * up, computed in float32: [..., 2I] to [..., I].

    Args:
        gate_up: float32, bfloat16 or float16, the gate first. The result has its dtype.
        activation: "silu", "gelu", "gelu_tanh" or "relu2". Or, for a gate g and its up value u, "swiglu_oai":
            g sigmoid(alpha g) * (u + beta); or "situ": alpha tanh(g / alpha) sigmoid(g) * beta tanh(u / beta).
        limit: with a limit l, g is min(gate, l) and u is clamp(up, -l, l).
        limit_after: the gate's factor is min(act(gate), l) instead.
        alpha, beta: by default 1.702 and 1 for "swiglu_oai", and 4 and 25 for "situ".
        block: quantise the float32 values in these blocks, and return a QTensor.
        counts, pow2: as in `quantize`.
        out: where to write the result, with any strides.
    """
    require_tensor("gate_up", gate_up)
    if gate_up.dim() == 0 or gate_up.shape[-1] % 2:
        raise ValueError(f"gate_up has shape {list(gate_up.shape)}; it must be [..., 2I]")
    require_choice("activation", activation, ACTIVATION_CODES)
    if limit is not None or pow2 is not False:
        require_limit("limit", limit)
        require_flag("pow2", pow2)
    counts = None if counts is None else stack_counts(counts, gate_up)
    settings: Arguments = (ACTIVATION_CODES[activation], 0 if limit is None else limit, counts)
    allocating, writing, quantizing, quantizing_into = _OPS
    if limit_after is not False or alpha is not None or beta is not None:
        require_parameters(activation, limit, limit_after, alpha, beta)
        settings = (settings[0] + LIMIT_AFTER * limit_after, *settings[1:], alpha, beta)
        allocating, writing, quantizing, quantizing_into = _OPS_WITH_PARAMETERS

    stacked = stack(gate_up, "gate_up")
    if block is None:
        if pow2:
            raise ValueError("pow2 is True without a block; it applies only to a quantised result")
        if out is None:
            return unstack(allocating(stacked, *settings), gate_up)
        out = require_out(out, gate_up.dtype, halved(gate_up))
        write_stacked(writing, (out,), stacked, *settings)
        return out

    require_matrices("gate_up", gate_up)
    block = as_block(block)
    if out is None:
        data, scale = quantizing(stacked, *block, pow2, *settings)
        return wrap_result(unstack(data, gate_up), unstack(scale, gate_up), block)
    out = require_quantized_out(out, halved(gate_up), block)
    write_stacked(quantizing_into, (out.data, out.scale), stacked, *block, pow2, *settings)
    return out


def require_parameters(
    activation: str, limit: float | None, limit_after: bool, alpha: float | None, beta: float | None
) -> None:
    require_flag("limit_after", limit_after)
    if limit_after and limit is None:
        raise ValueError("limit_after is True and limit is None; it needs a limit")
    for name, value in (("alpha", alpha), ("beta", beta)):
        if value is None:
            continue
        require_number(name, value)
        if activation not in WITH_PARAMETERS:
            raise ValueError(
                f"{name} is {value} and activation is {activation!r}; only 'swiglu_oai' and 'situ' have parameters"
            )
        least, rule = (
            (_LEAST_NORMAL, "positive and finite") if activation == "situ" else (-_LARGEST, "finite")
        )
        if not least <= value <= _LARGEST:
            raise ValueError(f"{name} is {value}; for {activation!r} it must be {rule} in float32")


def halved(x: Tensor) -> tuple[int, ...]:
    """The shape of `x` with half of its last axis."""
    return (*x.shape[:-1], x.shape[-1] // 2)
