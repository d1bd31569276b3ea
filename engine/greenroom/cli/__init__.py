"""The `greenroom` command line: its commands, flags and terminal output."""

import io
import sys

from greenroom.cli.commands import build_app
from greenroom.cli.terminal import note
from greenroom.errors import EngineFault, UserError
from greenroom.installation import torch_remedy


def main() -> None:
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # On Windows a pipe gets the local code page, which cannot hold what a model writes.
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")
    try:
        build_app()(prog_name="greenroom")
    except (UserError, EngineFault) as error:
        note(f"Error: {error}")
        sys.exit(2 if isinstance(error, UserError) else 1)
    except MemoryError:
        note("Error: There is not enough RAM. Close other programs, or choose --ram-mode mmap or a smaller model.")
        sys.exit(2)
    except ModuleNotFoundError as error:
        if error.name != "torch":  # the Windows installer comes without it
            raise
        note(f"Error: This needs torch, which is not installed. {torch_remedy(cuda=False)}")
        sys.exit(2)
