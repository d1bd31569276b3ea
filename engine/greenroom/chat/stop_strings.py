"""Ends a reply's text at a stop string, as that text arrives."""

from collections.abc import Sequence


class StopStringFilter:
    """Holds back whatever may turn out to begin a stop string."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self.stopped_by: str | None = None
        self._stops = [stop for stop in stop_strings if stop]
        self._held = ""

    def feed(self, text: str, final: bool = False) -> str:
        """The text that is now certain. The stop string that is complete first ends the text, and is left out."""
        if self.stopped_by:
            return ""
        text = self._held + text
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            _, at, self.stopped_by = min(found)
            return text[:at]
        certain = len(text) if final or not self._stops else self._start_of_possible_stop(text)
        self._held = text[certain:]
        return text[:certain]

    def _start_of_possible_stop(self, text: str) -> int:
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        return next(starts, len(text))
