"""FlashInfer's Colonels, a block-scaled FP8 layer in one kernel."""

import functools
import importlib
import math
from typing import Any, NamedTuple

import torch

import narrowgauge as ng
from narrowgauge.bench.peers.base import Peer, Prepare
from narrowgauge.bench.peers.layouts import tile_tables
from narrowgauge.bench.suites.moe import MoeCall
from narrowgauge.bench.workload import Call, Step

_PACKAGE = "flashinfer.fused_moe.backends.colonels"
_SWIGLU = 0
_INTERLEAVED_ROWS = 8


class _Tactic(NamedTuple):
    """The first fields of a ColonelsTactic."""

    variant: str
    block_m: int
    block_n: int
    warp_n: int
    stages: int
    red_store: bool = False


# Its autotuner would compile 400 tactics. On an H100, the best of these eight was within 1.3% of the best of 36,
# in each of 32 cells. Each is tried where an expert's mean number of rows is above one bound and up to the other.
_TACTICS = {
    _Tactic("w8a8", 8, 32, 8, 5): (0, 16),
    _Tactic("w8a8", 8, 64, 4, 2): (0, 16),
    _Tactic("w8a8", 8, 64, 8, 3): (0, 16),
    _Tactic("w8a8", 16, 32, 8, 3): (0, 16),
    _Tactic("w8a8_persistent", 32, 64, 8, 2): (4, 64),
    _Tactic("w8a8_persistent", 48, 64, 8, 2, red_store=True): (16, math.inf),
    _Tactic("w8a8_persistent", 64, 64, 8, 2, red_store=True): (16, math.inf),
    _Tactic("w8a8_persistent", 80, 64, 8, 2): (16, math.inf),
}


def _interleaved(gate_up: torch.Tensor, rows: int) -> torch.Tensor:
    """So many rows of gate, as many of up, and so on."""
    return gate_up.view(len(gate_up), 2, -1, rows, gate_up.shape[2]).transpose(1, 2).reshape(gate_up.shape)


class FlashInfer(Peer):
    """The kernels under FlashInfer's MoELayer, without its sort and its autotuner."""

    descriptions = {
        "moe": "ng.quantize and the fastest of up to five Colonels tactics, which sum in bf16; the sort is not timed"
    }
    schemes = ("block",)

    def __init__(self) -> None:
        self._launch = importlib.import_module(f"{_PACKAGE}.runtime").launch
        self._tactic = importlib.import_module(f"{_PACKAGE}.tactics").ColonelsTactic
        # By the identity of weights that outlive the peer.
        self._gate_up: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def configurations(self, call: Call) -> dict[str, Prepare]:
        assert isinstance(call, MoeCall)
        experts, hidden, intermediate = call.experts.down.shape
        ways: dict[str, Prepare] = {}
        for fields, (fewest, most) in _TACTICS.items():
            tactic = self._tactic(**fields._asdict())
            if fewest < call.ids.numel() / experts <= most and tactic.supports_shape(
                hidden, intermediate, True
            ):
                ways[" ".join(map(str, fields[:5]))] = functools.partial(self._layer, tactic)
        return ways

    def _layer(self, tactic: Any, call: MoeCall) -> Step:
        gate_up, down = call.experts.gate_up, call.experts.down
        if id(gate_up) not in self._gate_up:
            codes = _interleaved(gate_up.data.view(torch.uint8), _INTERLEAVED_ROWS)
            self._gate_up[id(gate_up)] = codes.view(gate_up.data.dtype), _interleaved(gate_up.scale, 1)
        w1, w1_scale = self._gate_up[id(gate_up)]
        tables = tile_tables(call.ids, len(down.data), tactic.block_m)

        def step() -> torch.Tensor:
            x, out = ng.quantize(call.x, ng.PER_GROUP), torch.empty_like(call.x)
            scales = {"x_scale": x.scale, "w1_scale": w1_scale, "w2_scale": down.scale}
            if not self._launch(tactic, _SWIGLU, x.data, w1, down.data, tables, call.weights, out, **scales):
                raise RuntimeError(f"Colonels cannot launch {tactic}")
            return out

        return step
