"""A whole model on the CPU alone, beside llama.cpp on the same file: prompt and decode speeds.

    python -m benchmarks.cpu_backend GRANITE-Q8_0.gguf GRANITE-Q4_K_M.gguf [--threads 2]

Needs llama-cpp-python, built for this CPU. Both engines stay loaded and take turns at the same tokens, llama.cpp with
repacked weights and without flash attention. Each figure is the median of the turns, with their range.
"""

import argparse
import time
from pathlib import Path

import llama_cpp as llama
import numpy as np

from greenroom.generation.inputs import embed
from tests.support.feeding import load, opened

QUIET = llama.llama_log_callback(lambda *_: None)


class Peer:
    def __init__(self, path, threads, context):
        self._model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        if not self._model:
            raise SystemExit(f"llama.cpp cannot load {path}")
        setup = llama.llama_context_default_params()
        setup.n_ctx, setup.n_threads, setup.n_threads_batch = context, threads, threads
        setup.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED  # its CPU decodes faster without
        self._context = llama.llama_init_from_model(self._model, setup)

    def tokenize(self, text, count):
        ids = (llama.llama_token * len(text))()
        llama.llama_tokenize(llama.llama_model_get_vocab(self._model), text, len(text), ids, len(ids), False, False)
        return ids[:count]

    def feed(self, tokens, start, stop):
        if not start:
            llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
        ids = (llama.llama_token * (stop - start))(*tokens[start:stop])
        if status := llama.llama_decode(self._context, llama.llama_batch_get_one(ids, len(ids))):
            raise SystemExit(f"llama_decode returned {status}")
        llama.llama_get_logits_ith(self._context, -1)

    def close(self):
        llama.llama_free(self._context)
        llama.llama_model_free(self._model)


def our_feed(backend, model):
    def feed(tokens, start, stop):
        step = embed(model, tokens, start, stop)
        if start:
            backend.decode(step).logits()
        else:
            backend.prefill(step)
            backend.end_prefill()

    return feed


def speeds(feed, tokens, prompt, clock):
    time.sleep(0.05)  # for the other engine's threads to stop spinning
    started = clock()
    feed(tokens, 0, prompt)
    read = clock()
    for position in range(prompt, len(tokens)):
        feed(tokens, position, position + 1)
    return prompt / (read - started), (len(tokens) - prompt) / (clock() - read)


def compare(path, options):
    total, model = options.prompt + options.generate, load(path)
    clock = time.process_time if options.cpu_time else time.perf_counter
    peer = Peer(path, options.threads, total)
    tokens = peer.tokenize((Path(__file__).parents[1] / "docs/architecture.md").read_bytes(), total)
    with opened(model, pool_workers=options.threads, max_context=total, prefill=options.prompt) as backend:
        feeds = our_feed(backend, model), peer.feed
        turns = [[speeds(feed, tokens, options.prompt, clock) for feed in feeds] for _ in range(options.turns + 1)]
    peer.close()
    for work, figures in zip(("prompt", "decode"), np.transpose(turns[1:]), strict=True):
        ours, theirs = (f"{np.median(side):.1f} ({side.min():.1f} to {side.max():.1f})" for side in figures)
        print(f"{path.name} | {work} | {ours} | {theirs} | {np.median(figures[0] / figures[1]):.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--generate", type=int, default=64)
    parser.add_argument("--turns", type=int, default=5, help="after one to warm up")
    parser.add_argument("--cpu-time", action="store_true", help="instead of the wall's: for one thread on a busy PC")
    options = parser.parse_args()
    llama.llama_log_set(QUIET, None)
    llama.llama_backend_init()
    print("file | work | Greenroom, tok/s | llama.cpp, tok/s | ratio")
    for path in options.models:
        compare(path, options)


if __name__ == "__main__":
    main()
