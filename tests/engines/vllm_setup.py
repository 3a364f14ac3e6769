"""Starts vLLM as its worker would, and builds and loads its layers."""

import contextlib
import copy
import functools
import importlib
from unittest import mock

import pytest
import torch
from transformers import LlamaConfig
from vllm import ModelRegistry
from vllm.config import CompilationConfig, ModelConfig, ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.nvfp4 import NvFp4MoeBackend
from vllm.model_executor.layers.linear import MergedColumnParallelLinear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader.reload import direct, layerwise
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype

from formats import (
    EXPERTS,
    HIDDEN,
    TOKENS,
    TOP_K,
    addresses,
)


@pytest.fixture(scope="module")
def model_config(tmp_path_factory):
    """vLLM's layers read only the dtype from it."""
    folder = tmp_path_factory.mktemp("model")
    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)  # or a subprocess would inspect it
    return ModelConfig(str(folder), dtype="bfloat16", skip_tokenizer_init=True, enforce_eager=True)


@contextlib.contextmanager
def engine(model_config, address, rank=0, ranks=1, **parallel):
    """What vLLM's worker sets up before it builds a model."""
    config = VllmConfig(
        model_config=model_config,
        parallel_config=ParallelConfig(tensor_parallel_size=ranks),
        compilation_config=CompilationConfig(custom_ops=["none"]),  # its quantisers then run in plain torch
    )
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        parallel_state.init_distributed_environment(ranks, rank, address, rank, "gloo")
        with mock.patch.object(type(model_config), "is_moe", True):
            parallel_state.initialize_model_parallel(ranks)
        for name, value in parallel.items():
            setattr(config.parallel_config, name, value)
        hopper = mock.patch.object(
            type(current_platform), "get_device_capability", lambda *_, **__: DeviceCapability(9, 0)
        )
        with hopper, set_default_torch_dtype(torch.float32):  # it picks schemes by the capability
            yield config
        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()


@pytest.fixture
def config(model_config, tmp_path):
    with engine(model_config, f"file://{tmp_path}/store") as config:
        yield config


@pytest.fixture
def policy(monkeypatch):
    from narrowgauge.plugins.vllm._state import policy

    monkeypatch.setattr(policy, "logged", set())
    return policy


@pytest.fixture
def on_hopper(monkeypatch):
    """vLLM's own choice, which needs a GPU, is Marlin. That would pad the weights."""
    from narrowgauge.plugins.vllm._state import COMPRESSED_MOE, QUANTIZATION

    for module, selector, backend in (
        (f"{QUANTIZATION}.mxfp4", "mxfp4", Mxfp4MoeBackend.MARLIN),
        (f"{QUANTIZATION}.mxfp4", "deepseek_v4_mxfp4", Mxfp4MoeBackend.MARLIN),
        (f"{QUANTIZATION}.modelopt", "mxfp8", Fp8MoeBackend.MARLIN),
        (f"{COMPRESSED_MOE}_w8a8_mxfp8", "mxfp8", Fp8MoeBackend.MARLIN),
        (f"{QUANTIZATION}.modelopt", "nvfp4", NvFp4MoeBackend.MARLIN),
        (f"{COMPRESSED_MOE}_w4a4_nvfp4", "nvfp4", NvFp4MoeBackend.MARLIN),
        (f"{COMPRESSED_MOE}_wna16", "wna16", WNA16MoEBackend.MARLIN),
    ):
        choice = functools.partial(lambda chosen, *_, **__: (chosen, MarlinExperts), backend)
        monkeypatch.setattr(importlib.import_module(module), f"select_{selector}_moe_backend", choice)


def quant_config(form):
    return get_quantization_config(form.config["quant_method"]).from_config(copy.deepcopy(form.config))


@set_default_torch_dtype(torch.bfloat16)
def empty_linear_layer(stored):
    prefix = "model.layers.0.mlp.gate_up_proj"
    return MergedColumnParallelLinear(
        HIDDEN, stored.WIDTHS, quant_config=quant_config(stored.form), prefix=prefix
    )


def linear_layer(stored):
    layer = empty_linear_layer(stored)
    stored.load_into(layer)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def empty_moe_layer(stored, prefix="model.layers.0.mlp.experts", quantization=None, **settings):
    quantization = quantization or quant_config(stored.form)
    with set_default_torch_dtype(stored.x.dtype):
        return FusedMoEFactory(
            EXPERTS,
            settings.pop("top_k", TOP_K),
            HIDDEN,
            stored.intermediate,
            quant_config=quantization,
            prefix=prefix,
            reduce_results=False,
            **{"custom_routing_function": lambda **_: (stored.weights, stored.ids)} | settings,
        )


def load_experts(experts, tensors):
    prefix = f"{experts.layer_name}."
    named = [(f"{prefix}{e}.{projection}_proj.{name}", t) for e, projection, name, t in tensors]
    renamed = experts.quant_config.get_checkpoint_weight_mapper().apply(named)
    list(experts.load_weights((name.removeprefix(prefix), tensor) for name, tensor in renamed))


def moe_layer(stored, *args, tensors=None, **settings):
    layer = empty_moe_layer(stored, *args, **settings)
    experts = layer.routed_experts
    load_experts(experts, tensors or stored.tensors())
    experts.quant_method.process_weights_after_loading(experts)
    return layer


def forward(config, layer, stored):
    with set_forward_context(None, config, num_tokens=TOKENS):
        return layer(stored.x, torch.zeros(TOKENS, EXPERTS))


@pytest.fixture(params=["direct", "layerwise"])
def load_then_reload(request, config, monkeypatch):
    """vLLM's own steps, in each of its modes. Captured graphs hold the addresses from after the first load."""
    monkeypatch.setenv("VLLM_RELOAD_MODE", request.param)
    cpu = torch.device("cpu")

    def run(model, load_old, load_new):
        layerwise.record_metadata_for_reloading(model)
        load_old()
        process_weights_after_loading(model, config.model_config, cpu)
        before = addresses(model)
        if request.param == "direct":
            direct.begin_direct_reload(model)
            load_new()
            direct.finish_direct_reload(model, config.model_config, cpu)
        else:
            layerwise.initialize_layerwise_reload(model)
            load_new()
            layerwise.finalize_layerwise_reload(model, config.model_config)
        assert addresses(model) == before

    return run
