"""Starts SGLang as its scheduler would, and builds and loads its layers."""

import contextlib
import copy
import logging
import types
from unittest import mock

import pytest
import torch
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.linear import MergedColumnParallelLinear
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization import get_quantization_config
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.models.gpt_oss import GptOssForCausalLM
from sglang.srt.runtime_context import SpawnRanks, publish, reset_context
from sglang.srt.server_args import ServerArgs

from formats import (
    EXPERTS,
    HIDDEN,
    TOP_K,
)


@contextlib.contextmanager
def engine(address, rank=0, **arguments):
    """What SGLang's scheduler sets up before it builds a model."""
    publish(ServerArgs(model_path="dummy", **arguments), role="test", ranks=SpawnRanks(world_rank=rank))
    parallel_state.init_distributed_environment(arguments.get("tp_size", 1), rank, address, rank, "gloo")
    make_group = parallel_state.init_model_parallel_group

    def make_group_without_nccl(*args, **kwargs):
        return make_group(*args, **kwargs | {"use_pynccl": False, "use_custom_allreduce": False})

    with mock.patch.object(parallel_state, "init_model_parallel_group", make_group_without_nccl):
        parallel_state.initialize_model_parallel(backend="gloo")
    initialize_moe_config()
    with mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)):  # it picks schemes by this
        yield
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()
    reset_context()


@pytest.fixture
def one_rank(tmp_path):
    with engine(f"file://{tmp_path}/store"):
        yield


@pytest.fixture
def policy(monkeypatch, caplog):
    from narrowgauge.plugins.sglang._state import policy

    monkeypatch.setattr(policy, "logged", set())
    caplog.set_level(logging.INFO)
    return policy


@pytest.fixture
def calls(monkeypatch):
    """Of `moe_block`. The top-k stays SGLang's, as the reference."""
    from narrowgauge.plugins.sglang import _block, _routing

    monkeypatch.setattr(_block, "moe_block", mock.Mock(wraps=_block.moe_block))
    monkeypatch.setattr(_routing, "moe_layer_ids", set())
    with torch.compiler.set_stance("force_eager"):
        yield _block.moe_block.call_args_list


def quant_config(form):
    name = {"modelopt": "modelopt_fp8"}.get(form.config["quant_method"], form.config["quant_method"])
    kind = Mxfp4Config if name == "mxfp4" else get_quantization_config(name)  # listed only on a GPU
    config = kind.from_config(copy.deepcopy(form.config) | {"packed_modules_mapping": {}})
    if form.layout == "mxfp4" and name == "fp8":  # SGLang's loader sets these, from the model's config
        config.is_fp4_experts, config.is_dsv4_fp4_experts = True, "scale_fmt" in form.config
    return config


def empty_linear_layer(stored, config=None):
    return MergedColumnParallelLinear(
        HIDDEN,
        stored.WIDTHS,
        bias=True,
        params_dtype=torch.bfloat16,
        quant_config=config or quant_config(stored.form),
        prefix="model.layers.0.mlp.gate_up_proj",
    )


def linear_layer(stored, config=None):
    layer = empty_linear_layer(stored, config)
    stored.load_into(layer)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def empty_moe_layer(stored, layer_class=FusedMoE, config=None, **settings):
    return layer_class(
        num_experts=EXPERTS,
        top_k=TOP_K,
        hidden_size=HIDDEN,
        intermediate_size=stored.intermediate,
        layer_id=0,
        params_dtype=stored.x.dtype,
        quant_config=config or quant_config(stored.form),
        prefix="model.layers.0.mlp.experts",
        **settings,
    )


def load_experts(layer, tensors):
    for expert, projection, name, tensor in tensors:
        name = f"{'w2' if projection == 'down' else 'w13'}_{name}"
        name = name if hasattr(layer, name) else name.removesuffix("_packed")  # as Kimi-K3's loader does
        parameter, shard = getattr(layer, name), {"gate": "w1", "down": "w2", "up": "w3"}[projection]
        parameter.weight_loader(parameter, tensor, f"experts.{name}", shard_id=shard, expert_id=expert)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def load_gpt_oss(layer, stored):
    """With the model's own loader, which gives each rank whole groups."""
    model = object.__new__(GptOssForCausalLM)
    torch.nn.Module.__init__(model)
    model.experts, model._is_on_this_pp_rank = layer, lambda name: True
    model.config = types.SimpleNamespace(num_local_experts=EXPERTS, intermediate_size=stored.intermediate)
    assert len(model._load_mxfp4_experts_weights((f"experts.{name}", t) for name, t in stored.tensors())) == 6
    return load_experts(model.experts, [])


def moe_layer(stored, *args, **settings):
    return load_experts(empty_moe_layer(stored, *args, **settings), stored.tensors())


def forward(layer, stored):
    return layer(stored.x, StandardTopKOutput(stored.weights, stored.ids, None))
