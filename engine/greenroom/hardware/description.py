"""A PC as the planner sees it, and its JSON form."""

import json
from dataclasses import MISSING, asdict, dataclass, field, fields
from pathlib import Path
from types import UnionType
from typing import Any, Literal, get_args, get_origin

from greenroom.errors import UserError

FORMAT = 1
MAX_FILE_BYTES = 1 << 20
MAX_NUMBER = 1 << 60

Source = Literal["measured", "estimated", "unavailable"]

_TRIALS = {
    "decode": ("", "it is not used"),
    "prefill": (" of the prefill's kernels", "prompts run as decode steps, which is much slower"),
    "cuda_graphs": (" of CUDA graphs", "they are off, which slows decoding"),
    "cuda_pdl": (" of programmatic dependent launch", "that is off, which slows decoding a little"),
}


@dataclass(frozen=True)
class SelfCheck:
    """How a GPU did on a small model, against the CPU: why each trial failed, or None. They run in this order."""

    decode: str | None = None  # kernels that are launched one by one
    prefill: str | None = None
    cuda_graphs: str | None = None
    cuda_pdl: str | None = None

    @property
    def failures(self) -> dict[str, str]:
        return {trial: cause for trial, cause in vars(self).items() if cause}

    def finding(self, gpu_name: str, trial: str) -> str:
        return f"The {gpu_name} failed the self-check{_TRIALS[trial][0]} ({self.failures[trial]})"

    def notices(self, gpu_name: str) -> list[str]:
        """One for each failure."""
        remedy = "Update the NVIDIA driver, or run `greenroom doctor` to check again."
        return [f"{self.finding(gpu_name, trial)}, so {_TRIALS[trial][1]}. {remedy}" for trial in self.failures]


@dataclass(frozen=True)
class Holder:
    """A program that uses the GPU."""

    name: str
    vram_bytes: int | None = None  # Windows does not tell


@dataclass(frozen=True)
class Gpu:
    name: str
    vram_total_bytes: int
    vram_free_bytes: int
    pcie_gb_s: float  # from pinned RAM to the GPU
    drives_display: bool
    vram_gb_s: float | None = None  # the memory's rated peak
    pcie_link: str | None = None  # "4.0 x16"
    compute_capability: str | None = None
    driver: str | None = None
    usable: bool = True  # if not, `Hardware.notes` says why
    holders: tuple[Holder, ...] = ()  # the largest first
    has_vram_budget: bool = False  # the engine can see other programs' needs grow, and shrink its cache for them
    multiprocessors: int | None = None
    tensor_tflops: float | None = None  # the rated peak of dense f16 products with f32 sums
    self_check: SelfCheck | None = None  # None: not with this driver and these kernels
    uuid: str | None = field(default=None, compare=False)  # only of this PC's own. JSON gets shared, and so has none

    @property
    def awaits_self_check(self) -> bool:
        return bool(self.uuid) and self.self_check is None


@dataclass(frozen=True)
class Disk:
    """The drive that holds the model, or will."""

    read_gb_s: float  # direct reads of about an expert's size, many at a time
    latency_us: float  # of one small read alone
    kind: Literal["ssd", "hdd", "usb", "network"] = "ssd"

    @property
    def name(self) -> str:
        return {"ssd": "SSD", "hdd": "hard disk", "usb": "USB drive", "network": "network share"}[self.kind]


@dataclass(frozen=True)
class Hardware:
    """Memory and cores are those that this process may use. A value of None was unavailable."""

    os: Literal["linux", "windows", "macos"]
    gpus: tuple[Gpu, ...]  # as CUDA numbers them, and then those that are hidden from it
    ram_total_bytes: int
    ram_free_bytes: int  # the page cache counts as free
    ram_gb_s: float
    physical_cores: int
    performance_cores: int
    cpu_isas: tuple[str, ...] | None = None
    disk_free_bytes: int | None = None  # in the folder for models
    commit_free_bytes: int | None = None  # on Windows: what programs may still allocate, in RAM or the page file
    estimated: tuple[str, ...] = ()  # the fields, the GPUs' included, that were not measured
    notes: tuple[str, ...] = ()  # why a GPU cannot be used, in sentences for the user
    disk: Disk | None = None
    python_us: float | None = None  # for one round of `cpu_probe`'s piece of Python
    thread_gb_s: float | None = None  # of Q4_0 weights that a thread multiplies with AVX2, from the CPU's caches

    @property
    def usable_gpu(self) -> Gpu | None:
        return next((gpu for gpu in self.gpus if gpu.usable), None)

    @property
    def usable_gpus(self) -> tuple[int, ...]:
        """Their CUDA indices."""
        return tuple(index for index, gpu in enumerate(self.gpus) if gpu.usable)

    @property
    def sources(self) -> dict[str, Source]:
        """Where each value comes from, the first GPU's included. What the system reports counts as measured."""
        values = (vars(self.gpus[0]) if self.gpus else dict.fromkeys(each.name for each in fields(Gpu))) | vars(self)
        return {
            name: "unavailable" if value is None else "estimated" if name in self.estimated else "measured"
            for name, value in values.items()
            if name not in ("gpus", "usable", "self_check", "uuid", "estimated", "notes")
        }

    def to_json(self) -> dict[str, Any]:
        listed: dict[str, Any] = json.loads(json.dumps(asdict(self)))
        for gpu in listed["gpus"]:
            del gpu["uuid"]
        return {"format": FORMAT, **listed, "sources": self.sources}


def load_hardware(path: Path | str) -> Hardware:
    """Read what `greenroom probe --json` prints. Fields with a default may be left out."""
    remedy = "`greenroom probe --json` prints a file of the right form."
    try:
        with Path(path).open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            raise ValueError("it is larger than 1 MiB")
        # From bytes, `json` also reads UTF-16 with a byte order mark, which is what `>` writes in PowerShell.
        return hardware_from_json(json.loads(raw, object_pairs_hook=_without_repeats))
    except OSError as error:
        raise UserError(f"The hardware file {path} cannot be read: {error.strerror}. {remedy}") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UserError(f"The hardware file {path} is not valid JSON: {error}. {remedy}") from None
    except ValueError as error:
        raise UserError(f"The hardware file {path} cannot be used: {error}. {remedy}") from None


def hardware_from_json(document: object) -> Hardware:
    """The reverse of `Hardware.to_json`, or ValueError."""
    if isinstance(document, dict):
        if (version := document.get("format", FORMAT)) != FORMAT:
            raise ValueError(f"its format is {version!r:.20}, and this version of Greenroom reads format {FORMAT}")
        document = {name: value for name, value in document.items() if name not in ("format", "sources")}
    hardware: Hardware = _read(Hardware, document, "")
    _check_totals(hardware)
    return hardware


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key!r:.40} is given twice")
        found[key] = value
    return found


def _read(kind: Any, value: Any, where: str) -> Any:
    """`value` as the annotation `kind` has it, or ValueError."""
    if get_origin(kind) is UnionType:
        return None if value is None else _read(get_args(kind)[0], value, where)
    if kind in (Hardware, Gpu, Holder, SelfCheck, Disk):
        _expect(isinstance(value, dict), "an object", value, where or "the whole")
        return _read_fields(kind, value, f"{where}." if where else "")
    if get_origin(kind) is tuple:
        _expect(isinstance(value, list), "a list", value, where)
        return tuple(_read(get_args(kind)[0], item, f"{where}[{index}]") for index, item in enumerate(value))
    if get_origin(kind) is Literal:
        _expect(value in get_args(kind), " or ".join(get_args(kind)), value, where)
    elif kind in (int, float):
        least = 0 if where.endswith("_free_bytes") else 0.01
        sound = type(value) in (int, float) and least <= value <= MAX_NUMBER and (kind is float or value % 1 == 0)
        _expect(sound, "a positive whole number" if kind is int else "a positive number", value, where)
        return kind(value)
    else:
        _expect(type(value) is kind, "true or false" if kind is bool else "text", value, where)
    return value


def _read_fields(kind: Any, given: dict[str, object], prefix: str) -> Any:
    known = {each.name: each for each in fields(kind) if each.compare}
    for name, each in known.items():
        if name not in given and each.default is MISSING:
            raise ValueError(f"{prefix}{name} is missing")
    for name in given.keys() - known.keys():
        raise ValueError(f"there is no field {prefix + name!r:.60}")
    return kind(**{name: _read(known[name].type, value, prefix + name) for name, value in given.items()})


def _expect(holds: bool, wanted: str, value: object, where: str) -> None:
    if not holds:
        raise ValueError(f"{where} must be {wanted}, not {json.dumps(value):.40}")


def _check_totals(hardware: Hardware) -> None:
    pairs = [(hardware, "ram_free_bytes", "ram_total_bytes"), (hardware, "performance_cores", "physical_cores")]
    for owner, part, whole in [*pairs, *((gpu, "vram_free_bytes", "vram_total_bytes") for gpu in hardware.gpus)]:
        if getattr(owner, part) > getattr(owner, whole):
            raise ValueError(f"{part} is more than {whole}")
