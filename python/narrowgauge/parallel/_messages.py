"""A token as it travels: one row of 32-bit words that holds its values, any scales, ids and weights."""

from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge._experts import Experts
from narrowgauge._qtensor import PER_ROW, QTensor, scale_shape
from narrowgauge._quantize import quantize
from narrowgauge._rows import scatter_rows
from narrowgauge.parallel._tokens import as_bfloat16, block_beside, quantize_tokens, shared_token_scale

_WORD_BYTES = 4
_LINE_WORDS = 32  # rows start on the GPU's cache lines


class Contents(NamedTuple):
    """Views of a batch of messages."""

    tokens: QTensor | Tensor
    ids: Tensor
    weights: Tensor


class MessageFormat:
    """The layout of the messages for one layer, with room for `slots` ids and as many weights."""

    def __init__(self, experts: Experts, slots: int) -> None:
        self.slots = slots
        self._experts = experts
        hidden = experts.down.shape[1]
        self._static_scale = shared_token_scale(experts)
        # A static scale travels too, as the row's own: the ranks' scales need not be equal.
        self._block = block_beside(experts.gate_up) if self._static_scale is None else PER_ROW
        used = [hidden // _WORD_BYTES, scale_shape((1, hidden), self._block)[1], slots, slots]
        if not experts.quantize_inputs:
            used[:2] = 2 * used[0], 0
        self._widths = [*used, -sum(used) % _LINE_WORDS]

    def allocate(self, count: int, device: torch.device) -> Tensor:
        return torch.empty((count, sum(self._widths)), dtype=torch.int32, device=device)

    def fields(self, x: Tensor, weights: Tensor, ids: Tensor) -> list[Tensor]:
        """Rounds the tokens for the experts. Side by side, the results are their messages."""
        if self._experts.quantize_inputs:
            tokens = quantize_tokens(x, self._experts)
            fields = [tokens.data, tokens.scale.expand(len(x), -1)]
        else:
            fields = [as_bfloat16(x)]
        fields += [ids := _narrowed(ids), weights.float()]
        return [*(field.view(torch.int32) for field in fields), ids.new_empty((len(x), self._widths[-1]))]

    def write(self, messages: Tensor, x: Tensor, weights: Tensor, ids: Tensor, own_rows: Tensor) -> None:
        """Makes the same messages in place, in two kernels. `own_rows` is the column 0, 1, ..., T - 1.

        Slots beyond those of `ids` are not written.
        """
        contents, static = self.read(messages), self._static_scale
        if isinstance(contents.tokens, QTensor):
            scale = None if static is None else static.view(()).expand(len(x), 1)
            quantize(x, self._block, scale=scale, out=contents.tokens)
        else:
            contents.tokens.copy_(x.detach())
        own_weights, own_ids = (field[:, : ids.shape[1]] for field in (contents.weights, contents.ids))
        scatter_rows(weights.float(), own_rows, own_weights, scales=_narrowed(ids), out_scales=own_ids)

    def read(self, messages: Tensor) -> Contents:
        data, scales, ids, weights, _ = messages.split_with_sizes(self._widths, dim=1)
        if not self._experts.quantize_inputs:
            return Contents(data.view(torch.bfloat16), ids, weights.view(torch.float32))
        tokens = QTensor(data.view(torch.float8_e4m3fn), scales.view(torch.float32), self._block)
        return Contents(tokens, ids, weights.view(torch.float32))


def _narrowed(ids: Tensor) -> Tensor:
    # Narrowing alone could wrap an id that names no expert round to one that does.
    return ids if ids.dtype == torch.int32 else ids.clamp(-1, torch.iinfo(torch.int32).max).int()
