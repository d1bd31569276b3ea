#!/usr/bin/env python3
"""Record a model's routing on the CPU, over its replies to varied prompts, as a trace for replay.py.

Each token is decoded together with a wrong draft of the next: the likeliest token but the one that was sampled.

granite-routing.npz comes from Granite's Q4_K_M with `--every 3`. standin-routing.npz comes from a stand-in of 4 layers,
with `--prompts 1 --tokens 1200`.
"""

import argparse
from contextlib import closing, contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np

from greenroom.backends import open_backend
from greenroom.backends.base import StepInput, finished
from greenroom.backends.cpu.ops import CpuOps
from greenroom.generation.inputs import embed
from greenroom.generation.loading import open_model
from greenroom.generation.sampling import Sampler, Sampling
from greenroom.progress import silent
from greenroom.settings import Settings

PROMPTS = (
    "Write a Python class for a bank account with deposits, withdrawals and interest, and unit tests for it.",
    "Why did the Western Roman Empire fall? Give a detailed answer.",
    "Schreibe eine Geschichte über einen Fuchs, der in die Stadt zieht.",
    "A train covers 210 km in 2.5 hours, and then 90 km at 60 km/h. Work out its mean speed step by step.",
    "Plan three days in Lisbon for a family with two children, as JSON.",
    "请详细介绍一下光合作用的过程。",
    "Write a C function that sorts a linked list by merging, and explain it.",
    "Write a long letter to a landlord about a broken heater, polite but firm.",
    "Explique en détail comment fonctionne un vaccin.",
    "Design SQL tables for a library, and write five useful queries.",
    "Prove that the square root of 2 is irrational, and that there are infinitely many primes.",
    "Tell a long story about a diver who finds a door on the sea floor.",
)
ROWS = 2


@contextmanager
def noted_routing(model):
    """Yields (2, rows, layers, used), in which a step of two rows leaves its routing and the look-ahead's guesses."""
    noted, mix_experts = np.zeros((2, ROWS, len(model.layers), model.experts_used), np.int32), CpuOps.mix_experts

    def mix_and_note(ops, block, x):
        output = mix_experts(ops, block, x)
        if len(x) == ROWS:
            ops._calls.append((np.copyto, [noted[0, :, block.layer], ops.routing[block.visit]]))
            if block.layer + 1 < len(model.layers):
                ops._calls.append((np.copyto, [noted[1, :, block.layer + 1], ops._route_next_layer(block, x)]))
        return output

    with patch.object(CpuOps, "mix_experts", mix_and_note):
        yield noted


def decode(backend, model, sequence, text, rows):
    """Of the text's last `rows` tokens, the first is accepted. Returns its logits."""
    (output,) = backend.decode([StepInput(sequence, embed(model, text, len(text) - rows, len(text)))])
    logits = output.logits()[0].copy()
    backend.commit(sequence, 1)
    return logits


def record_reply(backend, opened, prompt, seed, tokens, noted):
    """Yields each token but the last, and its step's routing. A second sequence runs ahead, to find the wrong draft."""
    model, text = opened.model, list(opened.chat.encode([{"role": "user", "content": prompt}]))
    sampler = Sampler(Sampling(temperature=0.7, top_p=0.9, seed=seed), text, model.logit_scale)
    with closing(backend.new_sequence()) as sequence, closing(backend.new_sequence()) as ahead:
        finished(backend.prefill(sequence, embed(model, text, 0, len(text))))
        text.append(sampler.sample(finished(backend.prefill(ahead, embed(model, text, 0, len(text))))()))
        for _ in range(tokens - 1):
            logits = decode(backend, model, ahead, text, 1)
            logits[following := sampler.sample(logits)] = -np.inf
            decode(backend, model, sequence, [*text, int(logits.argmax())], ROWS)
            yield text[-1], noted.astype(np.uint16)
            if following in opened.chat.stop_tokens:
                return
            text.append(following)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("trace", type=Path)
    parser.add_argument("--prompts", type=int, default=len(PROMPTS))
    parser.add_argument("--tokens", type=int, default=250, help="the most in a reply")
    parser.add_argument("--every", type=int, default=1, help="keep every nth layer")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    opened, steps = open_model(args.model, silent), []
    settings = Settings(device="cpu", max_context=args.tokens + 512, pool_workers=args.threads)
    with noted_routing(opened.model) as noted, closing(open_backend(opened.model, settings)) as backend:
        for seed, prompt in enumerate(PROMPTS[: args.prompts]):
            steps += record_reply(backend, opened, prompt, seed, args.tokens, noted)
    tokens, routing = map(np.array, zip(*steps, strict=True))
    (routed, rejected), (guessed, guessed_rejected) = np.moveaxis(routing[..., :: args.every, :], 0, 2)
    arrays = {"routed": routed, "guessed": guessed, "rejected": rejected, "guessed_rejected": guessed_rejected}
    np.savez_compressed(args.trace, tokens=tokens, **arrays)


if __name__ == "__main__":
    main()
