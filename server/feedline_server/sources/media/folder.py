"""Lists the files in a folder of videos or sounds, and adds their labels to the decoded samples."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from feedline_server.core.samples import Field, Ids, Slice
from feedline_server.sources.base import Source
from feedline_server.sources.cached_source import CachedSourceReader
from feedline_server.sources.context import Context
from feedline_server.sources.folders.class_folders import FolderLabels, classes_in, refuse_splits, require_folder
from feedline_server.sources.folders.listing import FileFilter, as_text, extension_of, list_folder
from feedline_server.sources.generated import open_generated
from feedline_server.sources.reader import Reader, ReaderWrapper
from feedline_server.storage.watch import Watch

_REVISION = 1
_VIDEOS = frozenset(b"mp4 m4v mov mkv webm avi mpg mpeg mts m2ts wmv flv ogv 3gp 3g2 mxf y4m".split())
_SOUNDS = frozenset(b"wav wave w64 flac mp3 ogg oga opus m4a aac aif aiff aifc au caf wma amr sph wv mka".split())
_TRANSPORT_PACKET = 188


class MediaFiles:
    """The listed files of a folder of videos or sounds, and their labels."""

    def __init__(self, source: Source, root: Path, wanted: FileFilter, noun: str, context: Context) -> None:
        require_folder(root)
        refuse_splits(source, root, wanted)
        listing = list_folder(root, wanted, context.progress, f"Listing {root}")
        classes = classes_in(listing, source, root, noun, context)
        self._context, self._root = context, root.absolute()
        self._labels = None if classes is None else FolderLabels(listing, classes)
        self._notes = listing.notes
        names = [*map(listing.name, range(len(listing)))]
        self.names = [*map(as_text, names)]
        self.paths = [os.fsdecode(listing.root + name) for name in names]

    def open(
        self,
        generator: Callable[..., object],
        options: tuple[object, ...],
        version: str,
        revised: re.Pattern[bytes],
        main: Mapping[str, Field],
    ) -> Reader:
        """Returns a reader of what `generator(path, *options)` yields for each file.

        `main` has the one field that holds the media. A file whose first bytes match `revised` gets one more argument,
        which only gives it another key in the cache.
        """
        inputs = [(path, *options, *[_REVISION] * bool(revised.match(_first_bytes(path)))) for path in self.paths]
        reader = open_generated(
            self._context, generator, inputs, names=self.names, root=self._root, version=version, declared=main
        )
        wrapper = ReaderWrapper(reader) if self._labels is None else _Labelled(reader, self._labels)
        (wrapper.main_field,), wrapper.notes = main, [*self._notes, *wrapper.notes]
        return wrapper


class _Labelled(ReaderWrapper):
    """Adds the labels to the cached samples. They are not cached, so that a new class costs no decoding."""

    def __init__(self, inner: CachedSourceReader, labels: FolderLabels) -> None:
        super().__init__(inner)
        self._labels, self._files_of = labels, inner.inputs_of
        self.schema = {**inner.schema, "label": labels.field}
        self.fingerprint = {**inner.fingerprint, "labels": labels.digest}
        self.notes = [*inner.notes, *labels.notes]

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        if others := [name for name in fields if name != "label"]:
            self.inner.read(samples, others, watch)
        if "label" in fields:
            samples.fields["label"] = self._labels_of(samples.ids)

    def stamps(self, ids: Ids) -> list[str]:
        return [f"{stamp} {label}" for stamp, label in zip(self.inner.stamps(ids), self._labels_of(ids), strict=True)]

    def _labels_of(self, ids: Ids) -> Ids:
        return self._labels.of(self._files_of(ids))


def is_video_file(folder: bytes, name: bytes) -> bool:
    extension = extension_of(name)
    return extension in _VIDEOS or (extension == b"ts" and _is_transport_stream(folder + name))


def is_sound_file(folder: bytes, name: bytes) -> bool:
    return extension_of(name) in _SOUNDS


def _is_transport_stream(path: bytes) -> bool:
    """Checks the content of a `.ts` file, since TypeScript and time series have the same extension."""
    return os.path.isfile(path) and _first_bytes(path, 3 * _TRANSPORT_PACKET)[::_TRANSPORT_PACKET] == b"GGG"


def _first_bytes(path: str | bytes, count: int = 32) -> bytes:
    """Returns no bytes for a file that cannot be read, and leaves it to the decoder to report the fault."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(count)
    except OSError:
        return b""
