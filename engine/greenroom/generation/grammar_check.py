"""Compiles grammars in a child process, since a small schema can make llguidance overflow its stack or run for ever."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

from greenroom.errors import UserError

CPU_SECONDS, MEMORY_BYTES = 3.0, 512 << 20
_STACK_BYTES = 1 << 20  # no more than any thread of the engine has
_REMEMBERED = 4096
_TOO_COMPLEX = 3


class GrammarChecker:
    """An agent sends the same tools with each request, so a verdict is remembered."""

    def __init__(self) -> None:
        self._passed: dict[bytes, bool] = {}

    def check(self, grammars: Sequence[str], source: str = "schema") -> None:
        """`source` is what the user wrote, for the error."""
        data = json.dumps(grammars).encode()
        if (key := hashlib.sha256(data).digest()) not in self._passed:
            if len(self._passed) >= _REMEMBERED:
                self._passed.clear()
            child = subprocess.run(
                [sys.executable, "-P", "-m", __name__],
                input=data,
                capture_output=True,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
            if child.returncode == 1:  # Python's own failure, which says nothing of the grammar
                raise RuntimeError(child.stderr.decode(errors="replace"))
            self._passed[key] = child.returncode == 0
        if not self._passed[key]:
            raise UserError(f"The {source} cannot be enforced (it is too deep or too complex). Simplify it.")


def _main() -> None:
    import llguidance
    import psutil

    grammars, tokenizer = json.load(sys.stdin.buffer), llguidance.LLTokenizer("byte")

    def compile_all() -> None:
        for grammar in grammars:  # this vocabulary has few special tokens
            known = re.sub(r"<\[\d+\]>", f"<[{tokenizer.eos_token - 1}]>", grammar)
            llguidance.LLMatcher(tokenizer, known, log_level=0).compute_logit_bias()

    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=compile_all)
    process, deadline = psutil.Process(), time.process_time() + CPU_SECONDS
    thread.start()
    while thread.is_alive():
        if time.process_time() > deadline or process.memory_info().rss > MEMORY_BYTES:
            os._exit(_TOO_COMPLEX)
        thread.join(0.02)


if __name__ == "__main__":
    _main()
