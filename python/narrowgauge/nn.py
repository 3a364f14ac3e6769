"""torch.nn modules over the functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from narrowgauge import _moe
from narrowgauge._checks import wrong_type
from narrowgauge._experts import Experts, flatten_settings
from narrowgauge._options import Options
from narrowgauge._qtensor import PER_BLOCK, QTensor

__all__ = ["MoE"]


class MoE(torch.nn.Module):
    """`moe` over `experts`, whose tensors become the module's buffers without being copied.

    Casts such as `.half()` or `.to(dtype)` leave the FP8 weights and their float32 scales as they are.
    """

    gate_up: Tensor
    gate_up_scale: Tensor
    down: Tensor
    down_scale: Tensor
    token_scale: Tensor | None
    hidden_scale: Tensor | None

    def __init__(self, experts: Experts) -> None:
        super().__init__()
        if not isinstance(experts, Experts):
            raise wrong_type("experts", experts, "an Experts")
        self.register_buffer("gate_up", experts.gate_up.data)
        self.register_buffer("gate_up_scale", experts.gate_up.scale)
        self.register_buffer("down", experts.down.data)
        self.register_buffer("down_scale", experts.down.scale)
        self.register_buffer("token_scale", experts.input_scales[0])
        self.register_buffer("hidden_scale", experts.input_scales[1])
        self._activation = experts.activation
        self._limit = experts.limit

    @property
    def experts(self) -> Experts:
        """A view of the current buffers."""
        return Experts(
            QTensor(self.gate_up, self.gate_up_scale, PER_BLOCK),
            QTensor(self.down, self.down_scale, PER_BLOCK),
            activation=self._activation,
            limit=self._limit,
            input_scales=(self.token_scale, self.hidden_scale),
        )

    def forward(
        self,
        x: Tensor | QTensor,
        weights: Tensor,
        ids: Tensor,
        *,
        expert_map: Tensor | None = None,
        routed_scale: float = 1,
        add: Tensor | None = None,
        out: Tensor | None = None,
        options: Options | None = None,
    ) -> Tensor:
        """See `narrowgauge.moe`."""
        # Building an Experts, or going through Module.__getattr__, would double the host time.
        buffers = self._buffers
        experts = (
            (buffers["gate_up"], buffers["gate_up_scale"], buffers["down"], buffers["down_scale"]),
            flatten_settings(self._activation, self._limit, buffers["token_scale"], buffers["hidden_scale"]),
        )
        return _moe.run(_moe.flatten(x, experts, weights, ids, expert_map, routed_scale, add, options), out)

    def extra_repr(self) -> str:
        count, hidden, intermediate = self.down.shape
        limit = "" if self._limit is None else f", limit={self._limit}"
        return f"experts={count}, hidden={hidden}, intermediate={intermediate}, activation={self._activation}{limit}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> MoE:
        def keep_dtype(tensor: Tensor) -> Tensor:
            # Casts pass over integers, so the bits travel as those. Only Module.type converts integers too.
            bits = tensor.view(torch.uint8 if tensor.element_size() == 1 else torch.int32)
            moved = fn(bits)
            if moved is bits:
                return tensor
            return moved.view(tensor.dtype) if moved.dtype == bits.dtype else tensor.to(moved.device)

        super()._apply(keep_dtype, recurse)  # type: ignore[no-untyped-call]
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # torch would round any other dtype to FP8 without its scales.
        for key in (prefix + "gate_up", prefix + "down"):
            stored = state_dict.get(key)
            if isinstance(stored, Tensor) and stored.dtype != torch.float8_e4m3fn:
                raise ValueError(f"{key} has dtype {stored.dtype}; it must be torch.float8_e4m3fn")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
