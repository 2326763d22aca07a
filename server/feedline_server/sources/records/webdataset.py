"""The source for WebDataset's tar shards."""

import pickle
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from fnmatch import fnmatchcase
from pathlib import Path
from typing import ClassVar

from feedline_server.cache.entries import CacheEntry
from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError, Reason
from feedline_server.sources.folders.listing import IgnoredFiles
from feedline_server.sources.records.shards import ShardSource
from feedline_server.sources.records.tar_samples import (
    BLOCK,
    IMAGE_EXTENSIONS,
    NUMBER_EXTENSIONS,
    MemberNames,
    TarDamage,
    TarSample,
    TarShard,
    group_members,
    is_header,
    list_members,
)
from feedline_server.sources.tabular.chunks import Chunks, DataFile, TableScan
from feedline_server.storage import Place
from feedline_server.storage.compression import Compression, ShardContent, compression_of, read_head

_EXTENSIONS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst", ".tzst")
_MAX_SUFFIXES = 1000


@definition
class WebDataset(ShardSource, name="webdataset"):
    """Serves tar shards in which the files that share a name, up to its first dot, are one sample.

    A sample has a `key` and a field for each file's suffix. Its picture is called `image`, and its `.cls` file `label`.
    Shards may be compressed. `path` may have braces, as in `shard-{000..146}.tar`.

    Attributes:
        json_fields: Keys of each sample's `.json` file that become fields. `a.b` is `b` in the object `a`.
    """

    aliases: ClassVar[Mapping[str, str]] = {"cls": "label", **dict.fromkeys(IMAGE_EXTENSIONS, "image")}

    _: KW_ONLY
    json_fields: Sequence[str] = ()

    @classmethod
    def recognizes(cls, path: Place) -> bool:
        # The name counts too, so that a shard with a damaged start is reported and not passed over.
        try:
            return path.name.lower().endswith(_EXTENSIONS) or is_header(read_head(path, _compression(path), BLOCK))
        except OSError:
            return False

    def parse(self, files: Sequence[DataFile], scan: TableScan) -> Chunks:
        from feedline_server.sources.records.tar_rows import TarRows

        # Field names depend on all samples, so every shard is listed first. The lists wait on disk.
        layouts: Counter[frozenset[str]] = Counter()
        ignored, scattered, filled = IgnoredFiles(), False, set[str]()
        for number, file in enumerate(files):
            shard = _list_shard(file, scan.scratch / f"{number}.tar", ignored, scan.advance)
            layouts.update(frozenset(sample.members) for sample in shard.samples if not sample.damage)
            filled.update(suffix for sample in shard.samples for suffix, part in sample.members.items() if part.size)
            scattered |= shard.scattered
            (scan.scratch / f"{number}.samples").write_bytes(pickle.dumps(shard))
            _check_suffixes(file, layouts)
        if ignored.kinds:
            scan.notes.append(f"ignored in the tars: {ignored}")

        # A number that is empty in every sample, as a test set's label may be, is no field.
        if hollow := {suffix for layout in layouts for suffix in layout - filled if suffix in NUMBER_EXTENSIONS}:
            layouts = Counter(layout - hollow for layout in layouts.elements())
            scan.corrected.add("empty members")
        names = MemberNames(layouts)
        rows = TarRows(names, self.json_fields, self._required(names), scattered)
        for number, file in enumerate(files):
            shard = pickle.loads((scan.scratch / f"{number}.samples").read_bytes())
            for sample in shard.samples if hollow else ():
                sample.members = {suffix: part for suffix, part in sample.members.items() if suffix not in hollow}
            copy = scan.scratch / f"{number}.tar"
            in_place = not copy.exists()
            with (file.path if in_place else copy).open("rb") as tar:
                yield from rows.chunks(file, shard, tar, in_place)
            copy.unlink(missing_ok=True)
            scan.advance(file.size - file.size // 2)
        if rows.unseen_json_fields:
            raise PipelineError(f'json_fields: no sample has "{min(rows.unseen_json_fields)}" in a .json member')

    def _is_outdated(self, released: CacheEntry) -> bool:
        """Also rejects an index with bad samples, which may be bad only for a number that is empty in all of them."""
        return len(released.files["bad_ids"]) > 0 or ShardSource._is_outdated(self, released)

    def _required(self, names: MemberNames) -> list[str]:
        """Returns the fields without which a sample is bad."""
        if taken := {"key", *names.extensions}.intersection(self.json_fields):
            raise PipelineError(f'json_fields: the samples have a field "{min(taken)}" already; leave it out')
        fields = [name for name in ("image", "label") if name in names.extensions or name in self.json_fields]
        return [name for name in fields if not any(fnmatchcase(name, pattern) for pattern in self.defaults or ())]


def _compression(path: Place) -> Compression | None:
    head = read_head(path, None, BLOCK)
    return None if is_header(head) else compression_of(head)


def _list_shard(file: DataFile, copy: Path, ignored: IgnoredFiles, advance: Callable[[int], None]) -> TarShard:
    """Lists a shard's samples, and inflates it to `copy` if it is compressed. This is half of the shard's progress."""
    if (compression := _compression(file.path)) is None:
        shard = group_members(file.name, list_members(file.path), ignored.kinds)
        _distrust(shard, file.size, "truncated", "the tar is cut short")
        advance(file.size // 2)
        return shard
    with file.path.open("rb") as packed, copy.open("wb") as tar:
        content = ShardContent(packed, compression, lambda count: advance(count // 2))
        tar.writelines(content)
        size = tar.tell()
    shard = group_members(file.name, list_members(copy), ignored.kinds)
    if fault := content.fault:
        # A tar has no checksum over its data. Once inflating has gone wrong, nothing says since when.
        if fault.reason == "corrupt" or (shard.damage and shard.damage.reason == "corrupt"):
            _distrust(shard, content.verified, "corrupt", f"the {compression} data is damaged")
        if not any(sample.damage for sample in shard.samples):
            shard.samples.append(TarSample("", size, damage=TarDamage(fault.reason, f"offset {size}: {fault.cause}")))
    _distrust(shard, size, "truncated", "the tar is cut short")
    return shard


def _distrust(shard: TarShard, sound_bytes: int, reason: Reason, cause: str) -> None:
    """Marks the samples whose data reaches beyond `sound_bytes` as damaged."""
    for sample in shard.samples:
        if sample.end > sound_bytes:
            sample.damage = sample.damage or TarDamage(reason, f"offset {sample.offset}: {cause}")


def _check_suffixes(file: DataFile, layouts: Counter[frozenset[str]]) -> None:
    suffixes = set[str]().union(*layouts)
    if len(suffixes) > _MAX_SUFFIXES:
        raise PipelineError(
            f'{file.name}: the members have over {_MAX_SUFFIXES:,} different suffixes, such as ".{max(suffixes)}". All '
            "that follows the first dot of a file's name is its field, so rename the files to have no dot in their key"
        )
