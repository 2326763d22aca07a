"""Object storage (`s3://`, `gs://`), and what lets sources treat it like local files."""

from feedline_server.storage.connecting import is_url
from feedline_server.storage.memory import remembering
from feedline_server.storage.paths import ObjectPath, Place, place_of
from feedline_server.storage.pieces import Piece, State
from feedline_server.storage.reader import ObjectReader

__all__ = ["ObjectPath", "ObjectReader", "Piece", "Place", "State", "is_url", "place_of", "remembering"]
