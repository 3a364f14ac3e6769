"""What the benchmark asks of a peer."""

from collections.abc import Callable
from typing import Any, ClassVar

from narrowgauge.bench.operands import SCHEMES
from narrowgauge.bench.suites.dense import DenseCall
from narrowgauge.bench.suites.expert_parallel import ReceivedCall
from narrowgauge.bench.suites.grouped import GroupedCall
from narrowgauge.bench.suites.moe import MoeCall
from narrowgauge.bench.workload import Call, Series, Step

Prepare = Callable[[Any], Step]  # of one call


class Peer:
    """Another implementation of some calls. The constructor imports what it needs, and raises if it cannot."""

    descriptions: ClassVar[
        dict[str, str]
    ]  # for each suite that it takes: what is computed, and what is timed
    schemes: ClassVar[tuple[str, ...]] = tuple(
        name for name in SCHEMES if not SCHEMES[name].weight_only
    )  # beside FP8 weights
    other_formats: ClassVar[dict[str, tuple[str, ...]]] = {}  # with their schemes
    needs_gpu: ClassVar[bool] = True

    @classmethod
    def takes(cls, series: Series) -> bool:
        """Whether it belongs in a table."""
        scheme = series.scheme
        formats = {"fp8": cls.schemes} | cls.other_formats
        fits = scheme is not None and scheme.name in formats.get(scheme.format, ())
        return fits and series.peer_suite in cls.descriptions

    def configurations(self, call: Call) -> dict[str, Prepare]:
        """The ways to run calls like this one that are worth timing, by name. The fastest counts."""
        return {"default": self.prepare}

    def prepare(self, call: Call) -> Step:
        """Does the work that is not timed, and returns the rest, which a CUDA graph must be able to capture."""
        if isinstance(call, MoeCall):
            return self._moe(call)
        if isinstance(call, ReceivedCall):
            return self._received(call)
        if isinstance(call, DenseCall):
            return self._dense(call)
        assert isinstance(call, GroupedCall)
        return self._grouped(call)

    def _moe(self, call: MoeCall) -> Step:
        raise NotImplementedError

    def _received(self, call: ReceivedCall) -> Step:
        raise NotImplementedError

    def _dense(self, call: DenseCall) -> Step:
        raise NotImplementedError

    def _grouped(self, call: GroupedCall) -> Step:
        raise NotImplementedError
