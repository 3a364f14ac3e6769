"""Refusals that need only a checkpoint's settings and index, and so can come before its weights are downloaded."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from narrowgauge.checkpoint._config import read_config, text_config
from narrowgauge.checkpoint._files import INDEX, CheckpointError, read_index
from narrowgauge.checkpoint._gate import read_gate
from narrowgauge.checkpoint._matrix import QUANTISED_LEAVES
from narrowgauge.checkpoint._scheme import Format, UnsupportedError
from narrowgauge.checkpoint._stacks import STACKS


def refuse_by_index(folder: Path, format: Format, is_needed: Callable[[str], bool]) -> None:
    """Refuses a needed module that cannot be run, where its tensors' names and the settings show it."""
    try:
        files = read_index(folder / INDEX)
    except CheckpointError:
        return  # there may be a single file; if not, opening the checkpoint says what is wrong
    config, seen = text_config(read_config(folder)), set()
    for name, file in files.items():
        module, _, leaf = name.rpartition(".")
        is_stack_scale = leaf.startswith(STACKS) and "scale" in leaf
        if not (leaf in QUANTISED_LEAVES or is_stack_scale) or not is_needed(name):
            continue
        if (is_stack_scale or ".experts." in module) and (
            block := module.partition(".experts")[0]
        ) not in seen:
            seen.add(block)
            read_gate(config, f"{block}.experts")
        if not is_stack_scale:
            try:
                format.scheme_of(module, "F8_E4M3")  # the dtype only chooses among schemes that are run
            except UnsupportedError as error:
                cause = f"is quantised, but by {format.file.name} {error}"
                raise CheckpointError(f"{folder / file}: {name} {cause}") from None
