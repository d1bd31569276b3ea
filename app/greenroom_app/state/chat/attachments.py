"""Text files, as people save them."""

import re
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from unicodedata import category

from greenroom.errors import UserError
from greenroom.text_encoding import decoded, encoding_of, is_guess
from greenroom_app.state.chat.conversation import Attachment

MOST_BYTES = 2**20  # of one file, and of all the files of a message: about 290,000 tokens
MOST_FILES = 10

DOCUMENTS = (b"%PDF-", b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # PDF, and Office's new and old containers
CONTROLS = "[\x00-\x06\x0e-\x19\x1c-\x1f]"  # logs do hold bells, backspaces, form feeds and escapes


@dataclass(frozen=True, eq=False)
class TextFile:
    """A file on its way into a message. The bytes are kept so that the user can correct a guess."""

    attachment: Attachment
    data: bytes
    encoding: str  # a key of ENCODINGS
    guessed: bool = False

    @classmethod
    def decode(cls, name: str, data: bytes, encoding: str, guessed: bool = False) -> "TextFile":
        return cls(Attachment(name, decoded(data, encoding)), data, encoding, guessed)

    @classmethod
    def of(cls, attachment: Attachment) -> "TextFile":
        return cls(attachment, attachment.text.encode(errors="replace"), "utf-8")


def read_text_file(path: Path) -> TextFile:
    """Slow: not for the UI thread."""
    name = path.name.encode(errors="replace").decode()
    data = _read(path, name)
    if data.startswith(DOCUMENTS):
        raise UserError(f"{name} is a PDF, an Office document or an archive. Save its text as .txt and attach that.")
    encoding = encoding_of(data) or "utf-8"
    file = TextFile.decode(name, data, encoding, guessed=is_guess(data, encoding))
    text = file.attachment.text
    unassigned = sum(text.count(each) for each in set(text) if each < "\ue000" and category(each) == "Cn")
    if len(re.findall(CONTROLS, text)) + unassigned > 1 + len(text) // 100:
        raise UserError(f"{name} is not a text file. Text, code, CSV and the like can be attached.")
    if not text.strip():
        raise UserError(f"{name} is empty.")
    return file


def read_text_files(paths: Sequence[Path]) -> list[TextFile | str]:
    """Each file, or a string that says why it was refused."""
    results: list[TextFile | str] = []
    for path in paths[:MOST_FILES]:
        try:
            results.append(read_text_file(path))
        except UserError as error:
            results.append(str(error))
    if rest := paths[MOST_FILES:]:
        more = f" and {len(rest) - 1:,} more were" if rest[1:] else " was"
        results.append(f"{rest[0].name}{more} left out: a message takes {MOST_FILES} files.")
    return results


def within_limits(attached: Sequence[TextFile], results: Sequence[TextFile | str]) -> tuple[list[TextFile], list[str]]:
    """`attached` with those of `results` that one message has room for, and why the others were refused."""
    files, refusals = list(attached), []
    for result in results:
        if isinstance(result, str):
            refusals.append(result)
        elif any(file.attachment == result.attachment for file in files):
            continue
        elif len(files) == MOST_FILES:
            refusals.append(f"{result.attachment.name} was left out: a message takes {MOST_FILES} files.")
        elif sum(len(file.data) for file in (*files, result)) > MOST_BYTES:
            refusals.append(f"{result.attachment.name} was left out: a message takes {MOST_BYTES >> 20} MiB.")
        else:
            files.append(result)
    return files, refusals


def _read(path: Path, name: str) -> bytes:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise UserError(f"{name} is not a file. If it is a folder, attach the files in it.")
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise UserError(f"{name} could not be read: {error.strerror}.") from error
    if len(data) > MOST_BYTES:
        raise UserError(f"{name} is larger than {MOST_BYTES >> 20} MiB. Attach the part that matters.")
    return data
