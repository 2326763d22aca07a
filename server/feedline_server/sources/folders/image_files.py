"""Recognizes image files, reads them, and digests their content."""

import errno
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.allowance import reserve
from feedline_server.core.errors import BadSampleError, StorageError
from feedline_server.core.fingerprint import digest
from feedline_server.host.progress import ProgressView
from feedline_server.kernels.formats import looks_like_image
from feedline_server.sources.folders.listing import BROKEN_LINK, extension_of
from feedline_server.storage import FileState, ObjectReader, Piece, is_url, native, place_of
from feedline_server.storage.compression import as_uploaded
from feedline_server.storage.paths import is_file
from feedline_server.storage.tfrecord_frames import crc32c
from feedline_server.storage.watch import AccessRun, Watch, follow, retrying

ImageFile: TypeAlias = tuple[bytes, str, int, int]
"""A file's path or URL, its sample's key, and its size and version when it was listed."""

MAX_FILE_BYTES = 1 << 30
# These errors are faults of a file's name, and not of the storage.
NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)

# These decide which files a content fingerprint covers, so saved states depend on them.
_SMALL_FILES, _SMALL_BYTES = 5000, 128 << 20
_MOST_SAMPLED, _FEWEST_SAMPLED, _SAMPLED_BYTES = 256, 8, 32 << 20

# JPEG XL cannot be decoded. It is listed so that each such file is reported, not passed over.
_IMAGES = frozenset(b"jpg jpeg jpe jfif mpo png apng webp bmp gif tif tiff avif ppm pgm pbm pnm heic heif jxl".split())
# Camera raw files begin as TIFF does, and lie beside the JPEGs of the same photos.
_RAW = b"arw cr2 cr3 dng nef orf pef raf rw2"
_NOT_IMAGES = frozenset((b"txt csv tsv json jsonl xml yaml yml md html py npy npz mat zip gz tar pdf " + _RAW).split())


def is_image_file(folder: bytes, name: bytes) -> bool:
    """Decides by the file's extension if that is a known one, and otherwise by its content."""
    if (extension := extension_of(name)) in _IMAGES:
        return True
    if extension in _NOT_IMAGES or not is_file(path := place_of(folder + name)):
        return False
    try:
        with path.open("rb") as file:
            return looks_like_image(file.read(32))
    except OSError:
        return False


def read_image_files(files: Sequence[ImageFile], objects: ObjectReader, watch: Watch) -> list[bytes | BadSampleError]:
    """Reads local files one after another, which is quickest from a local disk, and objects all at once."""
    sizes = np.array([0 if is_url(path) else size for path, _, size, _ in files], np.int64)
    contents = read_sound_files(b"", [path for path, *_ in files], sizes, lambda number: files[number][1], watch)
    left = [file for file, content in zip(files, contents, strict=True) if content is None]
    others = iter(read_other_files(left, objects, watch))
    return [content or next(others) for content in contents]


def read_sound_files(
    folder: bytes, names: Sequence[bytes], sizes: NDArray[np.int64], key_of: Callable[[int], str], watch: Watch
) -> list[bytes | None]:
    """Reads local files in one call without the GIL, until one is not as listed. Those that it leaves are None."""
    if not native.built or not names or is_url(folder):
        return [None] * len(names)
    run, sizes = AccessRun(len(names), key_of), sizes * (sizes <= MAX_FILE_BYTES)
    reserve(int(sizes.clip(0).sum()))
    return follow(watch, run, partial(native.data.read_files, folder, names, sizes, run.cursor))


def read_other_files(files: Sequence[ImageFile], objects: ObjectReader, watch: Watch) -> list[bytes | BadSampleError]:
    """Reads the files that `read_sound_files` has left, with retries, and finds out what is wrong with each."""
    reserve(sum(size for _, _, size, _ in files if 0 < size <= MAX_FILE_BYTES))
    found: dict[int, bytes | BadSampleError] = {}
    remote: dict[int, Piece] = {}
    for number, (path, key, size, version) in enumerate(files):
        if size == BROKEN_LINK:
            found[number] = BadSampleError("missing", "it is a link to a file that does not exist")
        elif size > MAX_FILE_BYTES:
            cause = f"the file has {size:,} bytes, and the limit is {MAX_FILE_BYTES >> 30} GiB"
            found[number] = BadSampleError("too_large", cause)
        elif is_url(path):
            remote[number] = Piece(os.fsdecode(path), FileState(size, version), 0, size, key)
        elif len(data := watch(key, partial(_read, path, size))) == size:
            found[number] = data
        else:
            raise StorageError(
                f"{key!r} has changed since the server listed it with {size:,} bytes; restart the server"
            )
    found.update(zip(remote, map(as_uploaded, objects.read(list(remote.values()), watch)), strict=True))
    return [found[number] for number in range(len(files))]


def sample_of(count: int, mean_size: int) -> list[int]:
    """Returns the indexes of the files that a digest covers: all if they are few and small, or else an even sample."""
    if count <= _SMALL_FILES and count * mean_size <= _SMALL_BYTES:
        return list(range(count))
    taken = min(max(_SAMPLED_BYTES // max(mean_size, 1), _FEWEST_SAMPLED), _MOST_SAMPLED)
    return sorted({number * (count - 1) // (taken - 1) for number in range(taken)})


def digest_of_files(files: Sequence[ImageFile], objects: ObjectReader, progress: ProgressView) -> str:
    """Digests only the files' bytes, so that copies agree wherever they lie."""
    checksums, largest = bytearray(), max((size for _, _, size, _ in files), default=0)
    together = min(max(_SAMPLED_BYTES // max(largest, 1), 1), _MOST_SAMPLED)
    with progress("Reading image files for the fingerprint", "files", len(files)) as advance:
        for start in range(0, len(files), together):
            for content in read_image_files(files[start : start + together], objects, retrying):
                checksums += crc32c(content if isinstance(content, bytes) else b"").to_bytes(4, "little")
                advance(1)
    return digest(checksums)


def _read(path: bytes, size: int) -> bytes:
    # This makes three system calls, where open().read() makes seven. Each hands over the GIL.
    file = os.open(path, os.O_RDONLY)
    try:
        data = os.read(file, size + 1)
        while len(data) < size and (more := os.read(file, size + 1 - len(data))):
            data += more
        return data
    finally:
        os.close(file)
