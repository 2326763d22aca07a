"""Builds the index of some files in a folder of the cache."""

import errno
import hashlib
import shutil
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest
from feedline_server.host.progress import Progress
from feedline_server.sources.tabular.chunks import Chunks, DataFile, Scan
from feedline_server.sources.tabular.columns import summarize
from feedline_server.sources.tabular.layout import PARTS
from feedline_server.sources.tabular.settings import Settings
from feedline_server.sources.tabular.survey import Survey
from feedline_server.sources.tabular.writer import Writer
from feedline_server.storage.paths import open_raw, state_of

_BLOCK_BYTES = 4 << 20
_WRITE_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)


def index_files(
    files: Sequence[DataFile],
    parse: Callable[[Sequence[DataFile], Scan], Chunks],
    settings: Settings,
    where: str,
    progress: Progress,
    folder: Path,
) -> dict[str, Any]:
    """Write the index's parts, and give its layout, its notes, a digest of the files and how it has typed them."""
    with ExitStack() as stack:
        parts = {name: stack.enter_context((folder / name).open("wb")) for name in PARTS}
        survey = Survey(settings, stack.enter_context(tempfile.TemporaryFile(dir=folder)), parts)
        # Hashing runs beside the parser, so the two mostly share one read of the disk.
        hashing, stopped = stack.enter_context(ThreadPoolExecutor(1, "feedline-digest")), threading.Event()
        stack.callback(stopped.set)
        content = hashing.submit(_digest, files, stopped)
        try:
            with (
                tempfile.TemporaryDirectory(dir=folder) as scratch,
                progress(f"Reading {where}", "bytes", sum(file.size for file in files)) as advance,
            ):
                scan = Scan(advance, Path(scratch))
                for chunk in parse(files, scan):
                    survey.add(chunk)
                content.result()
        except (PipelineError, OSError) as error:
            _refuse_changed(files)  # The likelier cause, if one has.
            if isinstance(error, OSError) and error.errno not in _WRITE_FAULTS:
                raise PipelineError(f"{where}: cannot be read: {error}") from None
            raise
        _refuse_changed(files)

        columns = survey.columns(where)
        writer = Writer(columns, parts)
        if (needed := writer.row_bytes * survey.total) > (free := shutil.disk_usage(folder).free):
            raise OSError(errno.ENOSPC, f"it needs at least {needed:,} bytes, and {free:,} are free")
        with progress(f"Indexing {where}", "rows", survey.total) as advance:
            layout = writer.write(survey, [file.name for file in files if file not in scan.companions], advance)
    return {
        "layout": layout.to_plain(),
        "notes": [*scan.notes, *summarize(columns)],
        "digest": content.result(),
        "corrected": sorted(scan.corrected.union(*(column.corrected for column in columns))),
        "wide": [column.name for column in columns if column.wide],
        "units": {column.name: column.time[1] for column in columns if column.time},
    }


def _digest(files: Sequence[DataFile], stopped: threading.Event) -> str:
    digests = bytearray()
    for file in files:
        hasher = hashlib.sha256()  # Twice as fast as BLAKE2 on processors that have instructions for it.
        try:
            with open_raw(file.path) as stream:
                while not stopped.is_set() and (block := stream.read(_BLOCK_BYTES)):
                    hasher.update(block)
        except OSError as error:
            raise PipelineError(f"{file.name}: cannot read the file: {error.strerror}") from None
        digests += hasher.digest()
        if stopped.is_set():
            break
    return digest(digests)


def _refuse_changed(files: Sequence[DataFile]) -> None:
    """An object passes, since each read of it has checked its ETag."""
    for file in files:
        try:
            state = state_of(file.path)
        except OSError as error:
            raise PipelineError(f"{file.name}: cannot read the file: {error.strerror}") from None
        if state != file.state:
            raise PipelineError(
                f"{file.name}: the file changed while it was being indexed. Start again once it is fully written"
            ) from None
