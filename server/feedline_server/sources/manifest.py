"""A column of file names, read as the images that it names."""

import os
import stat
from collections.abc import Collection
from pathlib import Path

import numpy as np

from feedline_server.errors import BadSampleError, PipelineError
from feedline_server.fingerprint import digest, digest_of_value
from feedline_server.progress import Progress
from feedline_server.samples import ENCODED_IMAGE, Ids, Slice
from feedline_server.sources.base import Reader
from feedline_server.sources.image_files import NO_SUCH_FILE, read_image_file
from feedline_server.sources.scanning import scan_as_text
from feedline_server.sources.views import View
from feedline_server.watch import Watch, retrying

_ABSENT = -1


class Manifest(View):
    """The files are looked up once, like those of an image folder: one that is absent then is a bad sample, and one
    that goes or changes later is a fault of the storage."""

    def __init__(self, inner: Reader, name: str, root: Path, progress: Progress) -> None:
        super().__init__(inner)
        self._name = name
        self._root = root.absolute()
        blocks = scan_as_text(inner, name, progress, "decode_image")
        self._sizes = np.fromiter((self._state(file)[0] for block in blocks for file in block), np.int64, len(inner))
        found = self._sizes[self._sizes != _ABSENT]
        if not len(found):
            example = next(filter(None, next(scan_as_text(inner, name, progress, "decode_image"))), "")
            raise PipelineError(
                f'decode_image: none of the files under "{name}" exists, such as {self._root / example}. '
                "Set `root:` to the folder that their names start from"
            )
        self.cached, self.schema = False, inner.schema | {name: ENCODED_IMAGE}
        self.sample_bytes += int(found.mean())
        sizes = digest_of_value([inner.fingerprint.get("sizes"), digest(self._sizes)])
        self.fingerprint = {**inner.fingerprint, "sizes": sizes}
        if absent := len(inner) - len(found):
            self.notes = [*inner.notes, f'{absent:,} of the files under "{name}" do not exist, and are bad samples']

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        self.inner.read(samples, fields, watch)
        if self._name not in fields:
            return
        images = np.empty(len(samples), object)
        sizes = self._sizes[samples.ids].tolist()
        for row, (value, size) in enumerate(zip(samples.fields[self._name], sizes, strict=True)):
            file = os.fsdecode(value)
            try:
                if size == _ABSENT:
                    raise BadSampleError("missing", "there is no such file")
                images[row] = read_image_file(self._path(file), file, size, watch)
            except BadSampleError as error:
                samples.mark_bad(row, error.reason, f"{file}: {error.cause}")
        samples.fields[self._name] = images

    def stamps(self, ids: Ids) -> list[str]:
        self.inner.read(samples := self.slice(ids), [self._name], retrying)
        states = (self._state(os.fsdecode(file)) for file in samples.fields[self._name])
        return [f"{stamp} {self._root} {state}" for stamp, state in zip(self.inner.stamps(ids), states, strict=True)]

    def _path(self, file: str) -> bytes:
        return os.fsencode(os.path.join(self._root, file.replace("\\", "/")))  # Windows writes backslashes.

    def _state(self, file: str | None) -> tuple[int, int]:
        """The size and the time of the last change."""
        if not file:
            return _ABSENT, 0
        try:
            status = os.stat(self._path(file))
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno not in NO_SUCH_FILE:
                raise
            return _ABSENT, 0
        return status.st_size if stat.S_ISREG(status.st_mode) else _ABSENT, status.st_mtime_ns
