"""Encodes one sample's values as the two records of a pack, its head and its body.

A head begins with the number of the sample's `Form` and then, for each field, its byte count and its sizes, all as
uint32. The small values follow, and the large ones make up the body. Numbers are little-endian and in row-major order.
Text is the length of each item as uint32, and then the items. A bad sample's head is 2^32 - 1, its reason, a space and
its cause.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import TypeAlias

import numpy as np

from feedline._protocol.schema import DTYPE_NAMES
from feedline_server.core.errors import BadSampleError
from feedline_server.core.nesting import Array, MisfitError, dtype_of

Form: TypeAlias = Sequence[tuple[str, str, int, bool]]
"""The layout of a sample: each field's name, dtype and number of axes, and whether its value lies in the body."""

MAX_SAMPLE_BYTES = 1 << 30
BAD = 2**32 - 1
_SMALL_BYTES = 512


class SampleEncoder:
    def __init__(self) -> None:
        self.forms: dict[Form, int] = {}  # The number of each form that has been met.

    def encode(self, values: Mapping[str, Array]) -> tuple[list[bytes], list[bytes]]:
        """Returns the pieces of the sample's head and of its body."""
        head: list[bytes] = []
        body: list[bytes] = []
        form, sizes, total = [], [], 0
        for name, value in values.items():
            data = _text_bytes(name, value) if value.dtype == object else value.tobytes()
            (body if (large := len(data) > _SMALL_BYTES) else head).append(data)
            form.append((name, DTYPE_NAMES[dtype_of(value)], value.ndim, large))
            sizes += [len(data), *value.shape]
            total += len(data)
        if total > MAX_SAMPLE_BYTES:
            raise MisfitError(f"it has {total:,} bytes, and the limit is {MAX_SAMPLE_BYTES >> 30} GiB")
        number = self.forms.setdefault(tuple(form), len(self.forms))
        return [struct.pack(f"<{1 + len(sizes)}I", number, *sizes), *head], body


def bad_head(error: BadSampleError) -> bytes:
    return struct.pack("<I", BAD) + f"{error.reason} {error.cause}".encode(errors="backslashreplace")


def _text_bytes(name: str, value: Array) -> bytes:
    try:
        items = [item.encode() if isinstance(item, str) else item for item in value.flat]
    except UnicodeEncodeError:
        raise MisfitError(f'"{name}" is text that UTF-8 cannot spell; give it as bytes') from None
    return b"".join([struct.pack(f"<{len(items)}I", *map(len, items)), *items])


def decode_text(data: bytes, shape: Sequence[int], is_str: bool) -> Array:
    count = math.prod(shape)
    bounds = accumulate(struct.unpack_from(f"<{count}I", data), initial=4 * count)
    items = [data[start:end] for start, end in pairwise(bounds)]
    array = np.empty(count, object)
    array[:] = [item.decode() for item in items] if is_str else items
    return array.reshape(shape)
