"""Groups a tar's members into samples, by WebDataset's rule: the path up to the first dot of the file's name."""

import posixpath
import tarfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from feedline_server.core.errors import PipelineError
from feedline_server.sources.listing import as_text, is_litter
from feedline_server.sources.records.tar_members import Damage

_MAX_LINKS = 40  # In a row, as on Linux.


class Member(NamedTuple):
    offset: int
    size: int


@dataclass(slots=True)
class Sample:
    key: str
    offset: int
    end: int = 0
    """Where the last of its data ends."""
    members: dict[str, Member] = field(default_factory=dict)
    """By suffix, in lower case."""
    damage: Damage | None = None


@dataclass
class Shard:
    samples: list[Sample] = field(default_factory=list)
    scattered: bool = False
    """Whether some sample's members are not adjacent."""
    damage: Damage | None = None
    """The first place where members may have been lost."""


def group(name: str, entries: Iterable[tarfile.TarInfo | Damage], ignored: Counter[str]) -> Shard:
    """The samples on both sides of any damage are bad, since either may have lost members to it."""
    shard = Shard()
    samples: dict[str, Sample] = {}
    files: dict[str, tarfile.TarInfo] = {}
    owners: dict[str, tuple[Sample, str]] = {}
    last: Sample | None = None
    gap: Damage | None = None
    for entry in entries:
        if isinstance(entry, Damage):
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
            sample = samples[key] = Sample(key, entry.offset)
        elif suffix in sample.members:
            raise PipelineError(
                f'{name}: the member "{path}" is in the tar twice, the second time at offset {entry.offset}. '
                "Write the shard again, with a key of its own for each sample"
            )
        elif sample is not last:
            shard.scattered = True
        sample.members[suffix] = Member(entry.offset_data, entry.size)
        sample.damage = sample.damage or gap
        owners[path], last, gap = (sample, suffix), sample, None

    for path, (sample, suffix) in owners.items():
        data = _follow(path, files)
        if isinstance(data, Damage):
            sample.damage = sample.damage or data
        else:
            sample.members[suffix] = Member(data.offset_data, data.size)
            sample.end = max(sample.end, data.offset_data + data.size)
    shard.samples = list(samples.values())
    if shard.damage and not samples:
        shard.samples.append(Sample("", 0, damage=shard.damage))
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


def _follow(path: str, files: dict[str, tarfile.TarInfo]) -> tarfile.TarInfo | Damage:
    """The member that holds the data of `path`. A link never leads out of its tar."""
    entry = files[path]
    where = f'offset {entry.offset}: "{path}"'
    for _ in range(_MAX_LINKS):
        if entry.issparse():
            return Damage("unsupported", f"{where} is stored as a sparse file; write the tar without --sparse")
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
    return Damage("missing", f"{where} is a link to no file of this tar; write the tar with --dereference")
