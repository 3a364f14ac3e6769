"""Expert parallelism: every rank has its own tokens, and a run of whole experts."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge import masked_moe, moe
from narrowgauge._bounds import HALF_DTYPES, MAX_TOP_K
from narrowgauge._checks import require_device, require_int, require_tensor, wrong_type
from narrowgauge._experts import Experts
from narrowgauge._options import Options
from narrowgauge._plans import workspace_bytes
from narrowgauge.parallel._layer import ParallelMoE
from narrowgauge.parallel._messages import MessageFormat
from narrowgauge.parallel._packing import (
    combine,
    pack_for_all,
    pack_for_experts,
    pack_for_ranks,
    room_for_experts,
)
from narrowgauge.parallel._peers import require_room, require_same
from narrowgauge.parallel._tokens import require_shared_tokens


class ExpertParallelMoE(ParallelMoE):
    """Sends tokens to the ranks that hold their experts, and sums what comes back.

    Tokens travel as FP8, or as bfloat16 to experts with `quantize_inputs=False`.

    Args:
        experts: this rank's L experts, whose global ids start at rank * L.
        group: the ranks that hold the experts; None is the default group.
        mode: "normal" sends each token once to each rank that needs it, and waits on the host for the counts.
            "low_latency" uses buffers of fixed size and never waits, so a CUDA graph can capture it.
        max_tokens: the most tokens that a rank may pass in "low_latency" mode.
        max_top_k: the most experts that a token may name. "low_latency" messages have room for this many,
            so the model's own top-k is the fastest.
    """

    _rank_of_expert: Tensor
    _local_id: Tensor
    _capacities: Tensor
    _returned_rows: Tensor

    def __init__(
        self,
        experts: Experts,
        group: dist.ProcessGroup | None,
        mode: str = "normal",
        max_tokens: int = 128,
        *,
        max_top_k: int = MAX_TOP_K,
    ) -> None:
        super().__init__(experts, group)
        # First, so that what one rank would refuse is an error on all of them.
        facts = {"I": experts.down.shape[2], "whether down has a bias": experts.biases[1] is not None}
        self._require_agreement(mode=mode, max_tokens=max_tokens, max_top_k=max_top_k, **facts)
        if mode not in ("normal", "low_latency"):
            raise ValueError(f"mode is {mode!r}; it must be 'normal' or 'low_latency'")
        require_shared_tokens(experts, "a token is quantised once, before it travels")
        if experts.weight_on_input and mode == "low_latency":
            raise ValueError("weight_on_input is True and mode is 'low_latency'; it needs mode 'normal'")
        require_int("max_tokens", max_tokens, 1)
        require_int("max_top_k", max_top_k, 1)
        if max_top_k > MAX_TOP_K:
            raise ValueError(f"max_top_k is {max_top_k}; it must be at most {MAX_TOP_K}")
        self.mode = mode
        self.max_tokens = max_tokens
        self.max_top_k = max_top_k
        self._make_tables(experts.down.data.device)

    def _make_tables(self, device: torch.device) -> None:
        ranks, count, max_tokens = self._peers.size, len(self.local.down), self.max_tokens
        ids = torch.arange(ranks * count, device="cpu")
        tables = {
            "_rank_of_expert": ids // count,
            "_local_id": torch.where(ids // count == self._peers.rank, ids % count, -1),
        }
        if self.mode == "low_latency":
            tables["_capacities"] = ids.new_full((count,), ranks * max_tokens)
            tables["_returned_rows"] = torch.arange(ranks * max_tokens, device="cpu").view(ranks, -1).T
        for name, table in tables.items():
            self.register_buffer(name, table.to(device, torch.int32), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "ExpertParallelMoE":
        before = self._local_id
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        # `to_empty` and `type` lose the tables' values, and no state dict holds them.
        if self._local_id is not before:
            self._make_tables(self._local_id.device)
        return self

    def forward(self, x: Tensor, weights: Tensor, ids: Tensor, *, options: Options | None = None) -> Tensor:
        """The layer's output for this rank's tokens, [T, H]. T may be 0, and may differ between ranks.

        Args:
            x: [T, H], bfloat16 or float16.
            weights: [T, top_k], float32, bfloat16 or float16. In "normal" mode all ranks have one top_k.
            ids: [T, top_k], global, int32 or int64. An id that names no expert adds nothing.
            options: for the experts' computation.
        """
        experts = self.local.checked_experts()
        _check_call(experts, x, weights, ids, options, self.max_top_k)
        run = self._run_normal if self.mode == "normal" else self._run_low_latency
        return run(experts, x, weights, ids, options or Options())

    def _run_normal(
        self, experts: Experts, x: Tensor, weights: Tensor, ids: Tensor, options: Options
    ) -> Tensor:
        peers, layout = self._peers, MessageFormat(experts, ids.shape[1])
        self._check_plan(experts, layout, 0, options)
        messages, packed = pack_for_ranks(layout, x, weights, ids, self._rank_of_expert, peers.size)

        # Each rank tells each other one how many rows are coming, the shape of its batch, and if it forces a plan.
        facts = (*ids.shape, options.plan is not None)
        told = torch.stack([packed.counts, *(torch.full_like(packed.counts, n) for n in facts)], dim=1)
        heard = torch.cat([told[:, :1], peers.all_to_all(told)], dim=1)
        sent, received, tokens, top_ks, forced = heard.T.tolist()
        require_same("top_k", top_ks)
        options = self._expecting(sum(tokens) * top_ks[0], options)
        if any(forced):  # a plan may suit only some numbers of rows, and those were not known until now
            peers.require_on_all(x.device, lambda: self._check_plan(experts, layout, sum(received), options))

        arrived = layout.read(peers.all_to_all(messages[: sum(sent)], sent, received))
        partials = self.local(
            arrived.tokens, arrived.weights, arrived.ids, expert_map=self._local_id, options=options
        )
        return combine(peers.all_to_all(partials, received, sent), packed.rows, x.dtype)

    # Any token may need any rank, so messages of a fixed size must have room for all: an all-gather.
    def _run_low_latency(
        self, experts: Experts, x: Tensor, weights: Tensor, ids: Tensor, options: Options
    ) -> Tensor:
        require_room(len(x), self.max_tokens)
        # Nothing here can compare the ranks' top-k, so the layout must not depend on it.
        peers, layout = self._peers, MessageFormat(experts, self.max_top_k)
        options = self._expecting(peers.size * ids.numel(), options)
        self._check_plan(experts, layout, peers.size * self.max_tokens, options)
        messages = pack_for_all(layout, x, weights, ids, self._returned_rows[:, :1])
        arrived = layout.read(peers.all_gather(messages))
        tokens, packed = pack_for_experts(arrived, self._local_id, self._capacities)
        results = masked_moe(tokens, experts, packed.counts, options=options)
        partials = combine(results, packed.rows, results.dtype, arrived.weights)
        return combine(peers.all_to_all(partials), self._returned_rows[: len(x)], x.dtype)

    def _check_plan(self, experts: Experts, layout: MessageFormat, count: int, options: Options) -> None:
        """Refuses a forced plan that could not serve `count` messages. Nothing is launched."""
        if options.plan is None:
            return
        tokens, ids, weights = layout.read(layout.allocate(count, self._local_id.device))
        if self.mode == "normal":
            workspace_bytes(moe, tokens, experts, weights, ids, expert_map=self._local_id, options=options)
        else:
            spread = room_for_experts(tokens, len(self._capacities))
            workspace_bytes(masked_moe, spread, experts, self._capacities, options=options)

    def _expecting(self, pairs: int, options: Options) -> Options:
        if options.expected_rows is not None:
            return options
        return replace(options, expected_rows=max(1, round(pairs / len(self._local_id))))

    def extra_repr(self) -> str:
        limit = f", max_tokens={self.max_tokens}" if self.mode == "low_latency" else ""
        return f"{super().extra_repr()}, mode={self.mode}{limit}, max_top_k={self.max_top_k}"


# These checks come before the first collective, so a call that they refuse leaves the ranks in step.
def _check_call(
    experts: Experts, x: Tensor, weights: Tensor, ids: Tensor, options: Options | None, max_top_k: int
) -> None:
    arguments = (
        ("x", x, HALF_DTYPES),
        ("weights", weights, (torch.float32, *HALF_DTYPES)),
        ("ids", ids, (torch.int32, torch.int64)),
    )
    for name, tensor, dtypes in arguments:
        require_tensor(name, tensor)
        require_device(name, tensor, "the experts", experts.down.data)
        if tensor.dtype not in dtypes:
            raise ValueError(f"{name} has dtype {tensor.dtype}; it must be {' or '.join(map(str, dtypes))}")
    hidden = experts.down.shape[1]
    if x.dim() != 2 or x.shape[1] != hidden:
        raise ValueError(f"x has shape {list(x.shape)}; it must be [T, H] with H = {hidden}")
    if ids.dim() != 2 or len(ids) != len(x) or not 1 <= ids.shape[1] <= max_top_k:
        raise ValueError(
            f"ids has shape {list(ids.shape)}; "
            f"it must be [T, top_k] with T = {len(x)} and top_k 1 to max_top_k, which is {max_top_k}"
        )
    if weights.shape != ids.shape:
        raise ValueError(f"weights has shape {list(weights.shape)}; it must be {list(ids.shape)}, like ids")
    if options is not None and not isinstance(options, Options):
        raise wrong_type("options", options, "an Options or None")
