"""A random call under every plan, against the float64 model."""

from narrowgauge.selftest.checks import first_fault
from narrowgauge.selftest.conversions import activation_case, int4_case, mxfp4_case, quantize_case, route_case
from narrowgauge.selftest.draws import draw_call, stored_anyhow, usual_sizes
from narrowgauge.selftest.sweep import fault_of_plans, run_plans, slots_for
from narrowgauge.selftest.trial import Trial

_CONVERSIONS = {
    "quantize": quantize_case,
    "int4": int4_case,
    "act_and_mul": activation_case,
    "route": route_case,
    "mxfp4": mxfp4_case,
}
KINDS = ["dense", "moe", "linear", "grouped", "masked", "masked_moe", "banded", *_CONVERSIONS]
KINDS += ["moe", "dense", "moe", "linear", "grouped", "moe", "masked", "masked_moe", "dense", "moe"]
KINDS += ["moe_block", "dense_a16", "moe_a16", "linear_a16", "grouped_a16", "moe_block", "masked_a16"]
KINDS += ["masked_moe_a16", "moe_block_a16", "banded_a16", "moe_a16"]


def run(trial: Trial) -> str | None:
    kind = trial.in_turn(KINDS)
    if kind in _CONVERSIONS:
        fault = first_fault(_CONVERSIONS[kind](trial))
        return fault and f"{trial.subject}\n    {fault}"

    trial.subject = call = draw_call(trial, kind, usual_sizes(trial)).with_unused_parts_poisoned()
    checker = call.checker()
    call = stored_anyhow(trial, call)
    if trial.chance(0.3):  # a CTA then takes many tiles
        call = call.with_options(max_sms=trial.pick(1, 2, 3, 7, 33))
    trial.subject = call
    listed = call.plans_to_test()
    plans = [None, *listed, trial.pick(*listed)]
    outs = slots_for(call, len(plans), trial.pick(0, 0, 0, 16, 1))
    run_plans(trial, call, plans, outs)
    return fault_of_plans(call, checker, plans, outs)
