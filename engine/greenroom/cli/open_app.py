"""`greenroom` and `greenroom demo`: the app where it can open, and the terminal chat where it cannot."""

import subprocess
import sys
from collections.abc import Iterator

from greenroom.cli.flags import SettingFlags
from greenroom.cli.terminal import note, show
from greenroom.cli.window_check import why_no_window
from greenroom.installation import installed_app

SAMPLE_PROMPT = "In two sentences, why is the sky blue?"
_SAMPLE_TOKENS = 128


def open_app(model: str | None, given: SettingFlags) -> int:
    """Returns the exit status. Without a `model`, the app offers the starter model, and the terminal takes it."""
    if (app := installed_app()) and app.is_file():
        return subprocess.run([app, *filter(None, [model]), *given.typed]).returncode
    reason = why_no_window()
    if reason is None:
        from greenroom_app.main import run

        return run(model, given.typed)

    from greenroom.cli.chat import run_chat, typed_lines

    note(f"{reason} Chatting in the terminal instead.")
    if sys.stdin and sys.stdin.isatty():
        run_chat(model, given.overrides, typed_lines())
    else:
        note("Standard input is not a terminal, so this answers one sample prompt and exits.")
        run_chat(model, given.overrides, _sample(), _SAMPLE_TOKENS)
    return 0


def _sample() -> Iterator[str]:
    show(f"> {SAMPLE_PROMPT}")
    yield SAMPLE_PROMPT
