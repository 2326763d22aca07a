"""Readers that show another reader differently."""

from collections.abc import Collection, Mapping

from feedline_server.core.fingerprint import digest
from feedline_server.core.samples import Ids, Slice
from feedline_server.sources.base import Reader
from feedline_server.storage import Piece
from feedline_server.storage.watch import Watch


class Wrapper(Reader):
    """Shows a reader as it is. Subclasses change something."""

    def __init__(self, inner: Reader) -> None:
        self.inner = inner
        self.schema, self.main_field, self.aliases = inner.schema, inner.main_field, inner.aliases
        self.fingerprint, self.options, self.notes = inner.fingerprint, inner.options, inner.notes
        self.lineage, self.has_pieces = inner.lineage, inner.has_pieces
        self.root, self.files, self.sample_bytes = inner.root, inner.files, inner.sample_bytes
        self.nesting, self.cached, self.origin, self.unfilled = (
            inner.nesting,
            inner.cached,
            inner.origin,
            inner.unfilled,
        )

    def __len__(self) -> int:
        return len(self.inner)

    def keys(self, ids: Ids) -> list[str]:
        return self.inner.keys(ids)

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        self.inner.read(samples, fields, watch)

    def pieces(self, ids: Ids, fields: Collection[str]) -> list[Piece]:
        return self.inner.pieces(ids, fields)

    def stamps(self, ids: Ids) -> list[str]:
        return self.inner.stamps(ids)

    def families(self, ids: Ids) -> list[str]:
        return self.inner.families(ids)

    def stems(self) -> list[str] | None:
        return self.inner.stems()

    def find(self, name: str) -> int | None:
        return self.inner.find(name)


class Renamed(Wrapper):
    """Has only the fields in `names`, under the names that they map to."""

    def __init__(self, inner: Reader, names: Mapping[str, str]) -> None:
        super().__init__(inner)
        self._names = names
        self._old_names = {new: old for old, new in names.items()}
        self.schema = {new: inner.schema[old] for old, new in names.items()}
        self.nesting, self.main_field = {}, names.get(inner.main_field or "")
        self.aliases = {alias: names[name] for alias, name in inner.aliases.items() if name in names}

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        self.inner.read(part := Slice(samples.ids, samples.keys), {self._old_names[name] for name in fields}, watch)
        samples.absorb(part, self._names)

    def pieces(self, ids: Ids, fields: Collection[str]) -> list[Piece]:
        return self.inner.pieces(ids, {self._old_names[name] for name in fields})


class Picked(Wrapper):
    """Sample `i` is the inner reader's sample `ids[i]`."""

    def __init__(self, inner: Reader, ids: Ids) -> None:
        inner.require_whole()
        super().__init__(inner)
        self.ids = ids
        self.files, self.origin = (), ""
        self.fingerprint = {
            **inner.fingerprint,
            "selection": digest(ids, inner.fingerprint.get("selection", "").encode()),
        }

    def __len__(self) -> int:
        return len(self.ids)

    def keys(self, ids: Ids) -> list[str]:
        return self.inner.keys(self.ids[ids])

    def stamps(self, ids: Ids) -> list[str]:
        return self.inner.stamps(self.ids[ids])

    def families(self, ids: Ids) -> list[str]:
        return self.inner.families(self.ids[ids])

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        self.inner.read(part := Slice(self.ids[samples.ids], samples.keys), fields, watch)
        samples.absorb(part, {name: name for name in fields})

    def pieces(self, ids: Ids, fields: Collection[str]) -> list[Piece]:
        return self.inner.pieces(self.ids[ids], fields)

    def stems(self) -> list[str] | None:
        stems = self.inner.stems()
        return stems and [stems[index] for index in self.ids.tolist()]

    def find(self, name: str) -> int | None:
        """For ids in ascending order, as those of a split or a limit are."""
        if (wanted := self.inner.find(name)) is None:
            return None
        index = int(self.ids.searchsorted(wanted))
        return index if index < len(self) and self.ids[index] == wanted else None


def ids_in(whole: Reader, outer: Reader) -> Ids | None:
    """The ids that a reader's samples have in one that it wraps. None if they are the same."""
    ids = None
    while outer is not whole:
        assert isinstance(outer, Wrapper)
        if isinstance(outer, Picked):
            ids = outer.ids if ids is None else outer.ids[ids]
        outer = outer.inner
    return ids
