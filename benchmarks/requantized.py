"""Accuracy on files that llama.cpp's own tools make: Granite, quantised and split, beside llama.cpp on the same files.

    python -m benchmarks.requantized GRANITE.gguf FOLDER [--types Q4_K_M Q2_K]

Needs `llama-quantize` and `llama-gguf-split` on the PATH, and llama-cpp-python. The files are kept in FOLDER. The truth
is the reference backend: float32 on the same dequantised weights. Fails if a KL is over 1.5 times llama.cpp's.
"""

import argparse
import subprocess
from pathlib import Path

import numpy as np

from greenroom.weights.gguf import GgufFile
from tests.support.exchanges import granite_conversations
from tests.support.feeding import decode_logits, load, mean_kl, opened, reference_logits


def split_file(source, folder, kind):
    """The last shard."""
    if not any(folder.glob(f"{kind}-*-of-*.gguf")):
        whole = folder / f"{kind}.gguf"
        subprocess.run(["llama-quantize", "--allow-requantize", source, whole, kind], check=True, capture_output=True)
        split = ["llama-gguf-split", "--split-max-tensors", "100", whole, folder / kind]
        subprocess.run(split, check=True, capture_output=True)
        whole.unlink()
    return max(folder.glob(f"{kind}-*-of-*.gguf"))


def compare(path):
    """Greenroom's mean KL on the CPU, and llama.cpp's."""
    from tests.weights.test_llama_cpp import llama_logits, open_llama

    model, llama = load(path), open_llama(GgufFile(path).path)
    sequences = [llama.tokenize(text.encode(), special=True) for text in granite_conversations()]
    truth = np.concatenate([reference_logits(model, tokens) for tokens in sequences])
    with opened(model, pool_workers=2) as backend:
        ours = np.concatenate([decode_logits(backend, model, tokens) for tokens in sequences])
    theirs = np.concatenate([llama_logits(llama, tokens) for tokens in sequences])
    return mean_kl(truth, ours), mean_kl(truth, theirs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("granite", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--types", nargs="+", default=["Q4_K_M", "Q2_K", "IQ3_S", "IQ4_XS", "Q5_1"])
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    ratios = []
    print("file | tensor types | Greenroom | llama.cpp | ratio")
    for kind in args.types:
        path = split_file(args.granite, args.folder, kind)
        ours, theirs = compare(path)
        ratios.append(ours / theirs)
        held = ", ".join(sorted({tensor.type.name for tensor in GgufFile(path).tensors.values()}))
        print(f"{kind} | {held} | {ours:.4f} | {theirs:.4f} | {ratios[-1]:.2f}", flush=True)
    raise SystemExit(max(ratios) > 1.5)


if __name__ == "__main__":
    main()
