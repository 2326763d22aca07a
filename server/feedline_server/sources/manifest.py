"""Reads a table's column of file names as the images or sounds that it names."""

import os
import stat
from array import array
from collections.abc import Collection, Sequence
from itertools import chain

import numpy as np

from feedline_server.core.errors import BadSampleError, PipelineError
from feedline_server.core.fingerprint import PICTURES, digest, digest_of_value
from feedline_server.core.samples import ENCODED_IMAGE, Field, Ids, Slice
from feedline_server.host.progress import silent
from feedline_server.sources.context import Context
from feedline_server.sources.folders.image_files import (
    NO_SUCH_FILE,
    ImageFile,
    digest_of_files,
    read_image_files,
    sample_of,
)
from feedline_server.sources.reader import Reader, ReaderWrapper
from feedline_server.sources.scanning import scan_as_text
from feedline_server.storage import FileState, ObjectPath, Place, is_url, place_of
from feedline_server.storage.reader import states
from feedline_server.storage.watch import Watch, retrying

_ABSENT = -1
_NOTHING = FileState(_ABSENT, 0)
_ASKED_AT_ONCE = 2048


class Manifest(ReaderWrapper):
    """Wraps a reader, and replaces the file names in one field by the files' bytes.

    The files are looked up once, like those of an image folder. A file that is absent then is a bad sample, and one
    that vanishes or changes later is a fault of the storage.
    """

    def __init__(
        self,
        inner: Reader,
        name: str,
        root: Place,
        context: Context,
        step: str = "decode_image",
        field: Field = ENCODED_IMAGE,
    ) -> None:
        """`step` is named in messages, and `field` is the type of the files' bytes."""
        super().__init__(inner)
        self._name = name
        self._root = root.absolute()
        self._objects, progress = context.object_reader(), context.progress
        numbers = array("q")
        with progress(f"Looking up the files under {name}", "files", len(inner)) as advance:
            for block in scan_as_text(inner, name, silent, step):
                for start in range(0, len(block), _ASKED_AT_ONCE):
                    numbers.extend(chain.from_iterable(self._states(files := block[start : start + _ASKED_AT_ONCE])))
                    advance(len(files))
        self._sizes, self._versions = np.frombuffer(numbers, np.int64).reshape(-1, 2).T
        found = self._sizes[self._sizes != _ABSENT]
        if not len(found):
            example = next(filter(None, next(scan_as_text(inner, name, progress, step))), "")
            stems = ". If the names lack their extension, `join` the folder with this table instead"
            raise PipelineError(
                f'{step}: none of the files under "{name}" exists, such as {self._root / example}. '
                f"Set `root:` to the folder that their names start from{'' if os.path.splitext(example)[1] else stems}"
            )
        self.cached, self.schema = False, inner.schema | {name: field}
        self.sample_bytes += int(found.mean())
        sizes = digest_of_value([inner.fingerprint.get("sizes"), digest(self._sizes)])
        sampled = self._sampled(int(found.mean()))
        pictures = digest_of_value([inner.fingerprint.get(PICTURES), digest_of_files(sampled, self._objects, progress)])
        self.fingerprint = {**inner.fingerprint, "sizes": sizes, PICTURES: pictures}
        if absent := len(inner) - len(found):
            self.notes = [*inner.notes, f'{absent:,} of the files under "{name}" do not exist, and are bad samples']

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        self.inner.read(samples, fields, watch)
        if self._name not in fields:
            return
        images = np.empty(len(samples), object)
        names, listed = [*map(os.fsdecode, samples.fields[self._name])], self._listed(samples.ids)
        rows = [row for row, (size, _) in enumerate(listed) if size != _ABSENT]
        files = [(os.fsencode(self._path(names[row])), names[row], *listed[row]) for row in rows]
        contents = dict(zip(rows, read_image_files(files, self._objects, watch), strict=True))
        for row, file in enumerate(names):
            content = contents[row] if row in contents else BadSampleError("missing", "there is no such file")
            if isinstance(content, BadSampleError):
                samples.mark_bad(row, content.reason, f"{file}: {content.cause}")
            else:
                images[row] = content
        samples.fields[self._name] = images

    def stamps(self, ids: Ids) -> list[str]:
        pairs = zip(self.inner.stamps(ids), self._listed(ids), strict=True)
        return [f"{stamp} {self._root} {state}" for stamp, state in pairs]

    def _sampled(self, mean_size: int) -> list[ImageFile]:
        there = np.flatnonzero(self._sizes != _ABSENT)
        self.inner.read(samples := self.inner.slice(there[sample_of(len(there), mean_size)]), [self._name], retrying)
        files = zip(map(os.fsdecode, samples.fields[self._name]), self._listed(samples.ids), strict=True)
        return [(os.fsencode(self._path(name)), name, *state) for name, state in files]

    def _listed(self, ids: Ids) -> list[tuple[int, int]]:
        return list(zip(self._sizes[ids].tolist(), self._versions[ids].tolist(), strict=True))

    def _path(self, file: str) -> str:
        """Resolves a relative path, an absolute path or a URL. Returns "" for a name that no file can have."""
        file = file.replace("\\", "/")  # Windows writes backslashes.
        if is_url(file):
            try:
                return str(place_of(file))
            except ValueError:
                return ""
        if isinstance(self._root, ObjectPath):
            return str(self._root / file)  # Data in a bucket has no business naming this machine's files.
        return os.path.join(self._root, file)

    def _states(self, files: Sequence[str | None]) -> list[FileState]:
        paths = [self._path(file) if file else "" for file in files]
        remote = states({path: path for path in paths if is_url(path)}, retrying)
        return [(remote[path] or _NOTHING) if path in remote else _local_state(path) for path in paths]


def _local_state(path: str) -> FileState:
    try:
        status = os.stat(path)
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno not in NO_SUCH_FILE:
            raise
        return _NOTHING
    return FileState(status.st_size if stat.S_ISREG(status.st_mode) else _ABSENT, status.st_mtime_ns % (1 << 63))
