"""Calls in a green context, under the library's choice and every plan that may run there."""

import torch

from narrowgauge.selftest.draws import GPU_SIZES, MAIN_KINDS, draw_call, split_gemm
from narrowgauge.selftest.green import SHARES, green_stream
from narrowgauge.selftest.streams import synchronize
from narrowgauge.selftest.sweep import fault_of_plans, run_plans, slots_for
from narrowgauge.selftest.trial import Trial


def run(trial: Trial) -> str | None:
    share = trial.in_turn(SHARES)
    stream = torch.cuda.stream(green_stream(share))
    for call in (draw_call(trial, trial.in_turn(MAIN_KINDS), GPU_SIZES), split_gemm(trial)):
        trial.subject = call
        checker = call.with_unused_parts_poisoned().checker()
        with stream:
            plans = [None, *call.plans()]
        outs = slots_for(call, len(plans))
        synchronize(trial.device)
        with stream:
            run_plans(trial, call, plans, outs)
        synchronize(trial.device)
        if fault := fault_of_plans(call, checker, plans, outs):
            return f"in a green context of {share} SMs: {fault}"
    return None
