"""A call under every plan while a rival kernel holds SMs. It must finish first, with the bits that it gave alone."""

import torch

from narrowgauge.selftest.calls import AnyCall
from narrowgauge.selftest.checks import first_fault, guard_check, same_bits_check
from narrowgauge.selftest.draws import GPU_SIZES, LARGE_SIZES, MAIN_KINDS, draw_call, split_gemm
from narrowgauge.selftest.green import cluster_of
from narrowgauge.selftest.memory import poison
from narrowgauge.selftest.rival import holding_sms
from narrowgauge.selftest.sweep import fault_of_plans, report, run_plans, slots_for
from narrowgauge.selftest.trial import Trial


def run(trial: Trial) -> str | None:
    call = draw_call(trial, trial.in_turn(MAIN_KINDS), trial.pick(GPU_SIZES, LARGE_SIZES))
    sms = torch.cuda.get_device_properties(trial.device).multi_processor_count
    if trial.number % 3 != 1:
        # With half of the SMs free, some GPC has room for the largest cluster.
        return _beside_a_rival(trial, call, call.plans(), max(sms // trial.pick(2, 2, 16), 1))
    most = round(0.9 * sms)
    for subject in (call, split_gemm(trial)):
        plans = [plan for plan in subject.plans() if cluster_of(plan) == 1 or "sm90-slices" in plan]
        if plans and (fault := _beside_a_rival(trial, subject, plans, most)):
            return fault
        free = trial.random.randint(1, sms // 2)
        limited = subject.with_options(max_sms=free)
        if fault := _beside_a_rival(trial, limited, limited.plans()[:1], sms - free):
            return fault
    return None


def _beside_a_rival(trial: Trial, call: AnyCall, plans: list[str], sms: int) -> str | None:
    checker = call.with_unused_parts_poisoned().checker()
    alone = slots_for(call, len(plans))
    run_plans(trial, call, plans, alone)
    if fault := fault_of_plans(call, checker, plans, alone):
        return fault

    outs = slots_for(call, len(plans))
    for plan, out in zip(plans, outs.tensors, strict=True):
        trial.subject = forced = call.with_options(plan=plan)
        # A first allocation or a first launch may wait for the whole device, whoever makes it.
        poison(forced.run(out))
        with holding_sms(sms) as still_held:
            forced.run(out)
            torch.cuda.current_stream().synchronize()
            if not still_held():
                return f"{forced}\n    waited for the {sms} SMs that a rival held"
    trial.runs += len(plans)

    what = f"other bits than it gave alone, while a rival held {sms} SMs"
    faults = [
        first_fault([guard_check(strays), same_bits_check(what, out, wanted)])
        for strays, out, wanted in zip(outs.strays(), outs.tensors, alone.tensors, strict=True)
    ]
    return report(call, zip(plans, faults, strict=True)) if any(faults) else None
