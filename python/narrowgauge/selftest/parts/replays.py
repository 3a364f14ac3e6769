"""One graph, replayed with changing routing. Each replay must give the bits of an eager call that was checked."""

import torch

from narrowgauge.selftest.checks import ranges
from narrowgauge.selftest.draws import draw_call, draw_routing, stored_anyhow, usual_sizes
from narrowgauge.selftest.layers import BatchedCall
from narrowgauge.selftest.memory import bits, overwrite, poison
from narrowgauge.selftest.streams import captured
from narrowgauge.selftest.sweep import fault_of_plans, run_plans, slots_for
from narrowgauge.selftest.trial import Trial

REPLAYS = {"cuda": 1000, "cpu": 20}
_ROUTINGS = 6
_KINDS = ["moe", "masked_moe", "moe", "grouped", "masked", "moe", "banded", "moe_block"]
_KINDS += ["moe_a16", "masked_a16"]


def run(trial: Trial) -> str | None:
    device, replays = trial.device, REPLAYS[trial.device.type]
    call = draw_call(trial, trial.in_turn(_KINDS), usual_sizes(trial))
    if isinstance(call, BatchedCall):  # one batch, or each replay would be dozens of calls
        call = call.rows(0, call.batch)
    routings = torch.stack([draw_routing(trial, call) for _ in range(_ROUTINGS)])
    checkers = [call.with_routing(routing).checker() for routing in routings]
    call = stored_anyhow(trial, call.with_routing(call.routing))
    plan = trial.pick(None, trial.pick(*call.plans_to_test()))

    out, eager = slots_for(call, 1), []
    for routing, checker in zip(routings, checkers, strict=True):
        overwrite(call.routing, routing)
        poison(out.memory)
        run_plans(trial, call, [plan], out)
        if fault := fault_of_plans(call, checker, [plan], out):
            return fault
        eager.append(bits(out.memory).clone())
    wanted = torch.cat(eager)  # with the guard bytes, and the rows that stay unwritten

    # The graph picks its next routing and compares its result, so the host only has to replay it.
    trial.subject = forced = call.with_options(plan=plan)
    turns = torch.randint(_ROUTINGS, (replays,), device=device)
    clock, differences = turns.new_zeros(1), torch.full_like(turns, -1)

    def step() -> None:
        turn = turns.index_select(0, clock)
        overwrite(call.routing, routings.index_select(0, turn)[0])
        poison(out.memory)
        forced.run(out.tensors[0])
        differences.index_copy_(0, clock, (bits(out.memory) != wanted.index_select(0, turn)).sum().view(1))
        clock.add_(1)

    step()  # loads torch's kernels before the capture
    replay = captured(device, step)
    clock.zero_()
    differences.fill_(-1)
    for _ in range(replays):
        replay()
    found = differences.cpu()
    trial.runs = replays
    if not found.any():
        return None
    return (
        f"{forced}\n    replays {ranges(found != 0)} gave other bits than an eager call with the same routing, "
        f"in up to {int(found.max())} elements of the output and its guard bytes"
    )
