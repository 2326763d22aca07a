"""Turns a batch that a trainer has composed into a pipeline of just those samples, served like any other."""

import asyncio
import math
import posixpath
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from feedline import BadDataError, InvalidRequestError
from feedline._protocol.schema import DTYPES
from feedline.v1 import feedline_pb2 as pb
from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import ENCODED_IMAGE, Column, Field, Ids
from feedline_server.host.deadlines import as_for_trainer
from feedline_server.pipelines.catalog import Catalog
from feedline_server.pipelines.compiled import CompiledPipeline
from feedline_server.sources.combined.mix import Mix
from feedline_server.sources.on_request import NamedFilesReader, RequestReader
from feedline_server.steps.decode_image import DecodeImage
from feedline_server.steps.field_options import FieldOptions

MAX_ITEMS = 1 << 20
MAX_COLUMNS = 1 << 16
_MAX_DIMENSIONS = 16
_KINDS_KEPT = 32


class LoadRequestCompiler:
    """Serves `client.load`. It keeps the pipelines that it has compiled for the latest kinds of items."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._compiled: dict[Hashable, CompiledPipeline] = {}
        """The keys are a pipeline's name and the items' fields, and the least recently used entry comes first."""

    async def compose(self, pipeline: CompiledPipeline, request: pb.LoadBatchRequest) -> tuple[CompiledPipeline, Ids]:
        """Give the pipeline that serves a request's items, and the id of each row in it."""
        source = pipeline.definition.source
        if isinstance(source, Mix):
            raise InvalidRequestError(f"{pipeline.name!r} is a mix, which has no one folder for load to read from")
        if not any(part.loads for part in source.parts()[:2]):
            raise InvalidRequestError(
                f"load needs an image_folder or the on_request source; {pipeline.name!r} has neither"
            )
        if not 1 <= request.rows <= MAX_ITEMS or request.position >= 2**62:
            raise InvalidRequestError(f"a request has 1 to {MAX_ITEMS:,} items, at a position below 2^62")
        reader = pipeline.reader
        main = next((name for name, field in reader.schema.items() if field.kind == "image"), "image")
        count = len(request.columns)
        if not 1 <= count <= MAX_COLUMNS or len({column.name or main for column in request.columns}) < count:
            raise InvalidRequestError(f"a request has 1 to {MAX_COLUMNS:,} columns, each with a name of its own")
        pictures = {main, *_declared_pictures(pipeline)}

        schema, columns, lengths = {}, {}, {}
        for column in sorted(request.columns, key=lambda column: column.name not in ("", main)):
            name = column.name or main
            schema[name], columns[name] = _decode(column, request.rows, name in pictures)
            if column.lengths:
                lengths[name] = np.array(column.lengths, np.int64)

        if len(reader) and list(columns) == [main] and all(isinstance(value, str) for value in columns[main]):
            if pipeline.batch_plan is not None and (mixer := pipeline.batch_plan.mixes_rows):
                # Labels that come with a request stay on the trainer, and would no longer fit their images.
                raise InvalidRequestError(f"{pipeline.name!r} has {mixer}, so each item must be a dict with its label")
            names = columns[main].tolist()
            found = [reader.find(posixpath.normpath(name)) for name in names]
            ids = np.array([-1 if number is None else number for number in found])
            return replace(pipeline, reader=NamedFilesReader(reader, ids, names)), ids
        items = RequestReader(schema, columns, lengths, request.rows, reader.root)
        kind = (pipeline.name, *schema.items())
        # Compiling would block the event loop, since a user's step may be tried on the items.
        with as_for_trainer():
            compiled = self._compiled.pop(kind, None) or await asyncio.to_thread(self._compile, pipeline, items)
        self._compiled[kind] = replace(compiled, reader=reader)
        if len(self._compiled) > _KINDS_KEPT:
            del self._compiled[next(iter(self._compiled))]
        return replace(compiled, reader=items), request.position + np.arange(request.rows)

    def _compile(self, pipeline: CompiledPipeline, items: RequestReader) -> CompiledPipeline:
        try:
            return self._catalog.compile(pipeline.name, pipeline.definition, items)
        except PipelineError as error:
            raise BadDataError(f"the items do not fit the pipeline {pipeline.name!r}: {error}") from None


def _declared_pictures(pipeline: CompiledPipeline) -> list[str]:
    definition = pipeline.definition
    kinds = {name: given.kind for name, given in (definition.fields or {}).items() if isinstance(given, FieldOptions)}
    declared = [name for name, kind in kinds.items() if kind in ("image", "mask")]
    return declared + [step.field for step in definition.steps if isinstance(step, DecodeImage)]


def _decode(column: pb.Column, rows: int, is_picture: bool) -> tuple[Field, Column]:
    """Read one column of a request, and check that it holds what it declares."""
    malformed = InvalidRequestError(f"the column {column.name!r} does not hold {rows} values as it declares")
    if not column.HasField("array"):
        if len(column.values) != rows or column.lengths:
            raise malformed
        values = np.empty(rows, object)
        values[:] = [value.text if value.HasField("text") else value.data for value in column.values]
        if is_picture:
            return ENCODED_IMAGE, values
        if len(kinds := set(map(type, values))) > 1:
            raise BadDataError(f"the items' values of {column.name!r} are partly str and partly bytes")
        return Field(np.dtype(kinds.pop())), values

    dtype, shape, numbers = DTYPES.get(column.array.dtype), tuple(column.array.shape), column.numbers
    if dtype is None or dtype.kind in "US" or shape[:1] != (rows,) or len(shape) > _MAX_DIMENSIONS:
        raise malformed
    # An array with a side of 0 takes no bytes, whatever its other sides claim.
    if len(numbers) != math.prod(shape) * dtype.itemsize or math.prod(filter(None, shape)) >= 2**31:
        raise malformed
    if column.lengths and (len(shape) < 2 or len(column.lengths) != rows or max(column.lengths) > shape[1]):
        raise malformed
    sample_shape = (None, *shape[2:]) if column.lengths else shape[1:]
    return Field(dtype, sample_shape, "image" if is_picture else "data"), np.frombuffer(numbers, dtype).reshape(shape)
