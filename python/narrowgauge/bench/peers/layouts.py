"""Weights, scales and routing tables as other libraries' GEMMs want them."""

import torch

ROW_MULTIPLE = 4  # float32 scales in 16 bytes


def offset_binary(nibbles: torch.Tensor) -> torch.Tensor:
    """int4 values plus 8, from two's complement."""
    return nibbles.view(torch.uint8) ^ 0x88


def padded(matrix: torch.Tensor, axis: int) -> torch.Tensor:
    """A contiguous copy, with zeros out to a multiple of four along `axis`."""
    shape = list(matrix.shape)
    shape[axis] += -shape[axis] % ROW_MULTIPLE
    copy = matrix.new_zeros(shape)
    copy.narrow(axis, 0, matrix.shape[axis]).copy_(matrix)
    return copy


def column_major(scale: torch.Tensor) -> torch.Tensor:
    """The same scales, with each column contiguous and on a 16-byte boundary."""
    return padded(scale.mT, -1).mT[..., : scale.shape[-2], :]


def aligned_rows(ids: torch.Tensor, experts: int, alignment: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The row of each entry of `ids` when experts start on aligned rows, and each row's expert, or -1."""
    sorted_ids, order = ids.flatten().long().sort(stable=True)
    counts = torch.bincount(sorted_ids, minlength=experts)
    padding = -counts % alignment
    sorted_places = torch.arange(len(order), device=ids.device) + (padding.cumsum(0) - padding)[sorted_ids]
    row_experts = torch.full((len(order) + int(padding.sum()),), -1, dtype=torch.int32, device=ids.device)
    row_experts[sorted_places] = sorted_ids.int()
    return torch.empty_like(order).scatter_(0, order, sorted_places).view_as(ids), row_experts


def tile_tables(
    ids: torch.Tensor, experts: int, tile_m: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """vLLM's routing tables: each row's index into `ids`, each tile's expert, and how many rows are in use.

    A padding row's index is `ids.numel()`. The tables are as long as any routing could need, as an engine's are.
    """
    places, row_experts = aligned_rows(ids, experts, tile_m)
    pairs, used = ids.numel(), len(row_experts)
    tiles = min(pairs, -(-(pairs + experts * (tile_m - 1)) // tile_m))
    row_pairs = row_experts.new_full((tiles * tile_m,), pairs)
    row_pairs[places.flatten()] = torch.arange(pairs, dtype=torch.int32, device=ids.device)
    tile_experts = row_experts.new_zeros(tiles)
    tile_experts[: used // tile_m] = row_experts[::tile_m]
    return row_pairs, tile_experts, row_experts.new_tensor([used])
