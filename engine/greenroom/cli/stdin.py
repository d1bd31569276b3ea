"""Standard input from a file or a program: its lines, and its end, with which a command can end too."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import BufferedIOBase
from threading import Thread

from greenroom.cli.terminal import note
from greenroom.text_encoding import ENCODINGS, decoded, encoding_of, is_guess

INTERRUPTED = 130
"""The exit status after Ctrl-C."""

_CHUNK_BYTES = 1 << 20


def lines_of(stream: BufferedIOBase) -> Iterator[str]:
    """A program that writes a line and waits gets its answer. The encoding is judged from all that has come so far."""
    data, given, ended, named = b"", 0, False, None
    while not ended:
        chunk = stream.read1(_CHUNK_BYTES)
        data, ended = data + chunk, not chunk
        if ended or data.rstrip(b"\0").endswith(b"\n"):  # so no character is cut in two
            encoding = encoding_of(data)
            if encoding and encoding != named and is_guess(data, encoding):
                note(f"The input is not UTF-8, and is read as {ENCODINGS[named := encoding]}.")
            lines = decoded(data, encoding).split("\n")[: None if ended else -1]
            yield from lines[given:]
            given = len(lines)


def when_stdin_closes(call: Callable[[], None]) -> None:
    # On Windows, loading a DLL or starting a process waits for any read of standard input. So read a copy of it.
    pipe, nothing = os.dup(0), os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)

    def watch() -> None:
        with suppress(OSError):
            while os.read(pipe, 4096):
                pass
        call()

    Thread(target=watch, name="stdin", daemon=True).start()


def end_with_stdin() -> None:
    """For work that may stop at any moment without loss."""
    when_stdin_closes(lambda: os._exit(INTERRUPTED))
