"""Quantise a 16-bit model, and save it in a format that transformers and the engines read."""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path

from rich.filesize import decimal

from narrowgauge.cli.models import (
    SCHEMES,
    add_source_arguments,
    open_checkpoint,
    require_transformers,
    with_progress,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser, "IN")
    parser.add_argument("out", type=Path, metavar="OUT", help="a new or empty folder")
    parser.add_argument("--scheme", required=True, choices=SCHEMES)
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="PATTERN",
        help="modules to leave in 16 bits, such as 'model.layers.0.*'; may be repeated",
    )


def run(args: argparse.Namespace) -> int:
    require_transformers()
    from narrowgauge.checkpoint._formats import read_format
    from narrowgauge.checkpoint._hub import find_settings
    from narrowgauge.checkpoint._writer import require_vacant
    from narrowgauge.transformers._save import save_quantised

    # These refusals come before a hub model's long download.
    folder, out = find_settings(args.model, args.revision), args.out.expanduser()
    if (format := read_format(folder).name) != "unquantised":
        raise ValueError(
            f"{args.model} is already quantised ({format}); quantising it again would lose accuracy"
        )
    require_vacant(out, folder)
    progress = partial(with_progress, description="Quantising")
    layers, size = save_quantised(open_checkpoint(args), out, args.scheme, args.skip, progress)
    print(f"{out}: {decimal(size)}, with {layers} layers in {args.scheme}")
    return 0
