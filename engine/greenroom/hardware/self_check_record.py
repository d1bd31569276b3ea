"""The stored verdicts of the self-check. Each holds for one card, with one driver and one set of kernels."""

from contextlib import suppress
from dataclasses import asdict, replace

from greenroom.errors import UserError
from greenroom.hardware.description import Gpu, Hardware, SelfCheck
from greenroom.native.cuda_sources import sources_digest
from greenroom.records import read_record, update_record

_RECORD = "self-check"


def stored_verdict(gpu: Gpu) -> SelfCheck | None:
    match read_record(_RECORD).get(gpu.uuid or ""):
        case {"driver": driver, "kernels": kernels, "failures": dict(failures)} if driver == gpu.driver:
            is_sound = failures.keys() == asdict(SelfCheck()).keys() and all(
                isinstance(cause, str | None) for cause in failures.values()
            )
            return SelfCheck(**failures) if is_sound and kernels == sources_digest() else None
    return None


def store_verdict(gpu: Gpu, verdict: SelfCheck) -> None:
    entry = {"name": gpu.name, "driver": gpu.driver, "kernels": sources_digest(), "failures": asdict(verdict)}
    with suppress(UserError):  # a data folder that cannot be written only costs later starts the check
        update_record(_RECORD, {str(gpu.uuid): entry})


def with_verdict(hardware: Hardware, index: int, verdict: SelfCheck | None) -> Hardware:
    """A GPU whose plainest kernels failed is no longer usable."""
    gpu = replace(hardware.gpus[index], self_check=verdict)
    notes = hardware.notes
    if verdict and verdict.decode:
        gpu, notes = replace(gpu, usable=False), (*notes, *verdict.notices(gpu.name))
    return replace(hardware, gpus=(*hardware.gpus[:index], gpu, *hardware.gpus[index + 1 :]), notes=notes)
