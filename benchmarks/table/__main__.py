"""Measure every speed target beside the peers, and print a Markdown table.

    python -m benchmarks.table --llama-server PATH --freetoken-python PATH --granite Q4_K_M.gguf Q8_0.gguf
    python -m benchmarks.table 'flash-next/*' '*/card' --repeats 1

Each result is saved as it comes, and a later start makes only the runs that are missing. A peer that is not given shows
as not run. The ratio is to the highest figure beside Greenroom's, or else to the target. Needs Linux.

Stand-ins are written in --folder and deleted, unless they are there already: qwen3-30b.gguf, flash-next.gguf with
flash-next-draft.gguf, and so on.
"""

import argparse
import shutil
import signal
import sys
from fnmatch import fnmatchcase
from math import inf
from pathlib import Path

from greenroom.hardware.host import cpu_name
from greenroom.hardware.probe import probe

from .report import markdown
from .rows import all_rows
from .runner import Run, Runner, read_results
from .runs import PEERS, QUANTS, all_runs

ENGINES = ["greenroom", *PEERS]


def program(text: str) -> Path:
    if not (found := shutil.which(text)):
        raise argparse.ArgumentTypeError(f"{text} is not a program")
    return Path(found).absolute()  # not resolved, since a virtual environment's Python is a link


def existing(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).absolute()


def matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def is_due(run: Run, saved: dict | None, redo: list[str]) -> bool:
    if saved is None or saved["layers"] != run.layers:
        return True
    return matches(run.name, redo) or ("error" in saved and "failed" in redo)


def arguments(argv: list[str] | None) -> argparse.Namespace:
    names = list(dict.fromkeys(row.name for row in all_rows()))
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="rows:\n  " + "\n  ".join(names),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("rows", nargs="*", default=["*"], help="names or patterns (default: all)")
    add("--results", type=Path, default=Path("table.json"), help="default: %(default)s")
    add(
        "--folder",
        type=existing,
        default=Path("/dev/shm"),
        help="for stand-ins, with room for 60 GB (default: %(default)s)",
    )
    add("--repeats", type=int, choices=(1, 2, 3), default=3, help="the timed replies of each run")
    add("--profile", action="store_true", help="also say where Greenroom's GPU time goes. It repeats each prompt")
    add("--redo", nargs="+", default=[], metavar="RUN", help="names or patterns of saved runs, or 'failed'")
    add("--seconds", type=float, default=inf, help="start no run after this long. With 0 it only prints")
    add("--limit", type=float, default=180, help="seconds for a run to load, and as many to be timed")
    add("--llama-server", type=program, help="a CUDA build with the expert cache")
    add("--freetoken-python", type=program, help="a Python that has FreeToken")
    add("--engines", nargs="+", choices=ENGINES, default=ENGINES, help="default: all, so each peer in two modes")
    add("--layers", type=int, help="cut every stand-in but Flash-Next's to at most this many, to save time")
    add("--granite", nargs="+", type=existing, default=[], metavar="GGUF", help="real files, for the CPU rows")
    add("--llama-cpp-avx2", type=existing, metavar="FOLDER", help="llama-cpp-python's libraries, built for AVX2 alone")
    args = parser.parse_args(argv)
    for pattern in args.rows:
        if not any(fnmatchcase(name, pattern) for name in names):
            parser.error(f"no row is named {pattern}. --help lists them")
    for file in args.granite:
        if not any(quant in file.name for quant in QUANTS):
            parser.error(f"the name of {file} has neither {' nor '.join(QUANTS)} in it")
    if not args.results.absolute().parent.is_dir():
        parser.error(f"the folder of {args.results} does not exist")
    return args


def main(argv: list[str] | None = None) -> None:
    args = arguments(argv)
    rows, results = [row for row in all_rows() if matches(row.name, args.rows)], read_results(args.results)
    needed = {run for row in rows for run in row.runs}
    runs = [run for run in all_runs(args) if run.name in needed and run.engine in args.engines]
    if args.seconds and (runs := [run for run in runs if is_due(run, results.get(run.name), args.redo)]):
        hardware = probe()
        if any(run.standin for run in runs):
            if not hardware.gpus:
                raise SystemExit("There is no NVIDIA GPU, which every row needs but granite/cpu.")
            if {"ram_gb_s", "pcie_gb_s"} & set(hardware.estimated):
                probe(measure=True)  # for the predictions, while nothing else runs
        machine = ", ".join([*(gpu.name for gpu in hardware.gpus[:1]), cpu_name(), f"{hardware.physical_cores} cores"])
        runner = Runner(args.results, args.folder, args.limit, args.seconds, machine)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            runner.run(runs)
        except KeyboardInterrupt:
            print("Interrupted. The same command goes on from here.", file=sys.stderr)
        results = runner.results
    print(markdown(rows, results))


if __name__ == "__main__":
    main()
