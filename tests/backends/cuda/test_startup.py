"""A start overlaps its parts, and can be given up in any of them."""

import gc
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from types import SimpleNamespace
from unittest.mock import Mock
from weakref import WeakValueDictionary

import numpy as np
import pytest
import torch

from greenroom.backends import open_backend
from greenroom.backends.cuda import placements
from greenroom.backends.cuda.backend import CudaBackend
from greenroom.errors import UserError
from greenroom.experts import host_loader
from greenroom.experts.host_copies import HostCopies
from greenroom.experts.layout import cache_bytes
from greenroom.native.disk import DiskReader
from greenroom.settings import Settings
from tests.support.feeding import load
from tests.support.tiny import write_tiny

PINNED = Settings(device="cuda", max_context=64, expert_cache=8, ram_mode="pinned")
STAGES = "Loading experts into RAM", "Filling the expert cache", "Loading dense weights", "Warming up"

BEFORE_TORCH = """
import sys
from greenroom.backends import open_backend
from greenroom.experts import host_loader
from greenroom.models import load_model
from greenroom.settings import Settings
from greenroom.weights.gguf import GgufFile

host_loader.paging.fresh_pages = lambda size: sys.exit(f"torch: {'torch' in sys.modules}")
open_backend(load_model(GgufFile(sys.argv[1])), Settings(device="cuda", expert_cache=8, ram_mode="pinned"))
"""


class Cancelled(Exception):
    pass


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("host-copies")]


def test_host_copies_are_begun_before_torch_is_imported(tiny_granite):
    child = subprocess.run([sys.executable, "-c", BEFORE_TORCH, tiny_granite], capture_output=True, text=True)
    assert child.stderr.strip() == "torch: False"


def test_a_gpu_that_is_not_there_is_named_and_ends_the_loading(tiny_granite):
    with pytest.raises(UserError, match=r"cannot use an NVIDIA GPU|There is no cuda:15"):
        open_backend(load(tiny_granite), Settings(device="cuda:15", expert_cache=8, ram_mode="pinned"))
    assert gc.isenabled() and not loader_threads()


@pytest.mark.parametrize("last", STAGES)
def test_a_start_can_be_given_up_at_any_stage(tiny_granite, new_gpu, last):
    seen = []

    def give_up(stage, *_):
        seen.append(stage)
        if stage == last:
            raise Cancelled

    with pytest.raises(Cancelled):
        CudaBackend(load(tiny_granite), PINNED, new_gpu(), progress=give_up)
    assert seen[-1] == last and not loader_threads()


def test_the_buffers_of_steps_are_allocated_before_pinning_takes_the_drivers_lock(tiny_qwen, new_gpu, monkeypatch):
    seen = Mock()
    seen.zeros.side_effect = torch.zeros
    monkeypatch.setattr(torch, "zeros", seen.zeros)
    monkeypatch.setattr(HostCopies, "start_pinning", seen.start_pinning)
    monkeypatch.setattr(HostCopies, "await_loading", Mock(side_effect=Cancelled))
    with pytest.raises(Cancelled):
        CudaBackend(load(tiny_qwen), PINNED, new_gpu())
    assert [name for name, _ in groupby(call[0] for call in seen.mock_calls)] == ["zeros", "start_pinning"]


def test_a_start_shows_progress_and_can_be_given_up_where_nothing_can_be_pinned(tiny_granite, new_gpu):
    gpu, shown, waited = new_gpu(), threading.Event(), []

    def refuse(store):
        waited.append(not waited or shown.wait(5))

    def give_up(*_):
        shown.set()
        raise Cancelled

    gpu.pin = refuse
    with pytest.raises(Cancelled):
        CudaBackend(load(tiny_granite), PINNED, gpu, progress=give_up)
    assert waited and all(waited)


def test_on_windows_the_host_copies_leave_the_vram_its_share_of_the_commit_limit(tiny_granite, monkeypatch):
    model, left = load(tiny_granite), {}

    def placement(part, settings, lent_bytes, later_bytes):
        left[placements.sys.platform] = later_bytes
        return SimpleNamespace(loader=ExitStack())

    monkeypatch.setattr(placements, "FirstPlacement", placement)
    for platform in "linux", "win32":
        monkeypatch.setattr(placements, "sys", SimpleNamespace(platform=platform))
        placements.first_placements(model, PINNED, ExitStack())
    weights = sum(tensor.nbytes for tensor in model.dense_tensors()) + cache_bytes(model, PINNED.expert_cache)
    assert left["win32"] - left["linux"] > weights


def test_graphs_are_captured_while_ram_is_filled_and_no_expert_is_read_early(tiny_granite, new_gpu, monkeypatch):
    gpu, captured, order = new_gpu(), threading.Event(), []
    capture, copy_pieces = gpu.capture, host_loader.copy_pieces

    def late_copy(pieces):
        order.append("copied" not in order or captured.wait(5))
        copy_pieces(pieces)
        order.append("copied")

    monkeypatch.setattr(host_loader, "_MOST_THREADS", 1)
    monkeypatch.setattr(host_loader, "copy_pieces", late_copy)
    gpu.capture = lambda launches: (captured.set(), capture(launches))[1]
    model = load(tiny_granite)
    with closing(CudaBackend(model, replace(PINNED, verify=True), gpu)) as backend:
        assert order == [True, "copied"] * len(model.layers) and len(model.layers) > 1
        assert backend.counters.verified_ok and not backend.counters.verified_bad


def test_closing_a_loader_drops_the_layers_that_it_has_not_begun(tmp_path, monkeypatch):
    model, begun, released = load(write_tiny(tmp_path / "model.gguf", "granitemoe", layers=6)), [], threading.Event()
    monkeypatch.setattr(host_loader, "_MOST_THREADS", 1)
    monkeypatch.setattr(host_loader, "copy_pieces", lambda pieces: (begun.append(pieces), released.wait(1)))
    with closing(host_loader.HostLoader(model, np.ones(model.expert_count, np.bool_), None, None, 0)) as loader:
        loader._filling[-1][-1].add_done_callback(lambda _: released.set())  # as it is cancelled
    assert len(begun) <= 1


def test_a_start_that_is_given_up_closes_the_disk_only_once_nothing_reads_it(tiny_granite, new_gpu, monkeypatch):
    gpu, readers, close = new_gpu(), [], DiskReader.close
    monkeypatch.setattr(DiskReader, "close", lambda disk: (readers.append(loader_threads()), close(disk)))

    def give_up(*_):
        raise Cancelled

    gpu.capture = give_up
    with pytest.raises(Cancelled):
        CudaBackend(load(tiny_granite), replace(PINNED, ram_mode="disk", ram_cache=0), gpu)
    assert readers == [[]]


@pytest.mark.parametrize("thirds", [2, -1, -9])
def test_host_copies_take_only_what_the_device_will_not_need(tiny_granite, monkeypatch, thirds):
    """The commit limit leaves them so many thirds of their size, and the device needs more than they do."""
    model, held, empty, fresh = load(tiny_granite), WeakValueDictionary(), np.empty, host_loader.paging.fresh_pages
    wanted = cache_bytes(model, model.expert_count)
    later_bytes, room = 3 * wanted, wanted * thirds // 3

    def commit(allocate, size, *dtype):
        if size + sum(pages.nbytes for pages in held.values()) > later_bytes + room:
            raise MemoryError
        held[object()] = pages = allocate(size, *dtype)
        return pages

    def fresh_pages(size):
        with suppress(MemoryError):
            return commit(fresh, size)

    monkeypatch.setattr(host_loader, "_HEADROOM", 0)
    monkeypatch.setattr(host_loader.paging, "fresh_pages", fresh_pages)
    monkeypatch.setattr(host_loader, "np", SimpleNamespace(**vars(np) | {"empty": partial(commit, empty)}))
    with closing(host_loader.HostLoader(model, np.ones(model.expert_count, np.bool_), None, None, later_bytes)) as own:
        taken = sum(store.rows.nbytes for store in own.stores if store.rows is not None)
    assert 0 < taken <= room if room > 0 else taken == 0
