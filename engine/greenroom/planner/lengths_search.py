"""Compares the candidate plans for given devices: by context length, prefill chunk and RAM mode."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from greenroom.errors import UserError
from greenroom.hardware.description import Hardware
from greenroom.models.blocks import Model
from greenroom.planner import memory
from greenroom.planner.candidate import Candidate, Devices
from greenroom.planner.context_length import (
    CHUNKS,
    CONCESSIONS,
    CONTEXTS,
    CPU_DISK_CHUNKS,
    MODEST_CONTEXT,
    Lengths,
    Outcome,
    choose_lengths,
)
from greenroom.planner.cost_model import LONG_PROMPT_TOKENS, PROMPT_TOKENS, decode_tok_s, prompt_tok_s
from greenroom.planner.kv_cache import RESIDENT_TOKENS, WHOLE_TOKENS, follow_up_bytes, is_sparse
from greenroom.planner.placement import placement_of
from greenroom.planner.plans import Plan
from greenroom.planner.tower_memory import least_chunk
from greenroom.settings import Settings


def explained(chosen: Plan, name: str, reason: str) -> Plan:
    return replace(chosen, reasons={**chosen.reasons, name: reason})


class LengthSearch:
    def __init__(self, hardware: Hardware, model: Model, given: Mapping[str, Any], devices: Devices) -> None:
        self.hardware, self.model, self.given, self.devices = hardware, model, given, devices
        self._kind = "cpu" if devices.device == "cpu" else "cuda"
        self._least_chunk = least_chunk(model, given.get("image_max_tokens", Settings.image_max_tokens))
        self._planned: dict[tuple[Lengths, str, bool], Plan] = {}  # `cache` would make a cycle, which keeps the file

    def best(self) -> Plan:
        """The plan with the longest lengths that cost little speed.

        If that does not fit or reads weights from disk, it is the first concession that avoids both.
        """
        chunks, outcome_of = CHUNKS[self._kind], cache(self._outcome)
        usual = self.at(choose_lengths(self._kind, lambda lengths: outcome_of(self._allowed(lengths))))
        if self._kind == "cpu" and usual.settings.ram_mode == "disk":
            usual = self._with_larger_chunk(usual)
        if (usual.fits and not usual.disk_bytes) or self.given.get("backend") == "reference":
            return usual

        def in_memory(context: int, chunk: int, kv: str) -> Plan | None:
            with suppress(UserError):
                tried = self.at((context, chunk), kv)
                if tried.fits and not tried.disk_bytes and tried.expected_decode_tok_s >= usual.expected_decode_tok_s:
                    return tried
            return None

        for context, kv in CONCESSIONS:
            kv = Settings.kv if "max_context" in self.given else kv  # a longer context must not change the logits
            if in_memory(context, chunks[-1], kv):
                leans = [lean for chunk in chunks if (lean := in_memory(context, chunk, kv))]
                return max(leans, key=lambda lean: lean.expected_decode_tok_s)
        return usual

    @property
    def quick(self) -> Plan:
        """Only to compare decode speeds by: no other chunk is faster at this context."""
        return self.at((MODEST_CONTEXT, CHUNKS[self._kind][-1]), is_quick=True)

    def at(self, lengths: Lengths, kv: str = Settings.kv, is_quick: bool = False) -> Plan:
        """`is_quick` does not choose the span, which takes nothing from decoding."""
        if (key := (self._allowed(lengths), kv, is_quick)) not in self._planned:
            self._planned[key] = self._plan(*key)
        return self._planned[key]

    def _with_larger_chunk(self, usual: Plan) -> Plan:
        for chunk in CPU_DISK_CHUNKS:
            tried = self._candidate(self._allowed((usual.settings.max_context, chunk)), Settings.kv, False).on_cpu(
                False
            )
            if tried.fits and tried.expected_decode_tok_s == usual.expected_decode_tok_s:
                return tried
        return usual

    def _allowed(self, lengths: Lengths) -> Lengths:
        context = self.given.get("max_context", min(lengths[0], self.model.context))
        return context, self.given.get("prefill", min(max(lengths[1], self._least_chunk), context))

    def _candidate(self, lengths: Lengths, kv: str, mapped: bool) -> Candidate:
        begun, chunks = Candidate(self.hardware, self.model, self.given, self.devices), CHUNKS[self._kind]
        if self._kind == "cpu" and self.given.get("ram_mode", "mmap" if mapped else "disk") == "disk":
            chunks = CPU_DISK_CHUNKS + chunks
        begun.choose("kv", kv, "")
        least, most = (self._allowed((lengths[0], chunk))[1] for chunk in (chunks[-1], chunks[0]))
        begun.choose_lengths(lengths, (self._allowed((CONTEXTS[0], 1))[0], most), least)
        return begun

    def _plan(self, lengths: Lengths, kv: str, is_quick: bool) -> Plan:
        def on_gpu(resident_tokens: int | None, mapped: bool) -> Plan:
            return self._candidate(lengths, kv, mapped).on_gpu(mapped, resident_tokens, is_quick)

        if self._kind == "cpu":
            return self._mapped_or_not(lambda mapped: self._candidate(lengths, kv, mapped).on_cpu(mapped))
        whole = self._mapped_or_not(partial(on_gpu, None))
        if "kv_resident" in self.given:
            return whole
        if reason := _why_not_offloaded(self.model, whole):
            return explained(whole, "kv_resident", reason)
        offloaded = self._mapped_or_not(partial(on_gpu, RESIDENT_TOKENS))
        gains = offloaded.expected_decode_tok_s >= whole.expected_decode_tok_s
        if gains and memory.pinnable_bytes(self.hardware, self.model, offloaded.settings) >= 0:
            return offloaded
        return explained(whole, "kv_resident", "Too little RAM can be spared and pinned to offload the KV cache.")

    def _mapped_or_not(self, planned: Callable[[bool], Plan]) -> Plan:
        """A GPU wants host copies, and the CPU the mapped file. If that leaves weights on disk, the faster is taken."""
        first = planned(self._kind == "cpu")
        has_choice = not (self.model.is_dense or "ram_mode" in self.given or first.settings.backend == "reference")
        if not has_choice or (first.fits and not first.disk_bytes):
            return first
        second = planned(self._kind != "cpu")
        mapped, cached = (first, second) if self._kind == "cpu" else (second, first)
        return cached if cached.fits and cached.expected_decode_tok_s >= mapped.expected_decode_tok_s else mapped

    def _outcome(self, lengths: Lengths) -> Outcome:
        try:
            tried = self.at(lengths)
        except UserError:  # the cache that is left is too small for an override; shorter lengths may do
            return Outcome(0)
        if not tried.fits:
            return Outcome(0)
        settings, placed = tried.settings, placement_of(self.hardware, self.model, tried.settings)
        prompts = PROMPT_TOKENS, LONG_PROMPT_TOKENS
        return Outcome(
            decode_tok_s(placed.at_full_context(), tried.disk_bytes),
            tried.expected_decode_tok_s,
            2 / sum(1 / prompt_tok_s(placed, tried.disk_bytes, tokens, attends=False) for tokens in prompts),
            all_cached=self._kind == "cuda" and settings.expert_cache == self.model.expert_count,
            pinned=self._kind == "cuda" and settings.ram_mode != "mmap",
            from_disk=tried.disk_bytes > 0,
            lacks_prompt_cache=tried.ram_parts.get("prompt_cache", 0) < follow_up_bytes(self.model, settings),
        )


def _why_not_offloaded(model: Model, whole: Plan) -> str | None:
    """`whole` keeps all of the KV cache in VRAM."""
    if not is_sparse(model):
        return "This model attends to its whole context, so its KV cache stays in VRAM."
    if whole.settings.max_context <= WHOLE_TOKENS:
        return f"Up to a context of {WHOLE_TOKENS:,} tokens, the whole KV cache stays in VRAM."
    if whole.settings.expert_cache == model.expert_count:
        return "Every expert is cached, so the KV cache can stay in VRAM."
    return None
