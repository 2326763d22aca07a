"""Checks the arguments that callers pass in."""

import operator
import os
from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from feedline._protocol.errors import InvalidRequestError


def whole_number(name: str, value: Any, least: int, bits: int = 31) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise InvalidRequestError(f"{name} must be a whole number, not {value!r}")
    if not least <= number < 2**bits:
        raise InvalidRequestError(f"{name} must be at least {least} and below 2^{bits}, not {number}")
    return number


def rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if world_size is None:
        launched = os.environ.get("WORLD_SIZE", "").strip()
        if launched.isdecimal() and int(launched) > 1:
            raise InvalidRequestError(
                f"WORLD_SIZE is {launched}, so pass rank and world_size to stream(), or every process would get the "
                "same samples. If that is what you want, pass rank=0, world_size=1"
            )
        if rank:
            raise InvalidRequestError(f"rank={rank} needs a world_size")
        world_size = 1
    world_size = whole_number("world_size", world_size, 1)
    if rank is None and world_size > 1:
        raise InvalidRequestError(f"world_size={world_size} needs a rank")
    return whole_number("rank", 0 if rank is None else rank, 0), world_size


def pipeline_name(name: str | None, served: Collection[str]) -> str:
    if name is None and len(served) == 1:
        return next(iter(served))
    if name is None:
        raise InvalidRequestError(f"name one of the pipelines: {', '.join(map(repr, served))}")
    if name not in served:
        raise InvalidRequestError(unknown("pipeline", name, served))
    return name


def unknown(kind: str, name: object, known: Collection[str]) -> str:
    """A message for an unknown name. It suggests the nearest known name, or else lists them."""
    if near := get_close_matches(str(name), known, n=1):
        return f'unknown {kind} "{name}"; did you mean "{near[0]}"?'
    listed = ", ".join(list(known)[:30]) + (" ..." if len(known) > 30 else "")
    return f'unknown {kind} "{name}"; ' + (f"choose from: {listed}" if known else "there are none")
