"""The steps of expert parallelism that a rank does alone, between the collectives. None synchronises."""

from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from narrowgauge._qtensor import QTensor
from narrowgauge._rows import gather_rows, scatter_rows, sort_pairs
from narrowgauge.parallel._messages import Contents, MessageFormat


class Packed(NamedTuple):
    """Tokens in the order of their buckets, which are ranks or experts."""

    rows: Tensor  # [T, top_k]: where each pair's token went, or -1
    counts: Tensor  # the rows in use in each bucket


def pack_for_ranks(
    layout: MessageFormat, x: Tensor, weights: Tensor, ids: Tensor, rank_of_expert: Tensor, ranks: int
) -> tuple[Tensor, Packed]:
    """One message for each token and each rank that it needs, rank after rank, and then unused rows."""
    tokens, top_k = ids.shape
    packed = _allocate(ids, ranks)
    sort_pairs(ids, ranks, packed.rows, bucket_map=rank_of_expert, repeats="dropped", counts=packed.counts)
    data, *others = layout.fields(x, weights, ids)
    messages = layout.allocate(tokens * min(top_k, ranks), x.device)
    width = data.shape[1]
    scatter_rows(
        data.view(torch.float8_e4m3fn),
        packed.rows,
        messages[:, :width].view(torch.float8_e4m3fn),
        scales=torch.cat(others, dim=1),
        out_scales=messages[:, width:],
    )
    return messages, packed


def pack_for_all(layout: MessageFormat, x: Tensor, weights: Tensor, ids: Tensor, own_rows: Tensor) -> Tensor:
    """One message for each token, and then empty ones. `own_rows` is a column that numbers them all."""
    if torch.compiler.is_compiling():  # tracing misplaces writes to views that change the dtype
        empty = (0, layout.slots - ids.shape[1])
        fields = layout.fields(x, pad(weights, empty), pad(ids, empty, value=-1))
        return pad(torch.cat(fields, dim=1), (0, 0, 0, len(own_rows) - len(x)), value=-1)
    messages = layout.allocate(len(own_rows), x.device)
    full = len(x) if ids.shape[1] == layout.slots else 0  # the messages that have no empty slot
    messages[full:].fill_(-1)
    layout.write(messages[: len(x)], x, weights, ids, own_rows[: len(x)])
    return messages


def pack_for_experts(
    arrived: Contents, local_id: Tensor, capacities: Tensor
) -> tuple[QTensor | Tensor, Packed]:
    """The tokens in DeepEP's low-latency layout: [local experts, C, H], with any scales column-major.

    C is the number of messages. A token that names an expert twice has one row there, so all of them fit.
    """
    tokens, experts = arrived.tokens, len(capacities)
    packed = _allocate(arrived.ids, experts)
    sort_pairs(
        arrived.ids,
        experts,
        packed.rows,
        bucket_map=local_id,
        capacities=capacities,
        repeats="shared",
        counts=packed.counts,
    )
    spread = room_for_experts(tokens, experts)
    if isinstance(tokens, QTensor) and isinstance(spread, QTensor):
        scatter_rows(tokens.data, packed.rows, spread.data, scales=tokens.scale, out_scales=spread.scale)
    else:
        scatter_rows(cast(Tensor, tokens), packed.rows, cast(Tensor, spread))
    return spread, packed


def room_for_experts(tokens: QTensor | Tensor, experts: int) -> QTensor | Tensor:
    if isinstance(tokens, Tensor):
        return tokens.new_empty((experts, *tokens.shape))
    data = tokens.data.new_empty((experts, *tokens.shape))
    return QTensor(data, tokens.scale.new_empty((experts, *tokens.scale.T.shape)).mT, tokens.block)


def combine(results: Tensor, rows: Tensor, dtype: torch.dtype, weights: Tensor | None = None) -> Tensor:
    """Each token's sum of its rows of `results`, which is [N, H] or [local experts, C, H]."""
    out = results.new_empty((len(rows), results.shape[-1]), dtype=dtype)
    gather_rows(results.flatten(0, -2), rows, out, weights=weights)
    return out


def _allocate(ids: Tensor, buckets: int) -> Packed:
    return Packed(ids.new_empty(ids.shape, dtype=torch.int32), ids.new_empty(buckets, dtype=torch.int32))
