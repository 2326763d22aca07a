"""Reads a text file, compressed or not and in any encoding, as blocks of whole lines in UTF-8."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from feedline_server.core.errors import PipelineError
from feedline_server.sources.tabular.chunks import MAX_RECORD_BYTES, DataFile, TableScan
from feedline_server.storage import Place
from feedline_server.storage.compression import ZSTD_OPTIONS, compression_of, zstd

BLOCK_BYTES = 8 << 20
LONG_BYTES = 32 << 20
"""A block that is longer than this is a single line, of which few copies fit in memory."""
_BLOCK_LINES = 1 << 18  # A line costs some hundred bytes if it is bad, however short it is.
_LINE_END = re.compile(rb"\r\n?|\n")
_COMPRESSED = re.compile(r"\.(gz|zstd?)\Z")
_AS_ASCII = bytes(range(128)) + b"x" * 128
# These are in order of preference, since a short file is often valid UTF-16 by chance.
_ENCODINGS = ["utf_8", "cp1252", "utf_32", "utf_32_le", "utf_32_be", "utf_16", "utf_16_le", "utf_16_be"]
# charset-normalizer measures how unlike prose a text is, as "chaos". Bytes are not valid UTF-8 by chance, so its limit
# only rules out UTF-16, which has 4 when read as UTF-8. In Windows-1252, a column of "5 €" has 0.6, and Greek has more.
_MOST_CHAOS = {"utf_8": 3.5, "cp1252": 0.65}
_USUAL_CHAOS = 0.2
_SCAN_BYTES = 64 << 10
# Matches 64 bytes or a few more, up to a place where a character ends in every one of the encodings.
_PIECE = re.compile(rb"(?:.{4}){15,}?..[^\xd8-\xdb][\0-\x7f]|.+", re.DOTALL)
_MOST_PIECES = 16
_NOT_TEXT = "A workbook must be saved as CSV first, and an archive other than gzip or zstd unpacked"


def _codec(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f'unknown encoding "{name}"; some known ones are utf-8, cp1252 and shift_jis') from None
    return codecs.lookup(name).name.removesuffix("-sig")


Encoding = Annotated[str, AfterValidator(_codec)]


def suffix_of(path: Place) -> str:
    return Path(_COMPRESSED.sub("", path.name.lower())).suffix


def shown(value: str) -> str:
    """Quotes and shortens a value for a message."""
    return json.dumps(value if len(value) <= 60 else value[:57] + "...", ensure_ascii=False)


def count_lines(data: bytes) -> int:
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)


def _end_of_line(data: bytes, start: int) -> int:
    found = _LINE_END.search(data, start)
    return found.end() if found else len(data)


def _few_lines(block: bytes) -> Iterator[tuple[bytes, int]]:
    """Halves a block until each part has few enough lines. Yields the parts with their numbers of lines."""
    if (count := count_lines(block)) <= _BLOCK_LINES:
        yield block, count
        return
    middle = _end_of_line(block, len(block) // 2)
    if middle == len(block):  # The last line is longer than all the others.
        middle = max(block.rfind(end, 0, len(block) // 2) for end in (b"\r", b"\n")) + 1
    yield from _few_lines(block[:middle])
    yield from _few_lines(block[middle:])


@dataclass(frozen=True)
class TextFile:
    """A file and its encoding."""

    file: DataFile
    encoding: str

    def error(self, line: int, cause: str) -> PipelineError:
        return PipelineError(f"{self.file.name}: line {line}: {cause}")

    def blocks(
        self, advance: Callable[[int], None] | None = None, size: int | None = None
    ) -> Iterator[tuple[int, bytes]]:
        """Yields blocks of whole lines, each with its first line's number. A UTF-8 file's bytes are not validated.

        A line that is much longer than a block has a block to itself.
        """
        line, pending = 1, io.BytesIO()  # One buffer grows in place, whereas joining parts would double a long line.
        try:
            for data in self._utf8(advance, size):
                # A CR at the very end may be half of a CRLF.
                if end := max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1:
                    first = _end_of_line(data, 0) if pending.tell() > BLOCK_BYTES else end
                    for part in filter(None, [memoryview(data)[:first], memoryview(data)[first:end]]):
                        pending.write(part)
                        block, pending = pending.getvalue(), io.BytesIO()
                        block = block.removeprefix(codecs.BOM_UTF8) if line == 1 else block
                        for lines, count in _few_lines(block):
                            yield line, lines
                            line += count
                        del block, lines
                pending.write(memoryview(data)[end:])
                if pending.tell() > MAX_RECORD_BYTES:
                    raise self.error(line, f"this line is longer than the limit of {MAX_RECORD_BYTES:,} bytes")
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                pending.write(error.object[: error.start].decode(self.encoding, "replace").encode())
            raise self.error(line + count_lines(pending.getvalue()), self._wrong_encoding) from None
        if pending.getvalue().endswith(b"\x1a"):  # DOS programs end a file with Ctrl-Z.
            pending.truncate(pending.seek(-1, io.SEEK_END))
        pending.write(b"\n")
        if (rest := pending.getvalue().removeprefix(codecs.BOM_UTF8 if line == 1 else b"")) != b"\n":
            yield line, rest

    def head(self, size: int) -> bytes:
        """Returns whole lines from the start: at least `size` bytes of them, unless the file is shorter.

        In a long line, letters stand for all that is not ASCII, since one emoji makes a `str` four times as large.
        """
        parts, total = [], 0
        for _, block in self.blocks(size=size):
            parts.append(block.translate(_AS_ASCII) if len(block) > LONG_BYTES else block)
            if (total := total + len(block)) >= size:
                break
        return b"".join(parts)

    def parts(self, advance: Callable[[int], None]) -> Iterator[bytes]:
        """Yields the text as UTF-8, in parts that may end anywhere. A UTF-8 file's bytes are not validated."""
        try:
            yield from self._utf8(advance, None)
        except UnicodeError:
            raise PipelineError(f"{self.file.name}: {self._wrong_encoding}") from None

    @property
    def _wrong_encoding(self) -> str:
        return f"this is not {self.encoding} text. Set `encoding:` to the file's own"

    def _utf8(self, advance: Callable[[int], None] | None, size: int | None) -> Iterator[bytes]:
        if self.encoding == "utf-8":
            yield from read_bytes(self.file, advance, size)
            return
        decoder = codecs.getincrementaldecoder(self.encoding)()
        for data in read_bytes(self.file, advance, size):
            yield decoder.decode(data).encode()
        yield decoder.decode(b"", final=True).encode()


def read_bytes(
    file: DataFile, advance: Callable[[int], None] | None = None, size: int | None = None
) -> Iterator[bytes]:
    """Yields a file's bytes in parts of `size`, and inflates them if the file is compressed with gzip or zstd."""
    done, compression = 0, None
    try:
        with file.path.open("rb") as raw, _inflated(raw, compression := compression_of(raw.peek())) as stream:
            while data := stream.read(size or BLOCK_BYTES):
                if advance:
                    advance(raw.tell() - done)
                    done = raw.tell()
                yield data
    except (gzip.BadGzipFile, EOFError, zlib.error, zstd.ZstdError) as error:
        raise PipelineError(f"{file.name}: this {compression} file is damaged or cut short ({error})") from None
    except OSError as error:
        raise PipelineError(f"{file.name}: cannot be read: {error.strerror or error}") from None
    if advance:
        advance(max(file.size - done, 0))


def _inflated(raw: io.BufferedReader, compression: str | None) -> io.BufferedIOBase:
    if compression == "zstd":
        return zstd.ZstdFile(raw, options=ZSTD_OPTIONS)
    return gzip.GzipFile(fileobj=raw) if compression == "gzip" else raw


def open_text(file: DataFile, encoding: str | None, scan: TableScan) -> TextFile:
    if not (encoding := encoding or detect_encoding(read_bytes(file, size=_SCAN_BYTES))):
        raise PipelineError(
            f"{file.name}: this is not UTF-8, UTF-16, UTF-32 or Windows-1252 text. Set `encoding:` to the file's own, "
            f"such as cp1250, cp1251 or shift_jis. {_NOT_TEXT}"
        )
    if encoding != "utf-8":
        scan.note(f"encoding {'Windows-1252' if encoding == 'cp1252' else encoding}", file)
    return TextFile(file, encoding)


def detect_encoding(parts: Iterator[bytes]) -> str | None:
    """Returns the encoding that charset-normalizer finds for a file's bytes, or None if none matches."""
    from charset_normalizer import from_bytes

    matches = from_bytes(
        _excerpt(parts), cp_isolation=_ENCODINGS, threshold=_MOST_CHAOS["utf_8"], preemptive_behaviour=False
    )
    for match in sorted(matches, key=lambda match: (not match.bom, _ENCODINGS.index(match.encoding))):
        if match.bom or match.chaos < _MOST_CHAOS.get(match.encoding, _USUAL_CHAOS):
            return _codec(match.encoding)
    return None


def _excerpt(parts: Iterator[bytes]) -> bytes:
    """Returns the first pieces that are not plain ASCII. The others say nothing, and would drown these."""
    head = next(parts, b"")
    start = head if not head.isascii() or b"\0" in head else next(filterfalse(bytes.isascii, parts), b"")
    pieces = _PIECE.findall(start + next(parts, b""))
    if next(parts, None):
        pieces.pop()  # It may end within a character.
    return b"".join([piece for piece in pieces if not piece.isascii() or b"\0" in piece][:_MOST_PIECES])


def check_text(text: TextFile, line: int, block: bytes) -> None:
    """Refuses a block that has a NUL byte or is not UTF-8. The block begins at `line`."""
    if (at := block.find(b"\0")) >= 0:
        cause = f"there is a NUL byte, so the file is damaged, is not text, or needs `encoding:`. {_NOT_TEXT}"
        raise text.error(line + count_lines(block[:at]), cause)
    at = len(block) if block.isascii() else 0
    try:
        while at < len(block):
            at += codecs.utf_8_decode(block[at : at + _SCAN_BYTES], "strict", at + _SCAN_BYTES >= len(block))[1]
    except UnicodeDecodeError as error:
        at += error.start
        line += count_lines(block[:at])
        raise text.error(
            line,
            f"the byte 0x{block[at]:02X} is not UTF-8. Set `encoding:` to the file's own, such as cp1252, "
            "cp1250, cp1251 or shift_jis; or repair the line, if the rest is UTF-8",
        ) from None
