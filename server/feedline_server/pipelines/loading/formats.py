"""Finds out which type of source some data needs."""

import os
from collections import Counter
from collections.abc import Callable
from itertools import islice

from feedline_server.core.errors import PipelineError
from feedline_server.sources.base import Source
from feedline_server.sources.folders.folder_reader import is_metadata
from feedline_server.sources.folders.image_files import is_image_file
from feedline_server.sources.folders.image_folder import ImageFolder
from feedline_server.sources.folders.listing import FileFilter, IgnoredFiles, walk
from feedline_server.sources.media.audio import AudioFolder
from feedline_server.sources.media.folder import is_sound_file, is_video_file
from feedline_server.sources.media.video import VideoFolder
from feedline_server.sources.tabular.source import FileSource
from feedline_server.sources.text.csv import Csv
from feedline_server.sources.text.jsonl import Jsonl
from feedline_server.sources.text.plain import Text, is_prose
from feedline_server.storage import Place, place_of
from feedline_server.storage.folders import matches, split_pattern
from feedline_server.storage.paths import encoded

DataFormat = type[ImageFolder] | type[VideoFolder] | type[AudioFolder] | type[FileSource]
CLASS_FOLDERS: dict[DataFormat, FileFilter] = {
    ImageFolder: is_image_file,
    VideoFolder: is_video_file,
    AudioFolder: is_sound_file,
}
"""The formats whose subfolders are classes."""
_FILES_SAMPLED = 200
_JSON_GLANCE = 1024
# These suffixes count only for a file that is named directly, and not for files in a folder.
_BY_SUFFIX: dict[str, DataFormat] = {".data": Csv, ".dat": Csv, ".json": Jsonl}


def format_of(path: Place) -> DataFormat:
    """Returns the format of a file, of a pattern's first match, or of most of the first files in a folder."""
    if not path.exists():
        root, pattern = split_pattern(path)
        if (first := min(matches(root, pattern), default=None)) is None:
            raise PipelineError(f"{path}: no such file or folder")
        if (found := format_of(root / first)) is ImageFolder:
            raise PipelineError(f"{path}: for images, name their folder and not a pattern")
        return found
    if path.is_dir():
        return _of_folder(path)
    if Text.recognizes(path) and path.is_file():
        return _of_file(path) or (Text if is_prose(path) else Csv)
    found_or_not = _of_file(path) or _BY_SUFFIX.get(path.suffix.lower())
    if found_or_not is None or found_or_not is ImageFolder:
        raise PipelineError(
            f"{path}: cannot tell how to serve this file. Name a folder of images, videos or sounds; text, CSV, JSON, "
            "Parquet, Arrow, NumPy, TFRecord or tar files; or a pipeline file that ends in .yaml, .yml or .py"
        )
    return found_or_not


def _of_folder(folder: Place) -> DataFormat:
    """Returns the commonest format in a folder.

    Videos and sounds count only where there is nothing else, since they often lie among photos and tables. JSON arrays
    and tables of metadata come last, since they describe the other files.
    """
    for of_file in (_unless_description, _of_recording, _of_file):
        if found := _commonest(folder, of_file, ignored := IgnoredFiles()):
            return found
    if _holds_prose(folder):
        return Text
    others = f"only other files: {ignored}" if ignored.kinds else "no files at all"
    raise PipelineError(f"{folder}: there are no images here, and no videos, sounds, tables or records. Found {others}")


def _holds_prose(folder: Place) -> bool:
    """Tells whether most files are plain text, and so more than the notes beside some unknown kind of data."""
    files = islice(walk(folder, lambda parent, name: True, IgnoredFiles()), _FILES_SAMPLED)
    sizes = {folder / os.fsdecode(prefix + name): size for prefix, name, size in files}
    texts = [path for path in sizes if Text.recognizes(path)]
    return 2 * len(texts) > len(sizes) and is_prose(max(texts, key=sizes.__getitem__))


def _commonest(
    folder: Place, of_file: Callable[[Place], DataFormat | None], ignored: IgnoredFiles
) -> DataFormat | None:
    counts: Counter[DataFormat] = Counter()
    sizes: Counter[DataFormat] = Counter()
    files = walk(folder, lambda parent, name: of_file(place_of(parent + name)) is not None, ignored)
    for prefix, name, size in islice(files, _FILES_SAMPLED):
        if format := of_file(folder / os.fsdecode(prefix + name)):
            counts[format] += 1
            sizes[format] += size
    return max(counts, key=lambda format: (counts[format], sizes[format]), default=None)


def _unless_description(path: Place) -> DataFormat | None:
    if is_metadata(path):
        return None
    if (format := _of_file(path)) is Jsonl and path.suffix.lower() == ".json":
        with path.open("rb") as file:
            return None if b"[" in file.read(_JSON_GLANCE).partition(b"{")[0] else format
    return format


def _of_recording(path: Place) -> DataFormat | None:
    folder, name = encoded(path.parent) + b"/", os.fsencode(path.name)
    return VideoFolder if is_video_file(folder, name) else AudioFolder if is_sound_file(folder, name) else None


def _of_file(path: Place) -> DataFormat | None:
    if is_image_file(encoded(path.parent) + b"/", os.fsencode(path.name)):
        return ImageFolder
    # Plain text often lies beside other data, as captions or notes.
    formats = (cls for cls in Source.types.values() if issubclass(cls, FileSource) and cls is not Text)
    return next((cls for cls in formats if cls.recognizes(path)), None) if path.is_file() else None
