"""Decodes the batches that grpcurl has received from `ReadBatches`, with NumPy and without Feedline's client.

python examples/decode_chunks.py chunks.json

In grpcurl's JSON, bytes are in Base64, 64-bit numbers are strings, and empty fields are left out.
"""

import base64
import io
import json
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


def read_array(payload: io.BytesIO, dtype: str, shape: Sequence[int]) -> NDArray[Any]:
    count = math.prod(shape)
    if dtype in ("str", "bytes"):
        items = [payload.read(size) for size in read_array(payload, "int64", [count])]
        return np.array([item.decode() if dtype == "str" else item for item in items], object).reshape(shape)
    stored = np.dtype(dtype).newbyteorder("<")
    return np.frombuffer(payload.read(count * stored.itemsize), stored).reshape(shape)


def read_batches(text: str) -> Iterator[dict[str, Any]]:
    """Yield each batch's `ids`, `valid`, `arrays` and `lengths`. The text has one JSON object for each chunk."""
    headers, pieces, text = [], [], text.strip()
    while text:
        chunk, end = json.JSONDecoder().raw_decode(text)
        headers += chunk.get("headers", [])
        pieces.append(base64.b64decode(chunk.get("data", "")))
        text = text[end:].lstrip()

    payload = io.BytesIO(b"".join(pieces))
    for header in headers:
        batch: dict[str, Any] = {"ids": read_array(payload, "int64", [header["rows"]])}
        batch["valid"] = read_array(payload, "bool", [header["rows"]])
        for part in ("arrays", "lengths"):
            batch[part] = [
                read_array(payload, array["dtype"], [int(size) for size in array["shape"]])
                for array in header.get(part, [])
            ]
        yield batch


if __name__ == "__main__":
    for batch in read_batches(Path(sys.argv[1]).read_text()):
        print(batch["ids"].tolist(), *(f"{array.dtype}{list(array.shape)}" for array in batch["arrays"]))
