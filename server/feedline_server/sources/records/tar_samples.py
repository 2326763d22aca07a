"""Lists the members of an uncompressed tar, groups them into samples, and names their fields.

By WebDataset's rule, a sample's key is the member's path up to the first dot of its file name. `tarfile` parses the
headers, but left to itself it would take a damaged header, or a cut between two members, for the end.

A tar has no checksum over its members' data, so only decoding a member shows damage to it. If a tar stores all members
of one kind first and is cut before the next kind, only other shards can show what its samples lack.
"""

import io
import posixpath
import tarfile
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from feedline_server.core.errors import PipelineError, Reason
from feedline_server.sources.folders.listing import as_text, is_litter
from feedline_server.storage import Place
from feedline_server.storage.paths import open_raw, state_of

BLOCK = tarfile.BLOCKSIZE
_MAX_HEADER_BYTES = 1 << 20
# Beside its own errors, tarfile lets these out of damaged PAX and sparse headers.
_HEADER_ERRORS = (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError)
_MAX_LINKS = 40  # So many links in a row are followed, as on Linux.
NUMBER_EXTENSIONS = ("cls", "cls2", "class", "count", "index", "inx", "id")
# Of several pictures in a sample, the earliest here is its image: a PNG beside a JPEG is usually a mask or a depth map.
IMAGE_EXTENSIONS = (
    "jpg", "jpeg", "jfif", "jp2", "webp", "avif", "png", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "pbm",
)  # fmt: skip


class TarDamage(NamedTuple):
    """A fault in a tar, at which members may have been lost."""

    reason: Reason
    cause: str


class _HeaderReader(io.BufferedReader):
    """Limits the size of reads, since `tarfile` reads a long name or a PAX header whole, whatever size it claims."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or not 0 <= size <= _MAX_HEADER_BYTES:
            raise tarfile.ReadError("the header is too large")
        return super().read(size)


def is_header(block: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except _HEADER_ERRORS:
        return False
    return True


def list_members(path: Place) -> Iterator[tarfile.TarInfo | TarDamage]:
    """Yields a tar's members and faults. It goes on after damage, and after the end marker within joined tars."""
    size = state_of(path).size
    with _HeaderReader(open_raw(path)) as file:
        offset = 0
        while offset < size:
            stop = yield from _members_from(file, offset, size)
            if stop is None:
                return
            offset = _find_block(file, stop, lambda block: block.count(0) < len(block))
            if offset >= size > stop:
                return
            file.seek(offset)
            whole = is_header(file.read(BLOCK))
            if whole and offset > stop:
                continue
            damaged, offset = offset, _find_block(file, offset + BLOCK, is_header)
            if offset >= size and (whole or damaged + BLOCK > size):
                yield TarDamage("truncated", f"offset {stop}: the tar is cut short")
            else:
                yield TarDamage("corrupt", f"offset {stop}: the tar has a damaged header")


def _members_from(
    file: _HeaderReader, offset: int, size: int
) -> Generator[tarfile.TarInfo | TarDamage, None, int | None]:
    """Yields the members that follow one another from `offset`. Returns where they stop, or None at a cut in one."""
    file.seek(offset)
    try:
        with tarfile.TarFile(fileobj=file, encoding="utf-8") as tar:
            while (member := tar.next()) and member.size >= 0 and tar.offset > offset:
                tar.members.clear()  # type: ignore[attr-defined]  # It would keep them all.
                yield member
                if tar.offset > size:
                    cause = f"offset {offset}: the tar is cut short in {member.name!r}"
                    yield TarDamage("truncated", cause)
                    return None
                offset = tar.offset
    except _HEADER_ERRORS:
        pass
    return offset


def _find_block(file: _HeaderReader, offset: int, wanted: Callable[[bytes], bool]) -> int:
    """Returns the offset of the next block that is wanted, or one at or beyond the file's end."""
    file.seek(offset)
    while (block := file.read(BLOCK)) and not wanted(block):
        offset += BLOCK
    return offset


class TarMember(NamedTuple):
    """The place of a member's data in its tar."""

    offset: int
    size: int


@dataclass(slots=True)
class TarSample:
    """The members that share a key."""

    key: str
    offset: int
    end: int = 0
    """The offset at which the last of the sample's data ends."""
    members: dict[str, TarMember] = field(default_factory=dict)
    """The members by their suffix, in lower case."""
    damage: TarDamage | None = None


@dataclass
class TarShard:
    """The samples of one tar."""

    samples: list[TarSample] = field(default_factory=list)
    scattered: bool = False
    """Whether some sample's members are not adjacent."""
    damage: TarDamage | None = None
    """The first fault at which members may have been lost."""


def group_members(name: str, entries: Iterable[tarfile.TarInfo | TarDamage], ignored: Counter[str]) -> TarShard:
    """Groups members into samples. The samples on both sides of damage are bad, as either may have lost members."""
    shard = TarShard()
    samples: dict[str, TarSample] = {}
    files: dict[str, tarfile.TarInfo] = {}
    owners: dict[str, tuple[TarSample, str]] = {}
    last: TarSample | None = None
    gap: TarDamage | None = None
    for entry in entries:
        if isinstance(entry, TarDamage):
            gap, shard.damage = entry, shard.damage or entry
            if last is not None:
                last.damage = last.damage or entry
            continue
        path = _clean(entry.name)
        files[path] = entry
        if kind := _why_ignored(entry, path):
            ignored[kind] += 1
            continue
        folder, slash, base = path.rpartition("/")
        stem, _, suffix = base.partition(".")
        key, suffix = folder + slash + stem, suffix.lower()
        if (sample := samples.get(key)) is None:
            sample = samples[key] = TarSample(key, entry.offset)
        elif suffix in sample.members:
            raise PipelineError(
                f'{name}: the member "{path}" is in the tar twice, the second time at offset {entry.offset}. '
                "Write the shard again, with a key of its own for each sample"
            )
        elif sample is not last:
            shard.scattered = True
        sample.members[suffix] = TarMember(entry.offset_data, entry.size)
        sample.damage = sample.damage or gap
        owners[path], last, gap = (sample, suffix), sample, None

    for path, (sample, suffix) in owners.items():
        data = _follow(path, files)
        if isinstance(data, TarDamage):
            sample.damage = sample.damage or data
        else:
            sample.members[suffix] = TarMember(data.offset_data, data.size)
            sample.end = max(sample.end, data.offset_data + data.size)
    shard.samples = list(samples.values())
    if shard.damage and not samples:
        shard.samples.append(TarSample("", 0, damage=shard.damage))
    return shard


def _clean(path: str) -> str:
    return as_text(posixpath.normpath(path).lstrip("/").encode(errors="surrogateescape"))


def _why_ignored(entry: tarfile.TarInfo, path: str) -> str | None:
    if entry.isdir():
        return "folders"
    parts = [part for part in path.encode().split(b"/") if part != b".."]
    # WebDataset keeps names such as __index__ for metadata.
    if not parts or any(map(is_litter, parts)) or (parts[0].startswith(b"__") and parts[0].endswith(b"__")):
        return "hidden or system"
    if not (entry.isreg() or entry.islnk() or entry.issym()):
        return "devices or pipes"
    return None if b"." in parts[-1].rstrip(b".") else "without an extension"


def _follow(path: str, files: dict[str, tarfile.TarInfo]) -> tarfile.TarInfo | TarDamage:
    """Returns the member that holds the data of `path`, following links. A link never leads out of its tar."""
    entry = files[path]
    where = f'offset {entry.offset}: "{path}"'
    for _ in range(_MAX_LINKS):
        if entry.issparse():
            return TarDamage("unsupported", f"{where} is stored as a sparse file; write the tar without --sparse")
        if entry.isreg():
            return entry
        if entry.islnk():
            path = _clean(entry.linkname)
        elif entry.issym() and not entry.linkname.startswith("/"):
            path = _clean(posixpath.join(posixpath.dirname(path), entry.linkname))
        else:
            break
        if path not in files:
            break
        entry = files[path]
    return TarDamage("missing", f"{where} is a link to no file of this tar; write the tar with --dereference")


def extension(suffix: str) -> str:
    return suffix.rpartition(".")[2]


class MemberNames:
    """Chooses the field that each member of a sample becomes, which depends on what all the samples hold.

    `layouts` counts the samples that have each set of suffixes.
    """

    def __init__(self, layouts: Counter[frozenset[str]]) -> None:
        mains = _main_images(layouts)
        self._fields = {layout: {suffix: _name(suffix, mains[layout]) for suffix in layout} for layout in layouts}
        # A member such as 7.label must not take a name that stands for something else here.
        renamed = {name for fields in self._fields.values() for suffix, name in fields.items() if name != suffix}
        for fields in self._fields.values():
            fields.update({suffix: f".{suffix}" for suffix in {"key", *renamed} & fields.keys()})
        self.extensions = {
            name: extension(suffix) for fields in self._fields.values() for suffix, name in sorted(fields.items())
        }
        """The extension of each field, which decides how it is read."""

    def of(self, suffixes: Iterable[str]) -> dict[str, str]:
        """Returns the field name for each of a sample's suffixes."""
        return self._fields[frozenset(suffixes)]


def _name(suffix: str, main_image: str | None) -> str:
    return "image" if suffix == main_image else "label" if suffix == "cls" else suffix


def _main_images(layouts: Counter[frozenset[str]]) -> dict[frozenset[str], str | None]:
    """Returns for each set of suffixes the one that becomes the field `image`, or None."""
    images = {layout: [suffix for suffix in layout if extension(suffix) in IMAGE_EXTENSIONS] for layout in layouts}
    stems = {suffix.rpartition(".")[0] for found in images.values() for suffix in found}
    # With only left.jpg and right.jpg, neither is the image.
    stem = stems.pop() if len(stems) == 1 else ""
    firsts: dict[frozenset[str], str | None] = {}
    leads: Counter[str] = Counter()
    for layout, found in images.items():
        rivals = [suffix for suffix in found if suffix.rpartition(".")[0] == stem]
        firsts[layout] = min(rivals, key=lambda suffix: IMAGE_EXTENSIONS.index(extension(suffix)), default=None)
        for suffix in rivals:
            leads[suffix] += layouts[layout] if suffix == firsts[layout] else -layouts[layout]
    # What mostly comes second is no stand-in for a missing image: a mask must not be served as its photo.
    return {layout: first if first and leads[first] > 0 else None for layout, first in firsts.items()}
