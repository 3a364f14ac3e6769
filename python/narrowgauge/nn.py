"""torch.nn modules over the functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from narrowgauge._block import NO_EXPERTS, Routed, as_gate, require_parts, run_block
from narrowgauge._checks import require_bias, require_device, require_flag, require_static_scale, wrong_type
from narrowgauge._experts import Experts, FlatExperts, flatten, scalars_of
from narrowgauge._formats import FORMATS, LAYOUTS, NVFP4_BLOCK
from narrowgauge._gemm import run_linear, run_linear_extras
from narrowgauge._moe import run_moe
from narrowgauge._options import Options
from narrowgauge._qtensor import Block, QTensor, any_dtype, has_repeats, require_takes_fp8
from narrowgauge._route import Router, settings_around_bias

__all__ = ["Linear", "MoE", "MoEBlock"]

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size

# The settings of Experts that are no tensors, and so are in no state dict.
_SETTINGS = (
    "activation",
    "limit",
    "limit_after",
    "alpha",
    "beta",
    "gated",
    "interleaved",
    "weight_on_input",
    "quantize_inputs",
)
_ROUTER_SETTINGS = ("top_k", "scoring", "renormalize", "groups", "top_groups", "scale", "group_scoring")


class _QuantizedModule(torch.nn.Module):
    """Holds tensors as buffers that move between devices and never change their dtype."""

    def __init__(self) -> None:
        super().__init__()
        self._layouts: dict[str, tuple[Block, str]] = {}

    def _hold(self, name: str, tensor: Tensor | None) -> None:
        if tensor is not None:
            # A state dict cannot be loaded into one value that stands for many.
            tensor = _detached(tensor).contiguous() if has_repeats(tensor) else _detached(tensor)
        self.register_buffer(name, tensor)

    def _hold_weight(self, name: str, weight: QTensor) -> None:
        self.register_buffer(name, _detached(weight.data))
        self._hold(f"{name}_scale", weight.scale)
        self._hold(f"{name}_zero", weight.zero)
        self._hold(f"{name}_global_scale", weight.global_scale)
        self._layouts[name] = (weight.block, weight.format)

    def _weight(self, name: str) -> QTensor:
        data, scale, zero, second = (
            getattr(self, name + part) for part in ("", "_scale", "_zero", "_global_scale")
        )
        return QTensor(data, scale, *self._layouts[name], zero=zero, global_scale=second)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _QuantizedModule:
        def keep_dtype(tensor: Tensor) -> Tensor:
            # Casts pass over integers, so the bits travel as those. Only Module.type converts integers too.
            bits = tensor.view(_INTEGERS[tensor.element_size()])
            moved = fn(bits)
            if moved is bits:
                return tensor
            return moved.view(tensor.dtype) if moved.dtype == bits.dtype else tensor.to(moved.device)

        super()._apply(keep_dtype, recurse)  # type: ignore[no-untyped-call]
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # torch would round a tensor of another dtype to the buffer's, or with `assign` keep a dtype that no kernel takes.
        exact = {}
        for name, buffer in self.named_buffers(recurse=False, remove_duplicate=False):
            key = prefix + name
            if isinstance(stored := state_dict.get(key), Tensor) and stored.dtype != buffer.dtype:
                if name not in self._layouts:
                    exact[key] = _cast_exactly(key, stored, buffer.dtype)
                elif stored.dtype in (dtypes := FORMATS[self._layouts[name][1]].dtypes):
                    exact[key] = stored.view(buffer.dtype)
                else:
                    raise ValueError(f"{key} has dtype {stored.dtype}; it must be {any_dtype(dtypes)}")
        super()._load_from_state_dict(state_dict | exact if exact else state_dict, prefix, *args, **kwargs)


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter) else tensor


def _cast_exactly(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float8_e8m0fnu and not tensor.is_floating_point():
        raise ValueError(
            f"{name} has dtype {tensor.dtype}; bytes that hold exponents must be viewed as {dtype}"
        )
    cast = tensor.to(dtype)
    if not tensor.is_meta:
        values = tensor.double()
        if (changed := values[(cast.double() != values) & ~values.isnan()]).numel():
            raise ValueError(
                f"{name} has dtype {tensor.dtype} and holds {changed[0].item()!r}; "
                f"every value must be exact in {dtype}"
            )
    return cast


class Linear(_QuantizedModule):
    """`linear` over `w`. The tensors become the module's buffers without being copied.

    Casts such as `.half()` or `.to(dtype)` leave them as they are; the result has the dtype of the input.
    """

    weight: Tensor
    weight_scale: Tensor
    bias: Tensor | None
    input_scale: Tensor | None

    def __init__(
        self,
        w: QTensor,
        bias: Tensor | None = None,
        input_scale: Tensor | None = None,
        *,
        quantize_inputs: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(w, QTensor):
            raise wrong_type("w", w, "a QTensor")
        if w.data.dim() != 2:
            raise ValueError(f"w has shape {list(w.shape)}; it must be [N, K]")
        self.out_features, self.in_features = w.shape
        require_bias("bias", bias, "[N]", (self.out_features,), "w", w.data)
        require_static_scale("input_scale", input_scale, "w", w.data)
        require_flag("quantize_inputs", quantize_inputs)
        if quantize_inputs:
            require_takes_fp8("w", w, "quantize_inputs must be False")
        elif input_scale is not None:
            raise ValueError(
                "input_scale is set and quantize_inputs is False; nothing would be quantised with it"
            )
        self.quantize_inputs = quantize_inputs
        self._hold_weight("weight", w)
        self._hold("bias", bias)
        self._hold("input_scale", input_scale)

    @property
    def w(self) -> QTensor:
        """A view of the current buffers."""
        return self._weight("weight")

    def forward(
        self,
        x: Tensor,
        *,
        add: Tensor | None = None,
        out: Tensor | None = None,
        options: Options | None = None,
    ) -> Tensor:
        """See `narrowgauge.linear`."""
        # Building a QTensor, or going through Module.__getattr__, would double the host time.
        buffers = self._buffers
        w = (buffers["weight"], buffers["weight_scale"], LAYOUTS[self._layouts["weight"]])
        bias, input_scale, zero = buffers["bias"], buffers["input_scale"], buffers["weight_zero"]
        if self.quantize_inputs and add is None and out is None and zero is None:
            return run_linear(x, w, bias, input_scale, options)
        extra = buffers["weight_global_scale"] if zero is None else zero
        return run_linear_extras(x, w, bias, input_scale, options, extra, self.quantize_inputs, add, out)

    def extra_repr(self) -> str:
        block, format = self._layouts["weight"]
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"format={format}, block={block}{'' if self.quantize_inputs else ', quantize_inputs=False'}"
        )


class MoE(_QuantizedModule):
    """`moe` over `experts`, whose tensors become the module's buffers without being copied.

    Casts such as `.half()` or `.to(dtype)` leave the weights and their scales as they are.
    """

    gate_up: Tensor
    gate_up_scale: Tensor
    down: Tensor
    down_scale: Tensor
    token_scale: Tensor | None
    hidden_scale: Tensor | None
    gate_up_bias: Tensor | None
    down_bias: Tensor | None

    def __init__(self, experts: Experts) -> None:
        super().__init__()
        if not isinstance(experts, Experts):
            raise wrong_type("experts", experts, "an Experts")
        self._hold_weight("gate_up", experts.gate_up)
        self._hold_weight("down", experts.down)
        self._hold("token_scale", experts.input_scales[0])
        self._hold("hidden_scale", experts.input_scales[1])
        self._hold("gate_up_bias", experts.biases[0])
        self._hold("down_bias", experts.biases[1])
        self._settings = {name: getattr(experts, name) for name in _SETTINGS}
        self._codes = LAYOUTS[self._layouts["gate_up"]], LAYOUTS[self._layouts["down"]]
        self._scalars = scalars_of(experts)
        extra = "global_scale" if experts.down.block == NVFP4_BLOCK else "zero"
        self._extras = f"gate_up_{extra}", f"down_{extra}"

    @property
    def experts(self) -> Experts:
        """A view of the current buffers."""
        return Experts(
            self._weight("gate_up"),
            self._weight("down"),
            input_scales=(self.token_scale, self.hidden_scale),
            biases=(self.gate_up_bias, self.down_bias),
            **self._settings,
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
        return run_moe(x, self._flat(), weights, ids, expert_map, routed_scale, add, out, options)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # Release 0.1.0 saved one static scale where a checkpoint's experts now keep their own.
        for name in ("token_scale", "hidden_scale"):
            stored, own = state_dict.get(prefix + name), self._buffers[name]
            if isinstance(stored, Tensor) and own is not None and stored.numel() == 1 < own.numel():
                state_dict = state_dict | {prefix + name: stored.reshape(1).repeat(own.numel())}
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _flat(self) -> FlatExperts:
        # Building an Experts, or going through Module.__getattr__, would double the host time.
        buffers = self._buffers
        first, second = self._codes
        return flatten(
            (
                buffers["gate_up"],
                buffers["gate_up_scale"],
                first,
                buffers["down"],
                buffers["down_scale"],
                second,
            ),
            self._scalars,
            buffers["token_scale"],
            buffers["hidden_scale"],
            buffers["gate_up_bias"],
            buffers["down_bias"],
            buffers[self._extras[0]],
            buffers[self._extras[1]],
        )

    def extra_repr(self) -> str:
        count, hidden, intermediate = self._weight("down").shape
        settings = ", ".join(
            f"{name}={value}"
            for name, value in self._settings.items()
            if name == "activation" or value is not getattr(Experts, name)  # the class holds the defaults
        )
        return f"experts={count}, hidden={hidden}, intermediate={intermediate}, {settings}"


class MoEBlock(_QuantizedModule):
    """`moe_block`. The tensors become buffers without being copied: the router's and the gate are the module's
    own, and the experts' are those of its `MoE` modules, `routed` and `shared`.

    Casts such as `.half()` or `.to(dtype)` leave them all as they are.
    """

    router_weight: Tensor
    router_bias: Tensor | None
    logit_bias: Tensor | None
    shared_gate: Tensor | None

    def __init__(
        self,
        router: Router,
        experts: Experts,
        shared: Experts | None = None,
        shared_gate: Tensor | None = None,
    ) -> None:
        super().__init__()
        require_parts(router, experts, shared)
        leader, hidden = experts.down.data, experts.down.shape[1]
        require_bias(
            "router.weight", router.weight, "[E, H]", (len(router.weight), hidden), "experts", leader
        )
        if shared is not None:
            require_device("shared", shared.down.data, "experts", leader)
            if shared.down.shape[:2] != (1, hidden):
                raise ValueError(
                    f"shared.down has shape {list(shared.down.shape)}; it must be [1, H, I], with H = {hidden}"
                )
        if shared_gate is not None:
            if shared is None:
                raise ValueError("shared_gate is set; it needs a shared expert")
            shared_gate = as_gate(shared_gate)
            require_bias("shared_gate", shared_gate, "[H]", (hidden,), "experts", leader)
        self._hold("router_weight", router.weight)
        self._hold("router_bias", router.bias)
        self._hold("logit_bias", router.logit_bias)
        self._hold("shared_gate", shared_gate)
        self.routed = MoE(experts)
        self.shared = None if shared is None else MoE(shared)
        self._settings = {name: getattr(router, name) for name in _ROUTER_SETTINGS}
        self._before_bias, self._after_bias = settings_around_bias(router)

    @property
    def router(self) -> Router:
        """A view of the current buffers."""
        return Router(self.router_weight, logit_bias=self.logit_bias, bias=self.router_bias, **self._settings)

    def forward(
        self,
        x: Tensor,
        *,
        logits: Tensor | None = None,
        expert_map: Tensor | None = None,
        add: Tensor | None = None,
        padding: Tensor | None = None,
        out: Tensor | None = None,
        options: Options | None = None,
        return_routing: bool = False,
    ) -> Tensor | Routed:
        """See `narrowgauge.moe_block`."""
        buffers = self._buffers
        router = (
            buffers["router_weight"],
            *self._before_bias,
            buffers["router_bias"],
            *self._after_bias,
            buffers["logit_bias"],
        )
        shared = NO_EXPERTS if self.shared is None else self.shared._flat()
        rest = (buffers["shared_gate"], logits, expert_map, add, padding)
        return run_block(x, router, self.routed._flat(), shared, rest, out, options, return_routing)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._settings.items())
