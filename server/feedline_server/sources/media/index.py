"""Keeps a few small values for each file of a folder in the cache, such as where a video's frames lie."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from feedline._display.terminal import counted
from feedline_server.cache.fill import UnfilledError
from feedline_server.cache.packs import PackWriter
from feedline_server.cache.reading import ReadableSamples
from feedline_server.cache.work import CachedWork, Compute, InputFailedError, OnSamples, keys_of
from feedline_server.core.errors import BadSampleError, StorageError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.keyed import RandomKeys
from feedline_server.core.nesting import as_array, flatten
from feedline_server.core.samples import Ids, Slice
from feedline_server.sources.context import Context
from feedline_server.sources.media.files import MediaFile
from feedline_server.sources.media.folder import MediaFiles
from feedline_server.sources.media.workers import Decoders
from feedline_server.storage.paths import canonical
from feedline_server.storage.watch import Watch, retrying

Describe: TypeAlias = Callable[..., Mapping[str, Any]]
"""Is called in a worker with a `MediaFile` and the options, and returns numbers, bytes or arrays by name."""


class FileIndex:
    """What a function says about each file. Opening it raises `UnfilledError` until all files have been through it."""

    def __init__(
        self, files: MediaFiles, function: Describe, version: str, context: Context, options: tuple[object, ...] = ()
    ) -> None:
        """Change `version` whenever the function gives other values."""
        recipe = {
            "folder": canonical(files.root),
            "format": f"{function.__name__} {version}",
            "options": repr(options),
        }
        key = digest_of_value([recipe, files.listing.fingerprint()])
        self._cache = context.open_cache(key, lambda: _IndexWork(files, function, options, recipe, context))
        fill, self._count = self._cache.fill, len(files)
        if not fill.contents.whole:
            raise UnfilledError(fill)
        self._schema = ReadableSamples(fill, f"{files.root}: none of the files can be read").schema
        self.notes = []
        if failed := len(fill.contents.failures):
            self.notes = [f"{counted(failed, 'file')} failed, and each is one bad sample. A restart tries them again"]

    def read(self, numbers: Ids, names: Collection[str], watch: Watch) -> Slice:
        """Returns a row for each of some files. The rows of files that have failed are bad."""
        rows = Slice(numbers, RandomKeys(0, 0, numbers))
        self._cache.read(rows, {name: self._schema[name] for name in names}, watch)
        return rows

    def columns(self, names: Collection[str]) -> Slice:
        return self.read(np.arange(self._count), names, retrying)


class _IndexWork(CachedWork):
    unit = "files"
    often_quick = True
    claimed_together = packed_together = 64

    def __init__(
        self,
        files: MediaFiles,
        function: Describe,
        options: tuple[object, ...],
        recipe: Mapping[str, str],
        context: Context,
    ) -> None:
        self._files, self._describe = files, partial(_describe, function, options)
        self._decoders = Decoders(context)
        self.what, self.recipe = f"the index of {files.root}", recipe
        self.lanes, self.max_failed_fraction = context.settings.threads, context.pipeline.max_bad_fraction
        self.keys = keys_of(self._stamps())
        self.weights = np.asarray(files.listing.sizes).clip(0) + 1
        # Several lanes should have work even if there are only a few long videos.
        self.claimed_together = min(self.claimed_together, max(len(files) // 64, 1))

    def name(self, index: int) -> str:
        return self._files.names[index]

    def lane(self, stopped: Callable[[], bool]) -> AbstractContextManager[Compute]:
        return nullcontext(partial(self._compute, stopped))

    def _compute(self, stopped: Callable[[], bool], inputs: Ids, pack: Path, report: OnSamples) -> None:
        """Ends the pack before a file that fails, unless that is the first."""
        with PackWriter(pack) as writer:

            def is_over() -> bool:
                report(writer.samples, writer.size)  # A long file takes a while, and has a deadline of its own.
                return stopped()

            for number in inputs.tolist():
                file = self._files.file(number)
                if error := retrying(file.key, partial(self._add, file, writer, is_over), StorageError):
                    if writer.samples:
                        break
                    raise InputFailedError(error.cause, reason=error.reason)
                writer.end_input(self.keys[number].tobytes())
                report(writer.samples, writer.size)
            self.dependencies.commit(writer)

    def _add(self, file: MediaFile, writer: PackWriter, stopped: Callable[[], bool]) -> BadSampleError | None:
        with self._decoders.map(self._describe, [file], lambda _: file.key, stopped) as (values,):
            if isinstance(values, BadSampleError):
                return values
            writer.add(*flatten(values, as_array))
        return None

    def _stamps(self) -> Iterator[tuple[bytes, bytes]]:
        for number in range(len(self._files)):
            yield self._files.listing.name(number), repr(tuple(self._files.file(number).state)).encode()


def _describe(function: Describe, options: tuple[object, ...], file: MediaFile) -> Mapping[str, Any]:
    return function(file, *options)
