"""Has a plan's GPUs checked before their first use, and plans again without what failed."""

from collections.abc import Callable
from dataclasses import replace

from greenroom.hardware.description import Hardware
from greenroom.hardware.self_check_record import with_verdict
from greenroom.planner.fallbacks import with_gpu_warnings
from greenroom.planner.plans import Plan
from greenroom.progress import Progress


def checked_plan(plan_for: Callable[[Hardware], Plan], hardware: Hardware, progress: Progress) -> Plan:
    """`hardware` is this PC. A new plan may take other GPUs, which are then checked in their turn."""
    chosen, postponed = plan_for(hardware), []
    while unchecked := [index for index in chosen.settings.gpus if hardware.gpus[index].awaits_self_check]:
        from greenroom.runtime.self_check import run_self_check

        gpu = hardware.gpus[index := unchecked[0]]
        outcome = run_self_check(gpu, index, progress)
        hardware = with_verdict(hardware, index, outcome.verdict)
        if outcome.postponed:
            postponed.append(f"The {gpu.name} is used unchecked, until the next start ({outcome.postponed}).")
        if outcome.verdict.failures:
            chosen = plan_for(hardware)
    return with_gpu_warnings(replace(chosen, notices=(*chosen.notices, *postponed)), hardware)
