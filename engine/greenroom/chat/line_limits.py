"""Ends an editor's suggestion between two lines, as its text arrives."""

import time


class LineLimits:
    """llama.cpp's `n_indent` and `t_max_predict_ms`. Neither cuts the first line, and 0 turns either off."""

    def __init__(self, least_indent: int = 0, seconds: float = 0.0) -> None:
        self.reached = False
        self._least_indent, self._seconds = least_indent, seconds
        self._began: float | None = None
        self._indent: int | None = None  # of a later line, while it has nothing else

    def feed(self, text: str) -> str:
        """As much of `text` as is within the limits."""
        if not (self._least_indent or self._seconds):
            return text
        now = time.monotonic()
        self._began = now if self._began is None else self._began
        for at, letter in enumerate(text):
            if self._indent is not None and letter in " \t":
                self._indent += 1
                continue
            if self._indent is not None and self._indent < self._least_indent:
                self.reached = True
                return text[:at]
            if letter == "\n" and 0 < self._seconds < now - self._began:
                self.reached = True
                return text[: at + 1]
            self._indent = 0 if letter == "\n" else None
        return text
