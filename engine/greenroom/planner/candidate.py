"""One candidate plan: every other setting, for given devices, context length and prefill chunk."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from greenroom.experts.layout import cache_bytes
from greenroom.hardware.description import Hardware
from greenroom.models.blocks import Model
from greenroom.planner import memory
from greenroom.planner.choices import Choices, SharedChoices, within_limits
from greenroom.planner.context_length import Lengths
from greenroom.planner.copies import choose_copies
from greenroom.planner.cost_model import PROMPT_TOKENS, decode_tok_s, prompt_tok_s
from greenroom.planner.cuda_memory import kv_loan_bytes
from greenroom.planner.fallbacks import choose_fallbacks
from greenroom.planner.memory import amount, percentage
from greenroom.planner.overrides import check_cache_holds
from greenroom.planner.plans import GpuPlan, Plan
from greenroom.planner.ram_budget import RamBudget
from greenroom.planner.shortfall import device_shortfall, ram_shortfall
from greenroom.settings import Settings

CHUNK_VRAM_SHARE = 0.04
"""A sliding window's KV cache grows with the chunk. This is the most of the expert cache that is set aside for that. It
is set aside whichever chunk is chosen, so that a GPU does not lose slots on reaching the next one."""


class Devices(NamedTuple):
    """Values of `--device` and `--tensor-split`."""

    device: str
    split: str | None = None


class Candidate(SharedChoices):
    def __init__(self, hardware: Hardware, model: Model, given: Mapping[str, Any], devices: Devices) -> None:
        super().__init__(hardware, model, given, *devices)
        self.choose("cpu_isa", None, "The best instruction set that this CPU has.")
        self.choose("backend", "native", "The fast kernels.")
        for name in "cuda_graphs", "cuda_pdl":
            self.choose(name, "on", "Faster on a GPU. Turn it off only if the driver misbehaves.")
        self.choose("link_limit", None, "Copies run at full PCIe speed.")
        self.choose("disk_limit", None, "The disk is read at its full speed.")
        self.choose("verify", False, "Reading every copy back is slow, and only needed to find a fault.")
        self.choose("short_read", Settings.short_read, "So few tokens are faster as decode steps than as a prefill.")
        choose_fallbacks(self)
        self.choose("disk_cache", Settings.disk_cache, "Other clients' prompts reach the disk only if you say so.")
        self.choose("disk_cache_size", Settings.disk_cache_size, "Room for several long conversations.")
        self.choose("draft", str(model.mtp.path.absolute()) if model.mtp else None, "")
        if tower := model.tower:
            self.choose("mmproj", str(tower.file.path.absolute()), "It takes memory only while an image is encoded.")
        else:
            self.choose("mmproj", None, "This model has no projector, so it takes no images.")
        self.choose("image_max_tokens", Settings.image_max_tokens, "Enough to read the text in a 1080p screenshot.")
        if self.settings.backend == "reference":
            self.choose("spec", 1, "The reference backend is for checking, so speculative decoding is off.")
        else:
            self.choose("spec", None, "As many draft tokens as are measured to speed up decoding.")

    def choose_lengths(self, lengths: Lengths, best: Lengths, least_chunk: int) -> None:
        """`best` are the longest that the model and the overrides allow."""
        context, prefill = lengths
        tight = "More would take too much memory from the weights or the prompt cache."
        whole = "The model's own limit." if context == self.model.context else "Room for a long conversation."
        large = "Each weight is read once a chunk, so large chunks are faster."
        small = "A larger chunk would take too much memory from the weights, or from a long prompt's span."
        self.choose("max_context", context, whole if context == best[0] else tight)
        self.choose("prefill", prefill, large if prefill == best[1] else small)
        self._chunks = least_chunk, best[1]

    def on_cpu(self, mapped: bool) -> Plan:
        self.choose("vram_limit", None, "No VRAM is used.")
        self.choose("pool_workers", self._cores(), "One for each performance core.")
        self.choose("expert_cache", 0, "The CPU computes straight from RAM.")
        self.choose("kv_resident", None, "On the CPU, the whole KV cache is in RAM.")
        self.choose("prefill_span", Settings.prefill_span, "On the CPU no expert crosses PCIe, so this has no effect.")
        budget = RamBudget(self, *self._extremes(self.settings))
        budget.choose_host_copies()
        if mapped:
            budget.choose_mapped("The experts are read from the mapped file.")
        choose_copies(self, budget.parts()[1])
        return self._finish(budget, [])

    def on_gpu(self, mapped: bool, resident_tokens: int | None, keeps_least_span: bool) -> Plan:
        """If `mapped`, the uncached experts have no host copies."""
        self.choose("kv_resident", resident_tokens, "Attention is sparse, so the rest of the KV cache can be in RAM.")
        self.choose("prefill_span", self.settings.prefill, "")  # it grows into the RAM that the weights leave
        self.choose("pool_workers", max(1, self._cores() - 1), "The performance cores, less one that drives the GPU.")
        budget = RamBudget(self, *self._extremes(self.settings))
        for stage in self.stages:
            self._choose_cache(stage, budget.committable_vram_bytes())
        vram = [memory.device_bytes(stage.model, stage.settings) for stage in self.stages]
        budget.vram_bytes = sum(sum(parts.values()) for parts in vram)
        budget.choose_host_copies()
        if mapped:
            budget.choose_mapped(budget.why_no_copies())
        choose_copies(self, budget.parts()[1])
        if not mapped:
            budget.choose_whole_copies()
        if not keeps_least_span:
            budget.choose_span()
        return self._finish(budget, vram)

    def _extremes(self, settings: Settings) -> tuple[Settings, Settings]:
        """With the smallest and the largest chunk and span that could have been chosen."""
        least, most = self._chunks
        spans = (self.given.get("prefill_span", span) for span in (least, Settings.prefill_span))
        small, large = (replace(settings, prefill=c, prefill_span=s) for c, s in zip((least, most), spans, strict=True))
        return small, large

    def _choose_cache(self, stage: Choices, committable: int | None) -> None:
        model, settings, gpu, count = stage.model, stage.settings, stage.part.gpu, stage.model.expert_count
        budget, limit = memory.vram_budget(gpu, settings.vram_limit), "--vram-limit"
        if budget == memory.vram_budget(gpu, None):
            limit = f"the free VRAM, less {amount(memory.vram_reserve(gpu))} for other programs"
        if committable is not None and (share := committable * len(model.layers) // len(self.model.layers)) < budget:
            budget, limit = share, "what Windows will commit, which a larger page file would raise"
        stage.choose("vram_limit", None, f"Up to {amount(budget)}: {limit}.")

        slots, (least, most) = memory.most_slots(model, settings, budget), self._extremes(settings)
        small, large = (memory.fixed_device_bytes(model, each)["kv_cache"] for each in (least, most))
        if slots < count and large > small:
            room = cache_bytes(model, min(memory.most_slots(model, least, budget), count - 1))
            slots = min(slots, memory.slots_within(model, room - min(large - small, int(CHUNK_VRAM_SHARE * room))))
        filled = f"{percentage(slots, count)} of the {count:,} experts: all that fit in {limit}."
        stage.choose("expert_cache", slots, "Every expert fits in VRAM." if slots == count else filled)

    def _finish(self, budget: RamBudget, vram: list[dict[str, int]]) -> Plan:
        budget.drop_idle_lock_limit()
        ram, disk = budget.parts()
        allocated = sum(ram.values()) - ram["mapped_file"]
        problem = self._device_shortfall() or ram_shortfall(self.placed, allocated, budget.vram_bytes)
        for stage in self.stages:
            if not problem:
                check_cache_holds(stage.model, stage.settings)
            if disk and (stage.has_misses or not self.gpus):
                stage.reasons["ram_mode"] += f" It runs from disk: {amount(disk)} of the weights have no room in RAM."
        in_all = {name: sum(parts.get(name, 0) for parts in vram) for name in chain(*vram)}
        self._explain_speculation()
        self._explain_kv(in_all)
        budget.choose_prompt_cache(ram)
        budget.choose_parallel(ram)
        decode = prompt = 0.0
        if not problem:
            decode = float(f"{decode_tok_s(self.placed.while_decoding(), disk):.3g}")
            prompt = float(f"{prompt_tok_s(self.placed, disk, PROMPT_TOKENS):.3g}")
        gpus = tuple(map(_gpu_plan, self.gpus, self.stages, vram))
        return Plan(*self.joined(), _used(in_all), _used(ram), disk, decode, prompt, problem, gpus=gpus)

    def _device_shortfall(self) -> str | None:
        for stage in self.stages:
            if problem := device_shortfall(*stage.part, stage.given):
                where = (
                    f"The {stage.part.gpu.name} has {len(stage.model.layers)} of the layers. "
                    if stage is not self
                    else ""
                )
                return where + problem
        return None

    def _explain_kv(self, vram: Mapping[str, int]) -> None:
        resident, context = self.settings.kv_resident, self.settings.max_context
        loan = sum(kv_loan_bytes(stage.model, stage.settings) for stage in self.stages)
        sizes = [f"{amount(vram['kv_cache'] + loan)} of VRAM{', which the cache lends' * bool(loan)}"] if vram else []
        if not vram or (resident and resident < context):
            sizes.append(f"{amount(memory.kv_bytes(self.model, self.settings))} of RAM")
        why = "The more exact type" if self.settings.kv == Settings.kv else "With f16 the weights would lack room"
        self.choose("kv", self.settings.kv, f"{why}. A full context takes about {' and '.join(sizes)}.")
        if resident and resident >= context:
            self.reasons["kv_resident"] = "As given, which holds the whole context."

    def _explain_speculation(self) -> None:
        if self.settings.draft and self.settings.spec != 1:
            self.choose(
                "spec_min_p", Settings.spec_min_p, "No floor: the measured speed alone limits the draft tokens."
            )
            return
        self.choose("spec_min_p", Settings.spec_min_p, "No MTP layer is in use, so this has no effect.")
        if self.settings.draft:
            self.reasons["draft"] = "As given, but speculative decoding is off."

    def _cores(self) -> int:
        return within_limits("pool_workers", self.hardware.performance_cores)


def _used(parts: dict[str, int]) -> dict[str, int]:
    return {name: size for name, size in parts.items() if size}


def _gpu_plan(index: int, stage: Choices, vram: dict[str, int]) -> GpuPlan:
    model, sizes = stage.model, (stage.model.expert_count, stage.settings.expert_cache)
    reason = stage.reasons["expert_cache"]
    return GpuPlan(index, stage.part.gpu.name, reason, _used(vram), model.first_layer, len(model.layers), *sizes)
