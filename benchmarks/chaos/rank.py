"""A trainer that prints a digest of each batch, and how long it waited for it. It hurries while a file exists."""

import os
import sys
import time
import warnings
import zlib
from collections.abc import Generator
from pathlib import Path

import feedline
from feedline._stream import read_ahead

_STEP_SECONDS = 0.05


def digest_of(batch: feedline.Batch) -> str:
    features = batch.features.values() if isinstance(batch.features, dict) else [batch.features]
    arrays = [array for array in (batch.ids, batch.valid, *features, batch.labels) if array is not None]
    parts = [repr(array.tolist()).encode() if array.dtype.kind in "OT" else array.data for array in arrays]
    return "".join(f"{zlib.crc32(part):08x}" for part in (*parts, repr((batch.state, batch.errors)).encode()))


def digests(target: str, rank: int, world_size: int) -> Generator[tuple[str, float, str], None, None]:
    """Yields each batch's digest, the seconds of waiting for it, and the transport that is in use."""
    warnings.simplefilter("ignore", feedline.BadSampleWarning)
    with feedline.connect(target, timeout=100) as client:
        began = time.monotonic()
        for batch in (stream := client.stream("healthy", batch_size=16, epochs=None, rank=rank, world_size=world_size)):
            waited = time.monotonic() - began
            yield digest_of(batch), waited, stream.stats().transport
            began = time.monotonic()


if __name__ == "__main__":
    target, rank, world_size, os.environ["FEEDLINE_TRANSPORT"], hurry = sys.argv[1:]
    read_ahead._REQUEST_STEPS = 4  # Small batches would be read so far ahead that a fault seldom met a call.
    for line in digests(target, int(rank), int(world_size)):
        print(*line, flush=True)
        if not Path(hurry).exists():
            time.sleep(_STEP_SECONDS)
