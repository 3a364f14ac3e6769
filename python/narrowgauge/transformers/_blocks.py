"""`moe_block` in the place of the steps of transformers' MoE blocks.

A block keeps its modules, its names and its base class. Only its `forward` changes.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional
from torch.nn.modules import module as every_module
from transformers import PreTrainedModel

from narrowgauge._block import NO_EXPERTS, run_block
from narrowgauge._route import Router, settings_around_bias
from narrowgauge.checkpoint._config import CONFIG, Settings
from narrowgauge.checkpoint._routing import ROUTER_KEYS, Routing, read_routing
from narrowgauge.transformers._experts import QuantizedExperts

_ROUTERS = ("gate", "router")
_SHARED = ("shared_experts", "shared_expert")
_SHARED_GATE = "shared_expert_gate"
_BIAS = "e_score_correction_bias"
# The blocks that return a pair, and what its second part is.
_PAIRS = {"GptOssMLP": "weights", "Llama4TextMoe": "logits"}


class FusedBlock(torch.nn.Module):
    """Routes and runs the experts in one call. The model's own modules still run a shared expert."""

    unfused: Any  # the class that transformers has for this block
    _router_name: str
    _shared_name: str | None
    _routing: Routing
    _settings: tuple[tuple[Any, ...], tuple[Any, ...]]  # the op's arguments before and after the bias
    _router_was: tuple[Any, dict[str, Any]]
    _block_was: dict[str, Any]
    _forwards_were: tuple[Callable[..., Any], Callable[..., Any]]  # of the block's class and the router's

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        modules: dict[str, Any] = self._modules
        router, experts = modules[self._router_name], modules["experts"]
        if self._is_changed(router, experts):
            return self.unfused.forward(self, hidden_states, *args, **kwargs)
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        if router._forward_hooks:  # transformers records router_logits by them
            router(x, *self._buffers.values())
        add = None if self._shared_name is None else modules[self._shared_name](x)
        if _SHARED_GATE in modules:
            add = modules[_SHARED_GATE](x).sigmoid() * add
        add = None if add is None else add.to(x.dtype)  # autocast may have changed it

        bias, logit_bias = _biases(self, router, self._routing)
        flat = (router.weight, *self._settings[0], bias, *self._settings[1], logit_bias)
        second = _PAIRS.get(self.unfused.__name__)
        result: Any = run_block(
            x,
            flat,
            experts._flat(),
            NO_EXPERTS,
            (None, None, None, add, None),
            None,
            None,
            second == "weights",
        )
        if second == "weights":
            return result[0].view(hidden_states.shape), result[1].to(x.dtype)
        if second == "logits":
            return result, functional.linear(x, router.weight)
        return result.view(hidden_states.shape)

    def _is_changed(self, router: Any, experts: Any) -> bool:
        """Whether a program has hooked, replaced or adjusted a step that the one call would pass over."""
        if type(router) is not self._router_was[0] or not isinstance(experts, QuantizedExperts):
            return True
        forwards = self._forwards_were
        if self.unfused.forward is not forwards[0] or self._router_was[0].forward is not forwards[1]:
            return True
        if every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
            return True
        for module, was in ((router, self._router_was[1]), (self, self._block_was)):
            for name, value in was.items():
                if getattr(module, name) != value:
                    return True
        steps: tuple[Any, Any] = router, experts
        for step in steps:
            if step._forward_pre_hooks or "forward" in step.__dict__:
                return True
            for hook in step._forward_hooks.values():
                if step is experts or getattr(hook, "__name__", "") != "output_capturing_hook":
                    return True
        return False

    def __reduce_ex__(self, protocol: Any) -> Any:
        # pickle cannot find a class that is made at run time.
        return _empty_block, (self.unfused,), self.__getstate__()  # type: ignore[no-untyped-call]


def fuse_blocks(model: PreTrainedModel) -> None:
    """Changes each block that computes what `moe_block` does. The others keep their own steps."""
    config = Settings(Path(CONFIG), model.config.get_text_config().to_dict())
    for name, block in model.named_modules():
        if isinstance(getattr(block, "experts", None), QuantizedExperts):
            try:
                _fuse(block, config, read_routing(config, name))
            except ValueError:
                continue


def _fuse(block: Any, config: Settings, routing: Routing) -> None:
    children = {name for name, child in block.named_children() if not isinstance(child, torch.nn.Identity)}
    router_name, shared_name = (
        next((n for n in names if n in children), None) for names in (_ROUTERS, _SHARED)
    )
    if router_name is None or children - {router_name, shared_name, "experts", _SHARED_GATE}:
        return
    module = getattr(block, router_name)
    held = {*module.state_dict(), *block._parameters, *block._buffers}
    wanted = {"bias": {_BIAS}, "logit_bias": {"bias"}}.get(routing.bias_is or "", set())
    if held != {"weight", *wanted} or not all(
        _is_as_built(part, config, routing) for part in (block, module)
    ):
        return
    bias, logit_bias = _biases(block, module, routing)
    router = Router(module.weight, bias=bias, logit_bias=logit_bias, **routing.settings)
    block._router_name, block._shared_name, block._routing = router_name, shared_name, routing
    block._settings = settings_around_bias(router)
    block._router_was, block._block_was = (type(module), _numbers(module)), _numbers(block)
    block._forwards_were = type(block).forward, type(module).forward
    block.__class__ = _fused_class(block.__class__)


def _is_as_built(module: Any, config: Settings, routing: Routing) -> bool:
    """Whether it has transformers' own code and the config's settings, from which `routing` was read."""
    code = getattr(type(module).forward, "__code__", None)  # a wrapper may have copied the function's name
    if code is None or not Path(code.co_filename).is_relative_to(Path(transformers.__file__).parent):
        return False
    stated = {key: config.values.get(key) for key in ROUTER_KEYS}
    stated |= {"top_k": routing.top_k, "num_group": stated["n_group"]}
    return all(value is None or vars(module).get(key, value) == value for key, value in stated.items())


def _biases(block: Any, router: Any, routing: Routing) -> tuple[Tensor | None, Tensor | None]:
    if routing.bias_is == "bias":
        return getattr(block if block._buffers else router, _BIAS), None
    return None, router.bias if routing.bias_is else None


def _numbers(module: torch.nn.Module) -> dict[str, Any]:
    """Its settings, such as top_k."""
    values = vars(module).items()
    return {n: v for n, v in values if isinstance(v, (int, float)) and n != "training" and n[0] != "_"}


@cache
def _fused_class(unfused: type) -> type:
    return type(unfused.__name__, (FusedBlock, unfused), {"unfused": unfused, "__module__": __name__})


def _empty_block(unfused: type) -> object:
    return object.__new__(_fused_class(unfused))
