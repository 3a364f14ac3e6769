"""Other implementations of the layer, to time beside ours."""

from narrowgauge.bench.peers.base import Peer
from narrowgauge.bench.peers.deepgemm import DeepGemm
from narrowgauge.bench.peers.torch_grouped import TorchBf16, TorchFp8
from narrowgauge.bench.peers.vllm_triton import VllmTriton

PEERS: dict[str, type[Peer]] = {
    "torch-bf16": TorchBf16,
    "torch-fp8": TorchFp8,
    "deepgemm": DeepGemm,
    "vllm": VllmTriton,
}
