"""The options that say how a table's fields are typed and filled."""

import dataclasses
import json
import math
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator

from feedline._protocol.arguments import unknown
from feedline._protocol.schema import DTYPES
from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest


def _known_dtypes(dtypes: Mapping[str, str]) -> Mapping[str, str]:
    for dtype in dtypes.values():
        if dtype not in DTYPES:
            raise ValueError(unknown("dtype", dtype, DTYPES))
    return dtypes


DtypeNames = Annotated[Mapping[str, str], AfterValidator(_known_dtypes)]


@dataclasses.dataclass(frozen=True)
class FieldSettings:
    """What the user and the format say about the fields. `typed` and `sparse` are those of `FileSource`.

    In `dtypes` and `defaults`, a field's own name wins over patterns, and an earlier pattern over a later one.
    """

    dtypes: Mapping[str, str]
    defaults: Mapping[str, Any]
    typed: bool
    sparse: bool
    units: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The units that some fields of times must have, to agree with another source."""

    def dtype_of(self, name: str) -> np.dtype[Any] | None:
        if name in self.dtypes:
            return DTYPES[self.dtypes[name]]
        return next((DTYPES[dtype] for pattern, dtype in self.dtypes.items() if _matches(name, pattern)), None)

    def default_of(self, name: str, text: bool | None) -> Any:
        """Returns a field's default, passing over patterns whose value is of the wrong kind.

        `text` says whether the field holds text, and is None if it may hold either text or numbers.
        """
        for key in [name] if name in self.defaults else [key for key in self.defaults if _matches(name, key)]:
            value = self.defaults[key]
            value = value.item() if isinstance(value, np.generic) else value
            if not isinstance(value, int | float | str | bytes):
                raise PipelineError(f'defaults: "{key}" needs one number or one text, not {value!r}')
            if not text and value in ("nan", "NaN"):
                return math.nan
            if text in (None, isinstance(value, str | bytes)):
                return value
            if key == name:
                holds = "text, so put its default in quotes" if text else "numbers, so its default must be one"
                raise PipelineError(f'defaults: the field "{name}" holds {holds}; it is {value!r}')
        return None

    def check_names(self, names: Collection[str]) -> None:
        for option, keys in ("dtypes", self.dtypes), ("defaults", self.defaults):
            for key in keys:
                if key not in names and not any(_matches(name, key) for name in names):
                    raise PipelineError(f"{option}: {unknown('field', key, names)}")


def _matches(name: str, pattern: str) -> bool:
    # Compiling a pattern is slow, and most keys are plain names.
    return ("*" in pattern or "?" in pattern or "[" in pattern) and fnmatchcase(name, pattern)


def digest_of_options(source: Any, left_out: Collection[str]) -> str:
    """Digests a source's options. Those at their defaults do not count, so that adding an option changes no digest."""
    fields = [field for field in dataclasses.fields(source) if field.name not in left_out]
    given = {field.name: value for field in fields if (value := getattr(source, field.name)) != field.default}
    return digest(json.dumps(sorted(given.items()), default=repr).encode())
