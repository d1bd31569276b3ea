"""The benchmarks' stand-ins, and the limits that are computed for them."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from benchmarks import limit
from benchmarks.engines import slot_count
from benchmarks.standin.__main__ import main
from benchmarks.standin.families import FAMILIES
from benchmarks.standin.packing import pack
from benchmarks.standin.walk import WALK, stretch
from benchmarks.standin.weights import tensors
from benchmarks.standin.writer import write
from greenroom.hub import catalogue
from greenroom.settings import Settings
from greenroom.weights.dequantize import dequantize
from greenroom.weights.types import TYPES
from tests.support.feeding import decode_logits, load, opened

ON_A_GPU = Settings(device="cuda", kv="f16")


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    @cache
    def model(name, *flags):
        main([str(path := tmp_path_factory.mktemp("hollow") / "model.gguf"), "--family", name, "--hollow", *flags])
        return load(path)

    return model


def file_bytes(model):
    return sum(tensor.nbytes for tensor in model.file.tensors.values())


@pytest.mark.parametrize("name", FAMILIES)
def test_a_standin_loads_and_fits_ram_twice(name, hollow):
    assert file_bytes(hollow(name)) < 45e9


@pytest.mark.parametrize("name", ["qwen3-30b", "qwen3.6-35b", "gpt-oss-20b", "gpt-oss-120b", "gemma4-26b"])
def test_a_standin_has_the_published_files_bytes(name, hollow):
    model, entry = hollow(name, *["--layers", "36"] * (name == "gpt-oss-120b")), catalogue.find(name)
    assert sum(matrix.nbytes for layer in model.layers for matrix in layer.moe.experts.matrices) == entry.expert_bytes
    assert 0 < entry.weight_bytes - file_bytes(model) < 16e6  # the tokenizer


@pytest.mark.parametrize(("name", "layers"), [("qwen3-30b", 1), ("granite", 2), ("gemma4-26b", 6)])
def test_a_standin_counts_by_a_wide_margin(name, layers, tmp_path):
    """Narrower than the real ones. The last two have a tied head and scaled embeddings."""
    sizes = replace(FAMILIES[name].sizes, hidden=768, heads=8, vocab=WALK.stop + 100, experts=8)
    family = replace(FAMILIES[name], sizes=sizes)
    keys, randoms = family.header(layers)
    model = load(write(tmp_path / "model.gguf", keys, tensors(family, keys, randoms)))
    with opened(model, device="cpu") as backend:
        logits = decode_logits(backend, model, [WALK.start - 9, WALK.stop + 5, *stretch(WALK.stop - 7, 14)])
    assert logits.argmax(1).tolist() == [WALK.stop - 8, WALK.start + 6, *stretch(WALK.stop - 6, 14)]
    assert np.diff(np.sort(logits)[:, -2:]).min() > 7


@pytest.mark.parametrize(("name", "error"), [("Q4_0", 0.13), ("Q4_K", 0.15), ("Q6_K", 0.04), ("Q8_0", 0.01)])
def test_packed_values_come_back(name, error):
    values = np.random.default_rng(0).standard_normal((4, 512), np.float32)
    values[:, ::3] = values[0] = 0
    back = dequantize(pack(values, TYPES[name]).reshape(-1), TYPES[name]).reshape(values.shape)
    assert np.std(back - values) < error
    assert not back[values == 0].any()


@pytest.mark.parametrize("flags", [["--family", "gemma4-26b", "--layers", "7"], ["--family", "flint", "--mix", "Q4_0"]])
def test_what_a_family_lacks_is_refused(flags, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main([str(tmp_path / "model.gguf"), *flags])
    assert flags[2] in capsys.readouterr().err.splitlines()[-1]


def test_slots_are_a_number_a_share_or_all(hollow):
    assert [slot_count(hollow("qwen3-30b"), slots) for slots in (100, "100", "25%", "all")] == [100, 100, 1536, 6144]


def test_the_limit_is_the_bytes_over_the_bandwidths(hollow):
    model, machine = hollow("qwen3-30b"), limit.Bandwidths(1000, 50)
    entry, embedding = catalogue.find("qwen3-30b"), 151_936 * 2048 * 144 // 256
    dense, keys, routed = (
        entry.weight_bytes - entry.expert_bytes - embedding,
        48 * 2048 * 10_000,
        entry.expert_bytes / 16,
    )
    for hits, experts_s in (1, routed / 1000e9), (0.8, 0.2 * routed / 50e9):
        by_hand = 1 / ((dense + keys) / 1000e9 + experts_s)
        assert limit.limit_tok_s(model, ON_A_GPU, machine, hits, 10_000) == pytest.approx(by_hand, 0.005)


def test_a_dense_models_sides_take_turns(hollow):
    model = hollow("qwen3-8b")
    blocks = sum(matrix.nbytes for layer in model.layers for matrix in layer.moe.experts.matrices)
    parts = limit.step_ms(model, ON_A_GPU, limit.Bandwidths(100, 100), 0.5, 1)
    assert parts["experts"] == pytest.approx(blocks / 100e6)
