"""The digests that fingerprints are made of."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

PICTURES = "pictures"
"""The part of a reader's fingerprint that covers the bytes of image files. Trainers get it separately, as the content
fingerprint, because some saved states do not have it."""


def digest(*parts: bytes | bytearray | NDArray[Any]) -> str:
    """Hashes some bytes. Saved states hold the result, so it must be the same in every version of Feedline."""
    hasher = hashlib.blake2b(digest_size=12)
    for part in parts:
        data = np.ascontiguousarray(part).reshape(-1).view(np.uint8).data if isinstance(part, np.ndarray) else part
        hasher.update(len(data).to_bytes(8, "little"))
        hasher.update(data)
    return hasher.hexdigest()


def digest_of_blocks(size: int, blocks: Iterable[bytes | memoryview]) -> str:
    """Returns the `digest` of so many bytes, which come in blocks."""
    hasher = hashlib.blake2b(size.to_bytes(8, "little"), digest_size=12)
    for block in blocks:
        hasher.update(block)
    return hasher.hexdigest()


def short_hashes(values: Iterable[bytes]) -> NDArray[np.uint64]:
    """Returns each value's BLAKE2b hash of 8 bytes."""
    fresh, digests = hashlib.blake2b(digest_size=8).copy, []  # Copying a hasher takes half as long as making one.
    for value in values:
        (hasher := fresh()).update(value)
        digests.append(hasher.digest())
    return np.frombuffer(b"".join(digests), "<u8")


def digest_of_value(value: object) -> str:
    return digest(json.dumps(value, sort_keys=True).encode())


def without_pictures(fingerprint: Mapping[str, str]) -> dict[str, str]:
    return {aspect: value for aspect, value in fingerprint.items() if aspect != PICTURES}
