"""Tensor parallelism: every rank has all the tokens, and a slice of each expert."""

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge._checks import require_device, require_flag
from narrowgauge._experts import Experts
from narrowgauge._options import Options
from narrowgauge._qtensor import QTensor
from narrowgauge.parallel._layer import ParallelMoE
from narrowgauge.parallel._packing import combine
from narrowgauge.parallel._tokens import as_bfloat16, quantize_tokens, require_shared_tokens


class TensorParallelMoE(ParallelMoE):
    """`moe` on this rank's slice of I, then one all-reduce. Every rank passes the same tokens and routing.

    Args:
        experts: this rank's `Experts.shard`.
        group: the ranks that hold the slices; None is the default group.
        sum_in_fp32: False halves the bytes of the all-reduce, but rounds once more for each rank.
    """

    def __init__(
        self, experts: Experts, group: dist.ProcessGroup | None, *, sum_in_fp32: bool = True
    ) -> None:
        super().__init__(experts, group)
        # Not I: padding to whole scale blocks can give the slices different widths.
        self._require_agreement(sum_in_fp32=sum_in_fp32)
        require_flag("sum_in_fp32", sum_in_fp32)
        self._sum_in_fp32 = sum_in_fp32

    def forward(
        self, x: Tensor | QTensor, weights: Tensor, ids: Tensor, *, options: Options | None = None
    ) -> Tensor:
        """The arguments are those of `narrowgauge.moe`. Every rank gets the whole result, [T, H]."""
        dtype = torch.bfloat16
        if isinstance(x, Tensor) and x.dtype == torch.float16:
            # In fp16 a rank's part could overflow where the sum does not. Quantised tokens give bf16.
            require_device("x", x, "the experts", self.local.down)
            experts = self.local.checked_experts()
            require_shared_tokens(experts, "a float16 x is quantised once for all experts")
            x = quantize_tokens(x, experts) if experts.quantize_inputs else as_bfloat16(x)
            dtype = torch.float16
        partial: Tensor = self.local(x, weights, ids, options=options)
        if len(partial) == 0:
            return partial.to(dtype)
        if options is not None and options.batch_invariant:
            return self._sum_in_order_of_rank(partial, dtype)
        total = partial.float() if self._sum_in_fp32 else partial
        dist.all_reduce(total, group=self._peers.group)
        return total.to(dtype)

    # An all-reduce picks its order of addition by the size of the batch and a row's place in it.
    def _sum_in_order_of_rank(self, partial: Tensor, dtype: torch.dtype) -> Tensor:
        partials = self._peers.all_gather(partial)
        rows = torch.arange(len(partials), device=partial.device).view(self._peers.size, -1).T
        return combine(partials, rows, dtype)
