"""Chooses every setting that the user did not give, from the hardware and the model's headers alone.

It sketches a whole plan for each device, draft layer, context and chunk that may do, and compares them.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, Literal

from greenroom.errors import UserError
from greenroom.hardware.description import Hardware
from greenroom.hub.mtp_files import published_mtp_file
from greenroom.models.blocks import Model
from greenroom.planner import memory
from greenroom.planner.candidate import Candidate, Plan
from greenroom.planner.context_length import CHUNKS, CONTEXTS, MODEST_CONTEXT, Outcome, Shape, choose_shape
from greenroom.planner.cost_model import expected_prompt_tok_s
from greenroom.planner.kv_cache import RESIDENT_TOKENS, WHOLE_TOKENS, follow_up_bytes, is_sparse
from greenroom.planner.memory import amount
from greenroom.planner.overrides import checked_overrides, with_chosen_mtp
from greenroom.planner.shortfall import holders

__all__ = ["Plan", "plan"]

LONG_PROMPT_TOKENS = 32_768
"""Chunks are compared by the mean time a token of a prompt this long, and of the plan's usual one."""

Device = Literal["cuda", "cpu"]

_EXTRAS = "max_context", "prefill", "draft", "prompt_cache"
_NO_DRAFT = "This model's file has no draft layer that can be used."
_NOT_PULLED = "Its draft layer is not on this PC: `greenroom pull` or the Models page gets it."
_LOOKUP = "Drafts are only looked up in the prompt."


def plan(hardware: Hardware, model: Model, overrides: Mapping[str, object]) -> Plan:
    """`overrides` are the settings that the user gave, by field name. Each is obeyed exactly, or raises UserError.

    Unless a draft file is given, `model.mtp` is the draft layer on offer, and the plan may do without it.
    """
    given = checked_overrides(hardware, model, overrides)
    model = with_chosen_mtp(model, given)
    gpu = hardware.usable_gpu
    if given.get("backend") == "reference":
        return _plan_on("cpu", "The reference backend runs on the CPU only.", hardware, model, given)
    if gpu is None or given.get("device") == "cpu":
        return _plan_on("cpu", " ".join(hardware.notes) or "This PC has no usable NVIDIA card.", hardware, model, given)
    shared = f" It is also used by {holders(gpu)}." if gpu.holders else ""
    on_gpu = _plan_on("cuda", f"The {gpu.name} has {amount(gpu.vram_free_bytes)} free.{shared}", hardware, model, given)
    is_mapped = on_gpu.settings.ram_mode == "mmap" and on_gpu.settings.expert_cache < model.expert_count
    if on_gpu.fits and is_mapped and given.get("pcie_frac"):
        raise UserError(
            "--pcie-frac needs page-locked experts, and with RAM mode mmap they stay in the file. "
            "Leave it out, or give --ram-mode pinned or resident."
        )
    # A wish that is about the card must not quietly become a plan without it.
    named = given.keys() & {"device", "vram_limit", "expert_cache", "kv_resident"}
    needs_card = given.get("pcie_frac") or given.get("foresight_slots") or given.get("ram_mode", "mmap") != "mmap"
    if on_gpu.fits or named or needs_card:
        return on_gpu
    # Nor may a long context, a draft layer or a prompt cache cost the whole card, where doing without would keep it.
    lean = {name: value for name, value in given.items() if name not in _EXTRAS}
    if lean != given and _plan_on("cuda", "", hardware, model, lean).fits:
        return on_gpu
    return _plan_on("cpu", f"The {gpu.name} is not used. {on_gpu.problem}", hardware, model, given)


def _plan_on(device: Device, why: str, hardware: Hardware, model: Model, given: Mapping[str, Any]) -> Plan:
    """Plans with and without a draft layer that is on offer, and takes the one that is expected to write faster."""
    if "draft" in given:
        return _plan_shapes(device, why, hardware, model, given)
    plain = _plan_shapes(device, why, hardware, replace(model, mtp=None) if model.mtp else model, given)
    if plain.settings.spec == 1:
        return _explained(plain, "draft", "Drafting is off, so this has no effect.")
    if not model.mtp:
        return _explained(plain, "draft", f"{_NOT_PULLED if published_mtp_file(model) else _NO_DRAFT} {_LOOKUP}")
    size, place = amount(memory.draft_bytes(model, device)), "VRAM" if device == "cuda" else "RAM"
    with suppress(UserError):  # the cache that is left cannot hold a wish
        drafting = _plan_shapes(device, why, hardware, model, given)
        context = min(plain.settings.max_context, MODEST_CONTEXT)
        if plain.fits and drafting.fits and drafting.settings.max_context >= context:
            gain = drafting.expected_decode_tok_s / plain.expected_decode_tok_s
            if gain > 1 and not _is_worse_housed(drafting, plain):
                return _explained(
                    drafting, "draft", f"It takes {size} of {place}, and may give {gain:.2f} times the speed."
                )
            return _explained(plain, "draft", f"The draft layer's {size} of {place} do more for the weights. {_LOOKUP}")
    return _explained(plain, "draft", f"The draft layer's {size} do not fit in {place} beside the rest. {_LOOKUP}")


def _explained(chosen: Plan, name: str, reason: str) -> Plan:
    return replace(chosen, reasons={**chosen.reasons, name: reason})


def _is_worse_housed(one: Plan, other: Plan) -> bool:
    """Whether it leaves experts to the mapped file or to the disk, where the other does not."""
    unlocks = "mapped_file" in one.ram_parts and "mapped_file" not in other.ram_parts
    return unlocks or (one.disk_bytes > 0 and not other.disk_bytes)


def _plan_shapes(device: Device, why: str, hardware: Hardware, model: Model, given: Mapping[str, Any]) -> Plan:
    """Plans with the contexts and chunks that may do, and takes the pair that costs little speed."""

    def allowed(shape: Shape) -> Shape:
        context = given.get("max_context", min(shape[0], model.context))
        return context, given.get("prefill", min(shape[1], context))

    def sketch(shape: Shape) -> Candidate:
        begun = Candidate(hardware, model, given)
        begun.choose("device", device, why)
        begun.choose_shape(shape, allowed((CONTEXTS[0], CHUNKS[device][0])))
        return begun

    @cache
    def planned(shape: Shape) -> Plan:
        if device == "cpu":
            return sketch(shape).on_cpu()
        whole = sketch(shape).on_gpu()
        if "kv_resident" in given:
            return whole
        if reason := _why_not_streamed(model, whole):
            return _explained(whole, "kv_resident", reason)
        streamed = sketch(shape).on_gpu(RESIDENT_TOKENS)
        gains = streamed.expected_decode_tok_s >= whole.expected_decode_tok_s and not _is_worse_housed(streamed, whole)
        if (gains or not whole.fits) and memory.lockable_bytes(hardware, model, streamed.settings) >= 0:
            return streamed
        return _explained(whole, "kv_resident", "Too little RAM can be spared and page-locked to hold the context too.")

    @cache
    def outcome_of(shape: Shape) -> Outcome:
        with suppress(UserError):  # the cache that is left cannot hold a wish, though a smaller shape's may
            if (tried := planned(shape)).fits:
                return _outcome(hardware, model, tried)
        return Outcome(0)

    return planned(allowed(choose_shape(device, lambda shape: outcome_of(allowed(shape)))))


def _outcome(hardware: Hardware, model: Model, tried: Plan) -> Outcome:
    settings = tried.settings
    long = expected_prompt_tok_s(hardware, model, settings, tried.disk_bytes, LONG_PROMPT_TOKENS)
    return Outcome(
        tried.expected_decode_tok_s,
        2 / (1 / tried.expected_prompt_tok_s + 1 / long),
        all_cached=settings.device == "cuda" and settings.expert_cache == model.expert_count,
        locked=settings.ram_mode != "mmap",
        from_disk=tried.disk_bytes > 0,
        forgetful=tried.ram_parts.get("prompt_cache", 0) < follow_up_bytes(model, settings),
    )


def _why_not_streamed(model: Model, whole: Plan) -> str | None:
    """`whole` keeps all keys and values in VRAM."""
    if not is_sparse(model):
        return "This model reads its whole context for every token, so all of it stays in VRAM."
    if whole.settings.max_context <= WHOLE_TOKENS:
        return f"A context of up to {WHOLE_TOKENS:,} tokens stays in VRAM whole."
    if whole.settings.expert_cache == model.expert_count:
        return "Every expert is cached, so none needs the context's room."
    return None
