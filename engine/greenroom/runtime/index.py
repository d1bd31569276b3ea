"""Finds torch's wheel in PyTorch's index: a page of links, each of which may end in its file's hash (PEP 503)."""

import hashlib
import os
import re
import sys
import sysconfig
from dataclasses import dataclass
from html.parser import HTMLParser
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

from greenroom.errors import UserError
from greenroom.hub.client import ask
from greenroom.hub.range_requests import STALL_SECONDS, Interrupted, Remote, session
from greenroom.installation import INDEX, TORCH_VERSION

_LONGEST_PAGE = 16 << 20


@dataclass(frozen=True)
class Wheel:
    remote: Remote
    algorithm: str
    digest: str | None
    key: str  # changes with the file, so that only the same one is ever resumed


class _Links(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.found: list[str] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            self.found.append(link)


def index_url() -> str:
    return (os.environ.get("GREENROOM_TORCH_INDEX") or INDEX).strip().rstrip("/")


def wheel_name(build: str) -> str:
    python = "cp{}{}".format(*sys.version_info)
    return f"torch-{TORCH_VERSION}+{build}-{python}-{python}-{sysconfig.get_platform().replace('-', '_')}.whl"


def find_wheel(build: str) -> Wheel:
    """Raises Interrupted if the index does not answer."""
    return ask(lambda: _find(f"{index_url()}/{build}/torch/", wheel_name(build)), STALL_SECONDS)


def _find(page_url: str, name: str) -> Wheel:
    page = b""
    with session().stream("GET", page_url, timeout=STALL_SECONDS) as response:
        _check(response.status_code, page_url)
        for piece in response.iter_bytes():
            if len(page := page + piece) > _LONGEST_PAGE:
                raise UserError(f"{page_url} is not a package index. Check GREENROOM_TORCH_INDEX.")
    for link in _Links(page.decode(errors="replace")).found:
        # The link keeps its quoting: the server refuses a literal plus sign.
        url, fragment = urldefrag(urljoin(str(response.url), link))
        if unquote(urlsplit(url).path).rpartition("/")[2] != name:
            continue
        size, tag, location = _describe(url)
        remote = Remote(url, size, None, from_hub=False)
        if stated := re.fullmatch("(md5|sha1|sha224|sha256|sha384|sha512)=([0-9a-f]+)", fragment.lower()):
            return Wheel(remote, stated[1], stated[2], stated[2][:64])
        if not all(map(_is_secure, (page_url, str(response.url), url, location))):
            raise UserError(
                f"{page_url} gives no hash for {name}, and does not send it over HTTPS, so it could be changed on "
                "its way. Set GREENROOM_TORCH_INDEX to an https:// address."
            )
        return Wheel(remote, "sha256", None, hashlib.sha256(f"{url} {size} {tag}".encode()).hexdigest())
    raise UserError(f"{page_url} does not list {name}. If this network has a sign-in page, open that first.")


def _is_secure(url: str) -> bool:
    """By pip's rule."""
    return urlsplit(url).scheme == "https" or urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")


def _describe(url: str) -> tuple[int, str, str]:
    """The file's size, its ETag, and the address that sends it."""
    with session().stream("GET", url, headers={"Accept-Encoding": "identity"}, timeout=STALL_SECONDS) as response:
        _check(response.status_code, url)
        if not (size := int(response.headers.get("Content-Length", 0))):
            raise UserError(f"{url} does not tell its size, so the download could not be resumed.")
        return size, response.headers.get("ETag", ""), str(response.url)


def _check(status: int, url: str) -> None:
    if status in (408, 429) or status >= 500:
        raise Interrupted(f"HTTP {status}")
    if status != 200:
        raise UserError(f"{url} answered HTTP {status}. GREENROOM_TORCH_INDEX chooses a mirror of PyTorch's index.")
