"""Which kind of source some data needs."""

import glob
import os
from collections import Counter
from collections.abc import Callable
from itertools import islice
from pathlib import Path

from feedline_server.errors import PipelineError
from feedline_server.sources import Csv, ImageFolder, Jsonl, Source
from feedline_server.sources.image_files import is_image_file
from feedline_server.sources.listing import Ignored, Wanted, walk
from feedline_server.sources.media import AudioFolder, VideoFolder
from feedline_server.sources.media.files import is_sound_file, is_video_file
from feedline_server.sources.tabular.source import FileSource

Format = type[ImageFolder] | type[VideoFolder] | type[AudioFolder] | type[FileSource]
CLASS_FOLDERS: dict[Format, Wanted] = {
    ImageFolder: is_image_file,
    VideoFolder: is_video_file,
    AudioFolder: is_sound_file,
}
"""The formats whose subfolders are classes."""
_FILES_SAMPLED = 200
_BY_SUFFIX: dict[str, Format] = {".txt": Csv, ".data": Csv, ".dat": Csv, ".json": Jsonl}  # Only when named outright.


def format_of(path: Path) -> Format:
    """Of a file, a pattern's first match, or most of the first files in a folder."""
    if not path.exists():
        if (first := min(glob.iglob(str(path), recursive=True), default=None)) is None:
            raise PipelineError(f"{path}: no such file or folder")
        if (found := format_of(Path(first))) is ImageFolder:
            raise PipelineError(f"{path}: for images, name their folder and not a pattern")
        return found
    if path.is_dir():
        return _of_folder(path)
    found_or_not = _of_file(path) or _BY_SUFFIX.get(path.suffix.lower())
    if found_or_not is None or found_or_not is ImageFolder:
        raise PipelineError(
            f"{path}: cannot tell how to serve this file. Name a folder of images, videos or sounds; CSV, JSON Lines, "
            "Parquet, NumPy, TFRecord or tar files; or a pipeline file that ends in .yaml, .yml or .py"
        )
    return found_or_not


def wanted_by(format: Format) -> Wanted:
    return CLASS_FOLDERS.get(format) or (lambda folder, name: _of_file(Path(os.fsdecode(folder + name))) is format)


def _of_folder(folder: Path) -> Format:
    """Videos and sounds count only where there is nothing else, since they often lie among photos and tables."""
    ignored = Ignored()
    if found := _commonest(folder, _of_file, ignored) or _commonest(folder, _of_recording, Ignored()):
        return found
    others = f"only other files: {ignored}" if ignored.kinds else "no files at all"
    raise PipelineError(f"{folder}: there are no images here, and no videos, sounds, tables or records. Found {others}")


def _commonest(folder: Path, of_file: Callable[[Path], Format | None], ignored: Ignored) -> Format | None:
    counts: Counter[Format] = Counter()
    sizes: Counter[Format] = Counter()
    files = walk(folder, lambda parent, name: of_file(Path(os.fsdecode(parent + name))) is not None, ignored)
    for prefix, name, size in islice(files, _FILES_SAMPLED):
        if format := of_file(folder / os.fsdecode(prefix + name)):
            counts[format] += 1
            sizes[format] += size
    return max(counts, key=lambda format: (counts[format], sizes[format]), default=None)


def _of_recording(path: Path) -> Format | None:
    folder, name = os.fsencode(path.parent) + b"/", os.fsencode(path.name)
    return VideoFolder if is_video_file(folder, name) else AudioFolder if is_sound_file(folder, name) else None


def _of_file(path: Path) -> Format | None:
    if is_image_file(os.fsencode(path.parent) + b"/", os.fsencode(path.name)):
        return ImageFolder
    formats = (cls for cls in Source.types.values() if issubclass(cls, FileSource))
    return next((cls for cls in formats if cls.recognizes(path)), None) if path.is_file() else None
