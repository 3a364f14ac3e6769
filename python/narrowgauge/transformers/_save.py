"""Quantising a checkpoint's files a tensor at a time. The model is built only on the meta device, for its names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel

from narrowgauge._qtensor import PER_BLOCK, WHOLE_AXIS, Block, QTensor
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
# The relative error that a stack may have with scales of 1. Scales of its own give about 2.6%.
_UNSCALED_ERROR = 0.05
_E4M3 = torch.float8_e4m3fn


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

    stacked = {
        layer.name: stacks
        for layer in layers
        if (stacks := stack_names(source._tensors, layer.name)) and stacks[0] in modules
    }
    unscaled = _unscaled_stacks(source, model, stacked, block) if format == "e4m3" else set()
    rearranged: dict[str, Rearrangement] = {}
    for experts, stacks in stacked.items():
        if biased:
            rearranged |= {stack: partial(_turned, stack) for stack in stacks}
        elif stacks[0] in unscaled:
            rearranged |= _under_own_names(experts, stacks)
        else:
            rearranged |= _rearrangements(source, model, experts, stacks, block)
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
                weight = (
                    _unscaled(floats, block) if name in unscaled else quantize_weight(floats, format, block)
                )
                yield from store(piece, weight)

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


def _unscaled_stacks(
    source: Checkpoint, model: PreTrainedModel, stacked: dict[str, list[str]], block: Block
) -> set[str]:
    """The FP8 stacks that get scales of 1, because plain transformers would cast them and drop their scales."""
    if block != PER_BLOCK and _takes_apart(model):
        return set()
    names = [name for layer, stacks in stacked.items() if not _is_merged(model, layer) for name in stacks]
    # One layer that is misread spoils the model, so it is all or none.
    if not names or any(len(stacks) != len(STACKS) for stacks in stacked.values()):
        return set()
    shapes = [[source._tensors.header(name).shape for name in stacks] for stacks in stacked.values()]
    if block != PER_BLOCK and any(is_transposed(*pair) for pair in shapes):
        return set()  # its rows are not the outputs
    if not all(_needs_no_scales(source._tensors.read(name)) for name in names):
        return set()
    logger.warning(
        f"{type(model).__name__}'s experts get scales of 1, because plain transformers may not apply others. "
        "It may report them as unexpected keys, which does no harm."
    )
    return set(names)


def _needs_no_scales(stack: torch.Tensor) -> bool:
    error = size = 0.0
    for matrix in map(torch.Tensor.float, stack):
        if not matrix.abs().max() <= torch.finfo(_E4M3).max:  # or is NaN
            return False
        error += (matrix.to(_E4M3).float() - matrix).square().sum().item()
        size += matrix.square().sum().item()
    return error <= _UNSCALED_ERROR**2 * size


def _unscaled(stack: torch.Tensor, block: Block) -> QTensor:
    count, *sizes = stack.shape
    grid = [1 if each == WHOLE_AXIS else -(-size // each) for size, each in zip(sizes, block, strict=True)]
    return QTensor(stack.to(_E4M3), torch.ones(count, *grid), block)


def _is_merged(model: PreTrainedModel, layer: str) -> bool:
    """Whether transformers has a rule to stack these experts, which is where it also dequantises them."""
    return bool(model.hf_quantizer.place_of(f"{layer}.0.down_proj.weight")[1])


def _takes_apart(model: PreTrainedModel) -> bool:
    """Whether transformers gives each expert its own linears to read compressed-tensors."""
    return any(map(is_llama4_experts, model.modules()))


def _rearrangements(
    source: Checkpoint, model: PreTrainedModel, layer: str, stacks: list[str], block: Block
) -> dict[str, Rearrangement]:
    """Nearly every reader takes experts one at a time. Only the `fp8` format also has stacks with scales."""
    if not _is_merged(model, layer):
        subject = f"Plain transformers has no rule to dequantise {type(model).__name__}'s experts"
        if block == PER_BLOCK:
            logger.warning_once(
                f"{subject}, so without a GPU it misreads this checkpoint. narrowgauge reads it."
            )
            return _under_own_names(layer, stacks) if len(stacks) == len(STACKS) else {}
        if not _takes_apart(model):
            logger.warning_once(f"{subject}, so it cannot read this checkpoint. narrowgauge reads it.")
    shapes = [source._tensors.header(stack).shape for stack in stacks]
    transposed = len(stacks) == 2 and is_transposed(*shapes)
    is_ungated = stacks[0] == f"{layer}.{UNGATED_STACKS[0]}"
    roles = zip(stacks, _ROLES[3][1:] if is_ungated else _ROLES[len(stacks)], strict=True)
    return {stack: partial(_each_expert, layer, held, transposed) for stack, held in roles}


def _under_own_names(layer: str, stacks: list[str]) -> dict[str, Rearrangement]:
    """transformers finds the scales of a pair of stacks only under its own names for them."""
    return {stack: partial(_whole, f"{layer}.{name}") for stack, name in zip(stacks, STACKS, strict=True)}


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
