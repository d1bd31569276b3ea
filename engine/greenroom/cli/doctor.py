"""`greenroom doctor`: what is broken, and how to mend it."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from tempfile import TemporaryFile
from typing import Literal

from greenroom.cli.terminal import show, show_json
from greenroom.errors import EngineFault, UserError
from greenroom.hardware.nvidia import find_gpus, torch_cuda_major
from greenroom.installation import from_checkout, reinstall_remedy, runtime_folder, torch_remedy
from greenroom.native.pool import Pool, supported_isas
from greenroom.paths import data_home
from greenroom.runtime.self_check import run_self_check
from greenroom.runtime.self_test import run_self_test

_UPDATE_DRIVER = "Update the NVIDIA driver and restart the PC."

Status = Literal["ok", "failed", "skipped"]


@dataclass(frozen=True)
class Check:
    name: str
    status: Status  # skipped: this PC does not need it, or an earlier failure is in the way
    message: str  # after a failure, the cause and then the remedy


def run_doctor(as_json: bool) -> int:
    """Returns the exit status."""
    checks = []
    for check in _checks():
        checks.append(check)
        if not as_json:
            show(f"{check.status:<9}{check.name:<16}{check.message}")
    ok = all(check.status != "failed" for check in checks)
    if as_json:
        show_json({"ok": ok, "checks": [asdict(check) for check in checks]})
    return 0 if ok else 1


def _checks() -> Iterator[Check]:
    yield _native_library()
    yield _data_folder()
    yield (driver := _driver())
    for last in _torch_and_kernels(has_gpu=driver.status == "ok"):
        yield last
    if driver.status == last.status == "ok":
        yield _self_check()
    else:
        yield Check("self-check", "skipped", "It needs a GPU, a working torch and the kernels.")


def _native_library() -> Check:
    try:
        with Pool(2):
            return Check(
                "native library", "ok", f"It loads and starts threads. Kernels: {', '.join(supported_isas())}."
            )
    except (UserError, EngineFault) as error:
        return Check("native library", "failed", str(error))


def _data_folder() -> Check:
    home = data_home()
    try:
        home.mkdir(parents=True, exist_ok=True)
        with TemporaryFile(dir=home, buffering=0) as file:
            file.write(b"greenroom")
    except OSError as error:
        remedy = "Make room there, or set GREENROOM_HOME to another folder."
        return Check("data folder", "failed", f"{home} cannot be written ({error.strerror}). {remedy}")
    return Check("data folder", "ok", str(home))


def _driver() -> Check:
    found = find_gpus(measure=False, with_torch=False)
    if found.problem is None:
        cards = (f"the {gpu.name} (compute capability {gpu.compute_capability})" for gpu in found.gpus if gpu.usable)
        return Check("driver", "ok", f"{found.gpus[0].driver}, for {' and '.join(cards)}.")
    absent = not found.gpus and "does not answer" not in found.problem
    return Check("driver", "skipped" if absent else "failed", f"{found.problem} The engine runs on the CPU.")


def _self_check() -> Check:
    """Runs it afresh on every GPU, and so replaces the stored verdicts."""
    found = find_gpus(measure=False)
    failures, postponed, passed = [*filter(None, [found.problem])], [], []
    for index, gpu in enumerate(found.gpus):
        if gpu.usable:
            outcome = run_self_check(gpu, index)
            failures += outcome.verdict.notices(gpu.name)
            if outcome.postponed:
                postponed.append(f"The {gpu.name} cannot be checked now ({outcome.postponed}).")
            elif not outcome.verdict.failures:
                passed.append(f"The {gpu.name} agrees with the CPU on a small model.")
    status: Status = "failed" if failures else "skipped" if postponed else "ok"
    return Check("self-check", status, " ".join([*failures, *postponed, *passed, *found.left_out]))


def _torch_and_kernels(has_gpu: bool) -> Iterator[Check]:
    untried = Check("kernels", "skipped", "They need a working torch.")
    if find_spec("torch") is None:
        if has_gpu:
            yield Check("torch", "failed", f"It is not installed, so the GPU cannot be used. {torch_remedy(True)}")
        else:
            yield Check("torch", "skipped", "It is not installed, and the CPU engine does not need it.")
        yield untried
        return

    cuda = torch_cuda_major() is not None
    result = run_self_test(["torch", *["card"] * (has_gpu and cuda), "kernels"])
    version = result.found.get("torch")
    if version is None:
        remedy = reinstall_remedy() if from_checkout() and not runtime_folder() else torch_remedy(has_gpu)
        yield Check("torch", "failed", f"It does not load ({result.cause}). {remedy}")
    elif has_gpu and not cuda:
        yield Check("torch", "failed", f"{version} is not a CUDA build, which the GPU needs. {torch_remedy(True)}")
    elif result.failed == "card":
        yield Check("torch", "failed", f"{version} loads, but CUDA did not start ({result.cause}). {_UPDATE_DRIVER}")
    else:
        yield Check("torch", "ok", ", ".join(filter(None, [version, result.found.get("card")])) + ".")

    if result.failed == "kernels":
        yield Check("kernels", "failed", f"They cannot be compiled or loaded ({result.cause}). {reinstall_remedy()}")
    else:
        yield untried if result.failed else Check("kernels", "ok", f"{result.found['kernels']}.")
