"""The `on_request` source, whose samples are the files that trainers name and the data that they send."""

import os
import stat
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar

from feedline import InvalidRequestError
from feedline_server.core.allowance import reserve
from feedline_server.core.definition import definition
from feedline_server.core.errors import BadSampleError, PipelineError
from feedline_server.core.samples import ENCODED_IMAGE, Column, Ids, Schema, Slice
from feedline_server.sources.base import Source
from feedline_server.sources.context import Context
from feedline_server.sources.folders.image_files import NO_SUCH_FILE, ImageFile, read_image_files
from feedline_server.sources.reader import Reader, SubsetReader
from feedline_server.storage import Location, ObjectPath, ObjectReader, Place
from feedline_server.storage.paths import encoded
from feedline_server.storage.reader import states
from feedline_server.storage.watch import Watch

_TYPICAL_FILE_BYTES = 256 << 10
_NO_SUCH_FILE = "there is no such file under the source's root"


@definition
class OnRequest(Source, name="on_request"):
    """Has no samples of its own, and serves `client.load`. Nothing is scanned, so files may appear at any time.

    Attributes:
        path: The folder that file names start from, and cannot leave. Without it, trainers can only send data.
    """

    loads: ClassVar[bool] = True

    path: Location | None = None

    def open(self, context: Context) -> Reader:
        root = None if self.path is None else context.resolve(self.path).absolute()
        if root is not None and not root.is_dir():
            raise PipelineError(f"{root}: no such folder")
        return RequestReader({"image": ENCODED_IMAGE}, {}, {}, 0, root)


class RequestReader(Reader):
    """Reads the items of one request. In an image or mask field, a `str` names a file under `root`."""

    def __init__(
        self, schema: Schema, columns: Mapping[str, Column], lengths: Mapping[str, Ids], rows: int, root: Place | None
    ) -> None:
        self.schema, self.root, self.fingerprint = schema, root, {}
        self._columns, self._lengths, self._rows = columns, lengths, rows
        self._pictures = [name for name, field in schema.items() if field.kind != "data" and field.is_text]
        self.main_field = next((name for name, field in schema.items() if field.kind == "image"), None)
        self.sample_bytes = _TYPICAL_FILE_BYTES * len(self._pictures) + 1

    def __len__(self) -> int:
        return self._rows

    def keys(self, ids: Ids) -> list[str]:
        firsts = self._columns[self.main_field][ids] if self.main_field else ids
        return [first if isinstance(first, str) else f"item {i}" for i, first in zip(ids, firsts, strict=True)]

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        for name in fields:
            reserve(len(samples) * self._columns[name][:1].nbytes)
            column = samples.fields[name] = self._columns[name][samples.ids]
            if name in self._lengths:
                samples.lengths[name] = self._lengths[name][samples.ids]
            if name in self._pictures:
                names = {row: file for row, file in enumerate(column) if isinstance(file, str)}
                files = _find(self.root, names, samples, watch)
                contents = read_image_files(list(files.values()), ObjectReader(), watch)
                for row, content in zip(files, contents, strict=True):
                    if isinstance(content, BadSampleError):
                        samples.mark_bad(row, content.reason, content.cause)
                    else:
                        column[row] = content


class NamedFilesReader(SubsetReader):
    """Reads the samples of an image folder that a trainer has named. Links may not lead out of the root.

    `ids` has -1 for each name that the folder does not have.
    """

    def __init__(self, inner: Reader, ids: Ids, names: Sequence[str]) -> None:
        super().__init__(inner, ids.clip(0))
        self._names, self._listed = names, ids >= 0

    def keys(self, ids: Ids) -> list[str]:
        return [self._names[index] for index in ids.tolist()]

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        listed = self._listed[samples.ids].tolist()
        # A bucket has no links, so what is listed there needs no second look.
        rows = [row for row in range(len(samples)) if not (listed[row] and isinstance(self.root, ObjectPath))]
        for row in _find(self.root, dict(zip(rows, self.keys(samples.ids[rows]), strict=True)), samples, watch):
            if not listed[row]:
                samples.mark_bad(row, "missing", "it is not a sample of this pipeline; on_request reads any file")
        if not samples.bad:  # Nothing stands in for a bad item, so the request has failed.
            super().read(samples, fields, watch)


def _find(root: Place | None, names: Mapping[int, str], samples: Slice, watch: Watch) -> dict[int, ImageFile]:
    """Returns the named files under `root` by row, and marks the other rows as bad.

    Its messages never reveal whether a file exists outside the root.
    """
    for name in names.values():
        if root is None:
            raise InvalidRequestError(f"{name!r} cannot be read: the source has no `path`, so send the image's bytes")
        if os.path.isabs(name) or os.path.normpath(name).split("/")[0] == "..":
            raise _refusal(name)
    files: dict[int, ImageFile] = {}
    if isinstance(root, ObjectPath):
        found = states({name: str(root / name) for name in names.values()}, watch)
        for row, name in names.items():
            if (state := found.get(name)) is None:
                samples.mark_bad(row, "missing", _NO_SUCH_FILE)
            else:
                files[row] = encoded(root / name), name, *state
    elif root is not None:
        for row, name in names.items():
            try:
                path, size = watch(name, partial(_confined, root, name))
                files[row] = path, name, size, 0
            except BadSampleError as error:
                samples.mark_bad(row, error.reason, error.cause)
    return files


def _refusal(name: str) -> InvalidRequestError:
    return InvalidRequestError(f"{name!r} leads out of the source's root; names are relative to it and stay inside")


def _confined(root: Path, name: str) -> tuple[bytes, int]:
    """Returns the path and size of a local file. Raises if a link leads out of `root`."""
    path = os.fspath(root)
    try:
        # This costs one system call for each part. The costlier realpath is called only for links and "..".
        for part in name.split("/"):
            path = f"{path}/{part}"
            status = os.lstat(path)
            if part == ".." or stat.S_ISLNK(status.st_mode):
                path = os.path.realpath(path)
                if not Path(path).is_relative_to(os.path.realpath(root)):
                    raise _refusal(name)
                status = os.lstat(path)
    except InvalidRequestError:
        raise
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno not in NO_SUCH_FILE:
            raise
        raise BadSampleError("missing", _NO_SUCH_FILE) from None
    if not stat.S_ISREG(status.st_mode):
        raise BadSampleError("unsupported", "it is not a regular file")
    return os.fsencode(path), status.st_size
