"""Linear regression on a list of dicts with 1,182 `x` columns and 4 `y` columns."""

from collections.abc import Iterable
from typing import Any

import numpy as np

import feedline
import feedline_server as fs

X = [f"x{number}" for number in range(1182)]
Y = [f"y{number}" for number in range(4)]


def make_rows(count: int = 200) -> list[dict[str, float]]:
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(count, len(X)))
    targets = inputs @ rng.normal(size=(len(X), len(Y)))
    return [dict(zip(X + Y, row, strict=True)) for row in np.hstack([inputs, targets]).tolist()]


def descend(batches: Iterable[Any], rate: float) -> Any:
    weights = np.zeros((len(X), len(Y)), np.float32)
    for x, y in batches:
        # Labels are (B, 4) even at batch 1. A squeezed (4,) would broadcast here, and train on nonsense.
        assert y.shape == (len(x), len(Y))
        weights -= rate * x.T @ (x @ weights - y) / len(x)
    return weights


def main() -> None:
    rows = make_rows()
    x, y = (np.array([[row[name] for name in names] for row in rows], np.float32) for names in (X, Y))
    pipeline = fs.Pipeline(fs.Rows(rows), features=fs.Stack("x*"), labels=fs.Stack("y*"), shuffle=False)

    with fs.serve({"train": pipeline}) as server, feedline.connect(server.target) as client:
        for batch_size, epochs, rate in ((len(rows), 40, 0.1), (1, 5, 0.0008)):
            served = descend(client.stream(batch_size=batch_size, epochs=epochs), rate)
            parts = [slice(start, start + batch_size) for start in range(0, len(rows), batch_size)]
            in_memory = descend(((x[part], y[part]) for part in parts * epochs), rate)
            loss, same = np.mean((x @ served - y) ** 2), served.tobytes() == in_memory.tobytes()
            print(f"Batch {batch_size}: loss {np.mean(y**2):.0f} -> {loss:.2g}; same bits as from memory: {same}")


if __name__ == "__main__":
    main()
