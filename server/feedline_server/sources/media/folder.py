"""Lists the files in a folder of videos or sounds, and numbers and labels their samples."""

import os
from abc import abstractmethod
from collections.abc import Collection

import numpy as np

from feedline._protocol.releases import RECORDINGS
from feedline_server.core.fingerprint import digest, digest_of_value
from feedline_server.core.samples import Ids, Schema, Slice
from feedline_server.sources.base import Source
from feedline_server.sources.context import Context
from feedline_server.sources.folders.class_folders import FolderLabels, classes_in, refuse_splits, require_folder
from feedline_server.sources.folders.folder_reader import FolderReader
from feedline_server.sources.folders.listing import FileFilter, as_text, extension_of, list_folder
from feedline_server.sources.media.files import MediaFile
from feedline_server.storage import FileState, Place, place_of
from feedline_server.storage.paths import is_file
from feedline_server.storage.watch import Watch

_VIDEOS = frozenset(b"mp4 m4v mov mkv webm avi mpg mpeg mts m2ts wmv flv ogv 3gp 3g2 mxf y4m".split())
_SOUNDS = frozenset(b"wav wave w64 flac mp3 ogg oga opus m4a aac aif aiff aifc au caf wma amr sph wv mka".split())
_TRANSPORT_PACKET = 188


class MediaFiles:
    """The listed files of a folder of videos or sounds, and their labels."""

    def __init__(self, source: Source, root: Place, wanted: FileFilter, noun: str, context: Context) -> None:
        require_folder(root)
        refuse_splits(source, root, wanted)
        self.listing = listing = list_folder(root, wanted, context.progress, f"Listing {root}")
        classes = classes_in(listing, source, root, noun, context)
        self.root, self.objects = root.absolute(), context.object_reader()
        self.labels = None if classes is None else FolderLabels(listing, classes)
        self.names = [as_text(listing.name(number)) for number in range(len(listing))]

    def __len__(self) -> int:
        return len(self.listing)

    def file(self, number: int) -> MediaFile:
        listing = self.listing
        state = FileState(listing.sizes[number], listing.times[number])
        return MediaFile(os.fsdecode(listing.root + listing.name(number)), state, self.names[number])


class MediaReader(FolderReader):
    """Numbers the samples file by file, and serves their labels.

    Args:
        fields: The other fields. The first is the main one.
        counts: How many samples each file has, if not one.
        cutting: The options that decide the samples' values, as plain data.
        content: Checksums of the files, if they have been read.
    """

    main_field: str

    def __init__(
        self, files: MediaFiles, fields: Schema, counts: Ids | None = None, cutting: object = None, content: bytes = b""
    ) -> None:
        self.media_files, self.listing = files, files.listing
        self.root, self.notes = files.root, [*files.listing.notes]
        self.starts = np.append(0, np.cumsum(np.ones(len(files), np.int64) if counts is None else counts))
        self.schema, self.main_field, self.options = dict(fields), next(iter(fields)), digest_of_value(cutting)
        listed = digest_of_value([files.listing.fingerprint(), cutting]).encode()
        self.fingerprint = {RECORDINGS: digest(listed, self.starts, content)}
        if files.labels is not None:
            self.schema["label"] = files.labels.field
            self.fingerprint = {**self.fingerprint, "labels": files.labels.digest}
            self.notes = [*self.notes, *files.labels.notes]

    def __len__(self) -> int:
        return int(self.starts[-1])

    def locate(self, ids: Ids) -> tuple[Ids, Ids]:
        """Returns the number of each sample's file, and the sample's number within that file."""
        numbers = self.starts.searchsorted(ids, "right") - 1
        return numbers, ids - self.starts[numbers]

    def keys(self, ids: Ids) -> list[str]:
        return [*map("{}:{}".format, self.families(ids), self.locate(ids)[1].tolist())]

    def families(self, ids: Ids) -> list[str]:
        return [self.media_files.names[number] for number in self.locate(ids)[0].tolist()]

    def stamps(self, ids: Ids) -> list[str]:
        files, (numbers, _) = self.media_files, self.locate(ids)
        labels = [None] * len(ids) if files.labels is None else files.labels.of(numbers).tolist()
        sizes, times = files.listing.sizes_of(numbers).tolist(), files.listing.times_of(numbers).tolist()
        return [*map("{} {} {} {}".format, self.keys(ids), sizes, times, labels)]

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        if others := [name for name in fields if name != "label"]:
            self.read_media(samples, others, watch)
        if "label" in fields and self.media_files.labels is not None:
            samples.fields["label"] = self.media_files.labels.of(self.locate(samples.ids)[0])

    @abstractmethod
    def read_media(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        """Does the work of `read` for the reader's own fields."""


def is_video_file(folder: bytes, name: bytes) -> bool:
    extension = extension_of(name)
    return extension in _VIDEOS or (extension == b"ts" and _is_transport_stream(folder + name))


def is_sound_file(folder: bytes, name: bytes) -> bool:
    return extension_of(name) in _SOUNDS


def _is_transport_stream(path: bytes) -> bool:
    """Checks the content of a `.ts` file, since TypeScript and time series have the same extension."""
    if not is_file(place := place_of(path)):
        return False
    try:
        with place.open("rb") as file:
            return file.read(3 * _TRANSPORT_PACKET)[::_TRANSPORT_PACKET] == b"GGG"
    except OSError:
        return False
