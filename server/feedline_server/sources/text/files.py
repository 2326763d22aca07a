"""A text file, gzipped or not and in any encoding, as UTF-8 in blocks of whole lines."""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from feedline_server.errors import PipelineError
from feedline_server.progress import Advance
from feedline_server.sources.tabular.chunks import MAX_RECORD_BYTES, DataFile
from feedline_server.storage import Place

BLOCK_BYTES = 8 << 20

_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",  # Begins like the next.
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
# Western languages have an accent here and there. Other scripts, read as Windows-1252, are accents throughout.
_OTHER_SCRIPT = re.compile(rb"[\x80-\xff]{4}")


def _codec(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f'unknown encoding "{name}"; some known ones are utf-8, cp1252 and shift_jis') from None
    return codecs.lookup(name).name.removesuffix("-sig")


Encoding = Annotated[str, AfterValidator(_codec)]


def suffix_of(path: Place) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def shown(value: str) -> str:
    """A value as it appears in a message."""
    return json.dumps(value if len(value) <= 60 else value[:57] + "...", ensure_ascii=False)


def count_lines(data: bytes) -> int:
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)


@dataclass(frozen=True)
class TextFile:
    file: DataFile
    encoding: str

    def error(self, line: int, cause: str) -> PipelineError:
        return PipelineError(f"{self.file.name}: line {line}: {cause}")

    def blocks(self, advance: Advance | None = None, size: int | None = None) -> Iterator[tuple[int, bytes]]:
        """Blocks that end with a line end, each with the number of its first line. Unchecked if the file is UTF-8."""
        pending: list[bytes] = []
        line, pending_bytes = 1, 0
        try:
            for data in self._utf8(advance, size):
                # A CR at the very end may be half of a CRLF.
                if end := max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1:
                    block = b"".join([*pending, memoryview(data)[:end]])
                    yield line, block.removeprefix(codecs.BOM_UTF8) if line == 1 else block
                    line, pending, pending_bytes = line + count_lines(block), [], 0
                pending.append(data[end:])
                pending_bytes += len(data) - end
                if pending_bytes > MAX_RECORD_BYTES:
                    raise self.error(line, f"this line is longer than the limit of {MAX_RECORD_BYTES:,} bytes")
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                pending.append(error.object[: error.start].decode(self.encoding, "replace").encode())
            line += count_lines(b"".join(pending))
            raise self.error(line, f"this is not {self.encoding} text. Set `encoding:` to the file's own") from None
        # DOS programs end a file with Ctrl-Z.
        rest = b"".join(pending).removesuffix(b"\x1a")
        if rest := rest.removeprefix(codecs.BOM_UTF8) if line == 1 else rest:
            yield line, rest + b"\n"

    def head(self, size: int) -> bytes:
        """The first lines: at least `size` bytes of them, unless that is more than the file has."""
        parts, total = [], 0
        for _, block in self.blocks(size=size):
            parts.append(block)
            if (total := total + len(block)) >= size:
                break
        return b"".join(parts)

    def _utf8(self, advance: Advance | None, size: int | None) -> Iterator[bytes]:
        if self.encoding == "utf-8":
            yield from _read(self.file, advance, size)
            return
        decoder = codecs.getincrementaldecoder(self.encoding)()
        for data in _read(self.file, advance, size):
            yield decoder.decode(data).encode()
        yield decoder.decode(b"", final=True).encode()


def unicode_form(file: DataFile) -> str | None:
    """The encoding that a file's first bytes show: by a byte-order mark, or by the zeros of UTF-16."""
    start = next(_read(file, None, 256), b"")
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) // 4 and min(even, odd) <= len(start) // 32:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def guess_encoding(file: DataFile) -> str:
    """UTF-8 if the whole file is valid as such, or else Windows-1252 if nothing speaks against it."""
    if encoding := unicode_form(file):
        return encoding
    text = TextFile(file, "utf-8")
    fault: tuple[int, int] | None = None
    doubtful = False
    for line, block in text.blocks():
        if block.isascii():
            continue
        try:
            block.decode()
            doubtful = True
        except UnicodeDecodeError as error:
            if b"\0" in block:
                return "utf-8"  # Whoever reads it can tell best what is wrong with it.
            fault = fault or (line + count_lines(block[: error.start]), block[error.start])
            doubtful = doubtful or not block.decode(errors="ignore").isascii() or bool(_OTHER_SCRIPT.search(block))
        if fault and doubtful:
            raise text.error(
                fault[0],
                f"the byte 0x{fault[1]:02X} is not UTF-8, and the file does not look like Windows-1252 either. Set "
                "`encoding:`, for example to cp1251, shift_jis or cp1252; or repair the line, if the rest is UTF-8",
            )
    return "cp1252" if fault else "utf-8"


def _read(file: DataFile, advance: Advance | None, size: int | None) -> Iterator[bytes]:
    done = 0
    try:
        with file.path.open("rb") as raw, gzip.GzipFile(fileobj=raw) as unzipped:
            stream = unzipped if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            while data := stream.read(size or BLOCK_BYTES):
                if advance:
                    advance(raw.tell() - done)
                    done = raw.tell()
                yield data
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise PipelineError(f"{file.name}: this gzip file is damaged or cut short ({error})") from None
    except OSError as error:
        raise PipelineError(f"{file.name}: cannot be read: {error.strerror or error}") from None
    if advance:
        advance(max(file.size - done, 0))
