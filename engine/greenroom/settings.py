"""Every engine setting, declared once. The flags, the plan and the docs all come from these fields."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import Field, dataclass, fields
from pathlib import PurePath
from typing import Annotated, Any, Literal, get_args, get_origin

from greenroom.errors import UserError

MAX_STEP_ROWS = 8
"""The most tokens in one decode or verify step."""

RING_ROWS = 2 * MAX_STEP_ROWS
"""The most positions that may yet be rejected: a verify step, and the draft tokens after it."""

IMAGE_TOKENS = 1024
"""The most tokens that an image takes by default. A 1080p screenshot is then scaled to 1344 by 768 pixels."""

NO_PREFILL = 16_777_216
"""The `--short-read` with which every prompt runs as decode steps."""

AUTO = "auto"
"""What `--device` takes to leave the choice to the planner."""

OFF = "off"
"""What a setting that names a file takes for none. In `Settings` that is None."""

PER_GPU = (
    "expert_cache", "vram_limit", "link_limit", "pcie_frac", "ram_mode", "adapt_every", "adapt_swaps", "adapt_lag",
    "foresight_slots", "foresight_budget",
)  # fmt: skip
"""The settings that `--per-gpu` takes."""


def gpus_of(device: object) -> tuple[int, ...]:
    """The CUDA indices that a value of `--device` lists. `cuda` is the first GPU, and other words list none."""
    if isinstance(device, str) and re.fullmatch(r"cuda:[0-9]{1,2}(,cuda:[0-9]{1,2})*", device):
        return tuple(int(name.removeprefix("cuda:")) for name in device.split(","))
    return (0,) if device == "cuda" else ()


def shares_of(tensor_split: str) -> tuple[float, ...]:
    """Empty unless all are numbers above 0."""
    shares = tuple(float(n) if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", n) else 0 for n in tensor_split.split(","))
    return shares if all(shares) else ()


def per_gpu_values(text: str) -> dict[str, tuple[object, ...]]:
    """By setting, from a value of `--per-gpu`. Empty if it names any other, and UserError for a wrong value."""
    specs, values = {spec.flag[2:]: spec for spec in SPECS if spec.name in PER_GPU}, {}
    for flag, _, words in (item.partition("=") for item in text.split(",")):
        if not (spec := specs.pop(flag, None)):
            return {}
        values[spec.name] = tuple(None if word == AUTO else spec.parse(word) for word in words.split(":"))
    return values


def per_gpu_text(values: Mapping[str, Sequence[object]]) -> str | None:
    """The reverse."""
    lists = {name: ":".join(AUTO if value is None else str(value) for value in each) for name, each in values.items()}
    return ",".join(f"{name.replace('_', '-')}={words}" for name, words in lists.items()) or None


@dataclass(frozen=True)
class Form:
    """Of a setting that is typed as text."""

    accepts: Callable[[str], object]
    description: str


@dataclass(frozen=True)
class About:
    """What a field's type and default do not say."""

    group: str
    help: str
    limits: tuple[float, float] = (0, 0)  # of a number, inclusive
    unit: str = "N"  # stands for the number or the file in usage lines
    planned: str | None = None  # how the planner chooses; None: it takes the field's default
    takes_auto: bool = False
    form: Form | None = None


@dataclass(frozen=True)
class Settings:
    """A complete choice of settings, as the planner makes it. The engine obeys it exactly."""

    device: Annotated[
        Literal["cuda", "cpu"] | str,
        About(
            "Machine",
            "Where the dense weights and the expert cache are kept. Several GPUs split the layers, in the order given.",
            unit="LIST",
            planned="the GPUs that decode fastest together, or the CPU if none holds the dense weights",
            takes_auto=True,
            form=Form(gpus_of, "GPUs like cuda:0,cuda:1"),
        ),
    ] = "cpu"
    tensor_split: Annotated[
        str | None,
        About(
            "Machine",
            "Each GPU's share of the layers. A cut falls at the nearest layer that the model allows.",
            unit="N,N",
            planned="the split that decodes fastest",
            form=Form(shares_of, "a number above 0 for each GPU, like 3,2"),
        ),
    ] = None
    per_gpu: Annotated[
        str | None,
        About(
            "Machine",
            "A value for each GPU, or `auto`, for any of " + ", ".join(PER_GPU).replace("_", "-") + ".",
            unit="NAME=N:N",
            planned="by each GPU's VRAM and link. They share a given `--expert-cache` by their layers",
            form=Form(per_gpu_values, "a list like expert-cache=900:600,vram-limit=10:auto"),
        ),
    ] = None
    backend: Annotated[
        Literal["native", "reference"],
        About("Diagnosis", "`reference` is the slow, plain torch version. It runs on the CPU only and has no cache."),
    ] = "native"
    cpu_isa: Annotated[
        Literal["scalar", "avx2", "avxvnni", "avx512"] | None,
        About("Diagnosis", "The instruction set of the CPU kernels.", planned="the best that this CPU has"),
    ] = None
    cuda_graphs: Annotated[
        Literal["on", "off"],
        About(
            "Diagnosis", "With `off`, a decode step's kernels are launched one by one: slower, with the same results."
        ),
    ] = "on"
    cuda_pdl: Annotated[
        Literal["on", "off"],
        About(
            "Diagnosis",
            "Programmatic dependent launch: from the RTX 50 series on, a kernel starts before the last has ended.",
        ),
    ] = "on"
    link_limit: Annotated[
        float | None,
        About(
            "Diagnosis",
            "Slows every copy into the cache to this many GB/s, to simulate slower PCIe.",
            limits=(0.05, 1000),
            unit="GB_S",
            planned="no limit",
        ),
    ] = None
    disk_limit: Annotated[
        float | None,
        About(
            "Diagnosis",
            "Slows the reads of `--ram-mode disk` to this many GB/s, with 100 µs of latency, to simulate a disk.",
            limits=(0.001, 1000),
            unit="GB_S",
            planned="no limit",
        ),
    ] = None
    vram_limit: Annotated[
        float | None,
        About(
            "Machine",
            "The most VRAM that the engine holds, in GiB, the CUDA context included.",
            limits=(0.25, 4096),
            unit="GIB",
            planned="the free VRAM, less a reserve for other programs",
        ),
    ] = None
    pool_workers: Annotated[
        int,
        About(
            "Machine",
            "CPU threads that compute, in all.",
            limits=(1, 256),
            planned="one for each performance core, less one that drives the GPU",
        ),
    ] = 1
    pcie_frac: Annotated[
        float | None,
        About(
            "Machine",
            "The share of the missed experts that the GPU fetches over PCIe. The CPU computes the rest.",
            limits=(0, 1),
            unit="F",
            planned="follows the rates measured while running; 0 on the CPU, with `mmap` and on slow PCIe",
        ),
    ] = 0.0
    ram_mode: Annotated[
        Literal["pinned", "resident", "disk", "mmap"],
        About(
            "Machine",
            "Where experts are offloaded to: `pinned` keeps a pinned host copy of every expert, `resident` of only the "
            "uncached ones, and `disk` of the most wanted of those, with direct reads from the file for the rest. "
            "`mmap` reads them all from the mapped file.",
            planned="the first of the three that fits; `mmap` if the GPU, or without one the RAM, holds every expert",
        ),
    ] = "mmap"
    ram_cache: Annotated[
        float | None,
        About(
            "Machine",
            "With `--ram-mode disk`, which it implies: the RAM for host copies and read buffers, in GiB.",
            limits=(0.001, 1_000_000),
            unit="GIB",
            planned="the free RAM, less a reserve for other programs, or what the uncached experts take",
        ),
    ] = None
    lock_limit: Annotated[
        float | None,
        About(
            "Machine",
            "The most RAM that is pinned (page-locked) for experts, in GiB. The other host copies stay in pageable "
            "RAM, from which the GPU cannot fetch during a decode step.",
            limits=(0, 1_000_000),
            unit="GIB",
            planned="what the system should pin, if the copies take more: on Windows 40% of the RAM",
        ),
    ] = None
    expert_cache: Annotated[
        int,
        About(
            "Cache",
            "Slots in the expert cache, over all layers, Foresight's included. At most the model's number of experts.",
            limits=(0, 1_000_000),
            planned="as many as VRAM holds; none on the CPU",
        ),
    ] = 0
    adapt_every: Annotated[
        int,
        About(
            "Cache",
            "Decode steps between rounds of swaps.",
            limits=(1, 1_000_000),
            planned="1, or more if PCIe cannot carry a swap in every step",
        ),
    ] = 1
    adapt_swaps: Annotated[
        int,
        About(
            "Cache",
            "The most experts that a round copies into the cache, besides those that it keeps after a fetch. A "
            "prefill may keep as many as its tokens would have had. With 0 the cache is static.",
            limits=(0, 1_000_000),
            planned="160, or fewer if PCIe cannot carry them",
        ),
    ] = 160
    adapt_decay: Annotated[
        float,
        About("Cache", "What each expert's count of uses is multiplied by in each round.", limits=(0, 1), unit="F"),
    ] = 0.95
    adapt_lag: Annotated[
        int | Literal["nowait"],
        About(
            "Cache",
            "Swaps take effect this many decode steps after they start, and that step waits for them. "
            "`nowait` takes them as they land.",
            limits=(1, 64),
            planned="2, longer on slow PCIe",
        ),
    ] = 2
    foresight_slots: Annotated[
        int,
        About(
            "Foresight",
            "Slots in each layer for prefetched experts, taken from the cache. With 0 Foresight is off.",
            limits=(0, 64),
            planned="as many as PCIe has idle time for, up to 8; 0 without pinned experts",
        ),
    ] = 0
    foresight_ahead: Annotated[
        Literal["on", "off"],
        About(
            "Foresight",
            "Whether Foresight also runs the next layer's router early, and prefetches its choices: "
            "from RAM to its slots, and from disk to RAM.",
        ),
    ] = "on"
    foresight_budget: Annotated[
        int | None,
        About(
            "Foresight",
            "The most prefetches in a decode step.",
            limits=(0, 1_000_000),
            planned="follows how many of the prefetches are used",
        ),
    ] = None
    verify: Annotated[
        bool,
        About("Foresight", "Read every landed copy back and compare it with the file. This is slow."),
    ] = False
    max_context: Annotated[
        int,
        About(
            "Prompt",
            "The most tokens in a conversation, prompt and reply together. At most the model's own limit.",
            limits=(MAX_STEP_ROWS, 16_777_216),
            planned="up to 65,536, less where that would cost much speed",
        ),
    ] = 4096
    parallel: Annotated[
        int,
        About(
            "Prompt",
            "The most replies that are generated at once, in the same decode steps. Each may fill `--max-context`. "
            "On a GPU they borrow their KV caches from the expert cache.",
            limits=(1, MAX_STEP_ROWS),
            planned="4; fewer on the CPU if RAM is tight, and 1 with `--kv-resident`",
        ),
    ] = 1
    prefill: Annotated[
        int,
        About(
            "Prompt",
            "The prefill chunk: tokens of a prompt that are computed together.",
            limits=(1, 32_768),
            planned="4,096 on a large GPU, less where VRAM is tight; 256 on the CPU, or up to 2,048 from disk",
        ),
    ] = 512
    prefill_span: Annotated[
        int,
        About(
            "Prompt",
            "On a GPU, up to this many tokens of a prompt go through the model a layer at a time, in whole chunks, so "
            "that an uncached expert crosses PCIe once for all of them. It changes no result.",
            limits=(1, 131_072),
            planned="16,384, less where VRAM or RAM is tight",
        ),
    ] = 16_384
    short_read: Annotated[
        int,
        About(
            "Prompt",
            "A prompt of up to this many tokens runs as decode steps, without a prefill.",
            limits=(0, NO_PREFILL),
        ),
    ] = 64
    kv: Annotated[
        Literal["f16", "int8"],
        About(
            "Prompt",
            "The type of the KV cache. `int8` takes about half the memory.",
            planned="`f16`, unless only `int8` keeps the weights in memory",
        ),
    ] = "f16"
    kv_resident: Annotated[
        int | None,
        About(
            "Prompt",
            "Offloads the KV cache to RAM, and keeps only this many of its tokens in VRAM. "
            "Needs a GPU, and a model with sparse attention.",
            limits=(16, 16_777_216),
            planned="the whole context; 32,768 of a context over 65,536, if not every expert is cached",
        ),
    ] = None
    prompt_cache: Annotated[
        float,
        About(
            "Prompt",
            "RAM for checkpoints and offloaded conversations, in GiB. With 0 every prompt is prefilled from its start.",
            limits=(0, 4096),
            unit="GIB",
            planned="room for three full conversations, or half of the RAM that the weights leave",
        ),
    ] = 0.0
    disk_cache: Annotated[
        Literal["chats", "all", "off"],
        About(
            "Disk cache",
            "Whose prompts stay cached on disk across restarts: the app's `chats`, or those of `all` clients.",
        ),
    ] = "chats"
    disk_cache_size: Annotated[
        float,
        About(
            "Disk cache",
            "The most that all models' cached prompts take on disk, in GiB.",
            limits=(0.001, 1_000_000),
            unit="GIB",
        ),
    ] = 10.0
    draft: Annotated[
        str | None,
        About(
            "Speculative decoding",
            "The GGUF file with the model's MTP layer. With `off`, draft tokens come from prompt lookup only.",
            unit="FILE",
            planned="the model's own, or the one downloaded with it, if it fits and gains more than it costs",
        ),
    ] = None
    spec: Annotated[
        int | None,
        About(
            "Speculative decoding",
            "The most rows in a verify step: the last token and its draft tokens. 1 turns speculative decoding off.",
            limits=(1, MAX_STEP_ROWS),
            planned="follows the measured tokens a millisecond; 1 with the reference backend",
        ),
    ] = 1
    spec_min_p: Annotated[
        float,
        About(
            "Speculative decoding",
            "The MTP layer stops at a draft token that is less likely than this.",
            limits=(0, 1),
            unit="F",
        ),
    ] = 0.0
    mmproj: Annotated[
        str | None,
        About(
            "Images",
            "The GGUF file with the model's vision projector. With `off`, the model takes no images.",
            unit="FILE",
            planned="the mmproj file that came with the model or lies beside it",
        ),
    ] = None
    image_max_tokens: Annotated[
        int,
        About(
            "Images",
            "A larger image is scaled down to this many tokens. More keep small print legible, and take longer.",
            limits=(16, 16_384),
        ),
    ] = IMAGE_TOKENS

    @property
    def gpus(self) -> tuple[int, ...]:
        """The CUDA index of each stage's GPU. Empty on the CPU."""
        return gpus_of(self.device)


@dataclass(frozen=True)
class Spec:
    """One setting as a user meets it."""

    name: str
    about: About
    default: object
    number: type[int] | type[float] | None
    words: tuple[str, ...]
    takes_file: bool

    @classmethod
    def of(cls, field: Field[Any]) -> "Spec":
        kind, about = get_args(field.type)
        members = (kind,) if get_origin(kind) in (None, Literal) else get_args(kind)
        words = tuple(word for member in members if get_origin(member) is Literal for word in get_args(member))
        number = next((member for member in members if member in (int, float)), None)
        takes_file = str in members and not about.form
        words = (AUTO,) * about.takes_auto + words + (OFF,) * takes_file
        return cls(field.name, about, field.default, number, words, takes_file)

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def is_switch(self) -> bool:
        """A bare flag, which takes no value."""
        return isinstance(self.default, bool)

    @property
    def group(self) -> str:
        return self.about.group

    @property
    def help(self) -> str:
        return self.about.help

    @property
    def metavar(self) -> str:
        has_unit = self.number or self.takes_file or self.about.form
        return "|".join((self.about.unit, *self.words) if has_unit else self.words)

    @property
    def allowed(self) -> str:
        """The values that it takes, in words."""
        if self.is_switch:
            return "the flag alone"
        choices = list(self.words)
        if self.number:
            low, high = self.about.limits
            choices.insert(0, f"a {'whole ' if self.number is int else ''}number from {low} to {high}")
        if self.takes_file:
            choices.insert(0, "the path of a file")
        if self.about.form:
            choices.append(self.about.form.description)
        return " or ".join(filter(None, (", ".join(choices[:-1]), choices[-1])))

    def parse(self, text: str) -> object:
        """The value that `text` spells, or UserError."""
        if self.number and text not in self.words:
            with suppress(ValueError):
                return self.check(self.number(text))
        return self.check(text)

    def check(self, value: object) -> object:
        """`value` itself if this setting takes it, or UserError."""
        low, high = self.about.limits
        if value in self.words or (self.is_switch and isinstance(value, bool)):
            return value
        if self.takes_file and isinstance(value, str | PurePath) and str(value) and "\0" not in str(value):
            return str(value)
        if self.about.form and isinstance(value, str) and self.about.form.accepts(value):
            return value
        if (
            self.number
            and isinstance(value, int | float)
            and type(value) in (int, self.number)
            and low <= value <= high
        ):
            return value
        raise UserError(f"{self.flag} cannot be {value!r:.40}. Give {self.allowed}, or leave it out.")


SPECS = tuple(Spec.of(field) for field in fields(Settings))
