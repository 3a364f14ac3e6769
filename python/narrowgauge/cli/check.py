"""Say what each layer of a model is and whether narrowgauge runs it, and measure its accuracy on a text."""

from __future__ import annotations

import argparse
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

import narrowgauge as ng
from narrowgauge.cli.devices import choose_device
from narrowgauge.cli.models import (
    add_model_arguments,
    find_model,
    load_model,
    load_original,
    load_tokenizer,
    open_checkpoint,
    quantize_model,
    require_known_tokens,
    with_progress,
)
from narrowgauge.cli.numbers import positive

if TYPE_CHECKING:
    from narrowgauge.checkpoint import Checkpoint, Layer

_REFUSED = 1
_RUNNERS = {"linear": "narrowgauge", "experts": "narrowgauge", "unquantised": "torch", "refused": "nothing"}
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text to measure the accuracy on")
    parser.add_argument(
        "--original",
        metavar="MODEL",
        help="the 16-bit model that a quantised MODEL was made from, for --text",
    )
    parser.add_argument(
        "--tokens", type=positive, default=4096, metavar="N", help="how much of it (default: %(default)s)"
    )
    parser.add_argument(
        "--context",
        type=positive,
        default=512,
        metavar="N",
        help="tokens read at once (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    """Returns 1 if `narrowgauge.transformers.load` would refuse the model."""
    folder = find_model(args, to_run=args.text is not None)
    if args.original is not None:
        _require_usable_original(args, folder)
    windows = _read_windows(folder, args) if args.text else None
    source = open_checkpoint(args, args.quantize_inputs)
    layers = source.layers()
    taken, refusals = _rehearse(source, layers)
    model = original = None
    if args.quantize and not refusals:
        model = load_original(source)
        original = _original_perplexity(model, windows, args) if windows else None
        model = quantize_model(model, args)
        taken = layers = _layers_in_memory(model)

    print(f"{source.folder}: {source.format if model is None else args.quantize}")
    _print_layers(layers, {layer.name: layer for layer in taken})
    for refusal in refusals:
        print(f"refused: {refusal}")
    if refusals:
        return _REFUSED
    ours = [layer for layer in taken if layer.kind != "unquantised"]
    total, quantised = (decimal(sum(layer.nbytes for layer in some)) for some in (taken, ours))
    print(f"{total} in all, of which {quantised} in the {len(ours)} layers that narrowgauge runs")
    if windows:
        if args.original is not None:
            original = _original_perplexity(load_original(args.original), windows, args)
        _print_accuracy(load_model(source, args) if model is None else model, windows, original)
    return 0


def _require_usable_original(args: argparse.Namespace, folder: Path) -> None:
    from narrowgauge.checkpoint._formats import read_format
    from narrowgauge.checkpoint._hub import find_settings

    if args.text is None or args.quantize:
        raise ValueError("--original needs --text, and a MODEL that is already quantised")
    original = find_settings(args.original, None)
    if (format := read_format(original).name) != "unquantised":
        raise ValueError(f"--original is {args.original}, which is quantised ({format}); it must not be")
    if load_tokenizer(original).get_vocab() != load_tokenizer(folder).get_vocab():
        raise ValueError(f"--original is {args.original}, whose tokens are not those of {args.model}")


def _original_perplexity(model: Any, windows: list[torch.Tensor], args: argparse.Namespace) -> float:
    """On the CPU if the model would take over half of the GPU, where it need fit only once quantised."""
    from narrowgauge.transformers._accuracy import perplexity

    require_known_tokens(model, torch.cat(windows, dim=1))
    device = choose_device(args.device)
    if device.type == "cuda" and 2 * model.get_memory_footprint() < torch.cuda.mem_get_info(device)[0]:
        model.to(device)
    return perplexity(model, with_progress(windows, "Measuring the original"))


def _rehearse(source: Checkpoint, layers: list[Layer]) -> tuple[list[Layer], list[str]]:
    """The layers that are loaded, and the refusals: the one that stops the load, and one for each refused row."""
    from narrowgauge.checkpoint import CheckpointError
    from narrowgauge.transformers._load import rehearse

    try:
        return rehearse(source, layers, partial(with_progress, description="Checking")), []
    except CheckpointError as error:
        by_row: dict[str, str] = {}
        for layer in layers:
            if layer.kind == "refused":
                by_row.setdefault(_pattern(layer), layer.description)
        return layers, list(dict.fromkeys([str(error), *by_row.values()]))


def _pattern(layer: Layer) -> str:
    return _LAYER_NUMBER.sub("*", layer.name, count=1)


def _read_windows(folder: Path, args: argparse.Namespace) -> list[torch.Tensor]:
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{args.text}: is not UTF-8: {error}") from error
    ids = load_tokenizer(folder)(text, truncation=True, max_length=args.tokens, return_tensors="pt")[
        "input_ids"
    ]
    windows = [window for window in ids.split(args.context, dim=1) if window.numel() > 1]
    if not windows:
        raise ValueError(
            f"{args.text}: gives {ids.numel()} tokens, read {args.context} at once; both must be at least 2"
        )
    return windows


def _layers_in_memory(model: Any) -> list[Layer]:
    from narrowgauge.checkpoint import Layer
    from narrowgauge.checkpoint._matrix import describe_weights

    reasons = model.config.quantization_config.left_alone
    layers = []
    counted: set[int] = set()  # tied weights take their memory once
    for name, module in model.named_modules():
        if not (tensors := [*module.parameters(recurse=False), *module.buffers(recurse=False)]):
            continue
        nbytes = sum(tensor.nbytes for tensor in tensors if id(tensor) not in counted)
        counted.update(map(id, tensors))
        if isinstance(module, (ng.nn.Linear, ng.nn.MoE)):
            weight = module.w if isinstance(module, ng.nn.Linear) else module.experts.down
            rounds = (module if isinstance(module, ng.nn.Linear) else module.experts).quantize_inputs
            inputs = "dynamic FP8" if rounds else "16-bit"
            description = (
                f"{list(weight.shape)}, {describe_weights(weight.format, weight.block)}, {inputs} inputs"
            )
            layers.append(Layer(name, "linear" if len(weight.shape) == 2 else "experts", description, nbytes))
        else:
            description = str(tensors[0].dtype).removeprefix("torch.")
            layers.append(
                Layer(name, "unquantised", ": ".join(filter(None, [description, reasons.get(name)])), nbytes)
            )
    return layers


def _print_layers(layers: list[Layer], taken: dict[str, Layer]) -> None:
    """Layers that differ only in their number share a row."""
    rows: dict[tuple[str, str, str], list[Layer]] = defaultdict(list)
    for layer in (taken.get(layer.name, layer) for layer in layers):
        description = "refused" if layer.kind == "refused" else layer.description
        runner = _RUNNERS[layer.kind] if layer.name in taken else "not loaded"
        rows[_pattern(layer), description, runner].append(layer)

    count, memory = (Column(title, justify="right", no_wrap=True) for title in ("Count", "Memory"))
    table = Table(
        Column("Layer", overflow="fold"), count, "Stored as", "Run by", memory, box=None, pad_edge=False
    )
    for (pattern, description, runner), alike in rows.items():
        name = pattern if len(alike) > 1 else alike[0].name
        size = decimal(sum(layer.nbytes for layer in alike))
        table.add_row(Text(name), str(len(alike)), Text(description), runner, size)
    console = Console(highlight=False)
    (console if console.is_terminal else Console(width=200)).print(table)


def _print_accuracy(model: Any, windows: list[torch.Tensor], original: float | None) -> None:
    from narrowgauge.transformers._accuracy import compare

    require_known_tokens(model, torch.cat(windows, dim=1))
    found = compare(model, with_progress(windows, "Measuring"))

    def against(other: float) -> str:
        return f"perplexity       {found.perplexity:.3f} against {other:.3f} ({found.perplexity / other - 1:+.2%})"

    print(f"\nThe whole loss, against the original model, over {found.tokens} tokens on {model.device}:")
    print("not measured; name the 16-bit model with --original" if original is None else against(original))
    print(
        "\nThe kernels' share of it, against the same quantised weights run by torch on 16-bit activations:"
    )
    print(against(found.reference_perplexity))
    print(f"KL divergence    {found.kl_divergence:.5f} nats per token")
    print(f"top-1 agreement  {found.top1_agreement:.2%}")
