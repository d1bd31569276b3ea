"""A whole model on the CPU alone, beside llama.cpp on the same file: a line of JSON for each, in tokens a second.

    python -m benchmarks.cpu_backend GRANITE-Q8_0.gguf GRANITE-Q4_K_M.gguf [--threads 2] [--isa avx2]

Needs llama-cpp-python, with LLAMA_CPP_LIB_PATH at a build for the same instruction set. Both engines stay loaded and
take turns at the same tokens. llama.cpp repacks its weights, and runs with and without flash attention: the faster
counts. Each speed is a median. `decode_gb_s` is the weights that our decoding reads, and `ram_gb_s` what as many
threads can read at all. On a busy PC use one thread: a preempted one holds up llama.cpp's others far more than ours.
"""

import argparse
import json
import time
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from benchmarks.peer_llama_cpp import Peer, instruction_set
from greenroom import native
from greenroom.generation.inputs import embed
from greenroom.hardware.cpu_probe import mean_timing, measure_cpu_and_ram
from greenroom.hardware.host import SAMPLE_BYTES
from greenroom.hardware.probe import probe
from greenroom.planner.decode_cost import routed_bytes
from greenroom.planner.forecast import reply_speeds
from greenroom.planner.placement import placement_of
from greenroom.planner.search import plan
from greenroom.weights.gguf import GgufFile
from tests.support.feeding import load, opened

STEPS = 8  # that an engine decodes before it is the next one's turn


def our_feed(backend, model):
    def feed(tokens, start, stop):
        step = embed(model, tokens, start, stop)
        if start:
            backend.decode(step).logits()
        else:
            backend.prefill(step)()
            backend.end_prefill()

    return feed


def rate(feed, tokens, edges):
    """Of the median call."""
    time.sleep(0.05)  # for the other engine's threads to stop spinning
    rates = []
    for start, stop in pairwise(edges):
        began = time.perf_counter()
        feed(tokens, start, stop)
        rates.append((stop - start) / (time.perf_counter() - began))
    return np.median(rates)


def bytes_a_token(path, model):
    """The head is read whole, and a table of embeddings only by the row."""
    layers = (tensor for name, tensor in GgufFile(path).tensors.items() if name.startswith("blk."))
    return sum(t.nbytes for t in layers if "_exps." not in t.name) + model.head.nbytes + routed_bytes(model)


def expected(model, settings, options, probed):
    """The planner's speeds for a PC of only these threads. It is `probed` between the turns, since its speeds drift."""
    hardware = replace(probe(), **probed, physical_cores=options.threads, performance_cores=options.threads)
    chosen = plan(hardware, model, {"device": "cpu", "max_context": options.prompt + options.generate, **settings})
    placed = placement_of(hardware, model, replace(chosen.settings, spec=1))
    speeds = reply_speeds(placed, chosen.disk_bytes, options.prompt, options.generate)
    return {"prefill": speeds["prompt_tok_s"], "decode": speeds["decode_tok_s"]}


def compare(path, options):
    total, model = options.prompt + options.generate, load(path)
    settings = {"pool_workers": options.threads, "cpu_isa": options.isa, "prefill": options.prompt}
    with (
        closing(Peer(path, options.threads, total)) as plain,
        closing(Peer(path, options.threads, total, flash_attention=True)) as flash,
        opened(model, max_context=total, **settings) as backend,
    ):
        tokens = plain.tokenize((Path(__file__).parents[1] / "docs/architecture.md").read_bytes(), total)
        feeds, timed, probes = (our_feed(backend, model), plain.feed, flash.feed), {"prefill": [], "decode": []}, []
        for feed in feeds:
            rate(feed, tokens, (0, 32, 33))  # brings the weights in
        for _ in range(options.turns):
            timed["prefill"].append([rate(feed, tokens, (0, options.prompt)) for feed in feeds])
            for first in range(options.prompt, total, STEPS):
                edges = range(first, min(first + STEPS, total) + 1)
                timed["decode"].append([rate(feed, tokens, edges) for feed in feeds])
            probes.append(measure_cpu_and_ram(options.threads, 8 * SAMPLE_BYTES))
    probed = mean_timing(probes)
    predicted = expected(model, settings, options, probed)
    line = {"file": path.name, "isa": options.isa, "peer_isa": instruction_set(), "threads": options.threads}
    for work, rates in timed.items():
        ours, *peers = np.median(rates, 0)
        line[work] = {
            "greenroom": round(ours, 1),
            "llama_cpp": round(max(peers), 1),
            "ratio": round(ours / max(peers), 2),
            "expected": round(predicted[work], 1),
        }
    decode_gb_s = line["decode"]["greenroom"] * bytes_a_token(path, model) / 1e9
    return line | {"decode_gb_s": round(decode_gb_s, 1), **probed}


def main():
    isas = native.supported_isas()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--isa", choices=isas, default=isas[-1])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--generate", type=int, default=64)
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    if instruction_set() != options.isa:
        raise SystemExit(f"This llama.cpp was built for {instruction_set()}. Use a build for {options.isa}.")
    for path in options.models:
        print(json.dumps(compare(path, options)), flush=True)


if __name__ == "__main__":
    main()
