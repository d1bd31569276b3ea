"""Chooses every setting that the user did not give, from the hardware and the model's headers alone.

Of all sets of devices, it takes the one that is expected to decode fastest. A better PC has all the choices that a
lesser one has, and none of them is slower there, so it never gets a slower plan.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from greenroom.errors import UserError
from greenroom.hardware.description import Disk, Hardware
from greenroom.models.blocks import Model
from greenroom.models.wording import worded
from greenroom.planner import memory
from greenroom.planner.choices import GIVEN
from greenroom.planner.cost_model import decode_tok_s
from greenroom.planner.device_search import DeviceSearch, is_faster
from greenroom.planner.fallbacks import fallback_notices
from greenroom.planner.gpu_split import gpu_sets
from greenroom.planner.memory import amount
from greenroom.planner.overrides import checked_overrides, chosen_tower, given_gpus, with_chosen_mtp, without_mtp
from greenroom.planner.placement import placement_of
from greenroom.planner.plans import GpuPlan, Plan
from greenroom.planner.shortfall import holders

__all__ = ["Plan", "plan"]

TOY_BYTES = 64 << 20
"""With fewer dense weights, a model's speed is all fixed costs, by which the CPU and a GPU cannot be compared."""
FAST_DISK, FAST_DISK_GAIN = Disk(3.5, 100), 1.5
"""A plan blames its drive if this one would make it so many times as fast."""

_EXTRAS = "max_context", "prefill", "draft", "prompt_cache"
_DENSE_PARTS = {"expert_cache": "feed_forward", "pinned_experts": "pinned_feed_forward"}
_NO_GPU = "This PC has no usable NVIDIA GPU."
_ONE_DEVICE = "One device runs every layer, so this has no effect."


def plan(hardware: Hardware, model: Model, overrides: Mapping[str, object]) -> Plan:
    """`overrides` are the settings that the user gave, by field name. Each is obeyed exactly, or raises UserError.

    Without a `draft` override, `model.mtp` is the available MTP layer, which the plan may leave out.
    """
    given = checked_overrides(hardware, model, overrides)
    model = with_chosen_mtp(model, given)
    if (tower := chosen_tower(model.file, overrides)) is not model.tower:
        model = replace(model, tower=tower)
    chosen = _plan(hardware, model, given)
    notices = fallback_notices(hardware, chosen.settings, given)
    chosen = replace(chosen, disk_warning=_disk_warning(hardware, model, chosen), notices=notices)
    return _for_dense(chosen) if model.is_dense else chosen


def _for_dense(chosen: Plan) -> Plan:
    def renamed(parts: dict[str, int]) -> dict[str, int]:
        return {_DENSE_PARTS.get(name, name): size for name, size in parts.items()}

    return replace(
        chosen,
        reasons={name: worded(reason, True) for name, reason in chosen.reasons.items()},
        vram_parts=renamed(chosen.vram_parts),
        ram_parts=renamed(chosen.ram_parts),
        problem=chosen.problem and worded(chosen.problem, True),
        dense=True,
        gpus=tuple(
            replace(gpu, reason=worded(gpu.reason, True), vram_parts=renamed(gpu.vram_parts)) for gpu in chosen.gpus
        ),
    )


def _plan(hardware: Hardware, model: Model, given: Mapping[str, Any]) -> Plan:
    cpu = DeviceSearch(hardware, model, given, (), is_asked=True)

    def on_cpu(why: str) -> Plan:
        return _with_devices_explained(hardware, cpu.best(), given, why, dict.fromkeys(hardware.usable_gpus, why))

    if given.get("backend") == "reference":
        return on_cpu("The reference backend runs on the CPU only.")
    if not hardware.usable_gpus or given.get("device") == "cpu":
        return on_cpu("--device is cpu." if hardware.usable_gpus else " ".join(hardware.notes) or _NO_GPU)
    on_gpu = _plan_on_gpus(hardware, model, given)
    is_mapped = on_gpu.settings.ram_mode == "mmap" and on_gpu.settings.expert_cache < model.expert_count
    if on_gpu.fits and is_mapped and given.get("pcie_frac"):
        raise UserError(
            "--pcie-frac needs experts in pinned memory, and with RAM mode mmap they stay in the file. "
            "Leave it out, or give --ram-mode pinned or resident."
        )
    # An override that concerns the GPU must not silently give a CPU plan.
    needs_gpu = (
        given.get("pcie_frac") or given.get("foresight_slots") or given.get("ram_mode") in ("pinned", "resident")
    )
    if needs_gpu or given.keys() & {"device", "tensor_split", "per_gpu", "vram_limit", "expert_cache", "kv_resident"}:
        return on_gpu
    unused = f"The {on_gpu.gpus[0].name} is not used"
    if on_gpu.fits:
        if memory.dense_bytes(model) < TOY_BYTES or cpu.quick_tok_s <= on_gpu.expected_decode_tok_s:
            return on_gpu
        why = "its libraries would take RAM that the weights need" if on_gpu.disk_bytes else "the CPU alone is faster"
        return other if is_faster(other := on_cpu(f"{unused}: {why}."), on_gpu) else on_gpu
    # Nor may a long context, an MTP layer or a prompt cache, if the GPU would fit the model without them.
    lean = {name: value for name, value in given.items() if name not in _EXTRAS}
    if lean != given and _plan_on_gpus(hardware, model, lean).fits:
        return on_gpu
    return on_cpu(f"{unused}. {on_gpu.problem}")


def _plan_on_gpus(hardware: Hardware, model: Model, given: Mapping[str, Any]) -> Plan:
    asked, why_left = given_gpus(hardware, given), "--device leaves it out."
    if not asked and (sized := sorted(given.keys() & {"expert_cache", "vram_limit"})):
        asked = hardware.usable_gpus[:1]
        why_left = f"--{sized[0].replace('_', '-')} is taken to be for one GPU, unless --device lists several."
    speeds: dict[tuple[int, ...], float] = {}
    if asked or len(hardware.usable_gpus) == 1:
        chosen = DeviceSearch(hardware, model, given, asked or hardware.usable_gpus, is_asked=True).best()
    else:
        speeds, chosen = _on_the_fastest_gpus(hardware, model, given)
    used = chosen.settings.gpus

    def left_out(index: int) -> str:
        if not (with_it := max(tok_s for gpus, tok_s in speeds.items() if index in gpus)):
            return "It has too little free VRAM for a share of the layers, or too slow a link for long prompts."
        return f"It would not speed up the whole: about {with_it:.0f} tok/s with it, and {speeds[used]:.0f} without."

    reasons = {index: why_left if asked else left_out(index) for index in hardware.usable_gpus if index not in used}
    if len(used) == 1:
        gpu = hardware.gpus[used[0]]
        why = f"The {gpu.name} has {amount(gpu.vram_free_bytes)} free."
        why += f" It is also used by {holders(gpu)}." * bool(gpu.holders)
    else:
        alone = max((tok_s for gpus, tok_s in speeds.items() if len(gpus) == 1), default=0)
        gain = f"may give {speeds[used] / alone:.2f} times the speed of one" if alone else "hold it"
        why = f"Together, {len(used)} GPUs {gain}."
    why += "".join(f" The {hardware.gpus[index].name} (cuda:{index}) is left out." for index in reasons)
    return _with_devices_explained(hardware, chosen, given, why, reasons)


def _on_the_fastest_gpus(
    hardware: Hardware, model: Model, given: Mapping[str, Any]
) -> tuple[dict[tuple[int, ...], float], Plan]:
    """Also the speed of each set of GPUs. Of equally fast sets, it takes the smallest."""
    searches = {gpus: DeviceSearch(hardware, model, given, gpus, is_asked=False) for gpus in gpu_sets(hardware, model)}
    speeds = dict.fromkeys(searches, 0.0)
    for gpus, search in searches.items():
        with suppress(UserError):  # their caches are too small for an override
            speeds[gpus] = search.quick_tok_s
    best = max(speeds, key=lambda gpus: (speeds[gpus], -len(gpus)))
    return speeds, searches[best].best()


def _with_devices_explained(
    hardware: Hardware, chosen: Plan, given: Mapping[str, Any], why: str, left_out: Mapping[int, str]
) -> Plan:
    reasons = {"device": why, "tensor_split": _ONE_DEVICE, "per_gpu": _ONE_DEVICE}
    if len(chosen.gpus) > 1:
        reasons["tensor_split"] = (
            "Equal shares." if "per_gpu" in given else "The layers of each GPU, as decodes fastest."
        )
        reasons["per_gpu"] = "Each GPU has its own cache and its own link."
    unused = tuple(GpuPlan(index, hardware.gpus[index].name, reason, {}) for index, reason in left_out.items())
    reasons = {name: GIVEN if name in given else reason for name, reason in reasons.items()}
    return replace(chosen, reasons=chosen.reasons | reasons, gpus=chosen.gpus + unused)


def _disk_warning(hardware: Hardware, model: Model, chosen: Plan) -> str | None:
    if not (chosen.fits and chosen.disk_bytes and (disk := hardware.disk)) or chosen.settings.disk_limit:
        return None
    model = model if chosen.settings.draft else without_mtp(model)
    placed = placement_of(replace(hardware, disk=FAST_DISK), model, chosen.settings)
    faster = decode_tok_s(placed.while_decoding(), chosen.disk_bytes)
    if faster < FAST_DISK_GAIN * chosen.expected_decode_tok_s:
        return None
    reads = "such a drive reads about" if "disk" in hardware.estimated else "it reads"
    return (
        f"The {disk.name} that holds the model is what makes it slow: {reads} {disk.read_gb_s:.2g} GB/s. "
        f"From an internal NVMe SSD, the model would write about {faster:.0f} tok/s or more."
    )
