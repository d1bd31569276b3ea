"""`--ram-mode disk` on the CPU: the same logits from any RAM budget, and a file's name when the disk fails."""

import gc
import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

from greenroom.errors import LastingFault
from greenroom.experts.layout import cache_bytes, read_buffer_bytes
from greenroom.generation.engine import Engine
from greenroom.generation.inputs import embed
from greenroom.generation.sampling import GREEDY
from greenroom.settings import Settings
from greenroom.weights import paging
from greenroom.weights.gguf import GgufFile
from tests.support.feeding import decode_logits, load, opened
from tests.support.tiers import Cancelled
from tests.support.tiny import fuse, with_scales, write_tiny, write_tiny_mtp

PROMPT = np.random.default_rng(0).integers(4, 90, 70).tolist()
COMMON = Settings(max_context=160, prefill=32, short_read=4, pool_workers=2, spec=4)


def room_for(model, experts):
    return (cache_bytes(model, experts) + read_buffer_bytes(model)) / 2**30


def reply(path, settings, tokens=24):
    with Engine(GgufFile(path), settings) as engine:
        logits = [token.logits.tobytes() for token in engine.generate(PROMPT, tokens, GREEDY)]
        return logits, engine.counters, engine._backend.describe()["tier"]


@pytest.fixture(scope="module")
def flash(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disk")
    path = write_tiny(folder / "flash.gguf", "qwen4exp", {"blk.1.ffn_up_exps": "Q4_0"}, experts=24)
    settings = replace(COMMON, draft=str(write_tiny_mtp(folder / "mtp.gguf", experts=24)))
    return path, settings, reply(path, settings)[0]


@pytest.mark.parametrize("held", [0, 20, 50, 1000])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"foresight_ahead": "off", "pool_workers": 1},
        {"expert_cache": 24, "adapt_lag": "nowait", "foresight_slots": 2, "pcie_frac": 0.5},
        {"expert_cache": 16, "adapt_swaps": 0},
    ],
)
def test_every_ram_budget_gives_the_logits_of_the_mapped_file(flash, held, changes):
    path, settings, truth = flash
    settings = replace(settings, ram_mode="disk", ram_cache=room_for(load(path), held), verify=True, **changes)
    logits, counters, _ = reply(path, settings)
    assert logits == truth
    assert (counters.disk_reads > 0) == (held < 1000) == (counters.disk_bytes > 0)
    assert counters.verified_ok >= (held < 1000) and not counters.verified_bad


@pytest.mark.parametrize("family", ["gpt-oss", "granitemoe", "gemma4", "inkling2_loop", "llama", "fused"])
def test_other_families_and_layouts(tmp_path, family):
    path = write_tiny(tmp_path / "model.gguf", "qwen35moe" if family == "fused" else family)
    path = fuse(path, tmp_path / "fused.gguf") if family == "fused" else path
    logits, counters, _ = reply(path, replace(COMMON, ram_mode="disk", ram_cache=0), 6)
    assert logits == reply(path, COMMON, 6)[0]
    assert counters.disk_reads or load(path).is_dense


def test_ram_keeps_what_is_asked_for_again(flash):
    model = load(flash[0])

    def reads_after_each_pass(ahead):
        with opened(model, ram_mode="disk", ram_cache=room_for(model, 50), foresight_ahead=ahead) as backend:
            for _ in range(45):
                decode_logits(backend, model, [7, 8], 1)
                yield backend.counters.disk_reads

    first, *later = reads_after_each_pass("off")
    assert first > 0 and later == [first] * 44
    first, *later = list(reads_after_each_pass("on"))[-6:]  # on a busy machine its guesses take many passes to be read
    assert 0 < first <= 50 and later == [first] * 5


def test_the_look_ahead_starts_reads_that_are_then_used(flash):
    path, settings, _ = flash
    settings = replace(settings, ram_mode="disk", ram_cache=room_for(load(path), 40), spec=1)
    with_it, without = (reply(path, replace(settings, foresight_ahead=word))[2]["ram_cache"] for word in ("on", "off"))
    assert with_it["read_ahead_used"] > 0 == without["read_ahead"]


def test_ram_and_the_cache_hold_different_experts(flash):
    path, settings, _ = flash
    model = load(path)
    settings = replace(settings, ram_mode="disk", ram_cache=room_for(model, 32), expert_cache=32, adapt_decay=0.8)
    _, counters, tier = reply(path, settings, 60)
    assert counters.swaps > 20 and tier["ram_cache"]["in_ram_and_vram"] <= 8
    assert tier["ram_cache"]["on_disk"] <= model.expert_count - 52


def resident_kib(file):
    lines = Path("/proc/self/smaps").read_text().splitlines()
    at = next(number for number, line in enumerate(lines) if line.startswith(f"{file.start:x}-"))
    return next(int(line.split()[1]) for line in lines[at:] if line.startswith("Rss:"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("ram_mode", "is_touched"), [("disk", False), ("mmap", True)])
def test_a_loaded_engine_never_touches_the_mapped_file(flash, ram_mode, is_touched):
    path, settings, truth = flash
    with Engine(GgufFile(path), replace(settings, ram_mode=ram_mode, ram_cache=0)) as engine:
        for file in (files := engine._files):
            paging._drop(file.start, len(file))
        assert [token.logits.tobytes() for token in engine.generate(PROMPT, 24, GREEDY)] == truth
        engine.report()
    assert [resident_kib(file) > 0 for file in files] == [is_touched] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_nor_for_the_scales_of_its_matrices(tmp_path):
    path = with_scales(write_tiny(tmp_path / "model.gguf", "qwen3moe"), tmp_path / "scaled.gguf")
    with Engine(file := GgufFile(path), replace(COMMON, ram_mode="disk", ram_cache=0)) as engine:
        paging._drop((mapping := file.mappings[0]).start, len(mapping))
        list(engine.generate(PROMPT, 2, GREEDY))
    assert resident_kib(mapping) == 0


def test_a_load_that_is_given_up_leaves_no_threads_and_no_open_file(tmp_path):
    def give_up(stage, *_):
        if stage == "Filling the expert cache":
            raise Cancelled

    path, process = write_tiny(tmp_path / "model.gguf", "granitemoe"), psutil.Process()
    threads = process.num_threads()
    with pytest.raises(Cancelled):
        Engine(GgufFile(path), replace(COMMON, ram_mode="disk", ram_cache=0, expert_cache=8), give_up)
    gc.collect()
    assert process.num_threads() < threads + 32 and str(path) not in [each.path for each in process.open_files()]


@pytest.mark.parametrize("is_decoding", [False, True])
def test_a_file_that_is_cut_short_ends_the_reply_with_its_name(tmp_path, is_decoding):
    path = write_tiny(tmp_path / "model.gguf", "granitemoe")
    model = load(path)
    with opened(model, ram_mode="disk", ram_cache=0) as backend:
        inputs = embed(model, PROMPT, 0, 8)
        os.truncate(path, 4096)
        with pytest.raises(LastingFault, match=r"model\.gguf could not be read: it has been cut short"):
            (backend.decode if is_decoding else backend.prefill)(inputs)
