"""Dense layers."""

from __future__ import annotations

import torch

from narrowgauge import nn
from narrowgauge._bounds import WIDTH_MULTIPLE
from narrowgauge._checks import require_choice
from narrowgauge._library import Device
from narrowgauge.checkpoint._files import Tensors
from narrowgauge.checkpoint._matrix import Matrix, read_input_scale, read_weight, require_alike
from narrowgauge.checkpoint._parallel import Share, span_of
from narrowgauge.checkpoint._reshape import cut_columns, cut_rows, join_rows


def read_linear(tensors: Tensors, parts: list[Matrix], device: Device, share: Share, split: str) -> nn.Linear:
    require_choice("split", split, dict.fromkeys(("outputs", "inputs")))
    require_alike(tensors, parts)
    weights, biases = [], []
    for part in parts:
        rows, columns = _spans(tensors, part, parts[0], share, split)
        weight = read_weight(tensors, part)
        if len(rows) < part.shape[0]:
            weight = cut_rows(weight, rows)
        if len(columns) < part.shape[1]:
            weight = cut_columns(weight, columns)
        weights.append(weight)
        # Ranks that split the inputs add their outputs up, so only the first has the bias.
        if columns.start == 0 and any(other.bias for other in parts):
            biases.append(
                tensors.read(part.bias)[rows.start : rows.stop] if part.bias else torch.zeros(len(rows))
            )

    bias = torch.cat(biases).to(device, torch.float32) if biases else None
    input_scale = read_input_scale(tensors, parts)
    return nn.Linear(
        join_rows(weights).to(device), bias, None if input_scale is None else input_scale.to(device)
    )


def _spans(tensors: Tensors, part: Matrix, first: Matrix, share: Share, split: str) -> tuple[range, range]:
    outputs, inputs = part.shape
    if inputs != first.shape[1]:
        raise tensors.error(part.weight, f"takes {inputs} inputs, but {first.weight} takes {first.shape[1]}")
    if split == "outputs":
        return span_of("tensor_parallel", share, outputs, f"outputs of {part.weight}"), range(inputs)
    columns = span_of("tensor_parallel", share, inputs, f"inputs of {part.weight}")
    multiple = max(part.block[1], WIDTH_MULTIPLE)
    if len(columns) < inputs and len(columns) % multiple:
        raise ValueError(
            f"tensor_parallel is {share}, which leaves each rank {len(columns)} inputs of {part.weight}; "
            f"that must be a multiple of {multiple}"
        )
    return range(outputs), columns
