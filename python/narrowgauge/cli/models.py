"""What `generate`, `check` and `quantize` share: naming a model, loading it, and showing progress."""

from __future__ import annotations

import argparse
import importlib.util
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from rich.console import Console
from rich.progress import track

from narrowgauge.cli.devices import choose_device

if TYPE_CHECKING:
    from torch import Tensor

    from narrowgauge.checkpoint import Checkpoint

T = TypeVar("T")

SCHEMES = ("fp8-block", "fp8-channel", "w4a8", "mxfp4")


def add_source_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument(
        "model", metavar=name, help="a checkpoint's folder, or its id on the Hugging Face hub"
    )
    parser.add_argument("--revision", help="the branch, tag or commit of a hub id")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser, "MODEL")
    parser.add_argument("--quantize", choices=SCHEMES, help="quantise a 16-bit model as it is loaded")
    parser.add_argument(
        "--quantize-inputs",
        action=argparse.BooleanOptionalAction,
        help="round activations to FP8, or keep them in 16 bits (default: by the weights' format)",
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the first GPU that can be used)")


def with_progress(items: Sequence[T], description: str) -> Iterable[T]:
    console = Console(stderr=True)
    return track(items, description, console=console, transient=True, disable=not console.is_terminal)


def require_transformers() -> None:
    for package in ("safetensors", "transformers"):
        if importlib.util.find_spec(package) is None:
            raise ValueError(f"{package} is not installed; run `pip install 'narrowgauge[transformers]'`")


def find_model(args: argparse.Namespace, *, to_run: bool) -> Path:
    """The model's folder, once the options are known to suit it. A hub model's weights are not yet there."""
    require_transformers()
    from narrowgauge.checkpoint._formats import read_format
    from narrowgauge.checkpoint._hub import find_settings

    if args.device is not None:
        choose_device(args.device)
    folder = find_settings(args.model, args.revision)
    format = read_format(folder).name
    if args.quantize and format != "unquantised":
        raise ValueError(f"{args.model} is already quantised ({format}); leave out --quantize")
    if (to_run or args.quantize_inputs) and not args.quantize and format == "unquantised":
        raise ValueError(f"{args.model} is not quantised; add --quantize with one of {', '.join(SCHEMES)}")
    return folder


def open_checkpoint(args: argparse.Namespace, quantize_inputs: bool | None = None) -> Checkpoint:
    from narrowgauge.transformers._settings import open_model

    return open_model(args.model, args.revision, quantize_inputs)


def load_model(source: Checkpoint, args: argparse.Namespace) -> Any:
    from narrowgauge.transformers import load

    if args.quantize:
        return quantize_model(load_original(source), args)
    return load(source, choose_device(args.device), progress=partial(with_progress, description="Loading"))


def load_original(source: Checkpoint | str) -> Any:
    """A 16-bit model, on the CPU."""
    from narrowgauge.transformers import load

    return load(source)


def quantize_model(model: Any, args: argparse.Namespace) -> Any:
    from narrowgauge.transformers import quantize

    progress = partial(with_progress, description="Quantising")
    return quantize(
        model,
        args.quantize,
        device=choose_device(args.device),
        quantize_inputs=args.quantize_inputs,
        progress=progress,
    )


def load_tokenizer(folder: Path) -> Any:
    import transformers

    from narrowgauge.transformers._settings import model_config

    config = model_config(folder)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception as error:  # tokenizers raises plain ones
        raise ValueError(f"{folder}: has no tokenizer that transformers can load: {error}") from error
    # Without files, some tokenizers come up empty instead of failing.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(f"{folder}: has no tokenizer, such as tokenizer.json")
    return tokenizer


def require_known_tokens(model: Any, ids: Tensor) -> None:
    """On a GPU, the lookup of an unknown token would end in a device-side assertion."""
    if (largest := int(ids.max())) >= (count := model.get_input_embeddings().num_embeddings):
        raise ValueError(
            f"the tokenizer gives token {largest}, but the model has only {count}; they do not match"
        )
