"""The whole MoE block, beside the same block from separate calls, and beside its routed experts alone."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch.nn.functional import linear

import narrowgauge as ng
from narrowgauge.bench.check import expert_of, expert_output
from narrowgauge.bench.models import frame_of
from narrowgauge.bench.operands import bytes_of
from narrowgauge.bench.suites.moe import Layer, MoeCall, draw_until_cold, layers_of
from narrowgauge.bench.suites.request import Request
from narrowgauge.bench.workload import Bound, Call, Series, Workload
from narrowgauge.selftest import reference

_GPU_MODELS = ("deepseek-v3", "qwen3-30b-a3b", "qwen3-next")
_GPU_TOKENS = (1, 4, 16, 64, 256)
_CPU_TOKENS = (1, 4, 16)
_BIAS_DEVIATION = 0.002  # small beside the gaps between scores, so that routing stays about uniform
_SPARE_TOKENS = 16


@dataclass(frozen=True)
class BlockCall(Call):
    """ng.moe_block. `routed` holds the routing that its router must find."""

    routed: MoeCall
    router: ng.Router
    shared: ng.Experts | None
    shared_gate: torch.Tensor | None  # [1, H]

    def bind(self) -> Bound:
        x, experts = self.routed.x, self.routed.experts
        return functools.partial(
            ng.moe_block, x, self.router, experts, shared=self.shared, shared_gate=self.shared_gate
        )

    def rows(self) -> tuple[list[int], ...]:
        return self.routed.rows()

    def expected(self) -> torch.Tensor:
        out, x = self.routed.expected(), self.routed.x[self.rows()].float()
        if self.shared is None:
            return out
        factor = 1 if self.shared_gate is None else linear(x, self.shared_gate.float()).sigmoid()
        return out + factor * expert_output(self.shared, 0, x)


@dataclass(frozen=True)
class SeparateCalls(Call):
    """A block as an engine builds it without ng.moe_block."""

    block: BlockCall

    def bind(self) -> Bound:
        return functools.partial(self._run)

    def rows(self) -> tuple[list[int], ...]:
        return self.block.rows()

    def expected(self) -> torch.Tensor:
        # Its logits are bf16, and some tokens pick another expert for that.
        routed, router = self.block.routed, self.block.router
        weights, ids, _ = reference.route_tokens(routed.x, router, linear(routed.x, router.weight))
        return replace(self.block, routed=replace(routed, weights=weights.float(), ids=ids)).expected()

    def _run(self, options: ng.Options | None = None) -> torch.Tensor:
        block, x = self.block, self.block.routed.x
        weights, ids = ng.route(linear(x, block.router.weight), **reference.route_settings(block.router))
        add = None if block.shared is None else _mlp(x, block.shared, options)
        if add is not None and block.shared_gate is not None:
            add = add * linear(x, block.shared_gate).sigmoid()
        return ng.moe(x, block.routed.experts, weights, ids, add=add, options=options)


def _mlp(x: torch.Tensor, expert: ng.Experts, options: ng.Options | None) -> torch.Tensor:
    project = functools.partial(ng.linear, quantize_inputs=expert.quantize_inputs, options=options)
    gate_up = project(x, expert_of(expert.gate_up, 0), input_scale=expert.input_scales[0])
    hidden = ng.act_and_mul(gate_up, activation=expert.activation, limit=expert.limit)
    return project(hidden, expert_of(expert.down, 0), input_scale=expert.input_scales[1])


def _rows(count: int, width: int, generator: torch.Generator, deviation: float = 1) -> torch.Tensor:
    return (torch.randn(count, width, device=generator.device, generator=generator) * deviation).bfloat16()


def _draw_router(layer: Layer, generator: torch.Generator) -> ng.Router:
    model, frame = layer.model, frame_of(layer.model)
    weight = _rows(model.experts, model.hidden, generator, 1 / math.sqrt(model.hidden))
    bias = _rows(1, model.experts, generator, _BIAS_DEVIATION)[0].float() if frame.score_bias else None
    return ng.Router(
        weight,
        model.top_k,
        scoring=frame.scoring,
        bias=bias,
        groups=frame.groups,
        top_groups=frame.top_groups,
        scale=frame.scale,
    )


def _draw_routed(layer: Layer, router: ng.Router, tokens: int, generator: torch.Generator) -> MoeCall:
    """Tokens whose choice no FP32 rounding can change, or a right result might fail its check."""
    x = _rows(2 * tokens + _SPARE_TOKENS, layer.model.hidden, generator)
    weights, ids, too_close = reference.route_tokens(x, router)
    clear = too_close.int().argsort(stable=True)[:tokens]
    return MoeCall(x[clear], layer.copy(0), weights[clear].float(), ids[clear].int())


def _renumbered(router: ng.Router, routed: MoeCall, order: torch.Tensor) -> tuple[ng.Router, MoeCall]:
    """Expert i becomes the one that was order[i]. The router's weights are new, so they are cold too."""
    bias = None if router.bias is None else router.bias[order]
    ids = order.argsort()[routed.ids.long()].int()
    return replace(router, weight=router.weight[order], bias=bias), replace(routed, ids=ids)


def make_workload(layer: Layer, tokens: int, cold_bytes: int) -> Workload[BlockCall]:
    """As the layer's, and each call has a router and a shared expert of its own."""
    model, frame, device = layer.model, frame_of(layer.model), layer.stock.device
    generator = torch.Generator(device).manual_seed(tokens)
    router = _draw_router(layer, generator)
    drawn, hits, period = draw_until_cold(
        layer,
        tokens,
        cold_bytes,
        lambda: _draw_routed(layer, router, tokens, generator),
        lambda call: call.ids,
    )

    # Renumbering experts within their groups changes no choice, and lets a period's calls take different ones.
    experts = torch.arange(model.experts, device=device).view(frame.groups, -1)
    used = [call.ids.flatten().bincount(minlength=model.experts).view_as(experts) > 0 for call in drawn]
    width = int(torch.stack(used).sum(-1).max())
    calls_per_copy = min(experts.shape[1] // width, period)
    shuffled = torch.randperm(experts.shape[1], device=device, generator=generator)
    shared = Layer(replace(model, experts=1, top_k=1), layer.stock, layer.scheme)
    calls = []
    for index, routed in enumerate(drawn):
        copy, place = divmod(index % period, calls_per_copy)
        order = experts
        if calls_per_copy > 1:
            used_first = experts.gather(1, (~used[index]).int().argsort(dim=1, stable=True))
            order = used_first.roll(place * width, dims=1)[:, shuffled]
        own_router, routed = _renumbered(router, replace(routed, experts=layer.copy(copy)), order.flatten())
        gate = _rows(1, model.hidden, generator, 1 / math.sqrt(model.hidden)) if frame.shared_gate else None
        calls.append(BlockCall(routed, own_router, shared.copy(index) if frame.shared else None, gate))

    small = (router.weight, router.bias, calls[0].shared_gate)
    always = sum(bytes_of(part) for part in small if part is not None) + frame.shared * layer.expert_bytes
    rows = 6 * (model.top_k + frame.shared) * layer.intermediate + 2 * (model.experts + frame.shared_gate)
    return Workload(
        calls=calls,
        bytes_moved=[hit * layer.expert_bytes + always + 2 * drawn[0].x.nbytes for hit in hits],
        flop=tokens * model.hidden * rows,
        cycled_bytes=period * min(hits) * layer.expert_bytes,
        tolerance=layer.tolerance,
        options=ng.Options(fast_accumulate=layer.scheme.fast_accumulate),
    )


def _table(request: Request, layer: Layer) -> Series:
    @functools.lru_cache(maxsize=1)  # for the calls beside it
    def make(tokens: int) -> Workload[BlockCall]:
        return make_workload(layer, tokens, request.cold_bytes)

    return Series(
        suite="block",
        shape=f"{layer.description}; {', '.join(frame_of(layer.model).notes)}",
        variant=layer.scheme.label,
        axis="tokens",
        sizes=request.sizes or (_GPU_TOKENS if request.on_gpu else _CPU_TOKENS),
        make=make,
        scheme=layer.scheme,
        model=layer.model,
        beside={
            "separate": lambda tokens: make(tokens).with_calls(SeparateCalls),
            "routed": lambda tokens: make(tokens).with_calls(lambda call: call.routed),
        },
    )


def series(request: Request) -> Iterator[Series]:
    """Each model in each scheme."""
    return (_table(request, layer) for layer in layers_of(request, "block", _GPU_MODELS))
