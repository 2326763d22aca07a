"""Several CSV files of features and one file of labels, read in lockstep over shuffled epochs."""

import tempfile
from pathlib import Path

import numpy as np

import feedline
import feedline_server as fs


def write_data(folder: Path) -> None:
    """Each label is the sum of its row, so a row that met the wrong label would show."""
    features = np.random.default_rng(0).integers(0, 100, (300, 3))
    for number, part in enumerate(np.split(features, [50, 170])):
        np.savetxt(folder / f"features-{number}.csv", part, "%d", ",", header="x0,x1,x2", comments="")
    np.savetxt(folder / "labels.csv", features.sum(axis=1), "%d", header="total", comments="")


def main(folder: Path) -> None:
    write_data(folder)
    source = fs.Zip([fs.Csv(folder / "features-*.csv"), fs.Csv(folder / "labels.csv")])
    pipeline = fs.Pipeline(source, features=fs.Stack("x*"), labels="total")

    with fs.serve({"train": pipeline}, cache_dir=folder / "cache") as server, feedline.connect(server.target) as client:
        for epoch in client.stream(batch_size=32, epochs=3).by_epoch():
            batches = list(epoch)
            matching = sum((features.sum(axis=1) == labels).sum() for features, labels in batches)
            (first,) = client.keys("train", batches[0].ids[:1])
            print(f"Epoch {epoch.number} began at {first}; {matching} of 300 rows met their label")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
