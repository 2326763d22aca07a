"""The source for TFRecord files."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, replace
from typing import Annotated

import pydantic

from feedline._protocol.arguments import unknown
from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError
from feedline_server.sources.context import Context
from feedline_server.sources.reader import Reader
from feedline_server.sources.records.features import AnyFeature
from feedline_server.sources.records.framing import Record, RecordReader, begins_with_header, find_header
from feedline_server.sources.records.shards import ShardSource
from feedline_server.sources.tabular.chunks import Chunks, DataFile, TableScan
from feedline_server.storage import Place
from feedline_server.storage.compression import Compression, ShardContent, compression_of, read_head
from feedline_server.storage.tfrecord_frames import HEADER_BYTES

_BATCH_RECORDS = 4096
_BATCH_BYTES = 8 << 20
_SEARCH_BYTES = 1 << 20
_NAMED = re.compile(r"\.tfrec(ords?)?(-\d+-of-\d+)?(\.(gz|gzip|z|zz|zlib|zst))?\Z", re.IGNORECASE)
_NUMBERED = re.compile(r"-\d+-of-\d+(\.gz)?\Z")
_SIDE_FILES = (".json", ".idx", ".index", ".tfindex", ".txt")


@definition
class TFRecord(ShardSource, name="tfrecord"):
    """Serves the `tf.Example` or `tf.SequenceExample` records in TFRecord files, with a field for each feature.

    Files may be compressed. `path` may have braces, as in `train-{00..63}`.

    Attributes:
        schema: The features to serve, each with a `Feature` or its options. By default all are served as stored.
    """

    _: KW_ONLY
    schema: Annotated[Mapping[str, AnyFeature], pydantic.Field(min_length=1)] | None = None

    @classmethod
    def recognizes(cls, path: Place) -> bool:
        if ".tfevents." in path.name:  # TensorBoard's logs have the same framing.
            return False
        # The name counts too, so that a shard with a damaged start is reported and not passed over.
        if _NAMED.search(path.name):
            return True
        try:
            compression = _compression(path)
            if begins_with_header(read_head(path, compression, HEADER_BYTES)):
                return True
            return bool(_NUMBERED.search(path.name)) and _has_record(path, compression)
        except OSError:
            return False

    def open(self, context: Context) -> Reader:
        # Declared types become `dtypes`, or a missing value would turn a declared integer into a float.
        declared = {name: feature.dtype for name, feature in (self.schema or {}).items() if feature.dtype}
        return ShardSource.open(replace(self, dtypes={**declared, **(self.dtypes or {})} or None), context)

    def parse(self, files: Sequence[DataFile], scan: TableScan) -> Chunks:
        from feedline_server.sources.records.example_rows import ExampleRows

        rows = ExampleRows(self.schema)
        side_files, any_good, first_fault = 0, False, None
        for file in files:
            # A pattern such as train-* takes in the index files beside the shards.
            if file.name.lower().endswith(_SIDE_FILES) and not self.recognizes(file.path):
                side_files += 1
                scan.advance(file.size)
                continue
            compression = _compression(file.path)
            with file.path.open("rb") as stream:
                for batch in in_batches(RecordReader(ShardContent(stream, compression, scan.advance))):
                    chunk = rows.chunk(file, batch, in_place=compression is None)
                    any_good |= len(chunk.bad) < chunk.rows
                    if chunk.bad and first_fault is None:
                        first_fault = f"{file.name}: {next(iter(chunk.bad.values()))}"
                    yield chunk
        if first_fault and not any_good:
            advice = "Check `schema:`" if self.schema else "Check that these are TFRecord files of tf.Example"
            raise PipelineError(f"no record can be read. The first fault is in {first_fault}. {advice}")
        for name in self.schema or ():
            if any_good and name not in rows.names.values():
                raise PipelineError("schema: " + unknown("feature", name, sorted(rows.names.values())))
        if side_files:
            scan.notes.append(f"ignored: {side_files:,} index or description files")
        for key, name in rows.names.items():
            if name != key.name:
                scan.notes.append(f'"{key.name}" is both a context feature and a feature list; one is now "{name}"')


def _has_record(path: Place, compression: Compression | None) -> bool:
    return find_header(read_head(path, compression, _SEARCH_BYTES)) is not None


def _compression(path: Place) -> Compression | None:
    """Returns a file's compression. A record's length can look like a gzip or zlib header, so checksums come first."""
    head = read_head(path, None, HEADER_BYTES)
    if begins_with_header(head) or (compression := compression_of(head)) is None:
        return None
    if begins_with_header(read_head(path, compression, HEADER_BYTES)):
        return compression
    # The start is damaged either way. What follows it decides.
    return None if _has_record(path, None) else compression


def in_batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    for record in records:
        if len(batch) == _BATCH_RECORDS or (batch and record[0] - batch[0][0] >= _BATCH_BYTES):
            yield batch
            batch = []
        batch.append(record)
    if batch:
        yield batch
