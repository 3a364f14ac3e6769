"""Gives the routing, the routed experts and the shared expert to `moe_block`, in place of vLLM's runner."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import MoEPrepareAndFinalizeNoDPEPModular
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder

from narrowgauge import Experts, moe_block
from narrowgauge.plugins._hooks import Hook
from narrowgauge.plugins._layers import MOST_BLOCK_TOKENS
from narrowgauge.plugins._policy import first
from narrowgauge.plugins._settings import names, unknown_setting
from narrowgauge.plugins.vllm import _groups, _known
from narrowgauge.plugins.vllm._experts import NarrowgaugeStandardExperts
from narrowgauge.plugins.vllm._routing import as_router, is_plain_product, router_obstacle
from narrowgauge.plugins.vllm._shared import as_shared, shared_obstacle
from narrowgauge.plugins.vllm._state import options, policy

_MOST_UNPADDED = 2  # vLLM captures a graph for one token and for two

# Their `apply` does nothing but call the kernel.
_METHODS = _groups.KINDS.keys() | names("""
    CompressedTensorsW4A8Fp8MoEMethod CompressedTensorsW8A8Fp8MoEMethod Fp8MoEMethod ModelOptFp8MoEMethod
""")


def _padding(tokens: int, config: Any) -> Tensor | None:
    """Which rows only fill the batch up to a graph's size. vLLM sends them to no expert."""
    may_be_padded = _MOST_UNPADDED < tokens <= (config.max_capture_size or 0)
    return get_moe_padding_mask(tokens) if may_be_padded else None


def _obstacle(runner: Any) -> str | None:
    layer, config = runner.routed_experts, runner.moe_config
    method = layer.quant_method
    are_local = type(method.moe_kernel.prepare_finalize) is MoEPrepareAndFinalizeNoDPEPModular
    are_local = are_local and config.dp_size == config.pcp_size == 1 and not config.is_sequence_parallel
    reason = first(
        (type(runner) is not MoERunner, f"their runner is a {type(runner).__name__}"),
        (
            type(layer).forward_modular is not RoutedExperts.forward_modular,
            f"they are {type(layer).__name__}",
        ),
        (type(method).__name__ not in _METHODS, f"they use {type(method).__name__}"),
        (not are_local, "their tokens cross to other ranks"),
        (envs.VLLM_BATCH_INVARIANT, "a token must be routed alike in every batch"),
        (layer.apply_router_weight_on_input, "they apply the router's weights to the input"),
    )
    return reason or router_obstacle(runner.router) or unknown_setting(runner, _known.RUNNER)


def _run(runner: Any, experts: Experts, x: Tensor, logits: Tensor, mlp: Any = None) -> Tensor:
    gate, bias, given = runner.gate, None, None
    if len(x) <= MOST_BLOCK_TOKENS and is_plain_product(gate):
        weight, bias = gate.weight, gate.bias
    else:
        given = logits if gate is None else gate(x)[0]
        weight = x[:1].expand(given.shape[1], -1)  # only its shape is read
    shared, shared_gate = (None, None) if mlp is None else as_shared(mlp)
    # The runner applies its own factor afterwards, to what it takes for the routed part.
    router = as_router(runner.router, weight, bias, 1 if mlp is None else runner.routed_scaling_factor)
    return moe_block(
        x,
        router,
        experts,
        shared=shared,
        shared_gate=shared_gate,
        logits=given,
        expert_map=runner.expert_map,
        padding=_padding(len(x), runner.moe_config),
        options=options(experts),
    )


def _run_with_shared(runner: Any, experts: Experts, x: Tensor, logits: Tensor, shared_input: Tensor) -> Any:
    """Returns the shared part and the routed part, which the runner adds."""
    shared = runner.shared_experts

    def obstacle() -> str | None:
        reason = first(
            (not shared_input.is_set_to(x), "they have an input of their own"),
            (
                x.dtype == torch.float16 and runner.routed_scaling_factor != 1,
                "their sum may overflow float16",
            ),
        )
        return reason or shared_obstacle(shared._layer, experts)

    what = "the shared experts inside MoE blocks"
    if len(x) <= MOST_BLOCK_TOKENS and policy.takes(what, x.device, obstacle, extra=True):
        return _run(runner, experts, x, logits, shared._layer), torch.zeros_like(x)
    overlaps = shared.maybe_forward_async(shared_input)
    shared(shared_input, SharedExpertsOrder.NO_OVERLAP)
    routed = _run(runner, experts, x, logits)
    if overlaps:
        shared.wait()
    return shared.output, routed


def _forward(
    original: Hook,
    self: Any,
    hidden_states: Tensor,
    router_logits: Tensor,
    shared_experts_input: Tensor | None,
    input_ids: Tensor | None = None,
) -> Any:
    layer, x, shared_input = self.routed_experts, hidden_states, shared_experts_input
    if shared_input is None and self.shared_experts is not None:  # from `_split_input`
        shared_input = x
    ours = getattr(layer.quant_method.moe_kernel, "fused_experts", None)
    if not (
        isinstance(ours, NarrowgaugeStandardExperts)
        and len(x)
        and policy.takes("the routing of MoE layers", x.device, lambda: _obstacle(self), extra=True)
    ):
        return original(self, x, router_logits, shared_input, input_ids)
    experts = ours.as_experts(
        layer.w13_weight, layer.w2_weight, layer.activation, (ours.a1_scale, ours.a2_scale)
    )
    if self.shared_experts is None or shared_input is None:
        return _run(self, experts, x, router_logits)
    return _run_with_shared(self, experts, x, router_logits, shared_input)


def _split_input(original: Hook, self: Any, hidden_states: Tensor) -> Any:
    """Where the shared expert reads the routed experts' tokens, None stands for its input until `_forward`.

    torch.compile would pass a copy, which looks like another input. A caller that has one skips this step.
    """
    routed, shared = original(self, hidden_states)
    is_plain = type(self) is MoERunner and self.routed_output_transform is None
    is_unpadded = hidden_states.shape[-1] == self.moe_config.hidden_dim
    return routed, None if is_plain and is_unpadded and shared is routed else shared


_RUNNER = "vllm.model_executor.layers.fused_moe.runner.moe_runner.MoERunner"

HOOKS: dict[str, Hook] = {
    f"{_RUNNER}._forward_impl": _forward,
    f"{_RUNNER}.apply_routed_input_transform": _split_input,
}
