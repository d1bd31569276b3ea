"""The command of each run, and the figures in its lines. A run's name begins with its stand-in's."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.standin.families import FAMILIES
from benchmarks.standin.weights import tensors

from .jobs import Lines
from .runner import Run, Standin

FLASH_NEXT, MIX, DENSE = "flash-next", "flash-next-iq3", "qwen3-8b"
MOE_FAMILIES = [name for name in FAMILIES if name != DENSE]
PCS = {"5070": "RTX 5070", "2060s": "RTX 2060 Super"}
QUANTS, ISAS = ("Q4_K_M", "Q8_0"), ("native", "avx2")
SHORT_PROMPT, SHORT, LONG = 512, 4096, 128_000
PEERS = {
    "llama.cpp": "llama.cpp",
    "llama.cpp-cpu-share": "with a CPU share",
    "freetoken": "FreeToken",
    "freetoken-hybrid": "hybrid",
}
VARIANTS = {"llama.cpp-cpu-share": "llama.cpp", "freetoken-hybrid": "freetoken"}
_CPU = "python_us", "thread_gb_s"  # on which the predictions rest
CPU_SHARE = 0.4  # six threads read RAM about as fast as PCIe 5 does, but also have to compute


def _module(name: str, *arguments: object, python: object = sys.executable) -> list[object]:
    return [python, "-m", f"benchmarks.{name}", *arguments]


def _first(lines: Lines, key: str, value: object = None) -> dict | None:
    return next((line for line in lines if key in line and value in (None, line[key])), None)


def _only(line: dict, *keys: str) -> dict:
    return {key: line[key] for key in keys}


def standard_figures(lines: Lines) -> dict | None:
    if not (expected := _first(lines, "what", "expected")):
        return None
    replies = [line for line in lines if "decode_tok_s" in line]
    plan, keys = _first(lines, "what", "plan"), ("decode_tok_s", "hit_rate", "limit_tok_s")
    return {key: round(median(reply[key] for reply in replies), 3) for key in keys} | {
        "prompt_tok_s": median(line["prompt_tok_s"] for line in lines if "prompt_tok_s" in line),
        "each": [reply["decode_tok_s"] for reply in replies],
        "counted_right": all(reply["counted_right"] for reply in replies),
        "ram_mode": plan["ram_mode"],
        **_only(expected, "expected_decode_tok_s", "expected_prompt_tok_s", *_CPU),
    }


def acted_figures(lines: Lines, replies: bool, prompt: bool) -> dict | None:
    """Those of the reply to a long prompt have `long_` before their names."""
    if refusal := _first(lines, "problem"):
        return {"error": refusal["problem"]}
    plan, decode, long = (_first(lines, "what", what) for what in ("plan", "decode", "prompt"))
    if (replies and not decode) or (prompt and not long):
        return None
    figures, right = _only(plan, "expert_cache", "ram_mode", "draft"), True
    if decode:
        figures |= _only(
            decode, "decode_tok_s", "expected_decode_tok_s", "limit_tok_s", "hits", "tokens_a_step", "each"
        )
        figures |= _only(decode, *_CPU)
        right = decode["counted_right"]
    if long:
        for key in "decode_tok_s", "prompt_tok_s":
            figures |= {f"long_{key}": long["slowed"][key], f"expected_long_{key}": long[f"expected_{key}"]}
        figures |= _only(long, *_CPU)
        right = right and long["slowed"]["counted_right"]
    return figures | {"counted_right": right}


def peer_figures(lines: Lines) -> dict | None:
    return _first(lines, "unsupported") or _first(lines, "decode_tok_s")


def cpu_figures(lines: Lines) -> dict | None:
    if not (line := _first(lines, "peer_isa")):
        return None
    works = {"decode": "decode_tok_s", "prefill": "prompt_tok_s"}
    names = {"": "greenroom", "peer_": "llama_cpp", "expected_": "expected"}
    figures = {prefix + key: line[work][name] for work, key in works.items() for prefix, name in names.items()}
    return figures | _only(line, "isa", "threads")


def with_profile(run: Run, *flags: object) -> Run:
    def figures(lines):
        own, profile = run.figures(lines), _first(lines, "what", "profile")
        if not own or "error" in own:
            return own
        return profile and own | {"profile": _only(profile, "prefill", "decode")}

    return replace(run, command=lambda path: [*run.command(path), "--profile", *flags], figures=figures)


def _draft(model: Path) -> list[object]:
    return ["--draft", model.with_name(f"{model.stem}-draft.gguf")]


def _flash_next(name: str, mix: str, gigabytes: int) -> Standin:
    return Standin(name, lambda path: _module("standin", path, "--mix", mix, *_draft(path)), lambda: gigabytes * 10**9)


def _family(name: str, most_layers: int | None) -> Standin:
    family, layers = FAMILIES[name], None
    if most_layers and most_layers < (family.cut or family.sizes.layers):
        layers = max((count for count in family.layer_counts if count <= most_layers), default=family.layer_counts[0])
    return Standin(
        name,
        lambda path: _module("standin", path, "--family", name, *["--layers", layers] * bool(layers)),
        lambda: sum(tensor.nbytes for tensor in tensors(family, *family.header(layers))),
        layers,
    )


def _standard(standin: Standin, name: str, args: Namespace, *flags: str) -> Run:
    run = Run(
        f"{standin.name}/{name}",
        standin,
        lambda path: _module("standard_run", path, *flags, "--repeats", args.repeats),
        standard_figures,
    )
    return with_profile(run) if args.profile else run


def _acted(standin: Standin, name: str, args: Namespace, pc: str, prompts: list[int], *flags: str) -> Run:
    replies = 0 if LONG in prompts else args.repeats

    def command(path):
        draft = _draft(path) if standin.name in (FLASH_NEXT, MIX) else []
        lengths = "--replies", replies, "--after-prompts", 256, "--prompts", *prompts
        return _module("acted", path, *draft, "--pcs", pc, *lengths, *flags)

    run = Run(f"{standin.name}/{name}", standin, command, lambda lines: acted_figures(lines, replies, bool(prompts)))
    return with_profile(run, SHORT_PROMPT if replies else LONG) if args.profile else run


def _peers(standin: Standin, cached: str, args: Namespace) -> Iterator[Run]:
    turn = cached, "--wait", "--repeats", args.repeats

    def llama(*flags):
        return lambda path: _module("peer_llama_server", args.llama_server, path, *turn, *flags)

    def freetoken(*settings):
        return lambda path: _module("peer_freetoken", path, *turn, *settings, python=args.freetoken_python)

    for peer, program, command in (
        ("llama.cpp", args.llama_server, llama()),
        ("freetoken", args.freetoken_python, freetoken()),
        ("llama.cpp-cpu-share", args.llama_server, llama("--cpu-share", CPU_SHARE)),
        ("freetoken-hybrid", args.freetoken_python, freetoken("moe_strategy=hybrid")),
    ):
        if program:
            loads = "alone" if peer == "freetoken-hybrid" else "beside other peers"  # it times the RAM as it loads
            base = f"{standin.name}/{VARIANTS[peer]}" if peer in VARIANTS else ""
            yield Run(f"{standin.name}/{peer}", standin, command, peer_figures, loads, variant_of=base, engine=peer)


def _cpu(args: Namespace) -> Iterator[Run]:
    for quant in QUANTS:
        for file in (file for file in args.granite if quant in file.name):
            name, command = f"granite/cpu-{quant}", _module("cpu_backend", file, "--turns", 2 * args.repeats + 1)
            yield Run(f"{name}-native", None, lambda _, own=command: own, cpu_figures, "alone")
            if args.llama_cpp_avx2:
                found = dict.fromkeys(("LLAMA_CPP_LIB_PATH", "LD_LIBRARY_PATH"), str(args.llama_cpp_avx2))
                command = [*command, "--isa", "avx2"]
                yield Run(f"{name}-avx2", None, lambda _, own=command: own, cpu_figures, "alone", found)


def all_runs(args: Namespace) -> Iterator[Run]:
    """Those whose programs and files were given."""
    flash = _flash_next(FLASH_NEXT, "Q2_0", 41)
    yield _acted(flash, "5070", args, "5070", [SHORT])
    yield _acted(flash, "5070-resident", args, "5070", [SHORT], "--with", 'ram_mode="resident"')
    yield _acted(flash, "128k", args, "5070", [LONG], "--with", "max_context=131072")
    yield _standard(flash, "cached", args, "all")
    for mode in "pinned", "resident":
        yield _standard(flash, mode, args, "20%", "--ram-mode", mode)
    yield from _peers(flash, "20%", args)
    yield Run(
        f"{FLASH_NEXT}/first-token",
        flash,
        lambda path: _module("first_token", path, "--later", args.repeats),
        lambda lines: _first(lines, "first_token_s"),
        "alone",
    )
    yield _acted(_flash_next(MIX, "IQ3_XXS", 50), "5070", args, "5070", [])
    for name in DENSE, *MOE_FAMILIES:
        own, cached = _family(name, args.layers), "all" if name == DENSE else "25%"
        yield _standard(own, "card", args, cached)
        yield from (_acted(own, pc, args, pc, []) for pc in PCS if name != DENSE)
        yield from (run for run in _peers(own, cached, args) if name != DENSE or run.name.endswith("llama.cpp"))
    yield from _cpu(args)
