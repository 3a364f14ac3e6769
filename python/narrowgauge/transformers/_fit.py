"""Whether a checkpoint's tensors make up the model that its config describes, judged without reading weights."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from narrowgauge._bounds import MAX_EXPERTS
from narrowgauge.checkpoint import Checkpoint, CheckpointError, Layer
from narrowgauge.checkpoint._config import CONFIG
from narrowgauge.checkpoint._gate import Gate, read_gate
from narrowgauge.checkpoint._matrix import Matrix
from narrowgauge.checkpoint._routing import OtherRouterError, read_routing
from narrowgauge.transformers._experts import (
    UnsupportedExpertsError,
    biases_of,
    find_gate,
    is_llama4_experts,
    stacks_of,
)
from narrowgauge.transformers._frame import rehearse_frame
from narrowgauge.transformers._settings import declared_drafts, place_after_last

# What joins a draft layer to the model's last hidden state. No ordinary decoder layer has it.
_DRAFT_PART = re.compile(r"\.\d+\.(eh_proj|enorm|hnorm|shared_head)\b")


@dataclass(frozen=True)
class Fit:
    """What a model is made of.

    Attributes:
        layers: the checkpoint's layers that it takes.
        gates: of each layer of quantised experts.
        dequantised: why each quantised linear that narrowgauge will not run is given to the model in floats.
        skeleton: the model on the meta device, less the modules that narrowgauge runs.
    """

    layers: list[Layer]
    gates: dict[str, Gate]
    dequantised: dict[str, str]
    skeleton: PreTrainedModel


def fit(source: Checkpoint, config: PreTrainedConfig, layers: list[Layer]) -> Fit:
    """Raises the CheckpointError that `load` does, for all that the files' headers show."""
    layers = _without_drafts(source, config, layers)
    for layer in layers:
        if layer.kind == "refused":
            raise CheckpointError(layer.description)
    model, report = rehearse_frame(source, config, layers)
    linears = {layer.name for layer in layers if layer.kind == "linear"}
    dequantised = {name: why for name, why in model.hf_quantizer.dequantised.items() if name in linears}
    if dequantised:
        model, report = rehearse_frame(source, config, layers, dequantised)
    _require_every_tensor(source, model, report)

    vacated = model.hf_quantizer.vacated
    placed = {*vacated, *dequantised}
    unplaced = [layer.name for layer in layers if layer.kind != "unquantised" and layer.name not in placed]
    strays = {*report["unexpected_keys"], *(source._tensor_names(name)[0] for name in unplaced)}
    _refuse_strays(source, model, strays)
    gates = {}
    for layer in layers:
        if layer.name in vacated:
            _, original = vacated[layer.name]
            if isinstance(original, torch.nn.Linear) != (layer.kind == "linear"):
                raise _error(source, layer.name, f"cannot take the place of a {type(original).__name__}")
            if layer.kind == "linear":
                _fit_linear(source, layer.name, original)
            else:
                gates[layer.name] = _fit_experts(source, layer.name, original)
    taken = [layer for layer in layers if strays.isdisjoint(source._tensor_names(layer.name))]
    return Fit(taken, gates, dequantised, model)


def _without_drafts(source: Checkpoint, config: PreTrainedConfig, layers: list[Layer]) -> list[Layer]:
    """Layers for speculative decoding are numbered after the model's own, and transformers does not run them."""
    places = {layer.name: place_after_last(layer.name, config) for layer in layers}
    # Configs go on declaring draft layers that were stripped, so the count alone does not tell.
    drafts = {place for name, place in places.items() if _DRAFT_PART.search(name)}
    declared = declared_drafts(source.folder)
    for name, place in places.items():
        if place is None or (place < declared and place in drafts):
            continue
        count = config.get_text_config().num_hidden_layers
        raise source._tensors.error(
            source._tensor_names(name)[0],
            f"would be left out: num_hidden_layers is {count} in {CONFIG}, and layer {count + place} is not "
            + ("a draft layer" if place < declared else "declared by num_nextn_predict_layers"),
        )
    return [layer for layer in layers if places[layer.name] is None]


def _require_every_tensor(source: Checkpoint, model: PreTrainedModel, report: dict[str, Any]) -> None:
    # transformers would carry on, with random weights.
    for name in sorted(report["missing_keys"]):
        raise source._tensors.error(
            name, f"is missing, or is quantised where {type(model).__name__} cannot be"
        )
    # Some releases check no shapes once there is a quantiser.
    shapes = model.hf_quantizer.shapes
    unreported = [(n, t.shape, shapes[n]) for n, t in model.state_dict().items() if t.shape != shapes[n]]
    for name, stored, wanted in sorted([*report["mismatched_keys"], *unreported]):
        raise source._tensors.error(name, f"has shape {list(stored)}; by {CONFIG} it must be {list(wanted)}")


def _refuse_strays(source: Checkpoint, model: PreTrainedModel, names: set[str]) -> None:
    """A whole other part, such as a vision tower, may be left out. A piece of a module or of a stack of layers may not."""
    modules = dict(model.named_modules())
    stacks = tuple(f"{name}." for name, module in modules.items() if isinstance(module, torch.nn.ModuleList))
    for name in sorted(names):
        prefix, renamed = f"{model.base_model_prefix}.", model.hf_quantizer.renamed(name)
        for spelling in (s for n in (name, renamed) for s in (n, prefix + n, n.removeprefix(prefix))):
            if spelling.rpartition(".")[0] in modules or spelling.startswith(stacks):
                raise source._tensors.error(
                    name, f"cannot be applied: by {CONFIG}, {type(model).__name__} has no such tensor"
                )


def _fit_linear(source: Checkpoint, name: str, original: torch.nn.Linear) -> None:
    matrix = source._find_linear(name)
    stored, wanted = list(matrix.shape), list(original.weight.shape)
    if stored != wanted:
        raise _error(source, name, f"holds weights of shape {stored}; by {CONFIG} it must be {wanted}")
    if not _fits_bias(source, matrix, original.bias is not None):
        raise _error(source, name, f"has {'a' if matrix.bias else 'no'} bias; {CONFIG} says otherwise")


def _fit_experts(source: Checkpoint, name: str, original: Any) -> Gate:
    try:
        gate = find_gate(original)
    except UnsupportedExpertsError as cause:
        raise _error(source, name, f"cannot be run: {cause}") from cause
    stored = source._find_experts(name)
    down = stacks_of(original)[-1]
    shape, wanted = [stored.count, *stored.down[0].shape[-2:]], list(down.shape)
    if shape != wanted:
        raise _error(source, name, f"has [E, H, I] = {shape}; by {CONFIG} it must be {wanted}")
    if gate.gated != stored.gated:
        raise _error(
            source,
            name,
            f"has {'a' if stored.gated else 'no'} gate; {type(original).__name__} says otherwise",
        )
    for matrix in stored.gate_up + stored.down:
        if not _fits_bias(source, matrix, bool(biases_of(original))):
            fault = f"has {'a' if matrix.bias else 'no'} bias; {type(original).__name__} says otherwise"
            raise source._tensors.error(matrix.weight, fault)
    if stored.count > MAX_EXPERTS:
        raise _error(source, name, f"has {stored.count} experts; narrowgauge runs at most {MAX_EXPERTS}")
    stated = read_gate(source._text_config, name)
    for setting in ("limit", "alpha"):
        if (value := getattr(stated, setting)) not in (None, getattr(gate, setting)):
            fault = f"has the {setting} {value} by {CONFIG}, which {type(original).__name__} would not apply"
            raise _error(source, name, fault)
    if stated.weight_on_input and not is_llama4_experts(original):
        fault = (
            f"has the router's weight on its input by {CONFIG}, and {type(original).__name__} on its output"
        )
        raise _error(source, name, fault)
    _fit_router(source, name, stored.count)
    return gate


def _fit_router(source: Checkpoint, experts: str, count: int) -> None:
    """Refuses settings that transformers' router would drop, or fail on at its first call."""
    try:
        routing = read_routing(source._text_config, experts.rpartition(".")[0])
    except OtherRouterError:
        return
    if routing.top_k > count:
        raise _error(source, experts, f"has {count} experts; by {CONFIG} a token picks {routing.top_k}")
    if not 1 <= routing.top_groups <= routing.groups or count % routing.groups:
        groups = f"{routing.top_groups} of {routing.groups} equal groups"
        raise _error(source, experts, f"has {count} experts; by {CONFIG} a token picks among {groups}")


def _fits_bias(source: Checkpoint, matrix: Matrix, is_wanted: bool) -> bool:
    if matrix.bias is None or is_wanted:
        return (matrix.bias is not None) == is_wanted
    # AutoGPTQ gave every layer a bias, of zeros if it had none.
    return matrix.scheme.is_qweight and not source._tensors.read(matrix.bias).any()


def _error(source: Checkpoint, layer: str, cause: str) -> CheckpointError:
    return source._tensors.error(layer, cause, beside=source._tensor_names(layer)[0])
