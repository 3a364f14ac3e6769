"""What the benchmark asks of a peer."""

from abc import ABC, abstractmethod
from typing import ClassVar

from narrowgauge.bench.timing import Step
from narrowgauge.bench.workload import Call


class Peer(ABC):
    """An implementation of the layer. The constructor imports what it needs, and raises if it cannot."""

    description: ClassVar[str]  # what is computed, and what is timed
    needs_gpu: ClassVar[bool] = True

    @abstractmethod
    def prepare(self, call: Call) -> Step:
        """Does the work that is not timed, and returns the rest, which a CUDA graph must be able to capture."""
