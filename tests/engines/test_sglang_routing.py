"""SGLang's TopK, given to `route` where no block is taken over. Its own torch code is the reference."""

from unittest import mock

import pytest
import torch
from sglang.srt.layers.moe import topk
from sglang.srt.layers.moe.utils import MoeRunnerBackend

import narrowgauge as ng
from formats import FORMATS, StoredMoE
from sglang_setup import moe_layer

pytest_plugins = ["sglang_setup"]

BIAS = torch.randn(32, generator=torch.Generator().manual_seed(1)) / 10
BIASED = {"scoring_func": "sigmoid", "correction_bias": BIAS}
GROUPED = BIASED | {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}
SCALED = {"routed_scaling_factor": 2.5, "apply_routed_scaling_factor_on_output": True}


@pytest.fixture
def choose(one_rank, monkeypatch):
    """Returns the weight of every expert for each token, and whether `route` gave them."""
    from narrowgauge.plugins.sglang import _routing

    own_id = moe_layer(StoredMoE(FORMATS["block"])).layer_id
    monkeypatch.setattr(topk, "biased_grouped_topk", topk.biased_grouped_topk_impl)

    def run(settings, *, taken_over=True, tokens=50, later=None, **arguments):
        monkeypatch.setattr(_routing, "route", mock.Mock(wraps=ng.route))
        logits = torch.randn(tokens, 32, generator=torch.Generator().manual_seed(0))
        router = topk.TopK(4, layer_id=own_id if taken_over else 99, **settings)
        vars(router.topk_config).update(later or {})
        with torch.compiler.set_stance("force_eager"):
            weights, ids, _ = router.forward_native(torch.zeros(tokens, 8), logits, **arguments)
        return torch.zeros_like(logits).scatter(1, ids.long(), weights.float()), _routing.route.called

    return run


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"renormalize": False},
        SCALED,
        BIASED,
        BIASED | SCALED,
        GROUPED,
        GROUPED | SCALED,
        GROUPED | {"routed_scaling_factor": 2.5},
        GROUPED | {"scoring_func": "softmax", "fused_shared_experts_scaling_factor": 1},  # as GLM-4 has it
        GROUPED | {"correction_bias": None},
        GROUPED | SCALED | {"correction_bias": None, "scoring_func": "softmax", "renormalize": False},
        BIASED | SCALED | {"scoring_func": "sqrtsoftplus"},
    ],
)
def test_the_same_experts_get_the_same_weights(choose, settings):
    (ours, routed_here), (expected, also_here) = choose(settings), choose(settings, taken_over=False)
    assert routed_here and not also_here
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize(
    ("settings", "arguments", "reason"),
    [
        ({"scoring_func": "sigmoid"}, {}, "sigmoid without a bias"),
        ({"correction_bias": BIAS}, {}, "softmax with a bias"),
        (BIASED | {"renormalize": False}, {}, "do not renormalise"),
        (GROUPED | {"correction_bias": BIAS[None]}, {}, "their bias is not"),
        (GROUPED | {"correction_bias": BIAS.double()}, {}, "their bias is not"),
        (GROUPED | {"num_expert_group": 16, "topk_group": 1}, {}, "uneven"),
        ({"custom_routing_function": topk.fused_topk_torch_native}, {}, "custom_routing_function"),
        ({}, {"num_token_non_padded": torch.tensor(50)}, "padding"),
        (GROUPED, {"dynamic_expert_bias": BIAS.expand(50, -1)}, "dynamic_expert_bias"),
    ],
)
def test_other_routing_stays_sglangs_even_if_strict(choose, policy, settings, arguments, reason):
    weights, routed_here = choose(settings, **arguments)
    assert not routed_here and any(reason in line for line in policy.logged)
    assert torch.equal(weights, choose(settings, taken_over=False, **arguments)[0])


@pytest.mark.parametrize(
    ("later", "reason"),
    [
        ({"runner_backend": MoeRunnerBackend.FLASHINFER_TRTLLM_ROUTED}, "takes logits"),
        ({"shared_experts": topk.SharedExpertsConfig(use_waterfill=True)}, "use_waterfill"),
    ],
)
def test_settings_that_sglang_binds_later_count_too(choose, policy, later, reason):
    assert not choose({}, later=later)[1] and any(reason in line for line in policy.logged)


def test_sglang_routes_large_batches(choose):
    assert not choose({}, tokens=257)[1]
