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

from feedline_server.core.errors import PipelineError
from feedline_server.host.progress import Advance
from feedline_server.sources.tabular.chunks import MAX_RECORD_BYTES, DataFile
from feedline_server.storage import Place

BLOCK_BYTES = 8 << 20
_ESCAPED_CELL = re.compile(rb'"((?:[^"\\]++|\\.)*+)("?)', re.DOTALL)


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
            raise self.error(line, self._wrong_encoding) from None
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

    def characters(self, advance: Advance) -> Iterator[str]:
        """The text in parts that may end anywhere. Bytes that are not UTF-8 become surrogates."""
        try:
            yield from codecs.iterdecode(self._utf8(advance, None), "utf-8", "surrogateescape")
        except UnicodeError:
            raise PipelineError(f"{self.file.name}: {self._wrong_encoding}") from None

    @property
    def _wrong_encoding(self) -> str:
        return f"this is not {self.encoding} text. Set `encoding:` to the file's own"

    def _utf8(self, advance: Advance | None, size: int | None) -> Iterator[bytes]:
        if self.encoding == "utf-8":
            yield from read_bytes(self.file, advance, size)
            return
        decoder = codecs.getincrementaldecoder(self.encoding)()
        for data in read_bytes(self.file, advance, size):
            yield decoder.decode(data).encode()
        yield decoder.decode(b"", final=True).encode()


class EscapedTextFile(TextFile):
    """A CSV file whose quoted cells escape quotes and backslashes with a backslash, read as if it doubled quotes."""

    def blocks(self, advance: Advance | None = None, size: int | None = None) -> Iterator[tuple[int, bytes]]:
        opening = b""

        def doubled(cell: re.Match[bytes]) -> bytes:
            nonlocal opening
            opening = b"" if cell[2] else b'"'
            return b'"' + b"\\".join(part.replace(b'\\"', b'""') for part in cell[1].split(b"\\\\")) + cell[2]

        for line, block in super().blocks(advance, size):
            added = len(opening)  # A cell may go on from the block before.
            yield line, _ESCAPED_CELL.sub(doubled, opening + block)[added:]


def read_bytes(file: DataFile, advance: Advance | None, size: int | None) -> Iterator[bytes]:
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
