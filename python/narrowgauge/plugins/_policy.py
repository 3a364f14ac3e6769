"""What the user asked to have taken over, and the log of what was and was not."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch

import narrowgauge
from narrowgauge._library import describe_device

_PARTS = {"": (), "0": (), "1": ("linear", "moe"), "linear": ("linear",), "moe": ("moe",)}
_FLAGS = {"": False, "0": False, "1": True}
_HOPPER = (9, 0)

Value = TypeVar("Value")


class NotTakenOver(RuntimeError):
    """Something would stay on the engine's own path, but NARROWGAUGE_STRICT=1 forbids that, or it is too late."""


def _setting(name: str, choices: Mapping[str, Value]) -> Value:
    value = os.environ.get(name, "")
    if value not in choices:
        raise ValueError(
            f"{name} is {value!r}; it must be unset, or one of {', '.join(filter(None, choices))}"
        )
    return choices[value]


def requested_parts() -> tuple[str, ...]:
    return _setting("NARROWGAUGE", _PARTS)


def _starts_early(device: torch.device) -> bool:
    back_end = describe_device(device)
    return back_end.startswith("sm90") and not back_end.endswith("without early starts")


class Policy:
    """Decides for one engine. Each distinct line is logged once, however many layers it is true of."""

    def __init__(self, engine: str) -> None:
        self.engine = engine
        self.strict = _setting("NARROWGAUGE_STRICT", _FLAGS)
        self.any_device = _setting("NARROWGAUGE_ANY_DEVICE", _FLAGS)
        self.fp8_activations = _setting("NARROWGAUGE_FP8_ACTIVATIONS", _FLAGS)
        has_moe = requested_parts() != ("linear",)
        self.block = _setting("NARROWGAUGE_BLOCK", _FLAGS | {"": has_moe})
        if self.block and not has_moe:
            raise ValueError(
                "NARROWGAUGE_BLOCK is 1 and NARROWGAUGE is linear; the block needs the MoE layers"
            )
        self.logged: set[str] = set()
        self.decisions = 0
        self._usable: set[str] = set()

    def _log(self, level: int, line: str) -> None:
        if torch.compiler.is_compiling():
            return
        self.decisions += 1
        if line not in self.logged:
            self.logged.add(line)
            # A child of the engine's logger, whose level and handlers it follows.
            logging.getLogger(f"{self.engine.lower()}.narrowgauge").log(level, line)

    def _device_obstacle(self, device: torch.device) -> str | None:
        if str(device) in self._usable:
            return None
        is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == _HOPPER
        if not is_hopper and not self.any_device:
            return f"{device} is not a Hopper GPU, and NARROWGAUGE_ANY_DEVICE is not set"
        # Behind a collective, a call that starts early would hold SMs for as long as that waits for its peers.
        if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
            os.environ.setdefault("NARROWGAUGE_EARLY_START", "0")
        try:
            narrowgauge.init(device)
        except (RuntimeError, ValueError) as error:
            return str(error)
        if os.environ.get("NARROWGAUGE_EARLY_START") == "0" and _starts_early(device):
            self._log(
                logging.WARNING,
                f"narrowgauge was used on {device} before NARROWGAUGE_EARLY_START was 0, so its waiting calls "
                f"may hold up other streams; set it before {self.engine} starts",
            )
        self._usable.add(str(device))
        return None

    def note_version(self, found: str, tested: Sequence[str]) -> None:
        if found.partition("+")[0] not in tested:  # a suffix such as +cu130 names only the build
            versions = " and ".join(tested)
            line = f"narrowgauge {narrowgauge.__version__} has been tested with {self.engine} {versions}"
            self._log(logging.WARNING, f"{line}, and not with this version, {found}")

    def leave(self, what: str, reason: str, extra: bool = False) -> None:
        """An `extra` is never an error: the engine is faster at it, or it is only the work around a layer."""
        line = f"narrowgauge leaves {what} to {self.engine}: {reason}"
        if self.strict and not extra:
            raise NotTakenOver(f"{line} (NARROWGAUGE_STRICT=1 makes this an error)")
        self._log(logging.INFO if extra else logging.WARNING, line)

    def cannot_leave(self, what: str, reason: str, other_part: str) -> NotTakenOver:
        """The error for an obstacle that shows only once a layer's weights are no longer the engine's."""
        return NotTakenOver(
            f"narrowgauge has taken over {what}, and cannot run them: {reason}. "
            f"Set NARROWGAUGE={other_part} to leave them to {self.engine}"
        )

    def leave_format(self, what: str, method: object) -> None:
        self.leave(
            f"{what} that use {type(method).__name__}", "it does not take over that quantisation method"
        )

    def obstacle(self, device: torch.device, find: Callable[[], str | None]) -> str | None:
        """Why something cannot run here: because of the device, or for the reason that `find` gives."""
        try:
            return self._device_obstacle(device) or find()
        except (AttributeError, TypeError) as error:
            return f"this version of {self.engine} differs from the tested one ({error})"

    def takes(
        self,
        what: str,
        device: torch.device,
        find_obstacle: Callable[[], str | None],
        extra: bool = False,
        is_weight_only: Callable[[], bool] | None = None,
    ) -> bool:
        """Whether `what` runs on narrowgauge. Logs the decision, and the activations if they are a choice."""
        if reason := self.obstacle(device, find_obstacle):
            self.leave(what, reason, extra)
            return False
        if is_weight_only is not None:
            what = f"{what} with {'16-bit' if is_weight_only() else 'FP8'} activations"
        self._log(logging.INFO, f"narrowgauge {narrowgauge.__version__} runs {what} on {device}")
        return True


def first(*checks: tuple[object, str]) -> str | None:
    """The first reason whose condition holds."""
    for condition, reason in checks:
        if condition:
            return reason
    return None
