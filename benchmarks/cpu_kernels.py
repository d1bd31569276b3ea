"""One matrix times a few rows of activations on one thread, beside llama.cpp's kernels on the same bytes.

    python -m benchmarks.cpu_kernels GGML [--isa avx2] [--types IQ3_S Q2_0] [--rows 1 4]

GGML is a folder with libggml-base.so and libggml-cpu.so, such as llama-cpp-python's `lib`, built for the same
instruction set. The matrix is an expert's gate, and stays in the CPU's caches. Both sides quantise the activations
themselves. They take turns, and each figure is the quickest turn, in microseconds.
"""

import argparse
import ctypes
import time
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

from greenroom import native
from greenroom.native.library import library
from greenroom.native.structures import Projection
from greenroom.weights.types import TYPES
from tests.support.mailbox import random_tensor

I_QUANTS = [name for name in TYPES if name.startswith("IQ")]


class Arena(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("no_data", c_bool))


class Ggml:
    def __init__(self, folder):
        ctypes.CDLL(str(folder / "libggml-base.so"))
        self._library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
        self._function("cpu_init")()

    def _function(self, name, *arguments):
        function = getattr(self._library, f"ggml_{name}")
        function.restype, function.argtypes = c_void_p, arguments
        return function

    def _call(self, name, *pointers):
        return self._function(name, *[c_void_p] * len(pointers))(*pointers)

    def _tensor(self, context, type_id, rows, columns, data):
        tensor = self._function("new_tensor_2d", c_void_p, c_int, c_int64, c_int64)(context, type_id, columns, rows)
        ctypes.memmove(self._call("get_data", tensor), data.ctypes.data, data.nbytes)
        return tensor

    def product(self, matrix, x):
        """A function that computes it, and the array that it fills."""
        context = self._function("init", Arena)(Arena(2**30, None, False))  # each run takes its work space from here
        weights = self._tensor(context, matrix.type.id, matrix.rows, matrix.columns, matrix.data)
        out = self._call("mul_mat", context, weights, self._tensor(context, TYPES["F32"].id, *x.shape, x))
        graph = self._call("new_graph", context)
        self._call("build_forward_expand", graph, out)
        compute = self._function("graph_compute_with_ctx", c_void_p, c_void_p, c_int)
        values = ctypes.cast(self._call("get_data", out), ctypes.POINTER(ctypes.c_float))
        return lambda: compute(context, graph, 1), np.ctypeslib.as_array(values, (len(x), matrix.rows))


def our_product(pool, matrix, x):
    out = np.empty((len(x), matrix.rows), np.float32)
    projection = Projection(matrix.address, out.ctypes.data, matrix.type.id, matrix.rows)
    project, arguments = library().gr_project, (pool.handle, ctypes.byref(projection), 1, x.ctypes.data, *x.shape)
    return lambda: project(*arguments), out


def least_times(functions, turns):
    """A call is shorter than a time slice, so other programs do not show in the least of many."""
    times = np.empty((turns, len(functions)))
    for turn, number in np.ndindex(times.shape):
        functions[number]()
        started = time.perf_counter()
        functions[number]()
        times[turn, number] = time.perf_counter() - started
    return times.min(0) * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ggml", type=Path)
    parser.add_argument("--isa", choices=native.supported_isas())
    parser.add_argument("--types", nargs="+", choices=TYPES, default=["Q2_0", "Q4_K", "Q8_0", *I_QUANTS])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 2, 4])
    parser.add_argument("--turns", type=int, default=30)
    options = parser.parse_args()
    ggml, rng = Ggml(options.ggml), np.random.default_rng(0)
    with native.Pool(1, options.isa) as pool:
        print(f"{pool.isa:8}" + "".join(f"{f'{rows} rows: ours':>16}  ggml ratio" for rows in options.rows))
        for name in options.types:
            matrix, line = random_tensor(name, (640, 2560), rng), f"{name:8}"
            for rows in options.rows:
                x = rng.standard_normal((rows, matrix.columns), np.float32)
                functions, outs = zip(our_product(pool, matrix, x), ggml.product(matrix, x), strict=True)
                ours, theirs = least_times(functions, options.turns)
                if np.abs(outs[0] - outs[1]).mean() > 0.05 * outs[0].std():
                    raise SystemExit(f"The two sides disagree on {name}")
                line += f"{ours:16.0f}{theirs:6.0f}{theirs / ours:6.2f}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
