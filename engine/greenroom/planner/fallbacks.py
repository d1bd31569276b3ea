"""The plainer settings for GPUs that failed a part of the self-check, and the notices that say so."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from greenroom.hardware.description import Hardware
from greenroom.planner.choices import GIVEN, SharedChoices
from greenroom.planner.plans import Plan
from greenroom.settings import NO_PREFILL, Settings

_PLAINER = {
    "prefill": ("short_read", NO_PREFILL),
    "cuda_graphs": ("cuda_graphs", "off"),
    "cuda_pdl": ("cuda_pdl", "off"),
}
"""A setting and its value, by the trial that failed."""


def choose_fallbacks(choices: SharedChoices) -> None:
    """What one GPU of a plan cannot do, none of them does."""
    for gpu in (stage.part.gpu for stage in choices.stages if choices.gpus):
        for trial in _PLAINER.keys() & (gpu.self_check.failures if gpu.self_check else ()):
            choices.choose(*_PLAINER[trial], f"The {gpu.name} failed its self-check on the faster path.")


def fallback_notices(hardware: Hardware, settings: Settings, given: Mapping[str, Any]) -> tuple[str, ...]:
    """About the plan's GPUs, and those that it might have taken if they had passed."""
    notices, is_free = [], "device" not in given and settings.backend == "native"
    for index, gpu in enumerate(hardware.gpus):
        if not (verdict := gpu.self_check):
            continue
        if verdict.decode and is_free:
            instead = "" if settings.gpus else " The model runs on the CPU."
            notices += [notice + instead for notice in verdict.notices(gpu.name)]
        elif index in settings.gpus:
            for trial, notice in zip(verdict.failures, verdict.notices(gpu.name), strict=True):
                name, value = _PLAINER[trial]
                if (obeyed := getattr(settings, name)) != value:
                    flag = f"--{name.replace('_', '-')} {obeyed}"
                    notice = (
                        f"{verdict.finding(gpu.name, trial)}, but the setting {flag} is obeyed. "
                        "Replies may be wrong until you leave that automatic."
                    )
                elif trial == "prefill" and settings.mmproj:
                    notice += " Images have no plainer path, and may be misread."
                notices.append(notice)
    return tuple(notices)


def with_gpu_warnings(chosen: Plan, hardware: Hardware) -> Plan:
    """For a plan whose notices are complete. They stand in for the hardware's notes on a failed self-check."""
    failed, noticed = [], set()
    for index, gpu in enumerate(hardware.gpus):
        if gpu.self_check and gpu.self_check.decode:
            failed.append(index)
            noticed.update(gpu.self_check.notices(gpu.name))
    warnings = [*(note for note in hardware.notes if note not in noticed), *chosen.notices]
    if not chosen.settings.gpus:
        if chosen.reasons["device"] == GIVEN:
            warnings = []
        elif hardware.usable_gpus:
            warnings.append(chosen.reasons["device"])
    return replace(chosen, failed_gpus=tuple(failed), gpu_warnings=tuple(warnings))
