"""The search for an engine's settings that the plug-ins were not written for."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pytest
import torch

from narrowgauge.plugins._settings import unknown_argument, unknown_parameter, unknown_setting


class Dispatch(NamedTuple):
    tokens: Any
    extra: Any = None
    factor: float = 1.0


@dataclass
class Config:
    tokens: Any
    extra: Any = None
    factor: float = 1.0
    skipped: list[str] = field(default_factory=list)
    deferred: bool = field(default=False, init=False)


class Layer:
    def __init__(self, tokens, extra=None, factor=1.0, not_kept=3, **rest):
        self.tokens, self.extra, self.factor = tokens, extra, factor


@pytest.mark.parametrize("kind", [Dispatch, Config, Layer])
def test_defaults_and_known_settings_pass(kind):
    assert unknown_setting(kind(torch.ones(2), factor=1), {"tokens"}) is None
    assert unknown_setting(kind(torch.ones(2), factor=2), {"tokens", "factor"}) is None


@pytest.mark.parametrize("kind", [Dispatch, Config, Layer])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("extra", (torch.ones(2),)),
        ("extra", False),
        ("extra", 0),
        ("factor", 0),
        ("factor", None),
        ("factor", torch.ones(2)),
    ],
)
def test_any_other_value_is_named(kind, name, value):
    reason = unknown_setting(kind(torch.ones(2), **{name: value}), {"tokens"})
    assert reason == f"it does not know {name}, set in {kind.__name__}"


def test_a_field_without_a_default_counts_unless_it_is_none():
    assert "tokens" in unknown_setting(Dispatch(False), set())
    assert unknown_setting(Dispatch(None), set()) is None


def test_a_flag_that_is_none_is_off():
    config = Config(None)
    config.deferred = None
    assert unknown_setting(config, set()) is None


def test_fields_that_have_factories_or_are_set_later_count():
    config = Config(None, skipped=["gate"])
    config.deferred = True
    assert "skipped, deferred" in unknown_setting(config, set())


def test_keywords_count_unless_they_are_none_or_false():
    given = {"ids": torch.ones(2), "bias": None, "fused": False}
    assert unknown_argument("f", given, {"ids"}) is None
    reason = unknown_argument("f", given | {"bias": torch.zeros(2), "fused": True, "limit": 0.0}, {"ids"})
    assert reason == "it does not know bias, fused, limit, set in the call of f"


def test_a_layers_other_tensors_count():
    assert unknown_parameter(torch.nn.Linear(2, 2, bias=False), {"weight"}) is None
    assert "bias" in unknown_parameter(torch.nn.Linear(2, 2), {"weight"})
    assert unknown_parameter(torch.nn.Linear(2, 2), set(), ("w",)) == "it does not know weight, set in Linear"
