import numpy as np
import pytest

from greenroom import native
from greenroom.weights.dequantize import dequantize_tensor
from greenroom.weights.types import TYPES, Tensor
from tests.support.mailbox import random_tensor


@pytest.mark.parametrize("name", TYPES)
def test_rows_equal_the_numpy_decoder(name):
    tensor = random_tensor(name, (2, 5, 512), np.random.default_rng(0))
    rows = np.array([9, 0, 3, 3, 7], np.int32)
    expected = dequantize_tensor(tensor).reshape(10, 512)[rows]
    np.testing.assert_array_equal(native.dequantize_rows(tensor, rows), expected)


@pytest.mark.parametrize("name", [name for name in TYPES if name != "Q2_0"])
def test_rows_equal_ggufs(name):
    gguf = pytest.importorskip("gguf")
    tensor = random_tensor(name, (6, 1 << 16), np.random.default_rng(1))  # enough to meet every codebook entry
    expected = gguf.dequantize(tensor.data.reshape(6, -1), gguf.GGMLQuantizationType(tensor.type.id))
    np.testing.assert_array_equal(native.dequantize_rows(tensor, np.arange(6)), expected)


def test_q2_0_by_its_definition():
    block = np.frombuffer(bytes.fromhex("00B8 E41B00FF55AA9C 5555555555555555 C6"), np.uint8)
    codes = [0, 1, 2, 3, 3, 2, 1, 0, *[0] * 4, *[3] * 4, *[1] * 4, *[2] * 4, 0, 3, 1, 2, *[1] * 32, 2, 1, 0, 3]
    values = native.dequantize_rows(Tensor("t", TYPES["Q2_0"], (64,), block), [0])
    np.testing.assert_array_equal(values[0], (np.array(codes) - 1) * -0.5)


def test_every_half_in_a_row_of_odd_length():
    halves = np.arange(65536 + 3).astype(np.uint16).view(np.float16)
    values = native.dequantize_rows(Tensor("t", TYPES["F16"], halves.shape, halves.view(np.uint8)), [0])
    np.testing.assert_array_equal(values[0], halves.astype(np.float32))


@pytest.mark.parametrize("row", [-1, 4])
def test_a_row_outside_the_tensor_is_refused(row):
    with pytest.raises(IndexError, match="rows 0 to 3"):
        native.dequantize_rows(random_tensor("Q8_0", (4, 32), np.random.default_rng(0)), [0, row])


def test_threads_share_a_large_request_and_pass_on_its_errors():
    rng = np.random.default_rng(0)
    tensor, rows = random_tensor("IQ4_NL", (50, 160), rng), rng.integers(0, 50, (701, 16))
    np.testing.assert_array_equal(native.dequantize_rows(tensor, rows, 3), dequantize_tensor(tensor)[rows.ravel()])
    rows[-1, -1] = 50
    with pytest.raises(IndexError, match="rows 0 to 49"):
        native.dequantize_rows(tensor, rows, 3)
