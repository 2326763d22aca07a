"""Which encoding a text file has."""

import re

from feedline_server.sources.tabular.chunks import DataFile
from feedline_server.sources.text.files import TextFile, read_bytes
from feedline_server.sources.text.notes import Notes

_SAMPLE_BYTES = 64 << 10
_UNICODE = ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_OTHER_LATIN = ("cp1250", "cp1254", "cp1257")
# Western languages have an accent here and there. Other scripts, read as Windows-1252, are accents throughout.
_OTHER_SCRIPT = re.compile(rb"[\x80-\xff]{4}")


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
        sample,
        ignore_threshold=True,
        compat_names=False,
        include_encodings=[*_UNICODE, "utf-8-sig", "cp1252", *_OTHER_LATIN],
        no_match_encoding="utf-8",
    )
    scores = {(one["encoding"] or "utf-8").removesuffix("-sig"): one["confidence"] for one in found}
    best = next(iter(scores))
    if best in _UNICODE:
        return best
    # Code pages share most of their letters, so another one often leads by a little, and by chance.
    western = scores.get("cp1252")
    if western is None or (scores[best] > 1.5 * western + 0.01 and sample.decode(best) != sample.decode("cp1252")):
        return "utf-8"
    return "utf-8" if _would_be_garbled(file) else "cp1252"


def _would_be_garbled(file: DataFile) -> bool:
    """Nearly any bytes decode as Windows-1252, also those of a file that is partly UTF-8 or in another script."""
    blocks = (block for _, block in TextFile(file, "utf-8").blocks() if not block.isascii())
    return any(not block.decode(errors="ignore").isascii() or _OTHER_SCRIPT.search(block) for block in blocks)
