"""A rank's share of an axis."""

from __future__ import annotations

Share = tuple[int, int]  # (rank, world)

WHOLE: Share = (0, 1)


def span_of(name: str, share: Share, length: int, what: str) -> range:
    if not isinstance(share, (tuple, list)) or len(share) != 2 or not all(isinstance(n, int) for n in share):
        raise TypeError(f"{name} is {share!r}; it must be a pair of ints (rank, world)")
    rank, world = share
    if not 0 <= rank < world:
        raise ValueError(f"{name} is {share}; it must be (rank, world) with 0 <= rank < world")
    if length % world:
        raise ValueError(f"{name} is {share}; its world must divide the {length} {what}")
    return range(rank * length // world, (rank + 1) * length // world)
