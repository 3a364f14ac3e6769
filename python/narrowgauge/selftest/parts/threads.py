"""Two threads on two streams at once. Each call must give the bits that it gave alone."""

import torch

from narrowgauge.selftest.calls import AnyCall
from narrowgauge.selftest.checks import failed, first_fault, guard_check, same_bits_check
from narrowgauge.selftest.draws import MAIN_KINDS, draw_call, stored_anyhow, usual_sizes
from narrowgauge.selftest.streams import run_at_once
from narrowgauge.selftest.sweep import fault_of_plans, run_plans, slots_for
from narrowgauge.selftest.trial import Trial

_REPEATS = {"cuda": 50, "cpu": 4}


def run(trial: Trial) -> str | None:
    # Twins have the same shapes and plan but other data, so they would meet in any state that a kernel shares.
    twins, choices = trial.chance(0.5), trial.random.getstate()
    calls, alone = [], []
    for kind in (trial.in_turn(MAIN_KINDS), trial.in_turn(MAIN_KINDS if twins else MAIN_KINDS[::-1])):
        if twins:
            trial.random.setstate(choices)
        call = draw_call(trial, kind, usual_sizes(trial)).with_unused_parts_poisoned()
        checker = call.checker()
        call = stored_anyhow(trial, call)
        plan, out = trial.pick(None, trial.pick(*call.plans_to_test())), slots_for(call, 1)
        run_plans(trial, call, [plan], out)
        if fault := fault_of_plans(call, checker, [plan], out):
            return fault
        calls.append(call.with_options(plan=plan))
        alone.append(out.tensors[0])

    repeats = _REPEATS[trial.device.type]
    outs = [slots_for(call, repeats) for call in calls]
    trial.subject = f"{calls[0]} beside {calls[1]}"
    run_at_once(calls, [out.tensors for out in outs], _wait_for)
    trial.runs += 2 * repeats
    what = "other bits than it gave alone"
    for call, other, out, wanted in zip(calls, calls[::-1], outs, alone, strict=True):
        strays = out.strays()
        if failed([guard_check(strays), same_bits_check(what, out.tensors, wanted)]):
            for repeat, result in enumerate(out.tensors):
                if fault := first_fault([guard_check(strays[repeat]), same_bits_check(what, result, wanted)]):
                    return f"{call}\n    beside {other}\n    in repeat {repeat}: {fault}"
    return None


def _wait_for(call: AnyCall) -> None:
    if call.device.type == "cuda":
        torch.cuda.current_stream(call.device).synchronize()
