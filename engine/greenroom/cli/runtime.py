"""`greenroom runtime`."""

from greenroom.cli.terminal import progress_output, show, show_json
from greenroom.errors import UserError
from greenroom.hardware.nvidia import find_gpus
from greenroom.installation import CUDA_BUILD, runtime_folder, torch_remedy
from greenroom.runtime.fetch import fetch_runtime


def run_runtime(cpu: bool, as_json: bool) -> None:
    folder = runtime_folder()
    if folder is None:
        raise UserError(f"Only the Windows installer's engine downloads its own torch. {torch_remedy(not cpu)}")
    if not cpu and (problem := find_gpus(measure=False, with_torch=False).problem):
        raise UserError(f"{problem} The engine needs no download to run on the CPU.")
    with progress_output(as_json) as progress:
        version = fetch_runtime(folder, "cpu" if cpu else CUDA_BUILD, progress)
    if as_json:
        show_json({"torch": version, "path": str(folder)})
    else:
        show(f"torch {version} works, and is in {folder}")
