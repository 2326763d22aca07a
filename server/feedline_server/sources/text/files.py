"""Reads a text file, gzipped or not and in any encoding, as blocks of whole lines in UTF-8."""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from feedline_server.core.errors import PipelineError
from feedline_server.sources.tabular.chunks import MAX_RECORD_BYTES, DataFile
from feedline_server.storage import Place
from feedline_server.storage.compression import compression_of

BLOCK_BYTES = 8 << 20
_SAMPLE_BYTES = 64 << 10
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# These are never chosen. They are offered to the detector so that their text is not taken for Windows-1252.
_OTHER_ENCODINGS = ("cp1250", "cp1251", "cp1254", "cp1257", "cp932", "gb18030", "mac-roman")
_UTF8_LETTER_OR_SIGN = re.compile(rb"[\xc2-\xc5][\x80-\xbf]|\xe2[\x80-\xbf]{2}")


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


class FileNotes:
    """Collects lines for the start-up summary, and says each thing once however many files it holds for."""

    def __init__(self) -> None:
        self._files: dict[str, dict[str, None]] = {}
        self.corrected: set[str] = set()
        """The rules that make the rows differ from those of release 0.1.0, as in `TableScan.corrected`."""

    def add(self, note: str, file: DataFile, corrected: str | None = None) -> None:
        if corrected:
            self.corrected.add(corrected)
        self._files.setdefault(note, {})[file.name] = None

    def lines(self) -> list[str]:
        return [
            f"{next(iter(names))}{f' and {len(names) - 1} more' if len(names) > 1 else ''}: {note}"
            for note, names in self._files.items()
        ]


def open_text(file: DataFile, encoding: str | None, notes: FileNotes) -> TextFile:
    text = TextFile(file, encoding or _detect(file))
    if text.encoding != "utf-8":
        notes.add(f"encoding {'Windows-1252' if text.encoding == 'cp1252' else text.encoding}", file)
    return text


def _detect(file: DataFile) -> str:
    """Returns a form of Unicode or Windows-1252, and refuses a file in any other encoding."""
    if not (sample := _sample(file)):
        return "utf-8"
    import chardet

    found = chardet.detect(
        sample, include_encodings=(*_UNICODE, "cp1252", *_OTHER_ENCODINGS), no_match_encoding=None, compat_names=False
    )["encoding"]
    if found in _UNICODE:
        return found.removesuffix("-sig")
    if any(map(_UTF8_LETTER_OR_SIGN.search, read_bytes(file))):
        return "utf-8"  # The file is UTF-8 with some damaged lines, which its reader will name.
    # Code pages share letters: "José" has the same bytes in three of them, and the detector may name any.
    if found and sample.decode(found, "replace") == sample.decode("cp1252", "replace"):
        return "cp1252"
    text = TextFile(file, "utf-8")
    for line, block in text.blocks():
        check_text(text, line, block)
    return "utf-8"


def _sample(file: DataFile) -> bytes:
    """Returns the first lines that are not ASCII. The others say nothing about the encoding, and would drown these."""
    parts = read_bytes(file, size=_SAMPLE_BYTES)
    for index, part in enumerate(parts):
        if not index and b"\0" in part:  # UTF-16 and UTF-32 cannot be split into lines as bytes.
            return part
        if not part.isascii():
            return b"".join(line for line in (part + next(parts, b"")).splitlines(keepends=True) if not line.isascii())
    return b""


def check_text(text: TextFile, line: int, block: bytes) -> None:
    """Refuses a block that has a NUL byte or is not UTF-8. The block begins at `line`."""
    if (at := block.find(b"\0")) >= 0:
        raise text.error(
            line + count_lines(block[:at]),
            "there is a NUL byte, so the file is damaged or is not text. A workbook must be saved as CSV first, and "
            "an archive other than gzip unpacked",
        )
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
