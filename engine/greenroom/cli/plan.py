"""`greenroom plan`."""

from collections.abc import Mapping
from pathlib import Path

from greenroom.cli.login import asking_for_token
from greenroom.cli.tables import tell_choice
from greenroom.cli.terminal import note, progress_bars, show, show_json
from greenroom.errors import UserError
from greenroom.hardware.description import Hardware, load_hardware
from greenroom.hardware.probe import probe
from greenroom.hub import catalogue
from greenroom.hub.mtp_files import load_with_mtp
from greenroom.hub.resolve import preview_model
from greenroom.models.blocks import Model
from greenroom.planner.cost_model import PROMPT_TOKENS
from greenroom.planner.fallbacks import with_gpu_warnings
from greenroom.planner.memory import amount
from greenroom.planner.placement import UNTIMED_DISK
from greenroom.planner.quantisations import best_quantisation
from greenroom.planner.recommend import assess
from greenroom.planner.search import Plan, plan
from greenroom.progress import Progress
from greenroom.settings import SPECS, per_gpu_values


def run_plan(name: str, overrides: Mapping[str, object], hardware_file: Path | None, as_json: bool) -> None:
    described = load_hardware(hardware_file) if hardware_file else None

    def preview() -> Model:
        with progress_bars() as progress:
            return _preview(best_quantisation(name, progress, overrides, described, tell_choice), progress)

    model = asking_for_token(preview)
    hardware = described or probe(model.file.path if model.file and model.file.mappings else None)
    chosen = with_gpu_warnings(plan(hardware, model, overrides), hardware)
    if as_json:
        show_json(chosen.to_json())
    elif chosen.fits:
        kind = f"dense, {len(model.layers)} layers" if model.is_dense else f"{model.expert_count} experts"
        show("\n".join([f"{model.name}, {kind}", *_plan_lines(chosen, hardware)]))
        if chosen.disk_bytes and (suggestion := _suggestion(hardware)):
            show(suggestion)
    else:
        raise UserError(chosen.problem if overrides else f"{chosen.problem} {_suggestion(hardware)}".strip())


def _preview(name: str, progress: Progress) -> Model:
    try:
        return load_with_mtp(preview_model(name, progress))
    except UserError as error:
        from greenroom.hub.client import HubFailure  # the hub's client is slow to import

        if not isinstance(error, HubFailure) or not (entry := catalogue.find(name)):
            raise
    note("The model's header cannot be read from the hub, so this plan is made from the catalogue's sizes.")
    return entry.outline()


def _suggestion(hardware: Hardware) -> str:
    best = next(each for each in assess(hardware) if each.recommended)
    return f"Of the catalogue, {best.entry.name} fits this PC best." if best.verdict == "fits" else ""


def _plan_lines(chosen: Plan, hardware: Hardware) -> list[str]:
    lines = [""]
    for spec in SPECS:
        value = getattr(chosen.settings, spec.name)
        shown = ("on" if value else "off") if spec.is_switch else "-" if value is None else value
        shown = "by GPU" if spec.name in per_gpu_values(chosen.settings.per_gpu or "") else shown
        reason = chosen.reasons[spec.name]
        if len(str(shown)) > 10:  # a path or a list is wider than its column
            lines += [f"{spec.flag:<20}{shown}", f"{'':<31}{reason}"]
        else:
            lines.append(f"{spec.flag:<20}{shown:<11}{reason}")
    lines.append("")
    memories = [("VRAM", chosen.vram_parts)] * (len(chosen.gpus) < 2)
    for gpu in chosen.gpus if len(chosen.gpus) > 1 else ():
        last = gpu.first_layer + gpu.layers - 1
        share = f"layers {gpu.first_layer} to {last}. {gpu.reason}" if gpu.layers else f"left out. {gpu.reason}"
        lines.append(f"cuda:{gpu.index}, {gpu.name}: {share}")
        memories.append((f"VRAM of cuda:{gpu.index}", gpu.vram_parts))
    for label, parts in (*memories, ("RAM", chosen.ram_parts)):
        if listed := ", ".join(f"{purpose} {amount(size)}" for purpose, size in parts.items() if size):
            lines.append(f"{label}: {amount(sum(parts.values()))} ({listed})")
    if chosen.disk_bytes:
        disk, source = hardware.disk or UNTIMED_DISK, hardware.sources["disk"].replace("unavailable", "assumed")
        lines.append(f"Runs from disk: {amount(chosen.disk_bytes)} of the weights have no room in RAM.")
        lines.append(chosen.disk_warning or f"The {disk.name} reads {disk.read_gb_s:g} GB/s ({source}).")
    lines += chosen.notices
    tokens = min(PROMPT_TOKENS, chosen.settings.max_context)
    return [
        *lines,
        f"Expected speed: about {chosen.expected_decode_tok_s:.0f} tok/s, "
        f"and {chosen.expected_prompt_tok_s:,.0f} tok/s for a prompt of {tokens:,} tokens",
    ]
