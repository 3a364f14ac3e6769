"""Keeps the engines on this machine's CPU and off the network, and switches the plug-in on."""

import importlib.util
import os
import sys
import tempfile
from unittest import mock

import pytest

_CACHE = tempfile.TemporaryDirectory()

os.environ |= {
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_USE_MESSAGE_QUEUE_BROADCASTER": "0",
    "TRITON_INTERPRET": "1",
    "VLLM_CACHE_ROOT": _CACHE.name,
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "NARROWGAUGE": "1",
    "NARROWGAUGE_ANY_DEVICE": "1",
    "NARROWGAUGE_BLOCK": "",
    "NARROWGAUGE_FP8_ACTIVATIONS": "0",
    "NARROWGAUGE_STRICT": "1",
}

pytest.register_assert_rewrite("support", "formats")


def pytest_sessionstart():
    """The engine finds the plug-in before any layer is imported, as in a server: first off, and then on."""
    if importlib.util.find_spec("sglang"):
        from sglang.srt import plugins

        group, load = plugins.GENERAL_PLUGINS_GROUP, plugins.load_plugins
        register = plugins.load_plugins_by_group(group)["narrowgauge"][0]
    else:
        from vllm import plugins

        group, load = plugins.DEFAULT_PLUGINS_GROUP, plugins.load_general_plugins
        register = plugins.load_plugins_by_group(group)["narrowgauge"]
    with mock.patch.dict(os.environ, NARROWGAUGE=""):
        register()
    assert f"{register.__module__}._state" not in sys.modules
    load()


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    import torch

    torch.manual_seed(0)
    with torch.no_grad():
        yield
