"""Other implementations of our calls, to time beside ours."""

from narrowgauge.bench.peers.base import Peer
from narrowgauge.bench.peers.deepgemm import DeepGemm
from narrowgauge.bench.peers.flashinfer import FlashInfer
from narrowgauge.bench.peers.flashinfer_cutlass import FlashInferCutlass
from narrowgauge.bench.peers.humming import Humming
from narrowgauge.bench.peers.torch_gemms import TorchBf16, TorchFp8, TorchPerTensor
from narrowgauge.bench.peers.triton_kernels import TritonKernels
from narrowgauge.bench.peers.vllm_int4 import Machete, Marlin
from narrowgauge.bench.peers.vllm_triton import VllmTriton

PEERS: dict[str, type[Peer]] = {
    "torch-bf16": TorchBf16,
    "torch-fp8": TorchFp8,
    "torch-tensor": TorchPerTensor,
    "deepgemm": DeepGemm,
    "vllm": VllmTriton,
    "humming": Humming,
    "flashinfer": FlashInfer,
    "flashinfer-cutlass": FlashInferCutlass,
    "triton-kernels": TritonKernels,
    "machete": Machete,
    "marlin": Marlin,
}
