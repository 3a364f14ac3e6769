"""Reading a rank's share of an MoE layer into an `Experts`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from narrowgauge._bounds import MAX_EXPERTS
from narrowgauge._experts import Experts
from narrowgauge._formats import as_bytes
from narrowgauge._library import Device
from narrowgauge._qtensor import PER_BLOCK, QTensor, tensors_of
from narrowgauge.checkpoint._experts import StoredExperts
from narrowgauge.checkpoint._files import Tensors
from narrowgauge.checkpoint._gate import Gate
from narrowgauge.checkpoint._matrix import Matrix
from narrowgauge.checkpoint._parallel import Share, span_of
from narrowgauge.checkpoint._reshape import join_rows, pad_to_block, take, with_row_scales
from narrowgauge.checkpoint._stacks import read_stack
from narrowgauge.checkpoint._values import read_input_scale, read_scale, read_weight


class _Projection(NamedTuple):
    """A stack of matrices, with a bias for each if any matrix of the layer has one."""

    weight: QTensor
    bias: Tensor | None


def read_experts(
    tensors: Tensors,
    stored: StoredExperts,
    gate: Gate,
    device: Device,
    tensor_parallel: Share,
    expert_parallel: Share,
) -> Experts:
    local = span_of("expert_parallel", expert_parallel, stored.count, "experts")
    if len(local) > MAX_EXPERTS:
        raise tensors.error(
            stored.down[0].weight,
            f"is of a layer of {stored.count} experts, {len(local)} on this rank; a rank runs at most {MAX_EXPERTS}",
        )
    span_of("tensor_parallel", tensor_parallel, stored.down[0].shape[-1], "hidden units of an expert")
    if len(stored.gate_up) > 1:  # gate and up are stored apart
        gate = replace(gate, interleaved=False)
    each = (_read_stacks if stored.is_stacked else _read_each)(tensors, stored, local)
    # Filling the result an expert at a time keeps the peak of memory at its own size.
    layer = None
    for slot, projections in enumerate(each):
        one = _joined(projections, gate, stored.down[0].scheme.takes_fp8)
        if tensor_parallel[1] > 1:
            one = one.shard(*tensor_parallel)
        layer = layer or _empty_like(one, len(local), device)
        for stack, part in zip(_tensors_of(layer), _tensors_of(one), strict=True):
            as_bytes(stack)[slot].copy_(as_bytes(part)[0])
    assert layer is not None
    tokens, hidden = (
        _input_scales(tensors, matrices, stored.count, local, device)
        for matrices in (stored.gate_up, stored.down)
    )
    if len(local) == 1 and (largest := read_input_scale(tensors, stored.gate_up)) is not None:
        # A lone scale passes for the whole layer's, and so rounds the tokens that go to other ranks too.
        tokens = largest.to(device).view(1)
    return replace(layer, input_scales=(tokens, hidden))


def _empty_like(one: Experts, count: int, device: Device) -> Experts:
    def empty(part: Tensor) -> Any:
        return part.new_empty((count, *part.shape[1:]), device=device)

    gate_up, down = (
        replace(w, **{name: empty(part) for name, part in tensors_of(w).items()})
        for w in (one.gate_up, one.down)
    )
    first, second = (None if bias is None else empty(bias) for bias in one.biases)
    return replace(one, gate_up=gate_up, down=down, biases=(first, second))


def _tensors_of(experts: Experts) -> list[Tensor]:
    weights = [part for w in (experts.gate_up, experts.down) for part in tensors_of(w).values()]
    return weights + [bias for bias in experts.biases if bias is not None]


def _read_each(tensors: Tensors, stored: StoredExperts, local: range) -> Iterator[list[_Projection]]:
    has_bias = any(matrix.bias for matrix in stored.gate_up + stored.down)
    # The experts must come out alike, though some have one scale and some have one for each row.
    is_mixed = any(len({matrix.block for matrix in side}) > 1 for side in (stored.gate_up, stored.down))
    each = len(stored.gate_up) // stored.count
    for expert in local:
        projections = []
        for matrix in (*stored.gate_up[each * expert : each * (expert + 1)], stored.down[expert]):
            weight = take(read_weight(tensors, matrix), None)
            bias = _read_bias(tensors, matrix)[None] if has_bias else None
            projections.append(_Projection(with_row_scales(weight) if is_mixed else weight, bias))
        yield projections


def _read_stacks(tensors: Tensors, stored: StoredExperts, local: range) -> Iterator[list[_Projection]]:
    matrices = stored.gate_up + stored.down
    has_bias = any(matrix.bias for matrix in matrices)
    stacks = [(read_stack(tensors, m), _read_bias(tensors, m) if has_bias else None) for m in matrices]
    for one in (slice(expert, expert + 1) for expert in local):
        yield [_Projection(take(weight, one), None if bias is None else bias[one]) for weight, bias in stacks]


def _read_bias(tensors: Tensors, matrix: Matrix) -> Tensor:
    return tensors.read(matrix.bias).float() if matrix.bias else torch.zeros(matrix.shape[:-1])


def _joined(projections: list[_Projection], gate: Gate, quantize_inputs: bool) -> Experts:
    """One expert, from its down and whatever comes before that."""
    weights = [weight for weight, _ in projections]
    if weights[-1].block == PER_BLOCK and len(weights) == 3:
        # Up's blocks must start where a block of the joined matrix does. Down's zeros make nothing of the new units.
        weights = [pad_to_block(weight, axis) for weight, axis in zip(weights, (-2, -2, -1), strict=True)]
    biases = [
        functional.pad(bias, (0, weight.shape[-2] - bias.shape[-1]))
        for weight, (_, bias) in zip(weights, projections, strict=True)
        if bias is not None
    ]
    pair = (torch.cat(biases[:-1], dim=-1), biases[-1]) if biases else (None, None)
    return Experts(
        join_rows(weights[:-1]), weights[-1], biases=pair, quantize_inputs=quantize_inputs, **vars(gate)
    )


def _input_scales(
    tensors: Tensors, matrices: list[Matrix], count: int, local: range, device: Device
) -> Tensor | None:
    """Each expert's own, or the one that they all have. Gate and up share an input, so they take their larger."""
    names = [matrix.input_scale for matrix in matrices if matrix.input_scale]
    if not names:
        return None
    found = [read_scale(tensors, name).flatten().abs() for name in names]
    if len(matrices[0].shape) == 3:
        scales = torch.stack([scale.expand(count) for scale in found]).amax(dim=0)
    else:
        scales = torch.cat(found).view(count, -1).amax(dim=1)
    # An expert that calibration never reached may have a scale of 0.
    if (scales == 0).any() and (largest := read_input_scale(tensors, matrices)) is not None:
        scales = torch.where(scales > 0, scales, largest)
    kept = scales[:1] if (scales == scales[0]).all() else scales[local.start : local.stop]
    return kept.to(device, copy=True)
