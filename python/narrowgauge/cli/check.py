"""Say what each layer of a model is and whether narrowgauge runs it, and measure its accuracy on a text."""

from __future__ import annotations

import argparse
import re
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

import narrowgauge as ng
from narrowgauge.cli.models import (
    add_model_arguments,
    load_model,
    load_tokenizer,
    open_checkpoint,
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
    """Returns 1 if a layer is refused."""
    source = open_checkpoint(args)
    windows = _read_windows(source, args) if args.text else None
    model = load_model(source, args) if args.quantize else None
    layers = source.layers() if model is None else _layers_in_memory(model)
    print(f"{source.folder}: {args.quantize or source.format}")
    _print_layers(layers)
    if any(layer.kind == "refused" for layer in layers):
        return _REFUSED
    if windows:
        _print_accuracy(load_model(source, args) if model is None else model, windows)
    return 0


def _read_windows(source: Checkpoint, args: argparse.Namespace) -> list[torch.Tensor]:
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{args.text}: is not UTF-8: {error}") from error
    ids = load_tokenizer(source)(text, truncation=True, max_length=args.tokens, return_tensors="pt")[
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
            description = f"{list(weight.shape)}, {describe_weights(weight.format, weight.block)}"
            layers.append(Layer(name, "linear" if len(weight.shape) == 2 else "experts", description, nbytes))
        else:
            description = str(tensors[0].dtype).removeprefix("torch.")
            layers.append(
                Layer(name, "unquantised", ": ".join(filter(None, [description, reasons.get(name)])), nbytes)
            )
    return layers


def _print_layers(layers: list[Layer]) -> None:
    """Layers that differ only in their number share a row."""
    rows: dict[tuple[str, str, str], list[Layer]] = defaultdict(list)
    for layer in layers:
        description = "refused" if layer.kind == "refused" else layer.description
        rows[_LAYER_NUMBER.sub("*", layer.name, count=1), description, _RUNNERS[layer.kind]].append(layer)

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

    refusals = [alike[0].description for alike in rows.values() if alike[0].kind == "refused"]
    for refusal in refusals:
        print(f"refused: {refusal}")
    if not refusals:
        ours = [layer for layer in layers if layer.kind != "unquantised"]
        total, quantised = (decimal(sum(layer.nbytes for layer in some)) for some in (layers, ours))
        print(f"{total} in all, of which {quantised} in the {len(ours)} layers that narrowgauge runs")


def _print_accuracy(model: Any, windows: list[torch.Tensor]) -> None:
    from narrowgauge.transformers._accuracy import compare

    found = compare(model, with_progress(windows, "Measuring"))
    change = found.perplexity / found.reference_perplexity - 1
    print(
        f"\nAgainst the same weights, dequantised and run by torch, over {found.tokens} tokens on {model.device}:"
    )
    print(f"perplexity       {found.perplexity:.3f} against {found.reference_perplexity:.3f} ({change:+.2%})")
    print(f"KL divergence    {found.kl_divergence:.5f} nats per token")
    print(f"top-1 agreement  {found.top1_agreement:.2%}")
