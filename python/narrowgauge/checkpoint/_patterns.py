"""A config's patterns of modules, matched in bounded time: they are regular expressions from a stranger's file."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Collection

import regex

from narrowgauge.checkpoint._config import Settings
from narrowgauge.checkpoint._files import CheckpointError, brief

_MAX_REPEATS = 10_000  # counted repeats are unrolled as they are compiled
_SECONDS = 1.0  # for all the patterns together, beyond what each match is allowed
_SECONDS_PER_MATCH = 1e-4


class Targets:
    """Names of modules, and "re:" patterns that match from a name's start. Those are tried sorted, or `in_order`."""

    def __init__(
        self, settings: Settings, key: str, targets: Collection[str], in_order: bool = False
    ) -> None:
        self._subject = f"{settings.file}: {key} has"
        self._names = set(targets)
        ordered = targets if in_order else sorted(targets)
        self._patterns = {t: self._compile(t) for t in ordered if t.startswith("re:")}
        self._seconds_left = _SECONDS
        self._refusal: str | None = None

    def first(self, module: str, kind: str) -> str | None:
        """In compressed-tensors' order: the module's name, then patterns, then its class."""
        if self._refusal:
            raise CheckpointError(self._refusal)
        if module in self._names:
            return module
        for target, pattern in self._patterns.items():
            start = time.thread_time()
            try:
                if pattern.match(module, timeout=max(self._seconds_left, _SECONDS_PER_MATCH)):
                    return target
            except TimeoutError:
                self._refusal = f"{self._subject} {brief(target)}, which takes over {_SECONDS:g} s to match"
                raise CheckpointError(self._refusal) from None
            finally:
                self._seconds_left += _SECONDS_PER_MATCH - (time.thread_time() - start)
        return kind if kind in self._names else None

    def _compile(self, target: str) -> regex.Pattern[str]:
        try:
            if math.prod(int(count) or 1 for count in re.findall(r"\{(\d+)", target)) > _MAX_REPEATS:
                raise ValueError(f"its counted repeats come to more than {_MAX_REPEATS}")
            return regex.compile(target.removeprefix("re:"))
        except (regex.error, ValueError, RecursionError) as error:
            raise CheckpointError(
                f"{self._subject} {brief(target)}, which is not a regular expression that can be used: {error}"
            ) from None
