"""What folders of videos and of sounds share: their files, and the labels that go with the decoded samples."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from feedline_server.core.samples import Field, Ids, Slice
from feedline_server.sources.base import Context, Reader, Source
from feedline_server.sources.class_folders import FolderLabels, classes_in, refuse_splits, require_folder
from feedline_server.sources.generated import open_generated
from feedline_server.sources.listing import Scan, Wanted, as_text
from feedline_server.sources.made import MadeReader
from feedline_server.sources.wrappers import Wrapper
from feedline_server.storage.watch import Watch

_REVISION = 1


class MediaFiles:
    def __init__(self, source: Source, root: Path, wanted: Wanted, noun: str, context: Context) -> None:
        require_folder(root)
        refuse_splits(source, root, wanted)
        with context.progress(f"Listing {root}", "files") as advance:
            listing = Scan(root, wanted, advance).listing()
        classes = classes_in(listing, source, root, noun, context)
        self._context, self._root = context, root.absolute()
        self._labels = None if classes is None else FolderLabels(listing, classes)
        self._notes = [f"ignored: {listing.ignored}"] if listing.ignored.kinds else []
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
        """What `generator(path, *options)` yields for each file. `main` has the one field that holds the media.

        A file whose first bytes match `revised` gets one more argument, which only gives it another key in the cache.
        """
        inputs = [(path, *options, *[_REVISION] * bool(revised.match(_first_bytes(path)))) for path in self.paths]
        reader = open_generated(
            self._context, generator, inputs, names=self.names, root=self._root, version=version, declared=main
        )
        wrapper = Wrapper(reader) if self._labels is None else _Labelled(reader, self._labels)
        (wrapper.main_field,), wrapper.notes = main, [*self._notes, *wrapper.notes]
        return wrapper


def _first_bytes(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(32)
    except OSError:
        return b""  # Decoding it reports the fault.


class _Labelled(Wrapper):
    """Labels are not cached, so that a new class costs no decoding."""

    def __init__(self, inner: MadeReader, labels: FolderLabels) -> None:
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
