"""Headers that are damaged, or made to cost the most, read by a child process under caps on memory and CPU time."""

import random
import struct
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from greenroom.errors import UserError
from greenroom.hub.mtp_files import load_with_mtp
from greenroom.weights import gguf_header
from greenroom.weights.gguf import GgufFile
from greenroom.weights.gguf_writer import TensorSource, encode_header
from greenroom.weights.types import TYPES
from tests.support.tiny import FAMILIES, MTP_FAMILIES, fuse, write_sparse, write_tiny

SIZES = {"layers": 2, "attention_interval": 2, "hidden": 64, "width": 32, "shared_width": 32, "vocab": 260}
MORE_BYTES, CPU_SECONDS = 768 << 20, 120
EDGES = 0, 1, 2, 9, 255, 2**16, 2**21, 2**24, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1
ODD_VALUES = [
    *map(np.uint64, EDGES),
    *(np.int32(-1), float("nan"), float("inf"), 1e-45, True, "", "gptoss", "qwen35moe", [], ["a", "b"]),
    *(np.zeros(0, np.int32), np.array([0, -1], np.int8), np.array([2**63] * 2, np.uint64), np.ones(3, np.float32)),
]


def with_damaged_bytes(data, rng):
    at, damaged = rng.randrange(len(data)), bytearray(data)
    match rng.randrange(4):
        case 0:
            damaged[at : at + 8] = struct.pack("<Q", rng.choice(EDGES))
        case 1:
            damaged[at] ^= 1 << rng.randrange(8)
        case 2:
            del damaged[at : at + rng.randrange(64)]
        case 3:
            damaged[at:at] = data[rng.randrange(len(data)) :][: rng.randrange(64)]
    return damaged


def with_odd_entries(keys, tensors, rng):
    keys, tensors = dict(keys), list(tensors)
    for key in rng.sample(list(keys), rng.randrange(3)):
        keys[key] = rng.choice(ODD_VALUES)
    if rng.random() < 0.3:
        old = tensors.pop(rng.randrange(len(tensors)))
        shape = rng.choice([old.shape[::-1], old.shape[:1], (1, *old.shape), (2**20, 2**15)])
        tensors.append(TensorSource(old.name, rng.choice(list(TYPES.values())), shape, []))
    return encode_header(keys, tensors)


def costly_headers(folder):
    """Each is at a limit, where all that it claims is really there."""
    path, start = folder / "costly.gguf", struct.Struct("<4sIQQ")
    with path.open("wb") as file:  # the longest strings, until the header is full
        file.write(start.pack(b"GGUF", 3, 0, gguf_header.MAX_KEYS))
        for number in range(17):
            file.write(struct.pack("<Q2sIQ", 2, b"%02d" % number, gguf_header.STRING, gguf_header.MAX_STRING_BYTES))
            file.seek(gguf_header.MAX_STRING_BYTES, 1)
        file.truncate()
    yield path
    with path.open("wb") as file:  # the most strings
        file.write(start.pack(b"GGUF", 3, 0, 1) + struct.pack("<QIIQ", 0, 9, 8, gguf_header.MAX_LISTED_STRINGS))
        file.truncate(file.tell() + 8 * gguf_header.MAX_LISTED_STRINGS)
    yield path
    model = GgufFile(write_tiny(folder / "model.gguf", "qwen4exp", **SIZES))
    tensors = [TensorSource(t.name, t.type, t.shape, []) for t in model.tensors.values()]
    longest = np.zeros(gguf_header.MAX_LISTED_BYTES - 2**12, np.uint8)
    yield write_sparse(path, {**model.metadata, "qwen4exp.attention.recurrent_layers": longest}, tensors)
    tensors += [
        TensorSource(f"blk.x{n}", TYPES["F32"], (8,), []) for n in range(gguf_header.MAX_TENSORS - len(tensors))
    ]
    layers = {
        "qwen4exp.block_count": gguf_header.MAX_TENSORS,
        "qwen4exp.nextn_predict_layers": gguf_header.MAX_TENSORS - 2,
    }
    yield write_sparse(path, {**model.metadata, **layers}, tensors)


def fuzzed_headers(folder, trials):
    rng, path = random.Random(0), folder / "fuzzed.gguf"
    for family in FAMILIES:
        source = write_tiny(folder / "model.gguf", family, mtp=family in MTP_FAMILIES, **SIZES)
        for model in map(GgufFile, (source, fuse(source, folder / "fused.gguf"))):
            tensors = [TensorSource(t.name, t.type, t.shape, []) for t in model.tensors.values()]
            sound = encode_header(model.metadata, tensors)
            for trial in range(trials):
                data = with_odd_entries(model.metadata, tensors, rng) if trial % 2 else with_damaged_bytes(sound, rng)
                with path.open("wb") as file:
                    file.write(data)
                    file.truncate(model.path.stat().st_size + 4096)
                yield path


def read_all(folder, trials):
    import resource

    import psutil

    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MORE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS,) * 2)
    loaded = Counter()
    for headers in costly_headers(folder), fuzzed_headers(folder, trials):
        for path in headers:
            try:
                loaded[bool(load_with_mtp(GgufFile(path)))] += 1
            except UserError:
                loaded[False] += 1
    print(loaded[True], loaded[False])


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_no_header_crashes_or_stalls_the_reader(tmp_path):
    command = [sys.executable, "-m", "tests.weights.test_fuzzed_headers", tmp_path, "100"]
    child = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    loaded, refused = map(int, child.stdout.split())
    assert loaded + refused == 1004 and min(loaded, refused) > 100


if __name__ == "__main__":
    read_all(Path(sys.argv[1]), int(sys.argv[2]))
