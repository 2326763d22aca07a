"""Works out the fields of samples that come from users' code, from the samples themselves."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from feedline._protocol.schema import DTYPE_NAMES, DTYPES
from feedline_server.core.nesting import Array, MisfitError, Nesting, dtype_of, from_json, names_in
from feedline_server.core.samples import Field, Schema
from feedline_server.core.shortening import elided


@dataclass(frozen=True)
class _Range:
    """The dtype that holds all of a field's values, and their least and greatest size along each axis."""

    dtype: np.dtype[Any]
    least: tuple[int, ...]
    most: tuple[int, ...]

    def widened(self, other: "_Range") -> "_Range":
        # An empty list says nothing about the type or the shape of what it could have held.
        for empty, full in ((self, other), (other, self)):
            if empty.most == (0,) and full.most:
                return _Range(full.dtype, (0, *full.least[1:]), full.most)
        has_text = self.dtype.kind in "US" or other.dtype.kind in "US"
        if len(self.most) != len(other.most) or (has_text and self.dtype != other.dtype):
            raise MisfitError(f"is {other}, and before it was {self}")
        least, most = tuple(map(min, self.least, other.least)), tuple(map(max, self.most, other.most))
        if has_text and least[1:] != most[1:]:
            raise MisfitError(f"is {other}, and before it was {self}; text can vary only along its first axis")
        return _Range(np.promote_types(self.dtype, other.dtype), least, most)

    def field(self) -> Field:
        shape = tuple(most if least == most else None for least, most in zip(self.least, self.most, strict=True))
        return Field(self.dtype, shape, longest=self.most[0] if shape else 0)

    def __str__(self) -> str:
        return str(self.field().spec(""))


@dataclass
class Signature:
    """Whole numbers among fractions become fractions, and an axis whose size differs between samples varies."""

    nesting: Nesting = field(default_factory=dict)
    _ranges: dict[str, _Range] = field(default_factory=dict)

    def add(self, nesting: Nesting, values: Mapping[str, Array]) -> None:
        self.merge(Signature(nesting, {name: _Range(dtype_of(v), v.shape, v.shape) for name, v in values.items()}))

    def merge(self, other: "Signature") -> None:
        if not self._ranges:
            self.nesting, self._ranges = other.nesting, dict(other._ranges)
        if other._ranges and other.nesting != self.nesting:
            now, before = elided(names_in(other.nesting), 12), elided(names_in(self.nesting), 12)
            raise MisfitError(f"it has the fields {now}, and before they were {before}")
        for name, theirs in other._ranges.items():
            try:
                if theirs != self._ranges[name]:
                    self._ranges[name] = self._ranges[name].widened(theirs)
            except MisfitError as error:
                raise MisfitError(f'"{name}" {error}') from None

    def schema(self) -> Schema:
        return {name: extent.field() for name, extent in self._ranges.items()}

    def to_plain(self) -> list[Any]:
        return [self.nesting, {name: [DTYPE_NAMES[r.dtype], r.least, r.most] for name, r in self._ranges.items()}]

    @classmethod
    def from_plain(cls, plain: list[Any]) -> Self:
        ranges = {name: _Range(DTYPES[dtype], (*least,), (*most,)) for name, (dtype, least, most) in plain[1].items()}
        return cls(from_json(plain[0]), ranges)
