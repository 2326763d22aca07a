"""The base of the readers of folders, and the search for the tables that describe a folder's files."""

import os
import re

import numpy as np

from feedline_server.core.errors import OutageError, StorageError
from feedline_server.sources.folders.listing import Listing
from feedline_server.sources.reader import Reader, SideOpener
from feedline_server.storage import Place, is_url, place_of
from feedline_server.storage.paths import is_file

FILE_NAME = "file_name"
METADATA_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_GLANCE = 1 << 16
_COLUMN = re.compile(rb"(?<![A-Za-z_-])file_name(?![A-Za-z_-])")


class FolderReader(Reader):
    """Reads a folder of images, sounds or videos. A sample's family is the relative path of its file."""

    listing: Listing

    def stems(self) -> list[str]:
        return [os.path.splitext(name)[0] for name in self.families(np.arange(len(self)))]

    def side_reader(self, open_side: SideOpener, prefix: str = "") -> Reader | None:
        return open_side(self, prefix)


def is_metadata(path: Place) -> bool:
    """Returns whether a file is a table with a row for each file, as in Hugging Face's folders."""
    if path.name not in METADATA_NAMES or not is_file(path):
        return False
    try:
        with path.open("rb") as file:
            if path.suffix == ".parquet":  # Its columns are named at its end, each after its length.
                file.seek(max(file.seek(0, os.SEEK_END) - _GLANCE, 0))
                return b"\x09file_name" in file.read(_GLANCE)
            return bool(_COLUMN.search(file.read(_GLANCE).replace(b"\0", b"")))  # UTF-16 has zeros between letters.
    except OSError:
        return True  # Reading it will say what is wrong.


def _metadata_in(folder: Place) -> Place | None:
    return next(filter(is_metadata, (folder / name for name in METADATA_NAMES)), None)


def metadata_above(listing: Listing) -> Place | None:
    """Returns the table beside a listed folder, which may describe it together with the folders of other splits."""
    try:
        return _metadata_in(normal_root(listing).parent)
    except OutageError:
        raise
    except StorageError:  # Permission to read a folder in a bucket need not cover its parent.
        return None


def normal_root(listing: Listing) -> Place:
    return place_of(listing.root if is_url(listing.root) else os.path.abspath(listing.root))


def metadata_of(listing: Listing) -> list[Place]:
    """Returns the tables in a listed folder and in its top-level folders."""
    root = place_of(listing.root)
    found: list[Place] = []
    tables = sum(listing.ignored.kinds[os.path.splitext(name)[1]] for name in METADATA_NAMES)
    for folder in (b".", *listing.top_folders):
        if len(found) == tables:
            break
        if table := _metadata_in(root / os.fsdecode(folder)):
            found.append(table)
    return found
