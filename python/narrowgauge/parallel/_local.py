"""A rank's own experts."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from narrowgauge import moe, nn
from narrowgauge._experts import Experts


class LocalExperts(nn.MoE):
    """Keeps its `Experts` from call to call, for as long as its buffers are the same tensors."""

    _kept: tuple[Experts, tuple[Tensor | None, ...]] | None = None

    def checked_experts(self) -> Experts:
        """`experts`, or a ValueError if the kernels cannot take them."""
        buffers = tuple(self._buffers.values())
        if self._kept is None or any(map(operator.is_not, buffers, self._kept[1])):
            experts = self.experts
            # A call with no tokens makes every check, and launches nothing.
            x = self.down.new_empty((0, experts.down.shape[1]), dtype=torch.bfloat16)
            moe(x, experts, x.new_empty((0, 1)), x.new_empty((0, 1), dtype=torch.int32))
            self._kept = experts, buffers
        return self._kept[0]

    # Weights that are moved or replaced must be freed at once, and not at the next call.
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "LocalExperts":
        self._kept = None
        super()._apply(fn, recurse)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_buffers", ()):
            self._kept = None
        super().__setattr__(name, value)
