"""A trainer that prints a digest of each batch, and how long it waited for it. It dawdles while a file exists."""

import sys
import time
import warnings
import zlib
from collections.abc import Generator
from pathlib import Path

import feedline

_DAWDLE_SECONDS = 0.1


def digests(target: str, rank: int, world_size: int) -> Generator[tuple[str, float], None, None]:
    warnings.simplefilter("ignore", feedline.BadSampleWarning)
    with feedline.connect(target, timeout=100) as client:
        began = time.monotonic()
        for batch in client.stream(batch_size=16, epochs=None, rank=rank, world_size=world_size):
            waited = time.monotonic() - began
            parts = [array.data for array in (batch.ids, batch.valid, batch.features, batch.labels)]
            parts.append(repr((batch.state, batch.errors)).encode())
            yield "".join(f"{zlib.crc32(part):08x}" for part in parts), waited
            began = time.monotonic()


if __name__ == "__main__":
    for digest, seconds in digests(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])):
        print(digest, seconds, flush=True)
        if Path(sys.argv[4]).exists():
            time.sleep(_DAWDLE_SECONDS)
