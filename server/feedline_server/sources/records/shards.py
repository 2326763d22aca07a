"""The base class of TFRecord and WebDataset, which expands braces in paths."""

import dataclasses
import itertools
import math
import re
from collections.abc import Sequence
from typing import ClassVar

from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError
from feedline_server.sources.context import Context
from feedline_server.sources.reader import Reader
from feedline_server.sources.tabular.source import FileSource
from feedline_server.storage import Place, place_of
from feedline_server.storage.paths import exists

_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{}]*,[^{}]*)\}")
_MAX_PATHS = 1_000_000


@definition
class ShardSource(FileSource):
    """Serves shards of records, with the fields sorted by name.

    `path` may also have braces, as in `shard-{000..146}.tar` or `{train,extra}/*`.
    """

    sparse: ClassVar[bool] = True

    def open(self, context: Context) -> Reader:
        paths = []
        for path in self.paths:
            is_plain = not _BRACES.search(str(path)) or exists(context.resolve(path))
            paths += [path] if is_plain else expand_braces(path)
        reader = FileSource.open(dataclasses.replace(self, path=paths), context)
        reader.schema = dict(sorted(reader.schema.items()))
        return reader


def expand_braces(path: Place) -> list[Place]:
    """Expands ranges and lists as a shell does, except that braces cannot be nested."""
    choices: list[Sequence[int | str]] = []
    template = ""
    for number, part in enumerate(_BRACES.split(str(path))):
        if number % 2 == 0:
            template += part.replace("%", "%%")
        elif "," in part:
            template += "%s"
            choices.append(part.split(","))
        else:
            ends = part.split("..")
            padded = any(len(end) > 1 and end.startswith("0") for end in ends)
            template += f"%0{max(map(len, ends))}d" if padded else "%d"
            choices.append(range(min(map(int, ends)), max(map(int, ends)) + 1))
    if (count := math.prod(map(len, choices))) > _MAX_PATHS:
        raise PipelineError(f"{path}: this stands for {count:,} paths, and the limit is {_MAX_PATHS:,}. Use * instead")
    return [place_of(template % chosen) for chosen in itertools.product(*choices)]
