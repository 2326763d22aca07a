"""Splits are found in a bucket as they are on a disk."""

import numpy as np
import pytest

import feedline_server as fs
from tests.folders import write_examples
from tests.pipelines.test_held_out import HELD_OUT, TRAIN
from tests.pipelines.test_named_splits import keys, numbers, pictures
from tests.pipelines.test_split_checks import both, crossing, write
from tests.storage.buckets import upload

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


def test_a_held_out_table_has_the_training_labels_beside_it_and_on_its_own(serve, tmp_path):
    (tmp_path / "train.csv").write_text(TRAIN)
    (tmp_path / "test.csv").write_text(HELD_OUT)
    url = upload(tmp_path)
    steps = [fs.Standardize("age")]
    client = serve({name: fs.Pipeline(fs.Csv(f"{url}/{name}.csv"), steps) for name in ("train", "test")})
    ages = np.array([20, 30, 70])
    np.testing.assert_allclose(client.peek("test").features["age"], ([40, 10] - ages.mean()) / ages.std(), rtol=1e-6)
    for each in (client, serve(url), serve(f"{url}/test.csv")):
        assert each.labels("test").tolist() == [1, 2]


def test_parts_that_would_overlap_or_move_are_refused(serve, tmp_path):
    url = upload(write(tmp_path / "2023/a.csv", range(200)).parent.parent)
    train, test = both(fs.Csv(f"{url}/2023/a.csv")).values()
    uneven = fs.Pipeline(fs.Csv(f"{url}/2023"), split=fs.Split({"train": 0.7, "test": 0.3}, "test"))
    with pytest.raises(fs.PipelineError, match="would share samples"):
        serve({"train": train, "test": uneven})
    serve({"train": train, "test": test})
    count = crossing([f"a.csv:{row}" for row in range(200)], [f"2023/a.csv:{row}" for row in range(200)])
    with pytest.raises(fs.PipelineError, match=f"split: {count} samples"):
        serve(both(fs.Csv(url)))


def test_a_table_that_names_a_folders_files_in_another_order_is_not_zipped(serve, tmp_path):
    (pictures(tmp_path, ["photos/a.png", "photos/b.png"]) / "a.csv").write_text("file,label\nb.png,1\na.png,0\n")
    url = upload(tmp_path)
    with pytest.raises(fs.PipelineError, match="`type: join`"):
        serve(fs.Pipeline(fs.Zip([fs.ImageFolder(f"{url}/photos"), fs.Csv(f"{url}/a.csv")])))
