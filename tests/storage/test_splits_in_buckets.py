"""Splits are found in a bucket as they are on a disk."""

import numpy as np
import pytest

import feedline_server as fs
from tests.folders import write_examples
from tests.storage.buckets import upload
from tests.test_named_splits import keys, numbers, pictures

pytestmark = pytest.mark.heavy


def test_records_are_divided_by_their_names(serve, tmp_path):
    for number, split in enumerate(["train", "test"]):
        write_examples(tmp_path / f"mnist-{split}.tfrecord-00000-of-00001", [{"x": number}])
    url = upload(tmp_path)
    assert numbers(serve(url)) == {"train": [0], "test": [1]}
    assert numbers(serve(f"{url}/mnist-test.*")) == {"test": [1]}
    with pytest.raises(fs.PipelineError, match="look like different splits"):
        serve(fs.Pipeline(fs.TFRecord(url)))


def test_arrays_are_divided_by_their_names(serve, tmp_path):
    np.savez(tmp_path / "a.npz", x_train=[0], x_test=[1])
    assert numbers(serve(upload(tmp_path))) == {"train": [0], "test": [1]}


def test_a_held_out_folder_of_small_images_is_served_as_stored_with_the_training_labels(serve, tmp_path):
    client = serve(upload(pictures(tmp_path, ["train/a/1.png", "train/b/1.png", "val/b/1.png"])) + "/val")
    images, labels = client.peek()
    assert (keys(client), images.shape, labels.tolist()) == ({"val": ["b/1.png"]}, (1, 8, 8, 3), [1])
