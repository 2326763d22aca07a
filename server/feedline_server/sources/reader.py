"""A reader is an opened source. A wrapper shows another reader differently, as a split or a prefix does."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence

from feedline_server.cache.fill import CacheFill, UnfilledError
from feedline_server.core.fingerprint import digest, digest_of_value
from feedline_server.core.keyed import RandomKeys
from feedline_server.core.nesting import Tree
from feedline_server.core.samples import Ids, Schema, Slice
from feedline_server.storage import Piece, Place
from feedline_server.storage.watch import Watch, retrying


class Reader(ABC):
    """An opened source, which reads samples by id. Many threads read from it at once."""

    schema: Schema
    main_field: str | None = None
    """The field that is a pipeline's features by default. If it is None, they are all fields but the labels."""
    nesting: Mapping[str, Tree] = {}
    """How users' code nested the fields, if it made them."""
    aliases: Mapping[str, str] = {}
    """Other names that users may know fields by."""
    root: Place | None = None
    """The folder that the file names start from."""
    lineage: str = ""
    """Where there is no root, this tells the samples from those of another source that have the same keys."""
    options: str = ""
    """A digest of the source's options that change values."""
    notes: Sequence[str] = ()
    """What the start-up summary says about how the data was understood."""
    fingerprint: Mapping[str, str]
    """Digests of the samples and their numbering, by aspect. They hold no time and no absolute path."""
    sample_bytes: int
    """The mean size of a sample in memory, as it is read."""
    files: Sequence[tuple[str, int]] = ()
    """The relative name and the number of samples of each file, if files hold many samples each."""
    has_pieces: bool = False
    """Whether values are read by their offset in larger files, where neighbouring samples lie side by side."""
    live: bool = False
    """Whether the source is a dataset that runs anew for each stream. It then has fields, but no samples to read."""
    cached: bool = False
    """Whether the samples come from a cache."""
    origin: str = ""
    """A digest of the inputs and code of the cache that the reader serves whole. It is known before the samples are."""
    unfilled: CacheFill | None = None
    """The cache, if it was still being filled when the reader was made. The reader then grows."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def keys(self, ids: Ids) -> list[str]:
        """Returns each sample's name for people: a relative path, or `file:row`."""

    @abstractmethod
    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        """Fills in the named fields, and marks the rows that are bad."""

    def pieces(self, ids: Ids, fields: Collection[str]) -> list[Piece]:
        """Returns the byte ranges that reading these fields would fetch, if the reader `has_pieces`."""
        return []

    def stamps(self, ids: Ids) -> list[str]:
        """Returns a cache key for each sample. It changes whenever the values may have, and if possible only then."""
        whole = digest_of_value([self.fingerprint, self.options])
        return [f"{whole} {number}" for number in ids.tolist()]

    def families(self, ids: Ids) -> list[str]:
        """Returns the text that `split` hashes for each sample. Samples with equal text stay in one part."""
        return self.keys(ids)

    def require_whole(self) -> None:
        """Raises while the cache is being filled. The pipeline is opened again once all samples are there."""
        if self.unfilled is not None:
            raise UnfilledError(self.unfilled)

    def stems(self) -> list[str] | None:
        """Returns each sample's relative path without its extension, for `join`, or None if samples are not files."""
        return None

    def find(self, name: str) -> int | None:
        """Returns the id of the sample that is the file with this relative path, or None."""
        return None

    def slice(self, ids: Ids) -> Slice:
        """Returns an empty slice, for reading outside any epoch."""
        return Slice(ids, RandomKeys(0, 0, ids), locate=self.keys)

    def fetch(self, ids: Ids, fields: Collection[str]) -> Slice:
        """Reads some samples outside any epoch, as checks at start-up do."""
        self.read(samples := self.slice(ids), fields, retrying)
        return samples


class ReaderWrapper(Reader):
    """Passes every call on to an inner reader. Subclasses override what they change."""

    def __init__(self, inner: Reader) -> None:
        self.inner = inner
        self.schema, self.main_field, self.aliases = inner.schema, inner.main_field, inner.aliases
        self.fingerprint, self.options, self.notes = inner.fingerprint, inner.options, inner.notes
        self.lineage, self.has_pieces = inner.lineage, inner.has_pieces
        self.root, self.files, self.sample_bytes = inner.root, inner.files, inner.sample_bytes
        self.nesting, self.cached = inner.nesting, inner.cached
        self.origin, self.unfilled = inner.origin, inner.unfilled

    def __len__(self) -> int:
        return len(self.inner)

    def inner_ids(self, ids: Ids) -> Ids:
        """Returns the ids that some samples have in the inner reader."""
        return ids

    def keys(self, ids: Ids) -> list[str]:
        return self.inner.keys(self.inner_ids(ids))

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        self.inner.read(samples, fields, watch)

    def pieces(self, ids: Ids, fields: Collection[str]) -> list[Piece]:
        return self.inner.pieces(self.inner_ids(ids), fields)

    def stamps(self, ids: Ids) -> list[str]:
        return self.inner.stamps(self.inner_ids(ids))

    def families(self, ids: Ids) -> list[str]:
        return self.inner.families(self.inner_ids(ids))

    def stems(self) -> list[str] | None:
        return self.inner.stems()

    def find(self, name: str) -> int | None:
        return self.inner.find(name)


class RenamedReader(ReaderWrapper):
    """Has only the inner reader's fields that are in `names`, under the names that they map to."""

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


class SubsetReader(ReaderWrapper):
    """Sample `i` is the inner reader's sample `ids[i]`."""

    def __init__(self, inner: Reader, ids: Ids) -> None:
        inner.require_whole()
        super().__init__(inner)
        self.ids = ids
        self.files, self.origin = (), ""
        selection = digest(ids, inner.fingerprint.get("selection", "").encode())
        self.fingerprint = {**inner.fingerprint, "selection": selection}

    def __len__(self) -> int:
        return len(self.ids)

    def inner_ids(self, ids: Ids) -> Ids:
        return self.ids[ids]

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        self.inner.read(part := Slice(self.ids[samples.ids], samples.keys), fields, watch)
        samples.absorb(part, {name: name for name in fields})

    def stems(self) -> list[str] | None:
        stems = self.inner.stems()
        return stems and [stems[index] for index in self.ids.tolist()]

    def find(self, name: str) -> int | None:
        """Finds a sample by bisection, so the ids must ascend, as those of a split or a limit do."""
        if (wanted := self.inner.find(name)) is None:
            return None
        index = int(self.ids.searchsorted(wanted))
        return index if index < len(self) and self.ids[index] == wanted else None


def ids_in(whole: Reader, outer: Reader) -> Ids | None:
    """Returns the ids that the samples of `outer` have in `whole`, which it wraps, or None if they are the same."""
    ids = None
    while outer is not whole:
        assert isinstance(outer, ReaderWrapper)
        if isinstance(outer, SubsetReader):
            ids = outer.ids if ids is None else outer.ids[ids]
        outer = outer.inner
    return ids
