"""A call between two foreign kernels that use PDL. The first writes an input late; the second reads the result."""

from narrowgauge.selftest.calls import summary
from narrowgauge.selftest.checks import first_fault, same_bits_check
from narrowgauge.selftest.draws import GPU_SIZES, MAIN_KINDS, draw_call
from narrowgauge.selftest.driver import has_pdl
from narrowgauge.selftest.memory import poison, poison_the_next_workspace
from narrowgauge.selftest.pdl_copy import pdl_copy
from narrowgauge.selftest.streams import stall
from narrowgauge.selftest.sweep import fault_of_plans, run_plans, slots_for
from narrowgauge.selftest.trial import Trial

_DELAY_US = 200  # far longer than a kernel takes to start


def run(trial: Trial) -> str | None:
    if not has_pdl(trial.device):
        return None
    call = draw_call(trial, trial.in_turn(MAIN_KINDS), GPU_SIZES).with_unused_parts_poisoned()
    checker, plans = call.checker(), call.plans()
    alone = slots_for(call, len(plans))
    run_plans(trial, call, plans, alone)
    if fault := fault_of_plans(call, checker, plans, alone):
        return fault

    inputs = [(tensor, tensor.clone()) for tensor in call.tensors() if tensor.is_contiguous()]
    out, copies = call.poisoned_out(), slots_for(call, len(inputs)).tensors
    for plan, wanted in zip(plans, alone.tensors, strict=True):
        trial.subject = forced = call.with_options(plan=plan)
        workspace_bytes = forced.workspace_bytes()
        poison(copies)
        stall(trial.device)
        for (tensor, value), copy in zip(inputs, copies, strict=True):
            poison_the_next_workspace(workspace_bytes, trial.device)
            poison(out)
            pdl_copy(poison(tensor), value, _DELAY_US)
            pdl_copy(copy, forced.run(out))
        trial.runs += len(inputs)
        for (tensor, _), copy in zip(inputs, copies, strict=True):
            if fault := first_fault([same_bits_check("other bits than it gave alone", copy, wanted)]):
                return f"{forced}\n    between kernels that use PDL, with {summary(tensor)} written late: {fault}"
    return None
