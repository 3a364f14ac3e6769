"""The collectives that the layers use, as functions that return their results."""

import json
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge._checks import wrong_type

# Fixed, so that ranks which build different layers still exchange messages of one size.
_TEXT_BYTES = 2048
_LONGEST_VALUE = 64


class Peers:
    """This rank's view of a process group."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise RuntimeError("torch.distributed is not set up; call init_process_group first")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise wrong_type("group", group, "a ProcessGroup that this rank belongs to, or None")
        self.group = group
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)

    def require_agreement(self, device: torch.device, settings: Mapping[str, object]) -> None:
        """Raises ValueError on every rank unless all have the same settings. `device` is the weights'."""
        # A layer may be built on one device and moved later, so the back end has the last word.
        if "cpu:" in dist.get_backend_config(self.group):
            device = torch.device("cpu")
        elif device.type != "cuda":
            device = torch.device("cuda")
        own = {name: ascii(value)[:_LONGEST_VALUE] for name, value in settings.items()}
        everyone = [json.loads(text) for text in self._gather_texts(device, json.dumps(own))]
        for name in everyone[0]:
            require_same(name, [theirs.get(name) for theirs in everyone])

    def require_on_all(self, device: torch.device, check: Callable[[], None]) -> None:
        """If `check` raises ValueError on any rank, raises it on every rank."""
        try:
            check()
            own = ""
        except ValueError as error:
            own = f"on rank {self.rank}, {error}"
        if refusal := next(filter(None, self._gather_texts(device, own)), None):
            raise ValueError(own or refusal)

    def _gather_texts(self, device: torch.device, own: str) -> list[str]:
        text = own.encode("ascii", "replace")[:_TEXT_BYTES].ljust(_TEXT_BYTES)
        texts = self.all_gather(torch.tensor([list(text)], dtype=torch.uint8, device=device))
        return [bytes(row).decode().rstrip() for row in texts.tolist()]

    def all_gather(self, rows: Tensor) -> Tensor:
        """Every rank's rows, in order of rank. All have the same shape."""
        gathered = rows.new_empty((self.size * len(rows), *rows.shape[1:]))
        if len(rows):
            dist.all_gather_into_tensor(gathered, rows.contiguous(), self.group)
        return gathered

    def all_to_all(
        self, rows: Tensor, sent: list[int] | None = None, received: list[int] | None = None
    ) -> Tensor:
        """Sends sent[r] consecutive rows to rank r, and takes received[r] from it; by default, equal shares."""
        arrived = rows.new_empty((len(rows) if received is None else sum(received), *rows.shape[1:]))
        dist.all_to_all_single(arrived, rows, received, sent, self.group)
        return arrived


def require_same(name: str, values: Sequence[object]) -> None:
    """`values` has one entry for each rank."""
    for rank, value in enumerate(values):
        if value != values[0]:
            raise ValueError(
                f"{name} is {values[0]} on rank 0 and {value} on rank {rank}; it must be the same on all ranks"
            )


def require_room(tokens: int, max_tokens: int) -> None:
    if tokens > max_tokens:
        raise ValueError(f"x has {tokens} tokens; it must have at most max_tokens, which is {max_tokens}")
