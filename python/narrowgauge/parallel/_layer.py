"""What the two MoE layers have in common."""

import torch
import torch.distributed as dist

from narrowgauge._experts import Experts
from narrowgauge.parallel._local import LocalExperts
from narrowgauge.parallel._peers import Peers
from narrowgauge.parallel._tokens import has_own_token_scales


class ParallelMoE(torch.nn.Module):
    """Holds this rank's experts as the submodule `local`."""

    def __init__(self, experts: Experts, group: dist.ProcessGroup | None) -> None:
        super().__init__()
        self.local = LocalExperts(experts)
        self._peers = Peers(group)

    def _require_agreement(self, **settings: object) -> None:
        experts = self.local.experts
        common = {
            "the layer": type(self).__name__,
            "the number of experts": experts.down.shape[0],
            "H": experts.down.shape[1],
            "the weights' format": experts.down.format.removesuffix("-packed"),  # the values are the same
            "gate_up's block": experts.gate_up.block,
            "down's block": experts.down.block,
            "whether tokens have a static scale": experts.input_scales[0] is not None,
            "whether hidden activations have a static scale": experts.input_scales[1] is not None,
            "quantize_inputs": experts.quantize_inputs,
            "whether gate_up has zero points": experts.gate_up.zero is not None,
            "whether down has zero points": experts.down.zero is not None,
            "whether gate_up has a global scale": experts.gate_up.global_scale is not None,
            "whether down has a global scale": experts.down.global_scale is not None,
            "activation": experts.activation,
            "whether each expert has its own token scale": has_own_token_scales(experts),
            "whether gate_up has a bias": experts.biases[0] is not None,
            **{name: getattr(experts, name) for name in ("limit_after", "gated", "weight_on_input")},
            **{name: _as_float(getattr(experts, name)) for name in ("limit", "alpha", "beta")},
        }
        self._peers.require_agreement(experts.down.data.device, common | settings)

    def extra_repr(self) -> str:
        return f"rank={self._peers.rank}, ranks={self._peers.size}"


def _as_float(value: float | None) -> float | None:
    return None if value is None else float(value)
