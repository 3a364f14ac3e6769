"""What compat.deep_gemm lacks goes to an installed DeepGEMM, or is refused by name."""

import importlib
import sys
import types
from unittest import mock

import pytest
import torch

import narrowgauge.compat.deep_gemm as deep_gemm
from narrowgauge.compat.deep_gemm import _upstream
from support.adapters import pair, random_activations

K = 384


@pytest.fixture(autouse=True)
def no_deep_gemm_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_gemm", None)
    monkeypatch.setattr(_upstream, "_real", None)
    monkeypatch.setattr(_upstream, "settings", {})


@pytest.mark.parametrize("stand_in", [None, deep_gemm])
def test_what_is_lacking_is_named(monkeypatch, stand_in):
    monkeypatch.setitem(sys.modules, "deep_gemm", stand_in)
    with pytest.raises(AttributeError, match="deep_gemm.fp8_mqa_logits"):
        deep_gemm.fp8_mqa_logits  # noqa: B018
    with pytest.raises(ModuleNotFoundError, match="lacks deep_gemm.testing, and no installed DeepGEMM"):
        from narrowgauge.compat.deep_gemm.testing import calc_diff  # noqa: F401
    with pytest.raises(ImportError, match="lacks deep_gemm.fp8_mqa_logits"):
        from narrowgauge.compat.deep_gemm import fp8_mqa_logits  # noqa: F401
    assert not hasattr(deep_gemm.utils.math, "per_token_cast_to_fp4")
    a = random_activations((2, 4, K), "cpu")
    with pytest.raises(NotImplementedError, match="enable_overlap"):
        deep_gemm.fp8_m_grouped_gemm_nt_masked(pair(a), pair(a), None, None, 1, enable_overlap=True)
    with pytest.raises(NotImplementedError, match="torch.uint8"):
        deep_gemm.fp8_gemm_nt((a.data, a.scale.byte()), pair(a), None)


@pytest.fixture
def other_folder(tmp_path, monkeypatch):
    """A package named deep_gemm, in which a function hides the submodule of its name, as in the real one."""
    for path, text in {
        "__init__": "from . import testing\nfrom .utils import math\ndef fp8_gemm_nt(*args, **rest): calls.append(rest)\ncalls = []",
        "testing/__init__": "from .bench import bench",
        "testing/bench": "def bench(): ...",
        "testing/late": "",
        "legacy": "from deep_gemm import calls",
        "utils/__init__": "",
        "utils/dist": "",
        "utils/math": "",
    }.items():
        file = tmp_path / "deep_gemm" / f"{path}.py"
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "deep_gemm")
    with (
        mock.patch.dict(sys.modules),
        mock.patch.dict(vars(deep_gemm)),
        mock.patch.dict(vars(deep_gemm.utils)),
    ):
        yield tmp_path / "deep_gemm"


def test_submodules_are_the_real_ones(other_folder):
    other_package = importlib.import_module("deep_gemm")
    from narrowgauge.compat.deep_gemm.testing.bench import bench

    from narrowgauge.compat.deep_gemm import legacy

    assert legacy is other_package.legacy and bench is other_package.testing.bench
    for name in ("testing", "testing.bench", "testing.late", "utils.dist"):
        module = importlib.import_module(f"{deep_gemm.__name__}.{name}")
        assert module is sys.modules[f"deep_gemm.{name}"] and module.__spec__.name == f"deep_gemm.{name}"
    assert importlib.import_module(f"{deep_gemm.__name__}.utils.math").__name__.startswith("narrowgauge.")
    with pytest.raises(ModuleNotFoundError, match="lacks deep_gemm.testing.absent"):
        importlib.import_module(f"{deep_gemm.__name__}.testing.absent")


def test_what_is_lacking_is_forwarded_with_the_settings(monkeypatch):
    calls = []
    other = types.ModuleType("deep_gemm")
    other.set_num_sms = calls.append
    other.fp8_mqa_logits = object()
    other.fp8_gemm_nt = lambda *args, **kwargs: calls.append(kwargs["recipe"])
    monkeypatch.setitem(sys.modules, "deep_gemm", other)
    deep_gemm.set_num_sms(100)
    assert deep_gemm.fp8_mqa_logits is other.fp8_mqa_logits
    deep_gemm.set_num_sms(90)
    a = pair(random_activations((4, K), "cpu"))
    deep_gemm.fp8_gemm_nt(a, a, None, recipe=(1, 32, 32))
    assert calls == [100, 90, (1, 32, 32)]


def test_the_real_package_is_found_where_ours_has_taken_its_name(other_folder):
    sys.modules["deep_gemm"] = deep_gemm
    from deep_gemm import calls, legacy
    from deep_gemm.testing.bench import bench
    from deep_gemm.utils.math import align

    a = pair(random_activations((4, K), "cpu"))
    deep_gemm.fp8_gemm_nt(a, a, None, alpha=2.0)
    assert [call["alpha"] for call in calls] == [2.0] and legacy.calls is calls
    assert bench is deep_gemm.testing.bench and bench.__code__.co_filename.startswith(str(other_folder))
    assert align is deep_gemm.align and sys.modules["deep_gemm"] is deep_gemm


@pytest.mark.parametrize(
    ("name", "positional", "option"),
    [
        ("fp8_gemm_nt", [], {"alpha": 0.0}),
        ("fp8_gemm_nt", [], {"epilogue": object()}),
        ("m_grouped_fp8_gemm_nt_contiguous", ["layout"], {"epilogue": object()}),
        ("fp8_m_grouped_gemm_nt_masked", ["counts", 1], {"epilogue": object()}),
        ("fp8_m_grouped_gemm_nt_masked", ["counts", 1], {"enable_overlap": True}),
        ("fp8_m_grouped_gemm_nt_masked", ["counts", 1], {"signal": torch.zeros(1)}),
    ],
)
def test_an_option_that_is_lacking_is_refused_or_forwarded(monkeypatch, name, positional, option):
    a = pair(random_activations((4, K), "cpu"))
    with pytest.raises(NotImplementedError, match=f"{name} with {next(iter(option))}"):
        getattr(deep_gemm, name)(a, a, "d", *positional, **option)
    other = mock.Mock(__name__="deep_gemm")
    monkeypatch.setitem(sys.modules, "deep_gemm", other)
    getattr(deep_gemm, name)(a, a, "d", *positional, **option)
    getattr(other, name).assert_called_once_with(a, a, "d", *positional, compiled_dims="nk", **option)


def test_a_deep_gemm_that_cannot_be_deterministic_does_not_stand_in_while_that_is_asked_for(monkeypatch):
    other = types.ModuleType("deep_gemm")
    other.fp8_mqa_logits = object()
    monkeypatch.setitem(sys.modules, "deep_gemm", other)
    deep_gemm.use_deterministic_algorithms(True)
    with pytest.raises(AttributeError, match="use_deterministic_algorithms"):
        deep_gemm.fp8_mqa_logits  # noqa: B018
    deep_gemm.use_deterministic_algorithms(False)
    assert deep_gemm.fp8_mqa_logits is other.fp8_mqa_logits
