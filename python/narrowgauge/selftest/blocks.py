"""Calls of `ng.moe_block`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import narrowgauge as ng
from narrowgauge.selftest import reference
from narrowgauge.selftest.calls import summary
from narrowgauge.selftest.checks import Check, Checker, element_check, moe_checks, worst_row_error
from narrowgauge.selftest.layers import LayerCall
from narrowgauge.selftest.memory import Layout, column_major, laid_out, tensors_in

_WEIGHT_ERROR = 1e-3  # a softmax turns a logit's absolute error into a relative one


@dataclasses.dataclass(frozen=True, repr=False)
class BlockCall(LayerCall):
    """The arguments of `ng.moe_block`, other than `out`."""

    x: Tensor
    router: ng.Router
    shared: ng.Experts | None = None
    shared_gate: Tensor | None = None
    logits: Tensor | None = None
    expert_map: Tensor | None = None
    add: Tensor | None = None

    def __repr__(self) -> str:
        given = {"router": self.router.weight, "logit_bias": self.router.logit_bias}
        named: dict[str, Any] = given | reference.route_settings(self.router) | self.keywords
        named["shared"] = self.shared and self.shared.down
        parts = [f"{name} {summary(value)}" for name, value in named.items() if value is not None]
        return f"moe_block({'; '.join(parts)}; {self.layer_summary()})"

    @property
    def function(self) -> Callable[..., Tensor]:
        return ng.moe_block

    @property
    def args(self) -> tuple[Any, ...]:
        return self.x, self.router, self.experts

    @property
    def keywords(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("shared", "shared_gate", "logits", "expert_map", "add")
        }

    @property
    def routing(self) -> Tensor:
        """What decides it: the logits, or else the tokens."""
        return self.x if self.logits is None else self.logits

    def tensors(self) -> list[Tensor]:
        weights = self.experts.gate_up, self.experts.down, self.router.weight
        return tensors_in(*weights, self.x, self.shared_gate, self.logits, self.expert_map, self.add)

    def with_routing(self, routing: Tensor) -> "BlockCall":
        return self.but(x=routing) if self.logits is None else self.but(logits=routing)

    def with_weights(self, change: Callable[[ng.QTensor], ng.QTensor]) -> "BlockCall":
        shared = self.shared and dataclasses.replace(
            self.shared, gate_up=change(self.shared.gate_up), down=change(self.shared.down)
        )
        return super().with_weights(change).but(shared=shared)

    def with_layouts(self, layout: Layout, scale_layout: Layout = column_major) -> "BlockCall":
        matrices = {name: laid_out(getattr(self, name), layout) for name in ("x", "logits", "add")}
        vectors = {
            name: laid_out(getattr(self, name), column_major) for name in ("shared_gate", "expert_map")
        }
        router = dataclasses.replace(self.router, weight=layout(self.router.weight))
        return self.with_padded_weights(scale_layout).but(router=router, **matrices, **vectors)

    def with_unused_parts_poisoned(self) -> "BlockCall":
        """In place: the experts that no token picks."""
        count = self.experts.down.shape[0]
        ids = reference.route_tokens(self.x, self.router, self.logits)[1]
        local = reference.local_ids(ids, count, self.expert_map)
        self.poison_experts(reference.slots_of_each_expert(local, count) == 0)
        return self

    def checker(self) -> Checker:
        """A token whose choice is too close to call is not checked."""
        weights, ids, too_close = reference.route_tokens(self.x, self.router, self.logits)
        expected = reference.moe(self.x, self.experts, weights, ids, expert_map=self.expert_map, add=self.add)
        if self.shared is not None:
            expected += reference.shared_expert(self.x, self.shared, self.shared_gate)
        bound = max(worst_row_error(part) for part in (self.experts, self.shared) if part is not None)
        returned = self._returned_routing_checks(weights, ids, ~too_close[:, None])
        return lambda out: [*returned, *moe_checks(out, expected, ~too_close, bound)]

    def _returned_routing_checks(self, weights: Tensor, ids: Tensor, clear: Tensor) -> list[Check]:
        """Sorted by id, since rounding may swap two of the chosen experts."""
        _, *routing = ng.moe_block(
            self.x, self.router, self.experts, **self.keywords, options=self.options, return_routing=True
        )
        (found_weights, found_ids), (weights, ids) = _by_id(*routing), _by_id(weights, ids)
        near = torch.isclose(found_weights.double(), weights, rtol=_WEIGHT_ERROR, atol=0)
        return [
            element_check("returned other ids than the best", (found_ids != ids) & clear, found_ids, ids),
            element_check("returned weights too far from float64", ~near & clear, found_weights, weights),
        ]


def _by_id(weights: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    ids, order = ids.sort(dim=1)
    return weights.gather(1, order), ids
