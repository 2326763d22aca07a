"""A source is a definition that opens into a reader of numbered samples."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import PlainValidator

from feedline._protocol.arguments import unknown
from feedline_server.core.definition import ClassNames, build, definition
from feedline_server.sources.context import Context
from feedline_server.sources.reader import PrefixedReader, Reader
from feedline_server.storage import remembering


@definition
class Source(ABC):
    """A source says where a pipeline's samples come from.

    Attributes:
        classes: The names of the classes, in the order of their labels.
        classes_from: Another pipeline, whose classes this one shares. A pipeline that names itself keeps its own.
        prefix: Text that is put before the name of each field.
    """

    types: ClassVar[dict[str, type["Source"]]] = {}
    loads: ClassVar[bool] = False
    """Whether trainers may compose batches of the files under the source's root, with `client.load`."""
    fingerprinted_classes: ClassVar[str | None] = None
    """The field whose class names the reader digests in the "labels" part of its fingerprint, if there is one."""
    depends_on_label: ClassVar[bool] = False
    """Whether the reader depends on which field is the label. Pipelines with other labels cannot share it then."""

    _: KW_ONLY
    classes: ClassNames | None = None
    classes_from: str | None = None
    prefix: str = ""

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            Source.types[name] = cls

    @abstractmethod
    def open(self, context: Context) -> Reader:
        """Returns the reader. Call it through `open_source`, which shares readers and adds the prefix."""

    def dtype_of(self, name: str) -> np.dtype[Any] | None:
        """Returns the dtype that `dtypes:` gives a field, by its name or by a pattern."""
        return None

    def parts(self) -> Sequence["Source"]:
        """Returns this source and all the sources that it is made of."""
        return [self]

    @property
    def is_weighted(self) -> bool:
        """Whether the source sets how often its samples come."""
        return False

    @property
    def drawn_fields(self) -> Sequence[str]:
        """The fields that the source draws at random, without its prefix."""
        return ()


def _parse(value: object) -> Source:
    if isinstance(value, Source):
        return value
    if not isinstance(value, Mapping) or "type" not in value:
        raise ValueError(f"expected a source, such as {{type: image_folder, path: photos}}, not {value!r}")
    options = dict(value)
    name = str(options.pop("type"))
    if name not in Source.types:
        raise ValueError(unknown("source type", name, Source.types))
    return build(Source.types[name], options)


AnySource = Annotated[Source, PlainValidator(_parse)]


def open_source(source: Source, context: Context) -> Reader:
    """Returns a source's reader. Equal sources share one reader, so that their data is scanned once."""
    key = source, context.pipeline.label_names if any(part.depends_on_label for part in source.parts()) else None
    for other, reader in context.shared.readers:
        if other == key:
            return reader
    with remembering():
        reader = source.open(context)
    if source.prefix:
        reader = PrefixedReader(reader, source.prefix)
    if reader.unfilled is None:
        context.shared.readers.append((key, reader))
    return reader
