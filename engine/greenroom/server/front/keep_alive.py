"""Ollama's `keep_alive` field: for how long a model stays loaded after a request."""

import math
import re
from contextlib import suppress

from greenroom.server.errors import InvalidField

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(_UNITS)})"
_YEAR_SECONDS = 365 * 86_400


def keep_alive_seconds(value: object) -> float | None:
    """Of a number of seconds, or a duration such as "1h30m". A negative one, or one of over a year, is infinite."""
    if value is None or value == "":
        return None
    seconds = math.nan
    if isinstance(value, str) and len(value) <= 64 and re.fullmatch(f"-?(?:{_PART})+", value):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, value))
        seconds *= -1 if value.startswith("-") else 1
    elif isinstance(value, str | int | float) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            seconds = float(value)
    if math.isnan(seconds):
        raise InvalidField('must be a number of seconds, or a duration such as "10m"', "keep_alive")
    return seconds if 0 <= seconds <= _YEAR_SECONDS else math.inf
