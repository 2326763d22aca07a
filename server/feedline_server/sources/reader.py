"""A reader is an opened source. A wrapper shows another reader differently, as a split or a prefix does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

from feedline_server.cache.fill import CacheFill, UnfilledError
from feedline_server.cache.token_pages import Tokens
from feedline_server.core.fingerprint import digest, digest_of_value
from feedline_server.core.keyed import RandomKeys
from feedline_server.core.nesting import Tree
from feedline_server.core.samples import Ids, Schema, Slice
from feedline_server.storage import Piece, Place
from feedline_server.storage.watch import Watch, retrying

SideOpener: TypeAlias = Callable[["Reader", str], "Reader | None"]
"""Takes the reader of one folder and the prefix of its fields, and opens the side fields that are wanted of it."""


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
    frame_bytes: int = 0
    """The mean size of a sample's pixels, if the samples are the frames of videos, which are quick only in order."""
    rounding: str = ""
    """A digest of how this machine rounds, if the last bits of the reader's own sounds depend on that."""
    files: Sequence[tuple[str, int]] = ()
    """The relative name and the number of samples of each file, if files hold many samples each."""
    has_pieces: bool = False
    """Whether values are read by their offset in larger files, where neighbouring samples lie side by side."""
    live: bool = False
    """Whether the source is a dataset that runs anew for each stream. It then has fields, but no samples to read."""
    batched: bool = False
    """Whether a live dataset makes its own batches."""
    cached: bool = False
    """Whether the samples come from a cache."""
    origin: str = ""
    """A digest of the inputs and code of the cache that the reader serves whole. It is known before the samples are."""
    unfilled: CacheFill | None = None
    """The cache, if it was still being filled when the reader was made. The reader then grows."""
    tokens: Tokens | None = None
    """The tokens of each sample, once the `tokenize` step has made them."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def keys(self, ids: Ids) -> list[str]:
        """Returns each sample's name for people: a relative path, or `file:row`."""

    @abstractmethod
    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        """Fills in the named fields, and marks the rows that are bad.

        Unless all samples have the size `sample_bytes`, it calls `reserve` with their true size before it allocates.
        """

    def pieces(self, ids: Ids, fields: Collection[str]) -> list[Piece]:
        """Returns the byte ranges that reading these fields would fetch, if the reader `has_pieces`."""
        return []

    def lengths(self, ids: Ids, field: str) -> Ids | None:
        """Returns the lengths that `read` would give a field whose length varies, if they are known without reading it.

        A sample that is known to be bad has the length 0.
        """
        return None

    def stamps(self, ids: Ids) -> list[str]:
        """Returns a cache key for each sample. It changes whenever the values may have, and if possible only then."""
        whole = digest_of_value([self.fingerprint, self.options])
        return [f"{whole} {number}" for number in ids.tolist()]

    def stamp_of(self, ids: Ids) -> str:
        """Returns one cache key for several samples, whose ids ascend. Tables have a quicker way than this."""
        return digest_of_value([self.keys(ids), self.stamps(ids)])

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

    def side_reader(self, open_side: SideOpener, prefix: str = "") -> "Reader | None":
        """Returns a reader of the same samples with the side fields of this one's folders, if there are any."""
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
        self.origin, self.unfilled, self.tokens = inner.origin, inner.unfilled, inner.tokens
        self.nesting, self.cached, self.frame_bytes = inner.nesting, inner.cached, inner.frame_bytes
        self.rounding = inner.rounding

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

    def lengths(self, ids: Ids, field: str) -> Ids | None:
        return self.inner.lengths(self.inner_ids(ids), field) if field in self.inner.schema else None

    def stamps(self, ids: Ids) -> list[str]:
        return self.inner.stamps(self.inner_ids(ids))

    def families(self, ids: Ids) -> list[str]:
        return self.inner.families(self.inner_ids(ids))

    def stems(self) -> list[str] | None:
        return self.inner.stems()

    def side_reader(self, open_side: SideOpener, prefix: str = "") -> Reader | None:
        return self.inner.side_reader(open_side, prefix)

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

    def stamp_of(self, ids: Ids) -> str:
        return self.inner.stamp_of(ids)

    def lengths(self, ids: Ids, field: str) -> Ids | None:
        return self.inner.lengths(ids, self._old_names[field])


class PrefixedReader(RenamedReader):
    def __init__(self, inner: Reader, prefix: str) -> None:
        super().__init__(inner, {name: prefix + name for name in inner.schema})
        self._prefix = prefix

    def side_reader(self, open_side: SideOpener, prefix: str = "") -> Reader | None:
        return self.inner.side_reader(open_side, prefix + self._prefix)


class ExtendedReader(ReaderWrapper):
    """Adds the fields of a reader of the same samples, which come before the inner reader's of the same name.

    They change the samples' values but not their order, so they are in the fingerprint only `with_fingerprint`.
    """

    def __init__(self, inner: Reader, side: Reader, *, with_fingerprint: bool = False) -> None:
        super().__init__(inner)
        self._side = side
        self.schema, self.notes = inner.schema | side.schema, [*inner.notes, *side.notes]
        self.options = digest_of_value([inner.options, side.fingerprint, side.options])
        self.sample_bytes += side.sample_bytes
        self.cached, self.origin = False, ""
        if with_fingerprint:
            self.fingerprint = {"content": digest_of_value([inner.fingerprint, side.fingerprint])}

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        if own := self._own(fields):
            self.inner.read(samples, own, watch)
        if names := {name: name for name in fields if name in self._side.schema}:
            self._side.read(part := Slice(samples.ids, samples.keys), names, watch)
            samples.absorb(part, names)

    def pieces(self, ids: Ids, fields: Collection[str]) -> list[Piece]:
        return self.inner.pieces(ids, self._own(fields))

    def lengths(self, ids: Ids, field: str) -> Ids | None:
        return (self._side if field in self._side.schema else self.inner).lengths(ids, field)

    def stamps(self, ids: Ids) -> list[str]:
        return [*map("{} {}".format, self.inner.stamps(ids), self._side.stamps(ids))]

    def _own(self, fields: Collection[str]) -> list[str]:
        return [name for name in fields if name not in self._side.schema]


class SubsetReader(ReaderWrapper):
    """Sample `i` is the inner reader's sample `ids[i]`."""

    def __init__(self, inner: Reader, ids: Ids) -> None:
        inner.require_whole()
        super().__init__(inner)
        self.ids = ids
        self.files, self.origin = (), ""
        self.tokens = inner.tokens and inner.tokens.select(ids)
        selection = digest(ids, inner.fingerprint.get("selection", "").encode())
        self.fingerprint = {**inner.fingerprint, "selection": selection}

    def __len__(self) -> int:
        return len(self.ids)

    def inner_ids(self, ids: Ids) -> Ids:
        return self.ids[ids]

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        part = Slice(self.ids[samples.ids], samples.keys, deferrable=samples.deferrable)
        self.inner.read(part, fields, watch)
        samples.absorb(part, {name: name for name in fields})

    def stamp_of(self, ids: Ids) -> str:
        return self.inner.stamp_of(self.ids[ids])

    def stems(self) -> list[str] | None:
        stems = self.inner.stems()
        return stems and [stems[index] for index in self.ids.tolist()]

    def side_reader(self, open_side: SideOpener, prefix: str = "") -> Reader | None:
        side = self.inner.side_reader(open_side, prefix)
        return None if side is None else SubsetReader(side, self.ids)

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
