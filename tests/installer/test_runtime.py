"""The download of torch: whatever goes wrong, its folder holds what it held, or a torch that has passed its trial."""

import json
import re
import subprocess
from contextlib import contextmanager
from hashlib import md5
from pathlib import Path

import pytest

import torch_build
from greenroom import installation
from greenroom.errors import UserError
from greenroom.hub import http_download
from greenroom.runtime import fetch
from greenroom.runtime.index import _is_secure, wheel_name
from tests.support.commands import greenroom, wait_until
from tests.support.runtimes import BALLAST, SYMLINKS, Installation, local_index, torch_wheel

WHEEL = torch_wheel()
VERSION = f"{installation.TORCH_VERSION}+cu130"
needs_symlinks = pytest.mark.skipif(not SYMLINKS, reason="tests/installer/wine_run.py has the real installation")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "mon dossier é" / "runtime" / "torch"


@pytest.fixture
def serving(monkeypatch):
    monkeypatch.setattr(http_download, "RETRY_SECONDS", (0,))
    monkeypatch.setenv("no_proxy", "*")

    @contextmanager
    def serve(wheel=WHEEL, build="cu130"):
        with local_index(wheel_name(build), wheel) as index:
            monkeypatch.setenv("GREENROOM_TORCH_INDEX", index.url + "/")
            yield index

    return serve


def install(folder, build="cu130", progress=lambda *_: None):
    return fetch.fetch_runtime(folder, build, progress)


def beside(folder):
    return {path.suffix or path.name for path in folder.parent.iterdir()} - {"lock"}


def test_the_pin_is_the_locks_and_the_set_ups():
    lock = (Path(__file__).parents[2] / "installer" / "requirements.lock").read_text()
    assert re.findall(r"^torch==(\S+)", lock, re.MULTILINE) == [installation.TORCH_VERSION]
    assert f"{installation.INDEX}/{installation.CUDA_BUILD}" == torch_build.PYTORCH_INDEX + torch_build.CUDA


def test_it_appears_only_after_its_trial_and_replaces_older_releases(serving, folder):
    (folder.with_name("torch-2.11.0") / "torch").mkdir(parents=True)
    stages = {}
    with serving() as index:
        assert install(folder, progress=lambda stage, *_: stages.update({stage: folder.exists()})) == VERSION
        index.asked.clear()
        assert (install(folder), index.asked) == (VERSION, [])
    assert list(stages) == ["Contacting PyTorch's index", "Downloading", "Checking", "Unpacking", "Trying it"]
    assert not any(stages.values())
    assert beside(folder) == {"torch"}
    assert {path.name: path.read_bytes() for path in folder.rglob("ballast.*")} == {"ballast.dll": BALLAST}


def test_a_lost_connection_is_resumed_by_the_next_run(serving, folder):
    with serving() as index:
        index.faults[index.file] = [(None, None), ("drop", 100_000), ("status", 503)]
        with pytest.raises(UserError, match=r"cannot be reached \(HTTP 503\).*is kept"):
            install(folder)
        assert beside(folder) == {".part"}
        index.sent.clear()
        assert install(folder) == VERSION
        assert index.sent[index.file] == len(WHEEL) + len(WHEEL) - 100_000  # the size, then the rest


def test_a_corrupt_download_is_deleted_and_the_torch_in_place_stays(serving, folder):
    with serving(torch_wheel("cpu"), "cpu"):
        install(folder, "cpu")
    with serving() as index:
        index.faults[index.file] = [(None, None), ("flip", 200_000)]
        with pytest.raises(UserError, match="did not arrive intact"):
            install(folder)
        assert (beside(folder), install(folder, "cpu")) == ({"torch"}, f"{installation.TORCH_VERSION}+cpu")
        assert (install(folder), beside(folder)) == (VERSION, {"torch"})


@pytest.mark.parametrize(
    ("wheel", "message", "left"),
    [
        (torch_wheel(has_gpu=False), r"CUDA did not start \(Found no NVIDIA driver.*Update", {".part"}),
        (torch_wheel(more={"torch/__init__.py": "import os; os._exit(9)"}), "did not load.*status 9", {".part"}),
        (torch_wheel(more={"../outside.py": ""}), "not a wheel.*outside.py", set()),
        (BALLAST, "not a wheel", set()),
    ],
    ids=["no CUDA", "crash", "path outside", "no archive"],
)
def test_a_wheel_that_does_not_work_is_not_put_in_place(serving, folder, wheel, message, left):
    with serving(wheel), pytest.raises(UserError, match=message):
        install(folder)
    assert beside(folder) == left


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda page: b"<html>Sign in</html>", "does not list torch-"),
        (lambda page: page.replace(b"/storage/", b"/moved/"), "HTTP 404"),
    ],
    ids=["sign-in page", "dead link"],
)
def test_nothing_is_fetched_from_an_index_that_cannot_vouch_for_it(serving, folder, change, message):
    with serving() as index:
        index.files[""] = change(index.files[""])
        with pytest.raises(UserError, match=message):
            install(folder)
        assert not index.sent[index.file]


@pytest.mark.parametrize(
    ("fragment", "message"),
    [("", "not a wheel.*CRC"), (f"#md5={md5(WHEEL).hexdigest()}", "did not arrive intact")],
    ids=["none", "md5"],
)
def test_a_link_may_have_another_hash_or_none_and_damage_still_shows(serving, folder, fragment, message):
    with serving() as index:
        index.files[""] = re.sub(rb"#sha256=\w+", fragment.encode(), index.files[""])
        index.faults[index.file] = [(None, None), ("flip", 200_000)]
        with pytest.raises(UserError, match=message):
            install(folder)
        assert install(folder) == VERSION


def test_a_link_without_a_hash_needs_https_or_this_pc(serving, folder, monkeypatch):
    secure = ["https://index.example/a", "http://localhost:8/a", "http://[::1]/a"]
    assert all(map(_is_secure, secure)) and not _is_secure("http://localhost.example/a")
    monkeypatch.setattr("greenroom.runtime.index._is_secure", lambda url: not url.endswith(".whl"))
    with serving() as index:
        index.files[""] = re.sub(rb"#sha256=\w+", b"", index.files[""])
        with pytest.raises(UserError, match=r"gives no hash.*HTTPS"):
            install(folder)


def test_a_full_drive_is_refused_before_the_download(serving, folder, monkeypatch):
    monkeypatch.setattr(fetch, "free_bytes", lambda _: 1000)
    with serving(), pytest.raises(UserError, match=r"needs another 0\.3 GB"):
        install(folder)
    assert not beside(folder)


def test_a_damaged_torch_is_fetched_again(serving, folder):
    with serving():
        install(folder)
        (folder / "torch" / "version.py").unlink()
        assert install(folder) == VERSION


def test_the_index_never_gets_the_model_hubs_token(serving, folder, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "not-for-pytorch")
    headers = []
    with serving(torch_wheel("cpu"), "cpu") as index:

        class Listening(index.RequestHandlerClass):
            def do_GET(self):
                headers.append(str(self.headers))
                super().do_GET()

        index.RequestHandlerClass = Listening
        install(folder, "cpu")
    assert len(headers) == 3 and "not-for-pytorch" not in "".join(headers)


def test_pips_environment_is_left_to_pip():
    refusal = greenroom("runtime")
    assert (refusal.returncode, "bootstrap.py" in refusal.stderr) == (2, True)


def run(installation, *arguments):
    line = [installation.python, "-m", "greenroom", *arguments]
    return subprocess.run(line, env=installation.env, capture_output=True, text=True, timeout=600)


def doctor(installation):
    result = run(installation, "doctor", "--json")
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1)
    return {check["name"]: f"{check['status']}: {check['message']}" for check in report["checks"]}


@needs_symlinks
def test_a_killed_download_leaves_a_working_engine_and_the_doctor_names_the_way_on(tmp_path, tiny_granite):
    pc = Installation(tmp_path / "engine é")
    pc.plug_in()
    with local_index(wheel_name("cu130"), WHEEL) as index:
        pc.env["GREENROOM_TORCH_INDEX"] = index.url
        index.faults[index.file] = [(None, None), ("stall", 150_000)]
        with subprocess.Popen([pc.python, "-m", "greenroom", "runtime"], env=pc.env) as download:
            try:
                wait_until(lambda: any(part.stat().st_size for part in pc.runtime.parent.glob("*.part")))
            finally:
                download.kill()
        reply = run(pc, "generate", tiny_granite, "--prompt-ids", "1,2", "--max-tokens", "2", "--json")
        assert json.loads(reply.stdout)["settings"]["device"] == "cpu"
        assert re.match("failed: .*Run `greenroom runtime`", doctor(pc)["torch"])

        assert json.loads(run(pc, "runtime", "--json").stdout.splitlines()[-1])["torch"] == VERSION
    checks = doctor(pc)
    assert checks.pop("self-check").startswith("failed: ")  # the stand-in for torch cannot run a model
    assert {found.partition(":")[0] for found in checks.values()} == {"ok"}
    assert "581.29" in checks["driver"] and VERSION in checks["torch"]

    (pc.runtime / "torch" / "version.py").unlink()
    assert re.match("failed: It does not load.*Run `greenroom runtime`", doctor(pc)["torch"])


@needs_symlinks
@pytest.mark.parametrize(
    ("gpu", "cause"), [({"driver": "552.22", "cuda": 12040}, "Update the driver"), ({"capability": (6, 1)}, "too old")]
)
def test_no_download_for_a_gpu_that_could_not_use_it(tmp_path, gpu, cause):
    pc = Installation(tmp_path)
    pc.plug_in(**gpu)
    with local_index(wheel_name("cu130"), WHEEL) as index:
        pc.env["GREENROOM_TORCH_INDEX"] = index.url
        refusal = run(pc, "runtime")
        assert (refusal.returncode, cause in refusal.stderr, index.asked) == (2, True, [])
    assert re.match(f"failed: .*{cause}", doctor(pc)["driver"])
