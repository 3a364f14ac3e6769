"""An MoE block whose shared expert is not quantised, as in most 4-bit checkpoints."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from narrowgauge import nn
from narrowgauge._block import Routed, as_gate
from narrowgauge._checks import require_bias, require_optional_tensor, require_tensor
from narrowgauge._experts import Experts
from narrowgauge._route import Router
from narrowgauge.checkpoint._files import Tensors
from narrowgauge.checkpoint._gate import Gate
from narrowgauge.checkpoint._parallel import Share, span_of


class WideExpert(torch.nn.Module):
    """An MLP that torch runs, times sigmoid(x @ factor) if there is one."""

    gate_up: Tensor
    down: Tensor
    factor: Tensor | None

    def __init__(self, gate_up: Tensor, down: Tensor, gate: Gate, factor: Tensor | None) -> None:
        super().__init__()
        if factor is not None:
            factor = as_gate(factor)
            require_bias("shared_gate", factor, "[H]", (len(down),), "the shared expert", down)
        self.register_buffer("gate_up", gate_up)
        self.register_buffer("down", down)
        self.register_buffer("factor", factor)
        self._gate = gate

    def forward(self, x: Tensor) -> Tensor:
        hidden = self._gate(functional.linear(x, self.gate_up.to(x.dtype)))
        result = functional.linear(hidden, self.down.to(x.dtype))
        return result if self.factor is None else result * (x @ self.factor.to(x.dtype)).sigmoid()[:, None]


class WideSharedBlock(nn.MoEBlock):
    """Passes the result of `wide_shared` to `moe_block` as part of `add`."""

    def __init__(self, router: Router, experts: Experts, shared: WideExpert) -> None:
        super().__init__(router, experts)
        self.wide_shared = shared

    def forward(self, x: Tensor, *, add: Tensor | None = None, **options: Any) -> Tensor | Routed:
        require_tensor("x", x)
        require_optional_tensor("add", add)
        fits = x.dim() == 2 and x.shape[1] == len(self.wide_shared.down) and x.is_floating_point()
        # What does not fit goes on unchanged, for moe_block to refuse.
        if fits and (add is None or (add.shape, add.dtype) == (x.shape, x.dtype)):
            shared = self.wide_shared(x.detach())
            add = shared if add is None else shared + add
        return super().forward(x, add=add, **options)


def read_wide_matrices(
    tensors: Tensors, modules: list[str], hidden: int, gated: bool, share: Share
) -> tuple[Tensor, Tensor]:
    """A rank's slices of gate_up and down."""
    for module in modules:
        for leaf in sorted(tensors.leaves.get(module, set()) - {"weight"}):
            raise tensors.error(
                f"{module}.{leaf}", "cannot be applied to a shared expert that is not quantised"
            )
    *firsts, last = (f"{module}.weight" for module in modules)
    width = (0, *tensors.header(last).shape)[-1]
    wanted = dict.fromkeys(firsts, ((1 + gated) * width // len(firsts), hidden)) | {last: (hidden, width)}
    for name, shape in wanted.items():
        if (stored := tensors.header(name).shape) != shape:
            raise tensors.error(name, f"has shape {list(stored)}; in this block it must be {list(shape)}")
    units = span_of("tensor_parallel", share, width, "hidden units of the shared expert")
    parts = [part for name in firsts for part in tensors.read(name).split(width)]
    own = slice(units.start, units.stop)
    return torch.cat([part[own] for part in parts]), tensors.read(last)[:, own].contiguous()
