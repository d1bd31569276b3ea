"""The origins of web pages, as a user names them and as a browser sends them."""

import re

from greenroom.errors import UserError

MAX_ORIGINS = 64

_ORIGIN = re.compile(r"([a-z][a-z\d+.-]{0,31})://([\w.-]{1,253}|\[[\da-f:.]{2,45}\])(?::(\d{1,5}))?/?", re.ASCII)
_USUAL_PORTS = {"http": 80, "https": 443}


def parse_origin(text: str) -> str:
    """As a browser spells it: in lower case, without a last slash or the scheme's usual port."""
    found = _ORIGIN.fullmatch(text.lower()) if text.isascii() else None
    if not found or int(found[3] or 0) > 65535:
        raise UserError(
            f"{text!r:.80} is not an origin. Name one site in ASCII, with its scheme and without a path or a wildcard, "
            "such as https://chat.example.com."
        )
    scheme, host, port = found.groups()
    return f"{scheme}://{host}" + (f":{int(port)}" if port and int(port) != _USUAL_PORTS.get(scheme) else "")


def parse_origins(text: str) -> list[str]:
    """Those of a list with commas or spaces, each once."""
    origins = list(dict.fromkeys(map(parse_origin, text.replace(",", " ").split())))
    if len(origins) > MAX_ORIGINS:
        raise UserError(f"At most {MAX_ORIGINS} origins can be allowed. Name fewer.")
    return origins
