"""Splits that are named in files, folders and pipelines are kept apart, and are served as what they are."""

import io
import itertools
import json
import tarfile

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import feedline_server as fs
from tests.folders import noise, save


def write(root, names):
    """Each file holds one sample, whose `x` is the file's place among the `names`."""
    for number, name in enumerate(names):
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        frame = pd.DataFrame({"x": [number], "y": [1]})
        if ".tar" in name:
            with tarfile.open(path, "w") as tar:
                (member := tarfile.TarInfo("a.cls")).size = len(content := str(number).encode())
                tar.addfile(member, io.BytesIO(content))
        elif ".parquet" in name:
            frame.to_parquet(path)
        elif ".jsonl" in name:
            frame.to_json(path, orient="records", lines=True)
        elif ".npz" in name:
            np.savez(path, **frame)
        else:
            frame.to_csv(path, index=False)
    return root


def numbers(client):
    batches = {name: client.peek(name, 99) for name in client.pipelines()}
    return {
        name: (batch.features["x"] if batch.labels is None else batch.labels).tolist()
        for name, batch in batches.items()
    }


@pytest.mark.parametrize(
    "splits",
    [
        {"train": ["train.csv"], "test": ["test.csv"]},
        {"train": ["train-000.tar", "train-001.tar"], "val": ["val-000.tar"]},
        {
            "train": ["data/train-00000-of-00001-0abc12de.parquet"],
            "test": ["data/test-00000-of-00001-9f8e7d6c.parquet"],
        },
        {"train": ["de/train/0.jsonl", "en/train/0.jsonl"], "test": ["de/test/0.jsonl", "en/test/0.jsonl"]},
        {"train": ["wiki.train.csv.gz"], "valid": ["wiki.valid.csv.gz"]},
        {"train": ["TrainingData.npz"], "holdout": ["hold_out.npz"]},
        {"train": ["trainset.csv"], "test": ["testset.csv"]},
        {"train": ["mnisttrain.csv"], "test": ["mnisttest.csv"]},
        {"train": ["trn.csv"], "test": ["tst.csv"]},
        {"train": ["latest.csv", "strain.csv"]},
        {"train": ["train_final.csv"], "test": ["test.csv"]},
        {"train": ["train/blood_test.csv"], "test": ["test/a.csv"]},
        {"train": ["train.csv"], "dev_clean": ["dev-clean.csv"], "dev_other": ["dev-other.csv"]},
        {"train": ["y=1/split=train/0.parquet", "y=2/split=train/0.parquet"], "test": ["y=1/split=test/0.parquet"]},
        {"test": ["test-0.csv", "test-1.csv"]},
        {"train": ["contest.csv", "latest.csv", "trains/a.csv"]},
        {"train": ["blood_test.csv", "urine_test.csv", "x-ray.csv"]},
        {"train": ["bus.csv", "car.csv", "train.csv"]},
    ],
    ids=str,
)
def test_each_split_is_a_pipeline_and_only_train_is_shuffled(serve, tmp_path, splits):
    names = [name for each in splits.values() for name in each]
    client = serve(write(tmp_path, names))
    assert numbers(client) == {split: [*map(names.index, each)] for split, each in splits.items()}
    assert [(name, info.shuffle) for name, info in client.pipelines().items()] == [(s, s == "train") for s in splits]


def test_a_pattern_is_divided_too(serve, tmp_path):
    assert numbers(serve(write(tmp_path, ["train.csv", "test.csv"]) / "*.csv")) == {"train": [0], "test": [1]}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["part-0.csv", "test.csv"], '"test.csv" is named as a split, and "part-0.csv" is not'),
        (["reviews.csv", "reviews_test.csv"], '"reviews_test.csv" is named as a split'),
        (["train.csv", "test.csv", "more.csv"], '"more.csv" has the fields of "train.csv"'),
        (["train_times.csv", "test_scores.csv"], "cannot tell whether"),
        (["rows.csv", "final_test.csv"], '"final_test.csv" is named as a split'),
        (["train/train.csv", "train/val.csv"], 'named both as "train" and as "val"'),
        (["0/train.csv", "0/val.csv", "1/train.csv", "1/val.csv"], "may be folds"),
        (["train_fold0.csv", "val_fold0.csv", "train_fold1.csv", "val_fold1.csv"], "may be folds"),
    ],
    ids=str,
)
def test_what_is_unclear_is_refused(serve, tmp_path, names, message):
    with pytest.raises(fs.PipelineError, match=message):
        serve(write(tmp_path, names))


def test_other_tables_beside_the_splits_are_left_out(serve, tmp_path, caplog):
    (write(tmp_path, ["train.csv", "test.csv", "all.csv"]) / "shops.csv").write_text("shop,size\n1,2\n")
    assert numbers(serve(tmp_path)) == {"train": [0], "test": [1]}
    assert "belong to no split: all.csv, shops.csv" in caplog.text


@pytest.mark.parametrize("path", ["", "*.csv"])
def test_a_source_does_not_merge_splits_unless_they_are_listed(serve, tmp_path, path):
    write(tmp_path, ["train.csv", "test.csv"])
    with pytest.raises(fs.PipelineError, match=r'"test\.csv" and "train\.csv" look like different splits'):
        serve(fs.Pipeline(fs.Csv(tmp_path / path)))
    assert numbers(serve(fs.Pipeline(fs.Csv([tmp_path / "train*", tmp_path / "test*"])))) == {"train": [1, 0]}


ARRAYS = {"x_train": [1, 2], "y_train": [3, 4], "x_test": [5, 6], "y_test": [7, 8]}


@pytest.mark.parametrize("labels", ["y", "y_train"])
@pytest.mark.parametrize("form", ["npy", "npz", "two npz", "folders", "a folder each"])
def test_arrays_have_the_same_fields_in_each_split(serve, tmp_path, form, labels):
    if form == "npz":
        np.savez(tmp_path / "all.npz", **ARRAYS)
    for split in ("train", "test") if form == "two npz" else ():
        np.savez(tmp_path / split, **{name: array for name, array in ARRAYS.items() if split in name})
    for name, array in ARRAYS.items() if "npz" not in form else ():
        path = tmp_path / {"npy": name, "folders": f"{name[2:]}/{name}", "a folder each": f"{name}/0"}[form]
        path.parent.mkdir(exist_ok=True)
        np.save(path, array)
    client = serve(tmp_path, labels=labels)
    for split in ("train", "test"):
        features, served = client.peek(split)
        assert (features["x"].tolist(), served.tolist()) == (ARRAYS[f"x_{split}"], ARRAYS[f"y_{split}"])


def test_the_splits_in_an_archive_are_not_fields_of_one_sample(serve, tmp_path):
    np.savez(tmp_path / "a.npz", **ARRAYS)
    with pytest.raises(fs.PipelineError, match=r"look like different splits.*`arrays:`"):
        serve(fs.Pipeline(fs.Numpy(tmp_path / "a.npz")))


def test_the_splits_in_a_tar_are_not_merged(serve, tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name in ("train/0", "train/1", "test/0"):
            tar.add(save(tmp_path / ".a.png"), f"{name}.png")
    with pytest.raises(fs.PipelineError, match='"test/0" and "train/0" look like different splits'):
        serve(tmp_path)


def pictures(root, names):
    for name in names:
        save(root / name)
    return root


def keys(client):
    return {name: client.keys(name, range(info.num_samples)) for name, info in client.pipelines().items()}


@pytest.mark.parametrize(
    ("splits", "labels"),
    [
        ({"train": ["train_1.png", "train_2.png"], "test": ["test_1.png"]}, None),
        ({"train": ["cat/train_1.png", "dog/train_1.png"], "test": ["dog/test_1.png"]}, [1]),
        ({"train": ["de/train/1.png", "en/train/1.png"], "test": ["en/test/1.png"]}, [1]),
        ({"train": ["a/x/train/1.png", "b/x/train/1.png"], "test": ["b/x/test/1.png"]}, [1]),
    ],
)
def test_images_whose_files_or_inner_folders_are_named_as_splits(serve, tmp_path, splits, labels):
    client = serve(pictures(tmp_path, [*splits["train"], *splits["test"]]))
    assert keys(client) == splits
    assert labels is None or client.labels("test").tolist() == labels
    with pytest.raises(fs.PipelineError, match="splits"):
        serve(fs.Pipeline(fs.ImageFolder(tmp_path)))


@pytest.mark.parametrize(
    "folders", [("pets/v1/train", "pets/v1/test"), ("train_aug", "test_clean"), ("pettrain", "pettest")]
)
def test_split_folders_of_images_are_found_further_down_and_by_their_classes(serve, tmp_path, folders):
    client = serve(pictures(tmp_path, [f"{folder}/{name}/1.png" for folder in folders for name in "ab"]))
    assert keys(client) == {"train": ["a/1.png", "b/1.png"], "test": ["a/1.png", "b/1.png"]}


@pytest.mark.parametrize(
    "names",
    [
        ["a/train/good/1.png", "a/test/bad/1.png", "b/train/good/1.png"],
        ["1.png", "2.png", "test_1.png", "test_2.png"],
        ["train/a/1.png", "test/a/1.png", "more/a/1.png"],
        ["cat/1.png", "dog/1.png", "train/1.png", "test/1.png"],
    ],
    ids=str,
)
def test_images_in_an_unclear_layout_are_refused(serve, tmp_path, names):
    with pytest.raises(fs.PipelineError, match="split"):
        serve(pictures(tmp_path, names))


def test_images_without_labels_are_not_merged_either(serve, tmp_path):
    with pytest.raises(fs.PipelineError, match="look like different splits"):
        serve(fs.Pipeline(fs.ImageFolder(pictures(tmp_path, ["train/1.png", "test/1.png"]), classes=[])))


def test_a_folder_that_is_just_called_images_is_no_class(serve, tmp_path):
    client = serve(pictures(tmp_path, ["train/images/1.png", "valid/images/1.png"]))
    assert (client.labels("train"), client.labels("valid")) == (None, None)


def test_a_stray_name_among_photos_is_no_split(serve, tmp_path):
    names = ["bus/1.png", "car/test.png", "train/train_1.png"]
    assert keys(serve(pictures(tmp_path, names))) == {"train": names}


def test_a_held_out_folder_on_its_own_has_no_random_crops_and_the_training_labels(serve, tmp_path):
    pictures(tmp_path, ["train/a/1.png", "train/b/1.png"])
    save(tmp_path / "validation/b/1.png", pixels := noise(256, 256))
    client = serve(tmp_path / "validation")
    images, labels = next(client.stream("validation", batch_size=1))
    assert np.array_equal(images[0], pixels[16:240, 16:240])
    assert (labels.tolist(), client.pipelines()["validation"].shuffle) == ([1], False)


@pytest.mark.parametrize(
    ("names", "path", "name"),
    [
        (["test.csv"], "test.csv", "test"),
        (["mnist_test.csv", "mnist_train.csv"], "mnist_test.csv", "test"),
        (["val/data/0.csv", "train/data/0.csv"], "val/data", "val"),
        (["val/0.csv", "train/0.csv"], "val/*.csv", "val"),
        (["val-0.csv", "train-0.csv"], "val-*.csv", "val"),
        (["blood_test.csv"], "blood_test.csv", "train"),
        (["dev/data/0.csv"], "dev/data", "train"),
    ],
)
def test_one_split_on_its_own_keeps_its_name(serve, tmp_path, names, path, name):
    assert numbers(serve(write(tmp_path, names) / path)) == {name: [0]}


def test_a_held_out_pipeline_is_in_order_unless_it_or_a_state_says_otherwise(serve):
    rows = fs.Rows([{"x": number, "label": number % 2} for number in range(20)])
    names = {"train": True, "latest": True, "validation": False, "test_small": False}
    others = {"val": fs.Pipeline(rows, shuffle=True), "dev": fs.Pipeline(rows, sampling="balanced")}
    client = serve({name: fs.Pipeline(rows) for name in names} | others)
    assert {name: info.shuffle for name, info in client.pipelines().items()} == names | {"val": True, "dev": True}
    assert next(client.stream("validation", batch_size=20)).ids.tolist() == [*range(20)]
    next(shuffled := client.stream("val", batch_size=10))
    resumed = client.stream("validation", batch_size=10, state=json.loads(json.dumps(shuffled.state_dict())))
    assert next(resumed).ids.tolist() == next(shuffled).ids.tolist() != [*range(10, 20)]


def digits(root, count):
    return [save(root / f"{number % 2}/{number:03}.png", noise(28, 28, number)[..., 0]) for number in range(count)]


def test_small_images_of_one_size_are_served_as_stored(serve, tmp_path):
    files = {split: sorted(digits(tmp_path / split, 6)) for split in ("train", "test")}
    (tmp_path / "train/1/broken.png").write_text("no image")
    client = serve(tmp_path)
    for split, paths in files.items():
        assert np.array_equal(client.peek(split, 6).features, [Image.open(path).convert("RGB") for path in paths])


@pytest.mark.parametrize("where", ["train", "test", "tar"])
def test_one_image_of_another_size_is_found_wherever_it_lies(serve, tmp_path, where):
    root = tmp_path / "digits"
    digit = save(tmp_path / ".digit.png", noise(28, 28)[..., 0]).read_bytes()
    for split, number in itertools.product(("train", "test"), range(200)):
        (root / f"{split}/{number % 2}").mkdir(parents=True, exist_ok=True)
        (root / f"{split}/{number % 2}/{number:03}.png").write_bytes(digit)
    save(root / where.replace("tar", "train") / "0/002.png", noise(300, 40))
    if where == "tar":
        with tarfile.open(tmp_path / "digits.tar", "w") as tar:
            tar.add(root / "train", "")
    client = serve(tmp_path / "digits.tar" if where == "tar" else root)
    for name in client.pipelines():
        features = client.peek(name, 4).features
        assert (features["image"] if where == "tar" else features).shape == (4, 224, 224, 3)


def test_coco_annotations_are_not_served_as_a_table_nor_left_out_beside_a_folder_of_images(serve, tmp_path):
    annotations = {"images": [], "categories": [], "annotations": [{"image_id": 1, "category_id": 1}]}
    (pictures(tmp_path, ["images/1.png"]) / "a.json").write_text(json.dumps(annotations))
    for path in (tmp_path, tmp_path / "a.json"):
        with pytest.raises(fs.PipelineError, match=r"source: \{type: coco, path: a\.json"):
            serve(path)


@pytest.mark.parametrize(
    ("training", "held_out", "path"),
    [
        (["train.csv"], "test.csv", "test.csv"),
        (["pets_train-0.csv", "pets_train-1.csv"], "pets_test-0.csv", "pets_test-*"),
        (["train/0.csv", "train/1.csv"], "test/1.csv", "test"),
        (["train/0.csv", "train/1.csv"], "test/1.csv", "test/1.csv"),
    ],
)
def test_a_held_out_table_on_its_own_has_the_training_labels(serve, tmp_path, training, held_out, path):
    write(tmp_path, [*training, held_out])
    save(tmp_path / "train_images/1.png")
    (tmp_path / "train.py").write_text("import feedline\n")
    for name, labels in zip(training, np.array_split(["ant", "bee", "cat", "dog"], len(training)), strict=True):
        pd.DataFrame({"x": 1, "label": labels}).to_csv(tmp_path / name, index=False)
    (tmp_path / held_out).write_text("x,label\n1,dog\n2,bee\n")
    assert serve(tmp_path / path).labels().tolist() == [3, 1]
    (tmp_path / held_out).write_text("x,label\n1,dog\n2,eel\n3,eel\n")
    with pytest.raises(fs.PipelineError, match='training split beside it lacks the class "eel"'):
        serve(tmp_path / path)


def test_a_held_out_folder_on_its_own_may_have_new_classes_only_if_no_label_moves(serve, tmp_path):
    pictures(tmp_path, ["train/b/1.png", "train/c/1.png", "val/a/1.png", "val/b/1.png", "test/x/1.png", "test/y/1.png"])
    assert serve(tmp_path / "test").labels().tolist() == [0, 1]
    with pytest.raises(fs.PipelineError, match='training split beside it lacks the class "a"'):
        serve(tmp_path / "val")


@pytest.mark.parametrize("count", [100, 1000])
def test_names_of_a_split_are_found_wherever_they_lie_among_the_others(serve, tmp_path, count):
    first = save(tmp_path / "photos/cat/00000.png")
    for number in range(1, count):
        first.with_name(f"{number:05}{'_test' * (number % 10 == 1)}.png").hardlink_to(first)
    for _ in range(2):
        with pytest.raises(fs.PipelineError, match="look like different splits"):
            serve(fs.Pipeline(fs.ImageFolder(tmp_path / "photos")))
    for path in first.parent.glob("*_test.png"):
        path.rename(path.with_name(path.name.replace("test", "rest")))
    assert len(serve(fs.Pipeline(fs.ImageFolder(tmp_path / "photos"))).labels()) == count
