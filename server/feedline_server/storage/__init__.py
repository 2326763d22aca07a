"""Reads bytes by path and range, from local disks and from object storage (`s3://`, `gs://`) alike."""

from feedline_server.storage.paths import Location, Locations, ObjectPath, Place, is_url, place_of
from feedline_server.storage.pieces import FileState, Piece
from feedline_server.storage.reader import ObjectReader
from feedline_server.storage.requests import remembering

__all__ = [
    "FileState",
    "Location",
    "Locations",
    "ObjectPath",
    "ObjectReader",
    "Piece",
    "Place",
    "is_url",
    "place_of",
    "remembering",
]
