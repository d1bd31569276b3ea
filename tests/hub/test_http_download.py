"""One file over several connections, from a local hub that fails in every way, and through a SOCKS proxy."""

import hashlib
import random
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import suppress

import pytest
from huggingface_hub import close_session

from greenroom.errors import UserError
from greenroom.hub import http_download
from greenroom.hub.range_requests import CONNECTIONS, Interrupted, Remote
from greenroom.progress import silent
from tests.support.hub import REPOSITORY, local_hub, use_hub

NAME, DATA, RANGE = "file.bin", random.Random(0).randbytes(400_000), 10_000
KILLED = """
import os, sys
from pathlib import Path
from greenroom.hub import http_download, range_requests
http_download.RANGE_BYTES = 10_000, 10_000
url, size, part, last = sys.argv[1:]
def report(stage, done):
    if Path(part).stat().st_size >= int(last):
        os._exit(9)
http_download.extend(range_requests.Remote(url, int(size), None), Path(part), int(size), report)
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(http_download, "RANGE_BYTES", (RANGE, RANGE))
    monkeypatch.setattr(http_download, "RETRY_SECONDS", (0,) * 20)
    with local_hub({NAME: DATA}) as server:
        server.variables = use_hub(server.socket, tmp_path, monkeypatch)
        url = f"{server.variables['HF_ENDPOINT']}/{REPOSITORY}/resolve/main/{NAME}"
        server.remote = Remote(url, len(DATA), hashlib.sha256(DATA).hexdigest())
        yield server


def fetched(hub, folder, progress=silent):
    http_download.fetch_all({folder / NAME: hub.remote}, progress)
    return (folder / NAME).read_bytes()


def test_all_connections_are_open_at_once_and_each_byte_comes_once(hub, tmp_path):
    together, steps = threading.Barrier(CONNECTIONS, timeout=60), []
    hub.faults[NAME] = [(None, None)] + [("call", lambda _: together.wait())] * CONNECTIONS
    assert fetched(hub, tmp_path, lambda stage, done, total: stage == "Downloading" and steps.append(done)) == DATA
    assert not together.broken and hub.sent[NAME] == len(DATA)
    assert steps == sorted(steps) and steps[-1] == len(DATA)


@pytest.mark.parametrize("seed", range(5))
def test_any_mix_of_faults_on_any_connection_gives_the_file(hub, tmp_path, seed):
    rng = random.Random(seed)
    faults = [(None, None)] * 3 + [("status", 429), ("status", 200), ("drop", 0), ("drop", 4321)]
    hub.faults[NAME] = rng.choices(faults + [("ignore range", None)] * (seed % 2), k=50)
    assert fetched(hub, tmp_path) == DATA


def test_links_that_serve_only_once_cost_one_refusal_a_range(hub, tmp_path):
    hub.one_connection = True
    assert fetched(hub, tmp_path) == DATA and len(hub.asked) < 3 * len(DATA) // RANGE


def test_a_hub_that_fails_in_the_last_range_is_given_up(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(http_download, "RETRY_SECONDS", (0,))
    hub.faults[NAME] = [(None, None)] + [("status", 503)] * 10
    with pytest.raises(Interrupted, match="503"):
        http_download.extend(hub.remote, tmp_path / NAME, 2 * RANGE, lambda stage, done: None)
    assert (tmp_path / NAME).read_bytes() == DATA[:RANGE]


def test_a_redirects_address_is_renewed_when_it_expires_and_never_gets_the_token(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "only-for-the-hub")
    told = []
    with local_hub({NAME: DATA}) as old, local_hub({NAME: DATA}) as new:

        def expire(_):
            old.files, hub.storage = {}, f"http://127.0.0.1:{new.server_port}"

        hub.storage = f"http://127.0.0.1:{old.server_port}"
        old.faults[NAME] = [(None, None), ("call", expire)]
        new.faults[NAME] = [("call", lambda request: told.append(request.headers["Authorization"]))] * 100
        assert fetched(hub, tmp_path) == DATA
    assert set(told) == {None} and len(hub.asked) < len(DATA) // RANGE


def test_a_kill_leaves_the_start_of_the_file_and_the_next_run_goes_on_from_it(hub, tmp_path):
    part = http_download.part_of(tmp_path / NAME)
    for last in 1, 123_456:
        command = [sys.executable, "-c", KILLED, hub.remote.url, str(len(DATA)), part, str(last)]
        assert subprocess.run(command, env=hub.variables).returncode == 9
        assert last <= len(kept := part.read_bytes()) < len(DATA) and DATA.startswith(kept)
    steps = []
    assert fetched(hub, tmp_path, lambda stage, done, total: steps.append(done)) == DATA and steps[0] == len(kept)


class _Socks5(socketserver.StreamRequestHandler):
    """It notes the port that is asked for, and always connects to the test's hub."""

    def handle(self):
        self.rfile.read(self.rfile.read(2)[1])
        self.wfile.write(b"\5\0")
        self.server.ports.add(int.from_bytes(self.rfile.read(10)[8:]))
        self.wfile.write(b"\5\0\0\1" + bytes(6))
        with socket.create_connection(self.server.hub) as hub, suppress(ConnectionError):
            while (line := self.rfile.readline()).strip():
                hub.sendall(line)
            hub.sendall(line)
            while piece := hub.recv(1 << 16):
                self.wfile.write(piece)


@pytest.fixture
def use_proxy(hub, monkeypatch):
    def use(url):
        for name in "no_proxy", "http_proxy", "https_proxy", "all_proxy":
            monkeypatch.delenv(name, raising=False)
            monkeypatch.delenv(name.upper(), raising=False)
        monkeypatch.setenv("ALL_PROXY", url)
        close_session()

    yield use
    close_session()


@pytest.mark.parametrize("scheme", ["socks5", "socks5h", "socks"])
def test_a_socks_proxy_in_the_environment_is_used(hub, tmp_path, use_proxy, scheme, monkeypatch):
    monkeypatch.setattr(http_download, "RANGE_BYTES", (100_000,) * 2)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Socks5) as proxy:
        proxy.hub, proxy.ports = hub.server_address, set()
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        use_proxy(f"{scheme}://127.0.0.1:{proxy.server_address[1]}/")
        try:
            assert fetched(hub, tmp_path) == DATA and proxy.ports == {hub.server_port}
        finally:
            proxy.shutdown()


def test_a_proxy_of_an_unknown_kind_is_explained_without_its_password(hub, tmp_path, use_proxy):
    use_proxy(f"socks4://me:secret@127.0.0.1:{hub.server_port}")
    with pytest.raises(UserError, match="ALL_PROXY") as refusal:
        fetched(hub, tmp_path)
    assert "secret" not in str(refusal.value)
