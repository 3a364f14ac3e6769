"""vLLM's dense GEMMs of bf16 rows and int4 weights."""

import functools
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch

from narrowgauge.bench.peers.base import Peer, Prepare
from narrowgauge.bench.peers.layouts import offset_binary
from narrowgauge.bench.suites.dense import DenseCall
from narrowgauge.bench.workload import Call, Step

Gemm = Callable[[torch.Tensor], torch.Tensor]  # of the rows


class _VllmInt4(Peer, ABC):
    schemes = ()
    n_multiple: ClassVar[int]  # of the shapes that it takes without padding
    k_multiple: ClassVar[int]

    def __init__(self) -> None:
        self._ops = importlib.import_module("vllm._custom_ops")
        self._type = importlib.import_module("vllm.scalar_type").scalar_types.uint4b8
        # By the identity of weights that outlive the peer.
        self._gemms: dict[int, Gemm] = {}

    @abstractmethod
    def _repack(self, words: torch.Tensor, scale: torch.Tensor, group: int) -> Gemm:
        """From GPTQ's layout: int32 [K / 8, N], here column-major, and scales [K / group, N]."""

    def configurations(self, call: Call) -> dict[str, Prepare]:
        assert isinstance(call, DenseCall)
        n, k = call.b.shape
        return {} if n % self.n_multiple or k % self.k_multiple else super().configurations(call)

    def _dense(self, call: DenseCall) -> Step:
        a, b = call.a, call.b
        assert isinstance(a, torch.Tensor)
        if id(b) not in self._gemms:
            words = offset_binary(b.data).view(torch.int32).T
            self._gemms[id(b)] = self._repack(words, b.scale.T.contiguous(), b.block[1])
        return functools.partial(self._gemms[id(b)], a)


class Machete(_VllmInt4):
    """Its kernel for Hopper."""

    descriptions = {"dense": "vLLM's machete_mm on its prepacked weights, in the schedule that it picks"}
    other_formats = {"int4": ("bf16",)}
    n_multiple, k_multiple = 128, 64

    def _repack(self, words: torch.Tensor, scale: torch.Tensor, group: int) -> Gemm:
        packed = self._ops.machete_prepack_B(words, torch.bfloat16, self._type, scale.dtype)
        return functools.partial(
            self._ops.machete_mm, b_q=packed, b_type=self._type, b_group_scales=scale, b_group_size=group
        )


class Marlin(_VllmInt4):
    """Its kernel for every other GPU, and for groups of 32."""

    descriptions = {"dense": "vLLM's apply_gptq_marlin_linear on its repacked weights"}
    other_formats = {"int4": ("bf16",), "int4-g32": ("bf16",)}
    n_multiple, k_multiple = 64, 128

    def __init__(self) -> None:
        super().__init__()
        self._utils = importlib.import_module("vllm.model_executor.layers.quantization.utils.marlin_utils")

    def _repack(self, words: torch.Tensor, scale: torch.Tensor, group: int) -> Gemm:
        utils, device = self._utils, words.device
        k, n = len(scale) * group, scale.shape[1]
        return functools.partial(
            utils.apply_gptq_marlin_linear,
            weight=self._ops.gptq_marlin_repack(words.contiguous(), size_k=k, size_n=n, num_bits=4),
            weight_scale=utils.marlin_permute_scales(scale, size_k=k, size_n=n, group_size=group),
            weight_zp=utils.marlin_make_empty(device),
            # Given none, it would zero a new one in every call.
            workspace=utils.marlin_make_workspace_new(device, utils.MARLIN_MAX_BLOCKS_PER_SM),
            wtype=self._type,
            output_size_per_partition=n,
            input_size_per_partition=k,
        )
