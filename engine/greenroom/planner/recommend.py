"""How each model of the catalogue would run on a PC, and the three to offer. Pure, and needs no model file."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, get_args

from greenroom.hardware.description import Hardware
from greenroom.hub.catalogue import ENTRIES, STARTER, Entry
from greenroom.models.blocks import Model
from greenroom.planner.context_length import CONCESSIONS
from greenroom.planner.memory import GIB, amount, percentage, ram_budget
from greenroom.planner.search import Plan, plan

Verdict = Literal["fits", "tight", "too big"]
Choice = Literal["fastest", "balanced", "smartest"]
CHOICES: tuple[Choice, ...] = get_args(Choice)

FAST_TOK_S, FAST_FROM_DISK_TOK_S = 30, 40
READABLE_TOK_S = 8
TIGHT_SHARE = 0.25
"""With more of its weights on disk, every prompt takes long: a model is then tight, or too big if it is also slow."""
SPARE_RAM_BYTES = GIB
"""With less to spare, the system drops pages of a mapped file whenever another program grows."""

RULE = (
    f"Smartest is the newest and largest model that writes about {READABLE_TOK_S} tokens a second or more on this PC. "
    f"Balanced is the one that leaves memory to spare and writes {FAST_TOK_S}, or {FAST_FROM_DISK_TOK_S} with a little "
    "of it on the SSD, or else the fastest that runs steadily."
)


@dataclass(frozen=True)
class Assessment:
    """The verdict is about the PC. Whether this version can run the model at all is `entry.supported`."""

    entry: Entry
    verdict: Verdict
    reason: str
    expected_tok_s: float  # 0 if it cannot run
    plan: Plan  # for an outline of the model; that for its file may differ a little
    choices: tuple[Choice, ...] = ()  # what it is offered as

    @property
    def recommended(self) -> bool:
        return "balanced" in self.choices


def assess(hardware: Hardware, downloaded: Collection[str] = ()) -> list[Assessment]:
    """One for each entry, in the catalogue's order. The entries named in `downloaded` need no room on disk."""
    found = [_assess(hardware, entry, entry.name in downloaded) for entry in ENTRIES]
    offered = offered_entries(hardware, downloaded)
    large = [each for each in found if each.entry in offered]
    sound = [each for each in large if _is_balanced(hardware, each)]
    in_memory = {each.entry.architecture for each in sound if not each.plan.disk_bytes}
    # A model that fits in memory does not go to disk for a few more bits.
    roomy = [each.entry for each in sound if not (each.plan.disk_bytes and each.entry.architecture in in_memory)]
    steady = [each for each in large if not each.plan.disk_bytes or each.expected_tok_s >= FAST_TOK_S / 2]
    quickest = max(steady, key=lambda each: each.expected_tok_s).entry if steady else STARTER
    balanced = next(iter(roomy), quickest)
    chosen = STARTER if quickest == balanced else quickest, balanced, next(iter(offered), STARTER)
    return [
        replace(each, choices=tuple(name for name, entry in zip(CHOICES, chosen, strict=True) if entry == each.entry))
        for each in found
    ]


def _is_balanced(hardware: Hardware, assessed: Assessment) -> bool:
    """A model that runs from disk is slow to start on a prompt, and must make up for that."""
    if assessed.plan.disk_bytes:
        return assessed.verdict == "fits" and assessed.expected_tok_s >= FAST_FROM_DISK_TOK_S
    return assessed.expected_tok_s >= FAST_TOK_S and not _only_just_fits(hardware, assessed.plan)


def _only_just_fits(hardware: Hardware, planned: Plan) -> bool:
    spare = ram_budget(hardware) - planned.ram_bytes + planned.ram_parts.get("prompt_cache", 0)
    return "mapped_file" in planned.ram_parts and spare < SPARE_RAM_BYTES


def offered_entries(hardware: Hardware, downloaded: Collection[str] = ()) -> list[Entry]:
    """Those beyond the starter that run well enough, the smartest first.

    A PC with more of anything is offered all that a lesser one is.
    """
    return [
        entry
        for entry in ENTRIES
        if entry != STARTER and entry.supported and (entry.name in downloaded or not _disk_lacking(hardware, entry))
        if _is_readable(hardware, _outline(entry))
    ]


def _is_readable(hardware: Hardware, model: Model) -> bool:
    """With every concession made, so that the context and the chunk that a PC would choose play no part."""
    context, kv = CONCESSIONS[-1]
    lean = {"max_context": min(context, model.context), "kv": kv, "prefill": 256, "prompt_cache": 0, "parallel": 1}
    devices = "cpu", *(f"cuda:{index}" for index in hardware.usable_gpus), *["auto"] * (len(hardware.usable_gpus) > 1)
    return any(
        plan(hardware, model, lean | {"device": each}).expected_decode_tok_s >= READABLE_TOK_S for each in devices
    )


@cache
def _outline(entry: Entry) -> Model:
    return entry.outline()


def _assess(hardware: Hardware, entry: Entry, downloaded: bool) -> Assessment:
    model = _outline(entry)
    planned = plan(hardware, model, {})
    verdict, reason = verdict_on(hardware, entry.weight_bytes, planned, model.expert_count)
    if verdict != "too big" and not downloaded and (lacking := _disk_lacking(hardware, entry)):
        verdict = "tight"
        reason += f" It needs {lacking / 1e9:.1f} GB more disk space, or a folder on another drive: it takes "
        reason += f"{entry.disk_bytes / 1e9:.1f} GB, and {(entry.disk_bytes - lacking) / 1e9:.1f} GB are free."
    if not entry.supported:
        return Assessment(entry, verdict, f"{entry.unsupported_reason} {reason}", 0, planned)
    return Assessment(entry, verdict, reason, planned.expected_decode_tok_s, planned)


def _disk_lacking(hardware: Hardware, entry: Entry) -> int:
    return 0 if hardware.disk_free_bytes is None else max(0, entry.disk_bytes - hardware.disk_free_bytes)


def verdict_on(hardware: Hardware, weight_bytes: int, planned: Plan, experts: int) -> tuple[Verdict, str]:
    if planned.problem:
        return "too big", planned.problem
    if planned.disk_bytes:
        return verdict_from_disk(weight_bytes, planned)
    if _only_just_fits(hardware, planned):
        return "tight", "It only just fits in RAM, and will slow down when other programs need some."
    if planned.settings.device == "cpu":
        if hardware.usable_gpu:
            return "tight", "It fits in RAM, but the GPU has too little free VRAM to help."
        return "fits", "It fits in RAM, and runs on the CPU."
    if planned.settings.expert_cache == experts:
        return "fits", "It fits in VRAM whole."
    if planned.settings.ram_mode == "mmap":
        return "tight", "It fits in RAM only as a mapped file, from which the GPU copies slowly."
    parts = "layers" if planned.dense else "experts"
    return "fits", f"{percentage(planned.settings.expert_cache, experts)} of its {parts} fit in VRAM, the rest in RAM."


def verdict_from_disk(weight_bytes: int, planned: Plan) -> tuple[Verdict, str]:
    is_little, tok_s = planned.disk_bytes <= TIGHT_SHARE * weight_bytes, planned.expected_decode_tok_s
    if planned.settings.ram_mode == "disk":
        reason = f"{amount(planned.disk_bytes)} of it have no room in memory, and are read from disk as needed."
    else:
        reason = f"It needs {amount(planned.disk_bytes)} more free RAM, and would read that part from disk."
    reason += f" {planned.disk_warning}" if planned.disk_warning else ""
    if is_little and tok_s >= FAST_TOK_S and planned.settings.ram_mode == "disk":
        return "fits", reason
    return "tight" if is_little or tok_s >= READABLE_TOK_S else "too big", reason
