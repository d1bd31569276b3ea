"""The targets. A row compares a figure of one run with its target, or with the highest of some other figures."""

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.standin.families import FAMILIES

from .runs import DENSE, FLASH_NEXT, ISAS, MIX, MOE_FAMILIES, PCS, PEERS, QUANTS, VARIANTS

WORKS = {"decode": "decode_tok_s", "prefill": "prompt_tok_s"}


class Figure(NamedTuple):
    run: str
    key: str
    label: str = ""
    optional: bool = False


class Row(NamedTuple):
    name: str  # by which it is chosen. Decode and prefill share one
    title: str
    figure: Figure
    target: float | None  # a ratio, if there is something beside it
    beside: tuple[Figure, ...] = ()
    at_most: bool = False

    @property
    def runs(self) -> set[str]:
        return {figure.run for figure in (self.figure, *self.beside)}


def _beside_peers(name: str, title: str, run: str, targets: tuple[float | None, ...], peers=PEERS) -> Iterator[Row]:
    standin = name.partition("/")[0]
    for (work, key), target in zip(WORKS.items(), targets, strict=True):
        others = tuple(Figure(f"{standin}/{peer}", key, PEERS[peer], peer in VARIANTS) for peer in peers)
        yield Row(name, f"{title}: {work}", Figure(run, key), target, others)


def _flash_next() -> Iterator[Row]:
    def run(name):
        return f"{FLASH_NEXT}/{name}"

    def alone(name, title, target, key="decode_tok_s", **more):
        return Row(name, title, Figure(name, key), target, **more)

    yield alone(run("5070"), "Flash-Next Q2_0 on the acted RTX 5070: decode", 130)
    for work, key in WORKS.items():
        key = f"long_{key}" if work == "prefill" else key
        resident, pinned = Figure(run("5070-resident"), key), Figure(run("5070"), key, "`pinned`")
        yield Row(resident.run, f"The same in `resident` mode: {work}", resident, 0.97, (pinned,))
    yield alone(f"{MIX}/5070", "The IQ3_XXS mix there", 85)
    for work, key in WORKS.items():
        long, short = Figure(run("128k"), f"long_{key}"), Figure(run("5070"), f"long_{key}", "at 4K")
        yield Row(long.run, f"Q2_0 there at 128K of context: {work}", long, 0.85, (short,))
    yield alone(run("cached"), "Flash-Next on the whole GPU, all cached: decode", 450)
    yield from _beside_peers(run("standard"), "A fifth cached", run("pinned"), (None, None))
    for work, key in WORKS.items():
        resident, pinned = Figure(run("resident"), key), Figure(run("pinned"), key, "`pinned`")
        yield Row(resident.run, f"The same in `resident` mode: {work}", resident, 0.97, (pinned,))
    yield alone(run("first-token"), "Start to first token, s", 4, "first_token_s", at_most=True)


def all_rows() -> Iterator[Row]:
    yield from _flash_next()
    for family in MOE_FAMILIES:
        name = f"{family}/card"
        yield from _beside_peers(name, f"{FAMILIES[family].description}, a quarter cached", name, (2.5, 2))
        for pc, title in PCS.items():
            name = f"{family}/{pc}"
            limit = Figure(name, "limit_tok_s", "limit")
            yield Row(name, f"{family} on the acted {title}: decode", Figure(name, "decode_tok_s"), 0.75, (limit,))
    name = f"{DENSE}/card"
    yield from _beside_peers(name, FAMILIES[DENSE].description, name, (1, 1), ["llama.cpp"])
    for quant in QUANTS:
        for isa in ISAS:
            for work, key in WORKS.items():
                run, title = f"granite/cpu-{quant}-{isa}", f"Granite {quant} on the CPU"
                title += ", with AVX2 alone" * (isa == "avx2")
                peer = Figure(run, f"peer_{key}", "llama.cpp")
                yield Row("granite/cpu", f"{title}: {work}", Figure(run, key), 1.5, (peer,))
