"""FlashInfer's cutlass_fused_moe, which is vLLM's default for block-scaled FP8 under expert parallelism."""

import importlib

import torch

import narrowgauge as ng
from narrowgauge.bench.models import SCALE_BLOCK
from narrowgauge.bench.peers.base import Peer, Prepare
from narrowgauge.bench.suites.expert_parallel import RANKS, ReceivedCall
from narrowgauge.bench.suites.moe import MoeCall
from narrowgauge.bench.workload import Call, Step


def _up_first(gate_up: torch.Tensor) -> torch.Tensor:
    """Each expert's two halves, swapped."""
    return gate_up.view(torch.uint8).roll(gate_up.shape[1] // 2, 1).view(gate_up.dtype)


class FlashInferCutlass(Peer):
    """Called as vLLM calls it. With block scales it ignores its autotuner's tactics, so there is one way to run."""

    descriptions = {
        "moe": "cutlass_fused_moe as vLLM calls it, sort included",
        "ep": "cutlass_fused_moe as vLLM calls it, sort included; it takes only bf16 tokens, and quantises them",
    }
    schemes = ("block",)

    def __init__(self) -> None:
        self._fused_moe = importlib.import_module("flashinfer.fused_moe").cutlass_fused_moe
        # By the identity of weights that outlive the peer.
        self._up_gate: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def configurations(self, call: Call) -> dict[str, Prepare]:
        assert isinstance(call, MoeCall | ReceivedCall)
        ragged = any(size % SCALE_BLOCK for size in call.experts.down.shape[1:])
        return {} if ragged else super().configurations(call)

    def _moe(self, call: MoeCall) -> Step:
        return self._layer(call.x, call.experts, call.weights, call.ids, ranks=1)

    def _received(self, call: ReceivedCall) -> Step:
        assert isinstance(call.x, ng.QTensor)
        # Its ids count the experts of all ranks. For DeepEP's -1, vLLM's first rank names the very last.
        ids = call.ids.masked_fill(call.ids < 0, RANKS * len(call.experts.down.data) - 1)
        return self._layer(call.x.dequantize(torch.bfloat16), call.experts, call.weights, ids, ranks=RANKS)

    def _layer(
        self, x: torch.Tensor, experts: ng.Experts, weights: torch.Tensor, ids: torch.Tensor, ranks: int
    ) -> Step:
        gate_up, down = experts.gate_up, experts.down
        if id(gate_up) not in self._up_gate:
            self._up_gate[id(gate_up)] = _up_first(gate_up.data), _up_first(gate_up.scale)
        up_gate, up_gate_scale = self._up_gate[id(gate_up)]

        def step() -> torch.Tensor:
            out = torch.empty_like(x)
            self._fused_moe(
                input=x,
                token_selected_experts=ids,
                token_final_scales=weights,
                fc1_expert_weights=up_gate,
                fc2_expert_weights=down.data,
                quant_scales=[up_gate_scale, down.scale],
                output=out,
                output_dtype=out.dtype,
                ep_size=ranks,
                ep_rank=0,
                use_deepseek_fp8_block_scale=True,
            )
            return out

        return step
