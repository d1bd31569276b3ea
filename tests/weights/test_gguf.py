"""The reader and the writer, each against the `gguf` package, and the reader against bad files."""

import contextlib
import struct

import numpy as np
import pytest

from greenroom.errors import UserError
from greenroom.weights.dequantize import dequantize_tensor
from greenroom.weights.gguf import GgufFile
from greenroom.weights.gguf_writer import TensorSource, encode_header, write_gguf
from greenroom.weights.types import TYPES, QuantType
from tests.support.tiny import float_tensor

VALUES = np.arange(3 * 5 * 32, dtype=np.float32).reshape(3, 5, 32)
WORDS = ["a", "", "Ġé", "日本"]
KEYS = {"text": "é", "count": 7, "ratio": 0.5, "flag": True, "words": WORDS, "big": np.array([2**63, 1], np.uint64)}


@pytest.fixture
def small(tmp_path):
    return write_gguf(
        tmp_path / "mon modèle.gguf", KEYS, [float_tensor("odd", VALUES[0, 0, :3]), float_tensor("x", VALUES)]
    )


def write_with_gguf(path, **splitting):
    writer = pytest.importorskip("gguf").GGUFWriter(path, "test", **splitting)
    if not splitting:
        writer.add_custom_alignment(64)
    writer.add_array("words", WORDS)
    writer.add_array("numbers", [3, -4])
    writer.add_uint64("big", 2**63)
    writer.add_int8("small", -5)
    writer.add_float64("ratio", 0.1)
    for number in range(3):
        writer.add_tensor(f"t{number}", (VALUES + number).astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(path.parent.glob("*.gguf"))


@pytest.fixture
def shards(tmp_path):
    """The first holds no tensors and ends without padding, as published ones do."""
    paths = write_with_gguf(tmp_path / "m.gguf", split_max_tensors=2, small_first_shard=True)
    data = paths[0].read_bytes()
    paths[0].write_bytes(data[: data.index(b"split.tensors.count") + len("split.tensors.count") + 8])
    return paths


def assert_holds_the_tensors(file):
    assert list(file.tensors) == ["t0", "t1", "t2"]
    for number, tensor in enumerate(file.tensors.values()):
        np.testing.assert_array_equal(dequantize_tensor(tensor), VALUES + number)
        assert not tensor.data.flags.writeable


def test_reads_what_gguf_writes(tmp_path):
    file = GgufFile(*write_with_gguf(tmp_path / "m.gguf"))
    assert_holds_the_tensors(file)
    assert [file.metadata[key] for key in ("big", "small", "ratio")] == [2**63, -5, 0.1]
    assert file.metadata["numbers"].tolist() == [3, -4]
    words = file.metadata["words"]
    assert (list(words), words[-1], words[1:3], len(words)) == (WORDS, WORDS[-1], WORDS[1:3], 4)
    with pytest.raises(IndexError):
        words[4]


def test_gguf_reads_what_is_written(small):
    reader = pytest.importorskip("gguf").GGUFReader(small)
    assert {key: reader.fields[key].contents() for key in KEYS} == KEYS | {"big": [2**63, 1]}
    assert [reader.fields[key].types[0].name for key in ("count", "ratio", "flag")] == ["UINT32", "FLOAT32", "BOOL"]
    np.testing.assert_array_equal(reader.tensors[1].data, VALUES)


def test_a_split_model_opens_from_any_shard(shards):
    assert len(shards) == 3
    for shard in shards:
        file = GgufFile(shard)
        assert (file.path, list(file.metadata["words"])) == (shards[0], WORDS)
        assert_holds_the_tensors(file)


def test_a_missing_shard_is_named(shards):
    shards[1].unlink()
    with pytest.raises(UserError, match=r"m-00002-of-00003\.gguf is missing"):
        GgufFile(shards[2])


def test_a_shard_under_another_shards_name_is_refused(shards):
    shards[2].write_bytes(shards[1].read_bytes())
    with pytest.raises(UserError, match="is not shard 3 of 3"):
        GgufFile(shards[0])


def test_a_renamed_shard_is_explained(shards):
    with pytest.raises(UserError, match="NAME-00001-of-00003"):
        GgufFile(shards[0].rename(shards[0].with_name("model.gguf")))


def start(tensors, keys):
    return struct.pack("<4sIQQ", b"GGUF", 3, tensors, keys)


KEY = struct.pack("<Q", 1) + b"k"


def with_tensors(*tensors, keys=None):
    return encode_header(keys or {}, [TensorSource(*tensor, []) for tensor in tensors]) + bytes(1024)


BAD_FILES = {
    "is empty": b"",
    "is not a GGUF file": b"PK\3\4",
    "but a web page": b"\xef\xbb\xbf\r\n<!DOCTYPE html>",
    "but a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "but a safetensors file": struct.pack("<Q", 2) + b'{"a"',
    "starts with zeros": bytes(4096),
    "has GGUF version 50331648": b"GGUF\0\0\0\3" + bytes(16),
    "tensors, and the limit is 16,384": start(2**60, 0),
    "metadata keys, and the limit is 4,096": start(0, 4097),
    "bytes in one string, and the limit": start(0, 1) + struct.pack("<Q", 2**40),
    "strings in arrays, and the limit": start(0, 1) + KEY + struct.pack("<IIQ", 9, 8, 2**40),
    "numbers in arrays, and the limit": start(0, 1) + KEY + struct.pack("<IIQ", 9, 4, 2**23 + 1),
    "ends inside its header": start(0, 1) + KEY + struct.pack("<IIQQ", 9, 8, 2, 2**64 - 1),
    "value type 9": start(0, 1) + KEY + struct.pack("<IIQ", 9, 9, 1),
    "the key 'k' twice": start(0, 2) + 2 * (KEY + struct.pack("<II", 4, 0)),
    "general.alignment": with_tensors(keys={"general.alignment": 0}),
    "has 5 axes": with_tensors(("x", TYPES["F32"], (1,) * 5)),
    "cannot have the shape": with_tensors(("x", TYPES["Q4_K"], (8, 32))),
    "two tensors have one name": with_tensors(*[("x", TYPES["F32"], (8,))] * 2),
    "overlap": with_tensors(("x", QuantType("F32", 0, 1, 1), (32,)), ("y", TYPES["F32"], (8,))),
    "type TQ2_0, which is not supported": with_tensors(("x", QuantType("TQ2_0", 35, 32, 24), (32,))),
    "type number 137, which is not supported": with_tensors(("x", QuantType("?", 137, 1, 1), (32,))),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_explained(tmp_path, message):
    (path := tmp_path / "bad.gguf").write_bytes(BAD_FILES[message])
    with pytest.raises(UserError, match=message) as refusal:
        GgufFile(path)
    assert str(path) in str(refusal.value)


def test_a_missing_file_and_a_folder_are_explained(tmp_path):
    with pytest.raises(UserError, match="no model file"):
        GgufFile(tmp_path / "absent.gguf")
    with pytest.raises(UserError, match="is not a file"):
        GgufFile(tmp_path)


def test_a_file_cut_anywhere_is_refused(small):
    data = small.read_bytes()
    for size in [*range(4, 400), len(data) - 1]:
        (cut := small.with_name(f"{size}.gguf")).write_bytes(data[:size])
        with pytest.raises(UserError, match="cut short"):
            GgufFile(cut)


def test_a_damaged_header_raises_nothing_but_user_errors(small):
    data, rng, opened = np.fromfile(small, np.uint8), np.random.default_rng(0), 0
    for trial in range(500):
        damaged = data.copy()
        damaged[rng.integers(0, len(data) - VALUES.nbytes, 2)] = rng.choice([0, 1, 8, 9, 127, 255], 2)
        damaged.tofile(path := small.with_name(f"{trial}.gguf"))
        with contextlib.suppress(UserError):
            assert all(tensor.data.size == tensor.nbytes for tensor in GgufFile(path).tensors.values())
            opened += 1
    assert 0 < opened < 250


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(small):
    def interrupt(stage, done, total):
        raise KeyboardInterrupt

    before = small.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        write_gguf(small, {}, [float_tensor("x", VALUES)], interrupt)
    assert (list(small.parent.iterdir()), small.read_bytes()) == ([small], before)


def test_a_target_that_cannot_be_written_is_explained(small):
    with pytest.raises(UserError, match="cannot be written"):
        write_gguf(small / "inside.gguf", {}, [])
