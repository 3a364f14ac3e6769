"""Quantising a checkpoint's files a tensor at a time. The model is built only on the meta device, for its names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel

from narrowgauge._qtensor import PER_BLOCK, Block
from narrowgauge.checkpoint import Checkpoint
from narrowgauge.checkpoint._stacks import STACKS, UNGATED_STACKS, is_transposed, stack_names
from narrowgauge.checkpoint._writer import (
    Named,
    gpt_oss_config,
    quantization_config,
    stored_as,
    stored_as_gpt_oss,
    write_folder,
)
from narrowgauge.transformers._experts import biases_of, is_llama4_experts
from narrowgauge.transformers._fit import fit
from narrowgauge.transformers._load import Progress
from narrowgauge.transformers._quantize import choose_layers, quantize_weight, weight_layout
from narrowgauge.transformers._quantizer import logger
from narrowgauge.transformers._settings import generation_config, model_config

_LARGEST_SHARD = 2 * 10**9
# The experts' matrices in each of a layer's two or three stacks.
_ROLES = {2: (("gate_proj", "up_proj"), ("down_proj",)), 3: (("gate_proj",), ("up_proj",), ("down_proj",))}


# Turns a stored tensor into the matrices or stacks that are quantised, with their new names.
Rearrangement = Callable[[torch.Tensor], Iterable[Named]]


def save_quantised(
    source: Checkpoint, out: Path, scheme: str, skip: Sequence[str] = (), progress: Progress = iter
) -> tuple[int, int]:
    """Returns how many layers were quantised, and the bytes of all the tensors that were written."""
    layers = source.layers()
    generation_config(source.folder)
    model = fit(source, model_config(source.folder), layers).skeleton
    # Engines keep a vision tower in 16 bits.
    text = model.get_decoder() if getattr(model.config, "vision_config", None) else model
    chosen, left_alone = choose_layers(model, scheme, skip, text)
    names = [name for layer in layers for name in source._tensor_names(layer.name)]
    matrices = [n for n in names if len(source._tensors.header(n).shape) > 1 and not n.endswith("bias")]
    # Experts with biases are gpt-oss's. Its format is MXFP4, and quantises nothing else.
    biased = [name for name in chosen if biases_of(model.get_submodule(name))]
    if biased and scheme != "mxfp4":
        raise ValueError(
            f"{source.folder}: {biased[0]} has biases, which only mxfp4 can store; use that scheme, "
            "or leave the experts alone with --skip '*.experts'"
        )
    modules = _modules_to_quantise(model, biased or chosen, matrices)
    if not modules:
        raise ValueError(f"{source.folder}: has no layer left that {scheme} can quantise")
    format, block = weight_layout(scheme, [model.get_submodule(name) for name in set(modules.values())])

    rearranged: dict[str, Rearrangement] = {}
    for layer in layers:
        if (stacks := stack_names(source._tensors, layer.name)) and stacks[0] in modules:
            if biased:
                rearranged |= {stack: partial(_turned, stack) for stack in stacks}
            else:
                rearranged |= _rearrangements(source, model, layer.name, stacks, block)
    if block == PER_BLOCK and any(
        n % 128 for name in modules for n in source._tensors.header(name).shape[-2:]
    ):
        logger.warning(
            "Some matrices end in part of a 128 x 128 block. Without a GPU, plain transformers refuses or misreads those."
        )
    joined = (model.hf_quantizer.place_of(name)[0] for name in matrices if name not in modules)
    if format != "e4m3" and not biased and any(module in chosen for module in joined):
        logger.warning(
            f"Plain transformers joins some of {type(model).__name__}'s linears, which it cannot do in this format. narrowgauge reads it."
        )
    # Engines look a module up by the checkpoint's name for it, and transformers by its own.
    unquantised = {*chosen, *left_alone} - {*modules.values()}
    unquantised |= {name.rpartition(".")[0] for name in matrices if name not in modules} - {""}
    left = sorted(unquantised)
    settings = gpt_oss_config(left) if biased else quantization_config(format, block, left)
    config, store = (
        source.config | {"quantization_config": settings},
        stored_as_gpt_oss if biased else stored_as,
    )

    def tensors() -> Iterator[Named]:
        for name in progress(names):
            tensor = source._tensors.read(name)
            if name not in modules:
                yield name, tensor
                continue
            for piece, matrix in rearranged[name](tensor) if name in rearranged else [(name, tensor)]:
                if not all(bound.isfinite() for bound in matrix.aminmax()):
                    raise source._tensors.error(name, "holds NaN or infinity")
                floats = matrix.float() if matrix.dtype == torch.float64 else matrix
                yield from store(piece, quantize_weight(floats, format, block))

    shard_bytes = min(source._tensors.largest_file(), _LARGEST_SHARD)
    return len(set(modules.values())), write_folder(out, source.folder, config, tensors(), shard_bytes)


def _modules_to_quantise(model: PreTrainedModel, chosen: list[str], matrices: list[str]) -> dict[str, str]:
    """The model's module for each stored tensor that is quantised."""
    wanted, modules = set(chosen), {}
    for name in matrices:
        module, converted = model.hf_quantizer.place_of(name)
        if module in wanted and not (converted and isinstance(model.get_submodule(module), torch.nn.Linear)):
            modules[name] = module
    return modules


def _rearrangements(
    source: Checkpoint, model: PreTrainedModel, layer: str, stacks: list[str], block: Block
) -> dict[str, Rearrangement]:
    """Nearly every reader takes experts one at a time. Only the `fp8` format also has stacks."""
    _, is_merged = model.hf_quantizer.place_of(f"{layer}.0.down_proj.weight")
    if not is_merged:
        subject = f"Plain transformers has no rule to dequantise {type(model).__name__}'s experts"
        if block == PER_BLOCK:
            logger.warning_once(
                f"{subject}, so without a GPU it misreads this checkpoint. narrowgauge reads it."
            )
            # transformers finds the scales of a pair of stacks only under its own names for them.
            names = zip(stacks, STACKS, strict=True) if len(stacks) == 2 else ()
            return {stack: partial(_whole, f"{layer}.{name}") for stack, name in names}
        if not any(map(is_llama4_experts, model.modules())):  # which it takes apart for this format
            logger.warning_once(f"{subject}, so it cannot read this checkpoint. narrowgauge reads it.")
    shapes = [source._tensors.header(stack).shape for stack in stacks]
    transposed = len(stacks) == 2 and is_transposed(*shapes)
    is_ungated = stacks[0] == f"{layer}.{UNGATED_STACKS[0]}"
    roles = zip(stacks, _ROLES[3][1:] if is_ungated else _ROLES[len(stacks)], strict=True)
    return {stack: partial(_each_expert, layer, held, transposed) for stack, held in roles}


def _whole(name: str, stack: torch.Tensor) -> list[Named]:
    return [(name, stack)]


def _turned(name: str, stack: torch.Tensor) -> list[Named]:
    return [(name, stack.mT)]


def _each_expert(
    layer: str, roles: tuple[str, ...], transposed: bool, stack: torch.Tensor
) -> Iterator[Named]:
    for expert, matrix in enumerate(stack.mT if transposed else stack):
        for role, piece in zip(roles, matrix.chunk(len(roles)), strict=True):
            yield f"{layer}.{expert}.{role}.weight", piece
