"""An LM head whose vocabulary is split between ranks."""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge import gemm, nn
from narrowgauge._bounds import HALF_DTYPES
from narrowgauge._checks import (
    require_device,
    require_flag,
    require_int,
    require_limit,
    require_number,
    require_tensor,
    wrong_type,
)
from narrowgauge._qtensor import QTensor, tensors_of
from narrowgauge._quantize import quantize
from narrowgauge.parallel._peers import Peers, require_room, require_same
from narrowgauge.parallel._tokens import block_beside

_ROWS_WIDENED_AT_ONCE = 1024


class ShardedLMHead(torch.nn.Module):
    """softcap * tanh(logit_scale * x @ W.T / softcap) in float32, where each rank holds a run of W's rows.

    By default each rank may pass its own tokens: the ranks gather the hidden states, and each gets the logits
    of its own rows back. That waits on the host for the numbers of tokens; with either keyword, nothing waits.

    Args:
        weight: [V / ranks, H], where V is the padded vocabulary: a QTensor, or a bfloat16 or float16 tensor.
        group: the ranks that hold the rows, in order; None is the default group.
        vocab_size: the columns of the result. Later rows of W are padding, and may hold anything.
        logit_scale: a factor on the logits.
        softcap: a bound on them.
        same_tokens: a promise that all ranks pass the same tokens, so that only logits are gathered.
        max_tokens: the most tokens that a rank may pass. Ranks with their own tokens pad them to this.
        quantize_inputs: if False, a QTensor multiplies the tokens as they are, as a 16-bit weight always does.
    """

    weight: Tensor | None

    def __init__(
        self,
        weight: QTensor | Tensor,
        group: dist.ProcessGroup | None,
        vocab_size: int,
        logit_scale: float | None = None,
        softcap: float | None = None,
        *,
        same_tokens: bool = False,
        max_tokens: int | None = None,
        quantize_inputs: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(weight, (QTensor, Tensor)):
            raise wrong_type("weight", weight, "a QTensor or a torch.Tensor")
        data = weight.data
        self._peers = Peers(group)
        self.vocab_size = vocab_size
        self.logit_scale = _as_float("logit_scale", logit_scale)
        self.softcap = _as_float("softcap", softcap)
        self.same_tokens = same_tokens
        self.max_tokens = max_tokens
        names = ("vocab_size", "logit_scale", "softcap", "same_tokens", "max_tokens")
        layout = {
            "the layer": type(self).__name__,
            "weight's shape": list(weight.shape),
            "its dtype": data.dtype,
            "its block": weight.block if isinstance(weight, QTensor) else None,
            "the tensors that it has": list(tensors_of(weight)) if isinstance(weight, QTensor) else None,
            "quantize_inputs": quantize_inputs,
        }
        self._peers.require_agreement(data.device, layout | {name: getattr(self, name) for name in names})
        self._check_settings(weight)
        require_flag("quantize_inputs", quantize_inputs)
        self.linear = (
            nn.Linear(weight, quantize_inputs=quantize_inputs) if isinstance(weight, QTensor) else None
        )
        self.register_buffer("weight", data if self.linear is None else None)

    def _check_settings(self, weight: QTensor | Tensor) -> None:
        _check_weight(weight)
        require_int("vocab_size", self.vocab_size, 1)
        if self.vocab_size > (rows := self._peers.size * weight.shape[0]):
            raise ValueError(f"vocab_size is {self.vocab_size}; it must not exceed the ranks' {rows} rows")
        require_limit("softcap", self.softcap)
        require_flag("same_tokens", self.same_tokens)
        if self.max_tokens is not None:
            require_int("max_tokens", self.max_tokens, 1)

    def forward(self, x: Tensor) -> Tensor:
        """The logits of `x` [T, H], which is bfloat16 or float16: float32 [T, vocab_size]."""
        weight = self.weight if self.linear is None else self.linear.w
        assert weight is not None
        _check_weight(weight)  # a cast of the module may have changed it
        _check_tokens(x, weight)
        if self.max_tokens is not None:
            require_room(len(x), self.max_tokens)
        x = x.detach()  # torch's GEMM would record a gradient, which the collectives cannot carry
        peers, width = self._peers, weight.shape[0]
        if self.same_tokens or peers.size == 1:
            slices = peers.all_gather(self._logits(x, weight))
        else:
            slices = self._logits_of_own_tokens(x, weight)
        slices = slices.view(peers.size, len(slices) // peers.size, width)[:, : len(x)]
        starts = range(0, self.vocab_size, width)
        return torch.cat([slices[start // width, :, : self.vocab_size - start] for start in starts], dim=1)

    def _logits_of_own_tokens(self, x: Tensor, weight: QTensor | Tensor) -> Tensor:
        peers = self._peers
        if self.max_tokens is not None:
            padded = torch.nn.functional.pad(x, (0, 0, 0, self.max_tokens - len(x)))
            return peers.all_to_all(self._logits(peers.all_gather(padded), weight))
        batch = torch.tensor([[len(x), HALF_DTYPES.index(x.dtype)]], device=x.device)
        counts, dtypes = peers.all_gather(batch).T.tolist()
        require_same("x's dtype", [HALF_DTYPES[index] for index in dtypes])
        own = [len(x)] * peers.size
        tokens = peers.all_to_all(x.repeat(peers.size, 1), own, counts)
        return peers.all_to_all(self._logits(tokens, weight), counts, own)

    def _logits(self, x: Tensor, weight: QTensor | Tensor) -> Tensor:
        if isinstance(weight, QTensor):
            assert self.linear is not None
            tokens = quantize(x, block_beside(weight)) if self.linear.quantize_inputs else x
            logits = gemm(tokens, weight, out_dtype=torch.float32)
        elif x.is_cuda:
            logits = torch.mm(x, weight.T, out_dtype=torch.float32)
        else:  # where torch has no GEMM with a wider result
            parts = weight.split(_ROWS_WIDENED_AT_ONCE)
            with torch.autocast("cpu", enabled=False):
                logits = torch.cat([x.float() @ part.float().T for part in parts], dim=1)
        if self.logit_scale is not None:
            logits.mul_(self.logit_scale)
        if self.softcap is not None:
            logits.div_(self.softcap).tanh_().mul_(self.softcap)
        return logits

    def extra_repr(self) -> str:
        return f"rank={self._peers.rank}, ranks={self._peers.size}, vocab_size={self.vocab_size}"


def _as_float(name: str, value: float | None) -> float | None:
    if value is None:
        return None
    require_number(name, value)
    if not math.isfinite(value):
        raise ValueError(f"{name} is {value}; it must be finite, or None")
    return float(value)


def _check_weight(weight: QTensor | Tensor) -> None:
    if len(weight.shape) != 2:
        raise ValueError(f"weight has shape {list(weight.shape)}; it must be [V / ranks, H]")
    if isinstance(weight, Tensor) and weight.dtype not in HALF_DTYPES:
        raise ValueError(f"weight has dtype {weight.dtype}; it must be bfloat16 or float16, or a QTensor")


def _check_tokens(x: Tensor, weight: QTensor | Tensor) -> None:
    require_tensor("x", x)
    require_device("x", x, "weight", weight.data)
    if x.dim() != 2 or x.shape[1] != weight.shape[1]:
        raise ValueError(f"x has shape {list(x.shape)}; it must be [T, H] with H = {weight.shape[1]}")
    dtypes = HALF_DTYPES if isinstance(weight, QTensor) else (weight.dtype,)
    if x.dtype not in dtypes:
        raise ValueError(f"x has dtype {x.dtype}; it must be {' or '.join(map(str, dtypes))}")
