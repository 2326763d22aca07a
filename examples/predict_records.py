"""Predict on `tf.Example` records, and compare with the labels as one array."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import feedline
import feedline_server as fs


def write_data(path: Path) -> None:
    """Every tenth label is wrong, so the model below is right for 90%."""
    with tf.io.TFRecordWriter(str(path), "GZIP") as writer:
        for number, (width, height) in enumerate(np.random.default_rng(0).random((1000, 2))):
            example = tf.train.Example()
            example.features.feature["width"].float_list.value.append(width)
            example.features.feature["height"].float_list.value.append(height)
            example.features.feature["wide"].int64_list.value.append(int((width > height) != (number % 10 == 0)))
            writer.write(example.SerializeToString())


def model(features: dict[str, Any]) -> Any:
    return features["width"] > features["height"]


def main(folder: Path) -> None:
    write_data(folder / "shapes.tfrecord.gz")
    server = fs.serve(folder / "shapes.tfrecord.gz", labels="wide", cache_dir=folder / "cache")
    with server, feedline.connect(server.target) as client:
        labels = client.labels()
        predictions = np.zeros_like(labels)
        for batch in client.stream(batch_size=64):
            predictions[batch.ids] = model(batch.features)  # The ids line them up, in whatever order they come.
    print(f"Accuracy over {len(labels)} records: {(predictions == labels).mean():.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
