"""Dense layers."""

from __future__ import annotations

import torch

from narrowgauge import nn
from narrowgauge._bounds import WIDTH_MULTIPLE
from narrowgauge._checks import require_choice
from narrowgauge._library import Device
from narrowgauge.checkpoint._config import Settings
from narrowgauge.checkpoint._files import Tensors
from narrowgauge.checkpoint._heads import require_whole_heads, rows_of
from narrowgauge.checkpoint._matrix import (
    Matrix,
    depth_multiple,
    require_alike,
    with_one_scale_dtype,
)
from narrowgauge.checkpoint._parallel import Share, span_of
from narrowgauge.checkpoint._reshape import cut_columns, cut_rows, join_rows
from narrowgauge.checkpoint._values import read_input_scale, read_weight


def read_linear(
    tensors: Tensors, config: Settings, parts: list[Matrix], device: Device, share: Share, split: str
) -> nn.Linear:
    require_choice("split", split, dict.fromkeys(("outputs", "inputs")))
    require_alike(tensors, parts)
    weights, biases = [], []
    for part in with_one_scale_dtype(parts):
        runs, columns = _spans(tensors, config, part, parts[0], share, split)
        weight = read_weight(tensors, part)
        if len(columns) < part.shape[1]:
            weight = cut_columns(weight, columns)
        weights += [cut_rows(weight, rows) if len(rows) < part.shape[0] else weight for rows in runs]
        # Ranks that split the inputs add their outputs up, so only the first has the bias.
        if columns.start == 0 and any(other.bias for other in parts):
            whole = tensors.read(part.bias) if part.bias else torch.zeros(part.shape[0])
            biases += [whole[rows.start : rows.stop] for rows in runs]

    bias = torch.cat(biases).to(device, torch.float32) if biases else None
    input_scale = read_input_scale(tensors, parts)
    return nn.Linear(
        join_rows(weights).to(device),
        bias,
        None if input_scale is None else input_scale.to(device),
        quantize_inputs=parts[0].scheme.takes_fp8,
    )


def _spans(
    tensors: Tensors, config: Settings, part: Matrix, first: Matrix, share: Share, split: str
) -> tuple[list[range], range]:
    (outputs, inputs), module = part.shape, part.weight.rpartition(".")[0]
    if inputs != first.shape[1]:
        raise tensors.error(part.weight, f"takes {inputs} inputs, but {first.weight} takes {first.shape[1]}")
    if split == "outputs":
        return rows_of(config, module, outputs, share), range(inputs)
    columns = span_of("tensor_parallel", share, inputs, f"inputs of {part.weight}")
    require_whole_heads(config, module, inputs, share)
    multiple = depth_multiple(part.scheme, max(part.block[1], WIDTH_MULTIPLE))
    if len(columns) < inputs and len(columns) % multiple:
        raise ValueError(
            f"tensor_parallel is {share}, which leaves each rank {len(columns)} inputs of {part.weight}; "
            f"that must be a multiple of {multiple}"
        )
    return [range(outputs)], columns
