"""Runs one call under many plans, and checks all of the results with one wait for the device."""

from collections.abc import Iterable, Sequence

from narrowgauge.selftest.calls import AnyCall
from narrowgauge.selftest.checks import Checker, failed, first_fault, guard_check, same_bits_check
from narrowgauge.selftest.memory import Slots, poison_the_next_workspace
from narrowgauge.selftest.trial import Trial


def report(call: object, faults: Iterable[tuple[str | None, str | None]]) -> str:
    """Of (plan, fault) pairs. Plans that fail alike are listed together, and so are those that pass."""
    plans_by_fault: dict[str, list[str]] = {}
    for plan, fault in faults:
        plans_by_fault.setdefault(fault or "right", []).append(plan or "the library's choice")
    return "\n    ".join([str(call), *(f"{plans}: {fault}" for fault, plans in plans_by_fault.items())])


def slots_for(call: AnyCall, count: int, gap: int = 0) -> Slots:
    return Slots(count, call.out_shape, call.out_dtype, call.device, gap)


def run_plans(trial: Trial, call: AnyCall, plans: Sequence[str | None], outs: Slots) -> None:
    """Each into its own output, with poison in its workspace. None leaves the choice to the library."""
    for plan, out in zip(plans, outs.tensors, strict=True):
        trial.subject = forced = call.with_options(plan=plan)
        poison_the_next_workspace(forced.workspace_bytes(), call.device)
        forced.run(out)
    trial.runs += len(plans)
    trial.subject = call


def fault_of_plans(call: AnyCall, checker: Checker, plans: Sequence[str | None], outs: Slots) -> str | None:
    """A plan that is listed twice must give the same bits twice."""
    results, strays = outs.tensors, outs.strays()
    repeats = {
        place: same_bits_check("a second run gave other bits", results[place], results[first])
        for place, plan in enumerate(plans)
        if (first := plans.index(plan)) != place
    }
    if not failed([guard_check(strays), *checker(results), *repeats.values()]):
        return None

    def fault_at(place: int) -> str | None:
        repeat = [repeats[place]] if place in repeats else []
        return first_fault([guard_check(strays[place]), *checker(results[place]), *repeat])

    return report(call, [(plan, fault_at(place)) for place, plan in enumerate(plans)])
