"""The encodings in which people save text, for attachments and for the terminal's input."""

ENCODINGS = {  # by codec
    "utf-8": "Unicode (UTF-8)",
    "utf-8-sig": "Unicode (UTF-8 with BOM)",
    "utf-16": "Unicode (UTF-16 with BOM)",
    "utf-16-le": "Unicode (UTF-16)",
    "utf-16-be": "Unicode (UTF-16, big-endian)",
    "utf-32": "Unicode (UTF-32 with BOM)",
    "utf-32-le": "Unicode (UTF-32)",
    "utf-32-be": "Unicode (UTF-32, big-endian)",
    "cp1252": "Western (Windows-1252)",
    "cp1250": "Central European (Windows-1250)",
    "cp1251": "Cyrillic (Windows-1251)",
    "cp1253": "Greek (Windows-1253)",
    "cp1254": "Turkish (Windows-1254)",
    "cp1255": "Hebrew (Windows-1255)",
    "cp1256": "Arabic (Windows-1256)",
    "cp1257": "Baltic (Windows-1257)",
    "cp932": "Japanese (Shift JIS)",
    "cp949": "Korean (Windows-949)",
    "gb18030": "Simplified Chinese (GB18030)",
    "big5hkscs": "Traditional Chinese (Big5)",
    "cp874": "Thai (Windows-874)",
    "euc_jis_2004": "Japanese (EUC-JP)",
    "koi8-r": "Cyrillic (KOI8-R)",
    "cp866": "Cyrillic (DOS)",
    "iso8859-2": "Central European (ISO 8859-2)",
    "cp850": "Western (DOS)",
    "mac-roman": "Western (Mac)",
}
_RARE = {"cp850", "cp866", "iso8859-2", "mac-roman"}  # offered, never guessed: short Windows-1252 is taken for them


def encoding_of(data: bytes) -> str | None:
    """A key of ENCODINGS, or None for what looks like no text."""
    import chardet  # slow to import

    likely = ENCODINGS.keys() - _RARE
    return chardet.detect(data, max_bytes=len(data) or 1, include_encodings=likely, compat_names=False)["encoding"]


def is_guess(data: bytes, encoding: str | None) -> bool:
    return bool(encoding and not encoding.startswith("utf") and not data.isascii())


def decoded(data: bytes, encoding: str | None) -> str:
    """With line feeds, and without the marks that begin and end some files."""
    text = data.decode(encoding or "utf-8", errors="replace").removeprefix("\ufeff").rstrip("\x00\x1a")
    return text.replace("\r\n", "\n").replace("\r", "\n")
