"""What `dtypes:` asks of a field, as far as it changes how text is read."""

from typing import Literal

from feedline_server.sources.tabular.source import FileSource
from feedline_server.sources.text.files import shown

Kind = Literal["text", "integer", "uint64", "float"]


def wanted_kind(source: FileSource, name: str) -> Kind | None:
    dtype = source.dtype_of(name)
    if dtype is None:
        return None
    if dtype == "uint64":
        return "uint64"
    return "text" if dtype.kind in "OUST" else "float" if dtype.kind == "f" else "integer"


def text_advice(name: str) -> str:
    return f"set `dtypes: {{{shown(name)}: str}}`"
