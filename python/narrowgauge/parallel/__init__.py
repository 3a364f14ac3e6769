"""Layers that span the ranks of a torch.distributed group. Building or calling one is a collective step."""

from narrowgauge.parallel._expert import ExpertParallelMoE
from narrowgauge.parallel._lm_head import ShardedLMHead
from narrowgauge.parallel._tensor import TensorParallelMoE

__all__ = ["ExpertParallelMoE", "ShardedLMHead", "TensorParallelMoE"]
