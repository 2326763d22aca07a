"""Which encoding a text file has."""

import re

from feedline_server.sources.tabular.chunks import DataFile
from feedline_server.sources.text.files import TextFile, read_bytes
from feedline_server.sources.text.notes import Notes

_SAMPLE_BYTES = 64 << 10
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_LATIN = ("cp1252", "cp1250", "cp1254", "cp1257")
# What Windows-1252 would garble: the accents and punctuation of UTF-8, or a word in another script.
_NOT_WESTERN = re.compile(rb"[\x80-\xff](?:(?<=[\xc2-\xc5])[\x80-\xbf]|(?<=\xe2)[\x80-\xbf]{2}|[\x80-\xff]{3})")


def open_text(file: DataFile, encoding: str | None, notes: Notes) -> TextFile:
    text = TextFile(file, encoding or _detect(file))
    if text.encoding != "utf-8":
        notes.add(f"encoding {'Windows-1252' if text.encoding == 'cp1252' else text.encoding}", file)
    return text


def _detect(file: DataFile) -> str:
    """A form of Unicode, or Windows-1252. Any other file is read as UTF-8, so that its reader names the faulty line."""
    parts = enumerate(read_bytes(file, None, _SAMPLE_BYTES))
    sample = next((part for index, part in parts if not part.isascii() or (not index and b"\0" in part)), None)
    if sample is None:
        return "utf-8"
    import chardet

    found = chardet.detect_all(
        sample, ignore_threshold=True, compat_names=False, include_encodings=_UNICODE + _LATIN, no_match_encoding=None
    )
    best = found[0]["encoding"] or "utf-8"
    if best in _UNICODE:
        return best.removesuffix("-sig")
    # Code pages share most of their letters, so another one often leads by chance, or gives the same text.
    score = next((one["confidence"] for one in found if one["encoding"] == "cp1252"), -1)
    close = found[0]["confidence"] < 1.25 * score + 0.004
    western = close or sample.decode(best, "replace") == sample.decode("cp1252", "replace")
    return "cp1252" if western and not any(map(_NOT_WESTERN.search, read_bytes(file, None, None))) else "utf-8"
