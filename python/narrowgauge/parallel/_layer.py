"""What the two MoE layers have in common."""

import torch
import torch.distributed as dist

from narrowgauge._experts import Experts
from narrowgauge.parallel._local import LocalExperts
from narrowgauge.parallel._peers import Peers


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
            "activation": experts.activation,
            "limit": None if experts.limit is None else float(experts.limit),
        }
        self._peers.require_agreement(experts.down.data.device, common | settings)

    def extra_repr(self) -> str:
        return f"rank={self._peers.rank}, ranks={self._peers.size}"
