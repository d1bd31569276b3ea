"""The model behind `greenroom demo`: a real qwen4exp network whose random weights are nudged to recite one text."""

import re
from pathlib import Path

import numpy as np

from greenroom.hub import synthetic
from greenroom.progress import Progress, silent
from greenroom.weights.gguf_writer import TensorSource, write_gguf
from greenroom.weights.quantize import quantize
from greenroom.weights.types import TYPES

FORMAT_VERSION = 1

REPLY = (
    "I am Greenroom's demo model, and I am synthetic: my weights are random numbers, made on this computer and "
    "arranged so that I recite this text whatever you ask. The engine's work is real all the same. Each of my words "
    "passes through eight layers, and every layer picks four of its 32 experts, so with a small expert cache you can "
    "watch the hit rate and the swaps move. My speed says nothing about a full-sized model. For real answers, run "
    "Greenroom with the starter model or with a GGUF file of your own."
)


def write_demo(path: Path, progress: Progress = silent) -> Path:
    words = _distinct_pieces(REPLY)
    vocab = synthetic.FIRST_WORD + len(words)
    sizes = synthetic.Sizes(vocab=vocab, context=32_768, layers=8, experts=32, width=128, shared_width=128)
    random_tensors = synthetic.qwen4exp_tensors(sizes, output_gain=0.1)
    rng = np.random.default_rng(0)
    values = {name: tensor.values(rng) for name, tensor in random_tensors.items()}

    # A token's embedding is its successor's row of the head. The blocks add too little to drown that.
    successor = np.full(vocab, synthetic.FIRST_WORD)
    successor[synthetic.FIRST_WORD :] = [*range(synthetic.FIRST_WORD + 1, vocab), synthetic.TURN_END]
    directions = values["token_embd.weight"]
    values["token_embd.weight"], values["output.weight"] = directions[successor], directions * np.float32(0.5)

    tensors = []
    for name, tensor in random_tensors.items():
        kind = TYPES["Q8_0" if tensor.is_matrix and "ffn_gate_inp" not in name else "F32"]
        tensors.append(TensorSource(name, kind, tensor.shape, [quantize(values[name], kind)]))
    labels = {
        "general.name": "Synthetic demo model",
        "greenroom.synthetic": True,
        "greenroom.format_version": FORMAT_VERSION,
    }
    metadata = synthetic.qwen4exp_keys(sizes) | labels | synthetic.byte_tokenizer(vocab, words)
    return write_gguf(path, metadata, tensors, progress, "Making the demo model")


def _distinct_pieces(text: str) -> list[str]:
    """A token has one successor, so a word that has been used is joined to the next."""
    pieces, pending = [], ""
    for word in re.findall(r" ?\S+", text):
        pending += word
        if pending not in pieces and len(pending) > 1:
            pieces.append(pending)
            pending = ""
    return pieces
