"""Validates overrides, the settings that the user gave, apart from whether they fit in memory."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from greenroom.errors import UserError
from greenroom.experts.layout import can_fetch, most_foresight_slots
from greenroom.hardware.description import Hardware
from greenroom.hub.projector_files import find_tower, open_tower
from greenroom.models import with_mtp
from greenroom.models.blocks import Model
from greenroom.models.per_model import per_model
from greenroom.models.tower_blocks import Tower
from greenroom.planner.cuda_memory import kv_resident_multiple
from greenroom.planner.kv_cache import is_sparse
from greenroom.settings import AUTO, OFF, SPECS, Settings, gpus_of
from greenroom.weights.gguf import GgufFile

_NEED_A_CACHE = (
    "expert_cache", "ram_mode", "ram_cache", "pcie_frac", "foresight_slots", "foresight_budget", "verify", "link_limit",
)  # fmt: skip
_NEED_GPUS = {"tensor_split", "per_gpu"}


def checked_values(overrides: Mapping[str, object]) -> dict[str, object]:
    """The settings that were given, without those left to the planner (None or `auto`). Needs no model."""
    specs = {spec.name: spec for spec in SPECS}
    for name in overrides.keys() - specs.keys():
        raise UserError(f"There is no setting called {name!r}. The settings are {', '.join(specs)}.")
    checked = {name: specs[name].check(value) for name, value in overrides.items() if value is not None}
    return {name: value for name, value in checked.items() if value != AUTO}


def checked_overrides(hardware: Hardware, model: Model, overrides: Mapping[str, object]) -> dict[str, object]:
    """Like `checked_values`, and they must suit this PC, this model and one another."""
    given = checked_values(overrides)
    for name in given.keys() & {"draft", "mmproj"}:
        given[name] = _file_path(name, given[name])
    settings = Settings(**given)  # type: ignore[arg-type]

    if settings.expert_cache > model.expert_count:
        units = "layers" if model.is_dense else "experts"
        raise UserError(
            f"--expert-cache {settings.expert_cache} is more than the {model.expert_count} {units} of this model. "
            f"Give {model.expert_count} to cache them all."
        )
    if "max_context" in given and settings.max_context > model.context:
        raise UserError(
            f"--max-context {settings.max_context} is more than this model supports. Give at most {model.context}."
        )
    if settings.cpu_isa and hardware.cpu_isas and settings.cpu_isa not in hardware.cpu_isas:
        raise UserError(
            f"This CPU cannot run --cpu-isa {settings.cpu_isa}. Give {' or '.join(hardware.cpu_isas)}, or leave it out."
        )
    if settings.backend == "reference":
        _check_reference(settings)
    if settings.ram_cache and given.setdefault("ram_mode", "disk") != "disk":
        raise UserError(f"--ram-cache is for --ram-mode disk, not {settings.ram_mode}. Leave out one of the two.")
    if gpus := given_gpus(hardware, given):
        _check_gpus(hardware, str(given.get("device", "cuda")), gpus)
    elif given.keys() & _NEED_GPUS:
        raise UserError("--tensor-split and --per-gpu divide a model among GPUs. Leave them out to run on the CPU.")
    if settings.kv_resident:
        _check_kv_resident(hardware, model, settings, given.get("device") == "cpu")
    return given


def given_gpus(hardware: Hardware, given: Mapping[str, object]) -> tuple[int, ...]:
    """Those of `--device`. Without it, a setting that lists values by GPU means every usable one."""
    if "device" in given:
        return gpus_of(given["device"])
    return hardware.usable_gpus if given.keys() & _NEED_GPUS and given.get("backend") != "reference" else ()


def with_chosen_mtp(model: Model, given: Mapping[str, object]) -> Model:
    """Applies `--draft`, and reads that file's header. Without the flag, the model keeps the MTP layer that it has."""
    path = given.get("draft")
    if "draft" not in given or (model.mtp and str(model.mtp.path) == path):
        return model
    return without_mtp(model) if path is None else with_mtp(model, GgufFile(str(path)))


def without_mtp(model: Model) -> Model:
    return _without_mtp(model) if model.mtp else model


@per_model
def _without_mtp(model: Model) -> Model:
    return replace(model, mtp=None)


def chosen_tower(file: GgufFile | None, overrides: Mapping[str, object]) -> Tower | None:
    """Applies `--mmproj`, and reads that file's header. Without the flag, it is the projector that the model has."""
    if (given := checked_values(overrides).get("mmproj")) is None:
        return find_tower(file) if file else None
    if (path := _file_path("mmproj", given)) is None:
        return None
    if not file:
        raise UserError(f"{path} cannot be checked without the model's header. Leave out --mmproj.")
    try:
        return open_tower(Path(path), file)
    except UserError as error:
        raise UserError(f"--mmproj cannot be used: {error}") from None


def check_cache_holds(model: Model, settings: Settings) -> None:
    """Foresight's slots and the staging slots come out of the cache. A full cache needs neither."""
    cache, wanted = settings.expert_cache, settings.foresight_slots
    if cache == model.expert_count:
        return

    def least(enough: Callable[[int], bool]) -> int:
        return next((slots for slots in range(cache, model.expert_count) if enough(slots)), model.expert_count)

    if wanted > (most := most_foresight_slots(model, cache)):
        needed = least(lambda slots: most_foresight_slots(model, slots) >= wanted)
        raise UserError(
            f"--foresight-slots {wanted} is more than a cache of {cache} slots can give each of {len(model.layers)} "
            f"layers. {f'Give at most {most}' if most else 'Leave it out'}, or give --expert-cache {needed} or more."
        )
    if settings.pcie_frac and not can_fetch(model, cache):
        raise UserError(
            f"--pcie-frac {settings.pcie_frac:g} needs staging slots for fetched experts, and a cache of {cache} has "
            f"too few. Leave it out, or give --expert-cache {least(lambda slots: can_fetch(model, slots))} or more."
        )


def _file_path(name: str, given: object) -> str | None:
    """Absolute, so that it means the same to every process. None for `off`."""
    if (text := str(given)) == OFF:
        return None
    with suppress(OSError, RuntimeError):  # a name too long, no permission, an unknown ~user
        if (path := Path(text).expanduser().absolute()).is_file():
            return str(path)
    raise UserError(f"--{name} names {text[:300]}, and there is no such file. Check the path, or give --{name} {OFF}.")


def _check_gpus(hardware: Hardware, device: str, gpus: tuple[int, ...]) -> None:
    if not hardware.usable_gpus:
        why = " ".join(hardware.notes) or "This PC has none."
        raise UserError(
            f"--device {device} needs a usable NVIDIA GPU. {why} Leave out --device {device} to run on the CPU."
        )
    for index in sorted(set(gpus) - set(hardware.usable_gpus)):
        usable = " and ".join(f"cuda:{each} ({hardware.gpus[each].name})" for each in hardware.usable_gpus)
        raise UserError(" ".join([f"--device names cuda:{index}, but this PC can use only {usable}.", *hardware.notes]))


def _check_kv_resident(hardware: Hardware, model: Model, settings: Settings, on_cpu: bool) -> None:
    if on_cpu or settings.backend == "reference" or not hardware.usable_gpu:
        raise UserError("--kv-resident needs a GPU: on the CPU, the whole KV cache is in RAM already. Leave it out.")
    if not is_sparse(model):
        raise UserError(
            "--kv-resident needs sparse attention, and this model attends to its whole context for every token. "
            "Leave it out. --kv int8 also saves VRAM."
        )
    tokens, block = settings.kv_resident or 0, kv_resident_multiple(model)
    if tokens % block:
        raise UserError(f"--kv-resident counts whole blocks of {block} tokens. Give {tokens + -tokens % block}.")


def _check_reference(settings: Settings) -> None:
    if settings.gpus:
        raise UserError(f"--backend reference runs on the CPU only. Leave out --device {settings.device} or --backend.")
    if settings.prompt_cache:
        raise UserError("--backend reference has no prompt cache. Leave out --prompt-cache or --backend.")
    for spec in SPECS:
        if spec.name in _NEED_A_CACHE and getattr(settings, spec.name) != spec.default:
            raise UserError(f"--backend reference has no expert cache. Leave out {spec.flag} or --backend.")
