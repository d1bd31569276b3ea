"""The answer of /stats, in words."""

import time

from greenroom_app import units
from greenroom_app.state.engine.api_client import Json
from greenroom_app.state.settings.labels import without_flags
from greenroom_app.views.monitor.plan_text import Fact, gpu_layers, gpu_name

BLANK = "\N{EN DASH}"
OVERFILLED = (
    "VRAM is overfilled, so replies may slow to a crawl or fail. "
    "Close other programs that use the GPU, or restart the engine so that it plans for what is free."
)
WAITING = "Figures appear once the model is running."
ENDED = "These are the last figures of an engine that has ended."
REQUEST_HEADINGS = ("Time", "Route", "Prompt tokens", "Reused", "Reply tokens", "Prompt tok/s", "Reply tok/s", "Ended")
ENDINGS = {"stop": "Complete", "length": "Cut off", "tool_calls": "Tool call", "cancelled": "Stopped"}


def warnings(stats: Json) -> list[str]:
    found = [OVERFILLED] if stats["memory"]["vram_overfilled"] else []
    if bad := stats["counters"]["verified_bad"]:
        found.append(f"Copies that differed from the model's file: {bad:,}. Export the diagnostics from Settings.")
    return [*found, *map(without_flags, stats["notices"])]


def is_dense(stats: Json | None) -> bool:
    return bool(stats and stats["model"].get("dense"))


def placement_title(stats: Json | None) -> str:
    return "Where the model runs" if is_dense(stats) else "Where experts ran"


def _about_split(stats: Json) -> str:
    on_gpu, layers = stats["cache_slots"], stats["model"]["expert_count"]
    if stats["settings"]["device"] == "cpu":
        return "The CPU computes all of it."
    if on_gpu >= layers:
        return "All of it is in VRAM."
    return f"{on_gpu} of its {layers} layers are wholly in VRAM. The CPU computes most of each other one."


def about_cache(stats: Json) -> str:
    if is_dense(stats):
        return _about_split(stats)
    slots, experts = stats["settings"]["expert_cache"], stats["model"]["expert_count"]
    if not slots:
        source = "from RAM, or from disk" if stats["settings"]["ram_cache"] else "straight from RAM"
        return f"No expert cache, so no hit rate and no swaps: the CPU computes every expert {source}."
    place = "RAM" if stats["settings"]["device"] == "cpu" else "VRAM"
    if (present := stats["cache_slots"]) < slots:
        borrower = "A long prompt" if stats["reading"] else "Another program"
        return f"{borrower} needs the VRAM, so the cache has shrunk from {slots:,} experts to {present:,}."
    if slots >= experts:
        return f"All {experts:,} experts are cached in {place}, so nothing needs swapping."
    return f"{slots:,} of {experts:,} experts are cached in {place}."


def gpu_facts(stats: Json) -> list[Fact]:
    """None for a single GPU, whose figures are the engine's."""
    facts = []
    for gpu in stats["gpus"] if len(stats["gpus"]) > 1 else ():
        counters, parts = gpu["counters"], []
        if not is_dense(stats):
            parts.append(f"{gpu['cache_slots']:,} of {gpu['expert_count']:,} experts cached")
            if lookups := counters["expert_lookups"]:
                parts.append(f"{(counters['cache_hits'] + counters['foresight_hits']) / lookups:.0%} hits")
        if gpu["gpu_load"] is not None:
            parts.append(f"{gpu['gpu_load']:.0%} load")
        facts.append(Fact(gpu_name(gpu), gpu_layers(gpu), ", ".join(parts)))
    return facts


def counter_facts(stats: Json) -> list[Fact]:
    """Totals since the model was loaded."""
    counters, settings = stats["counters"], stats["settings"]
    offered = counters["drafts_offered"]
    accepted = f"{counters['drafts_accepted'] / offered:.0%} of {units.brief(offered)}" if offered else "0"
    verified = "{verified_ok:,} ok, {verified_bad:,} bad".format(**counters)
    disk = [
        Fact("Disk reads", f"{units.brief(counters['disk_reads'])} ({units.file_size(counters['disk_bytes'])})"),
        Fact("Disk wait", f"{counters['disk_wait_ms']:,.0f} ms"),
    ]
    return [
        *(disk if settings["ram_cache"] else ()),
        Fact("Drafts accepted", accepted if settings["spec"] != 1 else "off"),
        Fact("Prompt tokens reused", f"{counters['prompt_tokens_reused']:,}" if settings["prompt_cache"] else "off"),
        Fact("Swap wait", f"{counters['swap_wait_ms']:,.0f} ms"),
        Fact("PCIe fetches", f"{counters['pcie_fetches']:,}"),
        Fact("Foresight copies", f"{counters['foresight_copies']:,}" if settings["foresight_slots"] else "off"),
        Fact("Foresight hits", f"{counters['foresight_hits']:,}" if settings["foresight_slots"] else "off"),
        Fact("Verified", verified if settings["verify"] else "off"),
    ]


def request_cells(request: Json) -> tuple[str, ...]:
    return (
        time.strftime("%H:%M:%S", time.localtime(request["time"])),
        request["route"],
        *(f"{request[key]:,}" for key in ("prompt_tokens", "cached_tokens", "completion_tokens")),
        *(units.rate(request[key]) if request[key] else BLANK for key in ("prompt_tok_s", "decode_tok_s")),
        ENDINGS.get(request["finish"], request["finish"].capitalize()),
    )
