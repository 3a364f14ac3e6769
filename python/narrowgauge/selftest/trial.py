"""One numbered, seeded trial of a part."""

import math
import random
from collections.abc import Sequence
from typing import TypeVar

import torch

_Item = TypeVar("_Item")


class Trial:
    """Its random choices follow from the seed, the part and the number alone, so it can be repeated alone."""

    def __init__(self, device: torch.device, seed: int, part: str, number: int) -> None:
        self.device, self.number = device, number
        self.random = random.Random(f"{seed} {part} {number}")
        self.subject: object = None  # the call under way, to be named if it raises
        self.runs = 0  # of the library, whose results were checked
        self.notes: list[str] = []
        # torch.manual_seed would also visit every other kind of device, which takes as long as a small case.
        data_seed = self.random.getrandbits(63)
        torch.default_generator.manual_seed(data_seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(data_seed)

    def pick(self, *items: _Item) -> _Item:
        return self.random.choice(items)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def in_turn(self, items: Sequence[_Item]) -> _Item:
        """By the trial's number, so that even a few trials meet every item."""
        return items[self.number % len(items)]

    def size(self, most: int, least: int = 1, step: int = 1) -> int:
        """A multiple of `step`, of any magnitude, and often at the edge of a tile or a scale block."""
        most = max(most, least)
        size = least * (most / least) ** (self.random.random() ** 0.7)
        if self.chance(0.4):
            edge = self.pick(8, 16, 64, 128)
            if size >= edge / 2:
                size = edge * round(size / edge) + step * self.pick(-1, 0, 0, 1)
        return step * math.ceil(min(max(round(size), least), most) / step)
