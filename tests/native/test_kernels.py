import ctypes
import mmap
import sys
from dataclasses import replace

import numpy as np
import pytest

from greenroom import native
from greenroom.native.library import library
from greenroom.native.structures import Projection
from greenroom.weights.dequantize import dequantize_tensor
from greenroom.weights.types import TYPES
from tests.support.blocks import MINIMUMS, with_scales
from tests.support.mailbox import compute_expert, quantized, random_experts, random_tensor

MIXES = [(name,) * 3 for name in TYPES] + [
    ("Q2_0", "Q4_K", "F16"),
    ("BF16", "Q6_K", "Q2_0"),
    ("IQ3_S", "Q2_0", "IQ4_NL"),
]


@pytest.fixture(scope="module")
def pools():
    """The first is the scalar code on one thread."""
    opened = [native.Pool(workers, isa) for isa in native.supported_isas() for workers in (1, 3)]
    yield opened
    for pool in opened:
        pool.close()


def project(pool, matrix, x):
    out = np.full((len(x), matrix.rows), 7, np.float32)
    projection = Projection(matrix.address, out.ctypes.data, matrix.type.id, matrix.rows)
    pool.check(library().gr_project(pool.handle, ctypes.byref(projection), 1, x.ctypes.data, *x.shape))
    return out


def as_seen_by(matrix, x):
    if matrix.type.is_float:
        return x.astype(np.float64)
    codes, scales = quantized(x.astype(np.float32))
    return (codes * scales[..., None].astype(np.float64)).reshape(x.shape)


def widths(name):
    return [width for width in (32, 64, 96, 160, 256, 320, 640, 768, 2560) if width % TYPES[name].block_values == 0]


def activations(rows, columns, rng):
    return rng.standard_normal((rows, columns), np.float32) * rng.lognormal(0, 1, columns).astype(np.float32)


@pytest.mark.parametrize("name", TYPES)
def test_products_match_float64_and_have_the_same_bits_everywhere(pools, name):
    rng = np.random.default_rng(0)
    for columns in widths(name):
        matrix, x = random_tensor(name, (75, columns), rng), activations(19, columns, rng)
        weights, seen = dequantize_tensor(matrix).astype(np.float64), as_seen_by(matrix, x)
        scalar = project(pools[0], matrix, x)
        assert (np.abs(scalar - seen @ weights.T) <= 2e-6 * (np.abs(seen) @ np.abs(weights).T)).all()
        for pool in pools:
            for rows in (*range(1, 9), 19):
                assert project(pool, matrix, x[-rows:]).tobytes() == scalar[-rows:].tobytes(), (pool.isa, columns, rows)


@pytest.mark.parametrize("name", [name for name, kind in TYPES.items() if not kind.is_float])
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_the_largest_codes_overflow_nothing(pools, name, byte):
    matrix = random_tensor(name, (4, 512), np.random.default_rng(0))
    blocks = matrix.data.reshape(-1, matrix.type.block_bytes)
    blocks[:] = byte
    with_scales(blocks, matrix.type, np.full((len(blocks), 1 + (name in MINIMUMS)), 0.25))
    x = np.float32([[1], [-1]]).repeat(512, 1)
    weights = dequantize_tensor(matrix).astype(np.float64)
    for pool in pools:
        assert (np.abs(project(pool, matrix, x) - x @ weights.T) <= 1e-5 * np.abs(weights).sum(1)).all(), pool.isa


@pytest.mark.skipif(sys.platform == "win32", reason="protects a page with mprotect")
@pytest.mark.parametrize("name", TYPES)
def test_nothing_is_read_past_the_end_of_a_matrix(pools, name):
    size, rng = 1 << 17, np.random.default_rng(0)
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    for columns in widths(name):
        for rows in (1, 6, 8):
            matrix, x = random_tensor(name, (rows, columns), rng), activations(2, columns, rng)
            at_the_edge = replace(matrix, data=pages[size - matrix.nbytes : size])
            at_the_edge.data[:] = matrix.data
            for pool in pools:
                assert project(pool, at_the_edge, x).tobytes() == project(pool, matrix, x).tobytes()


@pytest.mark.parametrize("name", [name for name in TYPES if name != "NVFP4"])  # every byte of it stands for a number
def test_a_nan_weight_spoils_its_own_row_only(pools, name):
    matrix = random_tensor(name, (8, widths(name)[0]), np.random.default_rng(0))
    matrix.data.reshape(8, -1)[5] = 0xFF
    for pool in pools:
        out = project(pool, matrix, np.ones((1, matrix.columns), np.float32))
        spoilt = np.isinf(out) if name == "MXFP4" else np.isnan(out)  # as in ggml, its largest scale is 2^127
        assert np.flatnonzero(spoilt).tolist() == [5] and np.isfinite(out[~spoilt]).all()


@pytest.mark.parametrize("types", MIXES, ids="-".join)
def test_experts_match_float64_and_have_the_same_bits_everywhere(pools, types):
    rng = np.random.default_rng(2)
    experts, x = random_experts(types, 3, 512, 256, rng), activations(18, 512, rng)

    def linear(matrix, values):
        return as_seen_by(matrix, values) @ dequantize_tensor(matrix, 2).T

    gate = linear(experts.gate, x)
    expected = linear(experts.down, gate / (1 + np.exp(-gate)) * linear(experts.up, x))
    scalar = compute_expert(pools[0], experts, 2, x)
    # Now and then an inner activation rounds to the other code, so only most rows agree closely.
    errors = np.abs(scalar - expected).max(1) / expected.std(1)
    assert np.median(errors) < 1e-5 and errors.max() < 2e-2
    for pool in pools:
        assert compute_expert(pool, experts, 2, x).tobytes() == scalar.tobytes()
        assert compute_expert(pool, experts, 2, x[4:5]).tobytes() == scalar[4].tobytes()


@pytest.mark.parametrize("types", MIXES, ids="-".join)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_an_activation_that_is_not_finite_reaches_every_output_of_its_row(pools, types, poison):
    rng = np.random.default_rng(3)
    experts, x = random_experts(types, 1, 256, 256, rng), activations(3, 256, rng)
    x[1, 100], x[2] = poison, 0
    for pool in pools:
        out = compute_expert(pool, experts, 0, x)
        assert np.isfinite(out[0]).all() and not np.isfinite(out[1]).any() and not out[2].any()


def test_nvfp4_scales_of_any_size_may_stand_side_by_side(pools):
    rng = np.random.default_rng(0)
    matrix, x = random_tensor("NVFP4", (24, 704), rng), rng.standard_normal((3, 704), np.float32)
    matrix.data.reshape(-1, 36)[:, :4] = rng.permutation(np.arange(24 * 44) % 256).reshape(-1, 4)
    weights, seen = dequantize_tensor(matrix).astype(np.float64), as_seen_by(matrix, x)
    first, *others = (project(pool, matrix, x) for pool in pools)
    assert (np.abs(first - seen @ weights.T) <= 2e-6 * (np.abs(seen) @ np.abs(weights).T)).all()
    assert all(other.tobytes() == first.tobytes() for other in others)


def test_activations_of_any_size_are_quantised_alike_everywhere(pools):
    """From zero and subnormals, past the size below which all codes are zero, to the largest floats."""
    rng = np.random.default_rng(0)
    sizes = np.float32([0, 1e-44, 1e-38, 9e-31, 1e-30, 1.1e-30, 1, 1e30])
    matrix, x = random_tensor("Q8_0", (8, 672), rng), rng.uniform(-1, 1, (len(sizes), 672)).astype(np.float32)
    x[:, ::32] = 1
    x *= sizes[:, None]
    scalar = project(pools[0], matrix, x)
    assert scalar.any(1).tolist() == (sizes > np.float32(1e-30)).tolist()
    for pool in pools:
        assert project(pool, matrix, x).tobytes() == scalar.tobytes(), pool.isa


def test_every_mxfp4_exponent_gives_its_scale(pools):
    matrix = random_tensor("MXFP4", (256, 128), np.random.default_rng(0))
    blocks = matrix.data.reshape(256, 4, 17)
    blocks[:] = 0
    blocks[:, :, 0], blocks[:, :, 1] = (np.arange(256)[:, None] + 64 * np.arange(4)) % 256, 1
    x = np.eye(128, dtype=np.float32)[::32] * 127
    for pool in pools:
        with np.errstate(over="ignore"):
            assert np.array_equal(project(pool, matrix, x), dequantize_tensor(matrix)[:, ::32].T * 127), pool.isa
