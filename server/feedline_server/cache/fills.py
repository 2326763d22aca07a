"""The caches that one set of pipelines has opened."""

from collections.abc import Callable, Hashable, Sequence

from feedline_server.cache.fill import Fill
from feedline_server.cache.reading import Shelf
from feedline_server.cache.work import StoppedError


class Fills:
    """A pipeline is opened again each time one of its caches is full, and must then meet the same ones."""

    def __init__(self, kept: Sequence[object] = ()) -> None:
        """`kept` are the sources and steps whose results a cache step or a filter keeps."""
        self._kept = kept
        self._shelves: dict[Hashable, Shelf] = {}
        self._closed = False
        self.used: dict[str, list[Shelf]] = {}
        """By pipeline."""

    def keeps(self, part: object) -> bool:
        """Equal sources share a reader. Users' functions are not compared, since that may fail."""
        return any(each is part or (not hasattr(part, "function") and each == part) for each in self._kept)

    def open(self, pipeline: str, key: Hashable, fill: Callable[[], Fill]) -> Shelf:
        if self._closed:
            raise StoppedError
        if key not in self._shelves:
            self._shelves[key] = Shelf(fill())
        if (shelf := self._shelves[key]) not in self.used.setdefault(pipeline, []):
            self.used[pipeline].append(shelf)
        return shelf

    def work_done(self) -> int:
        """Grows whenever any of them advances."""
        return sum(shelf.fill.meter.work_done + shelf.fill.contents.done for shelf in list(self._shelves.values()))

    def close(self) -> None:
        self._closed = True
        for shelf in list(self._shelves.values()):
            shelf.fill.close()
