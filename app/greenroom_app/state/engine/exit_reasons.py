"""A sentence for each way in which the engine can end."""

import re
from dataclasses import dataclass

USER_ERROR_STATUS = 2
SIGKILL = 9
SIGTERM = 15
OWN_MESSAGE = re.compile(r"^Error: (.+)", re.MULTILINE | re.DOTALL)  # progress and warnings may come before it


@dataclass(frozen=True)
class Failure:
    message: str
    log: str = ""  # the end of stderr, where `message` does not already give it
    refused: bool = False  # a UserError: starting again unchanged will probably end the same way


def explain_exit(status: int, crashed: bool, stderr: str) -> Failure:
    """`status` is the exit status or, after a crash, the signal's number (on Windows, the exception code)."""
    log = stderr.replace("\r\n", "\n").strip()
    if crashed and status == SIGKILL:
        return Failure("The engine was killed. If the system ran out of memory, close other programs.", log)
    if crashed and status == SIGTERM:
        return Failure("The engine was ended by another program.", log)
    if crashed:
        code = f"signal {status}" if 0 < status < 128 else f"code 0x{status & 0xFFFFFFFF:08X}"
        return Failure(f"The engine crashed ({code}).", log)
    own = OWN_MESSAGE.search(log)
    if status == USER_ERROR_STATUS and log:
        return Failure(own[1] if own else log, refused=True)
    if status and own:
        return Failure(own[1], log)
    if status == 0:
        return Failure("The engine was shut down from outside this window.", log)
    return Failure(f"The engine stopped unexpectedly (exit status {status}).", log)


def explain_no_start(reason: str) -> Failure:
    return Failure(f"The engine's program could not be run ({reason}). Installing Greenroom again should repair it.")
