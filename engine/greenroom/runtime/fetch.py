"""Downloads torch, checks it, unpacks it beside its place, tries it there, and only then renames it into place.

Python searches that one folder. So however this ends, the engine has either what it had or a torch that has run.
"""

import os
import shutil
import sys
import time
import zlib
from pathlib import Path, PureWindowsPath
from zipfile import BadZipFile, ZipFile, ZipInfo

from filelock import FileLock, Timeout

from greenroom.errors import UserError
from greenroom.files import size_of
from greenroom.hub import http_download
from greenroom.hub.checksums import digest_of
from greenroom.hub.folders import SPARE_BYTES
from greenroom.hub.range_requests import Interrupted
from greenroom.installation import TORCH_VERSION
from greenroom.paths import free_bytes
from greenroom.progress import Progress
from greenroom.runtime import index
from greenroom.runtime.self_test import Trial, run_self_test

RENAME_SECONDS = 0.2, 0.5, 1.0, 2.0, 4.0, 8.0
"""The waits between attempts. Windows renames no folder while an antivirus program reads a file in it."""

_LOCK, _UNPACKED, _RETIRED = "lock", "unpacked", "retired"
_PIECE_BYTES = 8 << 20
_CAUSES = {
    "torch": "torch did not load ({}). An antivirus program may have blocked it.",
    "card": "CUDA did not start ({}). Update the NVIDIA driver and restart the PC.",
    "kernels": "Greenroom's kernels did not load ({}). Update the NVIDIA driver, or install Greenroom again.",
}


def fetch_runtime(folder: Path, build: str, progress: Progress) -> str:
    """Make `folder` hold a working torch of this build, such as "cu130" or "cpu". Returns its version."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(_LOCK), timeout=3):
            version = _working_version(folder, build, progress) or _install(folder, build, progress)
            _remove_all_but(folder, folder.with_name(_LOCK))
            return version
    except Timeout:
        raise UserError("Another Greenroom is downloading torch. Wait until it has finished.") from None
    except Interrupted as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise UserError(
            f"PyTorch's index at {index.index_url()} cannot be reached ({cause}). Check the connection and try again: "
            "what has been downloaded is kept."
        ) from None
    except OSError as error:
        raise UserError(
            f"torch cannot be saved in {folder.parent}: {error.strerror}. Make room there, close other Greenrooms, "
            "and try again. What has been downloaded is kept."
        ) from None


def _try(folder: Path, build: str, progress: Progress) -> Trial:
    progress("Trying it", 0, 0)
    return run_self_test(["torch"] if build == "cpu" else ["torch", "card", "kernels"], folder)


def _working_version(folder: Path, build: str, progress: Progress) -> str | None:
    """None if a download could help. A CUDA build also serves the CPU."""
    if not folder.is_dir():
        return None
    trial = _try(folder, build, progress)
    version = trial.found.get("torch")
    if version is None or (build != "cpu" and not version.endswith(f"+{build}")):
        return None
    if trial.failed:
        raise UserError(_CAUSES[trial.failed].format(trial.cause))
    return version


def _install(folder: Path, build: str, progress: Progress) -> str:
    progress("Contacting PyTorch's index", 0, 0)
    listed = index.find_wheel(build)
    wheel, unpacked = folder.with_name(f"{listed.key}.part"), folder.with_name(_UNPACKED)
    _remove_all_but(folder, folder.with_name(_LOCK), wheel)
    _download(listed, wheel, progress)
    try:
        _unpack(wheel, unpacked, progress)
        trial = _try(unpacked, build, progress)
        if trial.failed:
            cause = _CAUSES[trial.failed].format(trial.cause)
            raise UserError(f"torch {TORCH_VERSION} failed its trial: {cause} The download is kept for another try.")
        if folder.exists():
            _rename(folder, folder.with_name(_RETIRED))
        _rename(unpacked, folder)
    finally:
        shutil.rmtree(_unlimited(unpacked), ignore_errors=True)
    return trial.found["torch"]


def _download(listed: index.Wheel, wheel: Path, progress: Progress) -> None:
    """Without a hash, the archive's own CRCs show damage while it is unpacked."""
    remote = listed.remote

    def report(stage: str, done: int) -> None:
        progress(stage, min(done, remote.size), remote.size)

    _check_room(wheel.parent, remote.size - size_of(wheel))
    http_download.extend(remote, wheel, remote.size, report)
    if listed.digest and digest_of(wheel, report, listed.algorithm) != listed.digest:
        wheel.unlink()
        raise UserError(
            "torch did not arrive intact: its hash is not the one in the index. It has been deleted. Try again."
        )


def _unpack(wheel: Path, folder: Path, progress: Progress) -> None:
    try:
        with ZipFile(wheel) as archive:
            members = [member for member in archive.infolist() if _is_needed(member)]
            done, total = 0, sum(member.file_size for member in members)
            _check_room(folder, total)
            for member in members:
                path = _unlimited(folder) / member.filename
                path.parent.mkdir(parents=True, exist_ok=True)
                with archive.open(member) as source, path.open("wb") as target:
                    while piece := source.read(_PIECE_BYTES):
                        done += target.write(piece)
                        progress("Unpacking", done, total)
                    target.flush()
                    os.fsync(target.fileno())  # or a power cut could leave the rename without the contents
    except (BadZipFile, zlib.error, EOFError) as error:
        wheel.unlink()
        raise UserError(f"The file from {index.index_url()} is not a wheel ({error}). It has been deleted.") from None


def _is_needed(member: ZipInfo) -> bool:
    """All but what only a compiler reads."""
    path = PureWindowsPath(member.filename)
    if path.anchor or ".." in path.parts:
        raise BadZipFile(f"it would write to {member.filename}")
    return not (member.is_dir() or path.suffix == ".lib" or path.parts[:2] == ("torch", "include"))


def _check_room(folder: Path, needed: int) -> None:
    free = free_bytes(folder)
    if needed > 0 and free is not None and free < needed + SPARE_BYTES:
        raise UserError(
            f"torch needs another {(needed + SPARE_BYTES) / 1e9:.1f} GB in {folder}, and that drive has "
            f"{free / 1e9:.1f} GB free. Make room there and try again. What has been downloaded is kept."
        )


def _rename(source: Path, target: Path) -> None:
    for seconds in RENAME_SECONDS:
        try:
            source.rename(target)
            return
        except PermissionError:
            time.sleep(seconds)
    source.rename(target)


def _remove_all_but(*kept: Path) -> None:
    """Earlier versions, and what interrupted runs have left."""
    for path in set(kept[0].parent.iterdir()) - set(kept):
        if path.is_dir():
            shutil.rmtree(_unlimited(path), ignore_errors=True)
        else:
            path.unlink()


def _unlimited(path: Path) -> Path:
    """The form that may pass Windows' limit of 260 characters, as the paths of some of torch's licences do."""
    return Path(f"\\\\?\\{path}") if sys.platform == "win32" and path.drive.endswith(":") else path
