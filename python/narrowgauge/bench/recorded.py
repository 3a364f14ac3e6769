"""Peers' times from earlier runs, in microseconds, for when they cannot be run here.

All are from one H100 80GB HBM3 (700 W), with CUDA 13.0 and torch 2.11.
"""

from narrowgauge.bench.models import Model
from narrowgauge.bench.operands import Scheme

DEVICE = "H100 80GB HBM3"

Times = dict[str, dict[int, float]]  # by peer and number of rows

_DEEPGEMM = "DeepGEMM 2.6.1"
_CUTLASS = "CUTLASS 4.2.1"
_TORCH_BLOCK = "torch, block scales"
_TORCH_ROW = "torch, row scales"
_TORCH_TENSOR = "torch, tensor scales"
_TORCH_FAST = "torch, tensor scales and fast accumulation"
_BEST_LAYER = "the best of vLLM, DeepGEMM, hpc-ops and Alpha-MoE"

# By experts, H, I and top-k.
_MOE_TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 16384)
_MOE = {
    (256, 7168, 256, 8): (36.0, 62.3, 187, 413, 490, 590, 1154, 3411),
    (128, 2048, 768, 8): (21.1, 51.4, 131, 199, 213, 295, 556, 1699),
}

# By N, K and peer.
_DENSE_ROWS = (1, 16, 64, 256, 1024, 4096)
_DENSE = {
    (4096, 7168, _DEEPGEMM): (16.2, 13.3, 13.2, 17.4, 43.7, 168),
    (4096, 7168, _TORCH_BLOCK): (16.7, 16.8, 22.6, 23.4, 47.4, 187),
    (7168, 2048, _DEEPGEMM): (8.4, 8.4, 8.1, 11.0, 30.4, 92.9),
    (7168, 2048, _TORCH_BLOCK): (9.7, 9.7, 9.9, 10.3, 32.1, 103),
    (24576, 1536, _DEEPGEMM): (17.7, 18.2, 17.8, 23.3, 63.1, 241),
    (24576, 1536, _TORCH_BLOCK): (17.8, 18.2, 18.8, 24.1, 71.3, 273),
    (6144, 4096, _TORCH_ROW): (19.0, 18.6, 15.7, 15.5, 42.9, 159),
    (6144, 4096, _TORCH_TENSOR): (12.1, 12.2, 12.6, 13.4, 40.3, 153),
    (6144, 4096, _TORCH_FAST): (12.2, 12.4, 12.1, 13.3, 38.5, 142),
    (28672, 4096, _TORCH_ROW): (53.7, 52.2, 53.3, 64.5, 202, 722),
    (28672, 4096, _TORCH_TENSOR): (44.2, 45.6, 47.3, 57.8, 177, 681),
    (28672, 4096, _TORCH_FAST): (43.6, 44.9, 45.9, 56.4, 167, 655),
    (4096, 14336, _TORCH_ROW): (43.1, 44.4, 40.9, 40.5, 87.2, 357),
    (4096, 14336, _TORCH_TENSOR): (26.0, 26.0, 25.0, 33.7, 84.2, 337),
    (4096, 14336, _TORCH_FAST): (25.6, 26.0, 24.4, 33.2, 78.8, 351),
}
_DENSE_PEERS = {
    "block": (_DEEPGEMM, _TORCH_BLOCK),
    "row": (_TORCH_ROW, _TORCH_TENSOR),
    "tensor": (_TORCH_TENSOR,),
    "row-fast": (_TORCH_FAST,),
    "tensor-fast": (_TORCH_FAST,),
}

# By groups, N, K and peer.
_GROUPED: dict[tuple[int, int, int, str], dict[int, float]] = {
    (32, 4096, 7168, _DEEPGEMM): {4: 315, 16: 323, 64: 341, 128: 357, 512: 798},
    (32, 7168, 2048, _DEEPGEMM): {4: 164, 16: 177, 64: 179, 128: 195, 512: 430},
    (32, 4096, 7168, _CUTLASS): {16: 201, 64: 215, 128: 244, 512: 890},
    (32, 7168, 2048, _CUTLASS): {16: 119, 64: 128, 128: 151, 512: 503},
}


def moe(model: Model, scheme: Scheme, routing: str) -> Times:
    """With block scales and uniform routing."""
    times = _MOE.get((model.experts, model.hidden, model.rank_intermediate, model.top_k))
    if times is None or (scheme.label, routing) != ("fp8 block", "uniform"):
        return {}
    return {_BEST_LAYER: dict(zip(_MOE_TOKENS, times, strict=True))}


def dense(n: int, k: int, scheme: Scheme) -> Times:
    """With FP8 weights."""
    return {
        peer: dict(zip(_DENSE_ROWS, _DENSE[n, k, peer], strict=True))
        for peer in _DENSE_PEERS[scheme.name]
        if (n, k, peer) in _DENSE and not scheme.int4
    }


def grouped(groups: int, n: int, k: int, scheme: Scheme, counts: str) -> Times:
    """DeepGEMM's masked GEMM had Poisson counts, and CUTLASS's int4 example had exact ones."""
    if scheme.int4 and counts == "exact":
        peer = _CUTLASS
    elif (scheme.label, counts) == ("fp8 block", "poisson"):
        peer = _DEEPGEMM
    else:
        return {}
    return {peer: _GROUPED[groups, n, k, peer]} if (groups, n, k, peer) in _GROUPED else {}
