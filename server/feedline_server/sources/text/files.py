"""Reads a text file, gzipped or not and in any encoding, as blocks of whole lines in UTF-8."""

import codecs
import gzip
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
from feedline_server.storage.compression import compression_of

BLOCK_BYTES = 8 << 20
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
_NOT_TEXT = "A workbook must be saved as CSV first, and an archive other than gzip unpacked"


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
    """Quotes and shortens a value for a message."""
    return json.dumps(value if len(value) <= 60 else value[:57] + "...", ensure_ascii=False)


def count_lines(data: bytes) -> int:
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)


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
        """Yields blocks of whole lines, each with its first line's number. A UTF-8 file's bytes are not validated."""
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
            raise self.error(line, self._wrong_encoding) from None
        # DOS programs end a file with Ctrl-Z.
        rest = b"".join(pending).removesuffix(b"\x1a")
        if rest := rest.removeprefix(codecs.BOM_UTF8) if line == 1 else rest:
            yield line, rest + b"\n"

    def head(self, size: int) -> bytes:
        """Returns whole lines from the start: at least `size` bytes of them, unless the file is shorter."""
        parts, total = [], 0
        for _, block in self.blocks(size=size):
            parts.append(block)
            if (total := total + len(block)) >= size:
                break
        return b"".join(parts)

    def characters(self, advance: Callable[[int], None]) -> Iterator[str]:
        """Yields the text in parts that may end anywhere. Bytes that are not UTF-8 become surrogates."""
        try:
            yield from codecs.iterdecode(self._utf8(advance, None), "utf-8", "surrogateescape")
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
    """Yields a file's bytes in parts of `size`, and inflates them if the file is gzipped."""
    done = 0
    try:
        with file.path.open("rb") as raw, gzip.GzipFile(fileobj=raw) as unzipped:
            stream = unzipped if compression_of(raw.peek()) == "gzip" else raw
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
    try:
        if not block.isascii():
            block.decode()
    except UnicodeDecodeError as error:
        line += count_lines(block[: error.start])
        raise text.error(
            line,
            f"the byte 0x{block[error.start]:02X} is not UTF-8. Set `encoding:` to the file's own, such as cp1252, "
            "cp1250, cp1251 or shift_jis; or repair the line, if the rest is UTF-8",
        ) from None
