"""The fields that a folder takes from its files' names, from a table of metadata, and from files of the same stem."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import feedline
import feedline_server as fs
from tests.folders import save
from tests.sources.media.recordings import record, write_wav
from tests.storage.buckets import upload

CAPTIONS = {"a": "a café, at night", "b": 'two "quoted"\nlines', "c": "007"}
FRAME = pd.DataFrame({"file_name": ["c.png", "./a.png", "b.png"], "text": [CAPTIONS[stem] for stem in "cab"]})


def write_each(extension, content):
    return lambda root: [(root / f"{stem}.{extension}").write_bytes(content(text)) for stem, text in CAPTIONS.items()]


WRITERS = {
    "jsonl": lambda root: FRAME.to_json(root / "metadata.jsonl", orient="records", lines=True),
    "csv": lambda root: FRAME.to_csv(root / "metadata.csv", index=False),
    "excel": lambda root: FRAME.to_csv(root / "metadata.csv", index=False, sep=";", encoding="utf-16"),
    "parquet": lambda root: FRAME.to_parquet(root / "metadata.parquet"),
    "txt": write_each("txt", lambda text: f"{text}\n".encode()),
    "notepad": write_each("TXT", lambda text: f"{text}\n".replace("\n", "\r\n").encode("utf-16")),
    "cp1252": write_each("txt", lambda text: text.encode("cp1252")),
    "json": write_each("json", lambda text: json.dumps({"text": text}, indent=2).encode("utf-8-sig")),
}


def whole(client, name="train"):
    (batch,) = client.stream(name, batch_size=20, shuffle=False)
    return batch


def pictures(root, stems="abc"):
    for number, stem in enumerate(stems):
        save(root / f"{stem}.png", np.full((8, 8, 3), number, np.uint8))
    return root


def write_rows(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize("form", WRITERS)
def test_a_served_folder_has_its_captions(serve, tmp_path, form):
    WRITERS[form](pictures(tmp_path))
    features, labels = whole(serve(tmp_path))
    assert (list(features), labels) == (["image", "text"], None)
    assert (features["image"][:, 0, 0, 0].tolist(), features["text"].tolist()) == ([0, 1, 2], [*CAPTIONS.values()])


@pytest.mark.heavy
@pytest.mark.parametrize("form", ["csv", "txt", "json"])
def test_a_folder_in_a_bucket_has_its_captions(serve, tmp_path, form):
    WRITERS[form](pictures(tmp_path))
    assert whole(serve(upload(tmp_path))).features["text"].tolist() == [*CAPTIONS.values()]


@pytest.mark.heavy
def test_sounds_and_clips_have_the_fields_of_their_files_and_can_be_joined(serve, tmp_path):
    for stem in "ab":
        write_wav(tmp_path / f"sounds/{stem}.wav", [0] * 80)
        record(tmp_path / f"videos/{stem}.mp4")
        (tmp_path / f"videos/{stem}.txt").write_text(stem * 2)
    (tmp_path / "sounds/metadata.csv").write_text("file_name,transcript\nb.wav,bee\na.wav,ay\n")
    features = whole(serve(tmp_path / "sounds")).features
    assert (features["audio"].shape, features["transcript"].tolist()) == ((2, 80), ["ay", "bee"])

    (tmp_path / "scores.csv").write_text("file_name,score\nb.mp4,2\na.mp4,1\n")
    parts = [fs.VideoFolder(tmp_path / "videos", clip_length=5), fs.Csv(tmp_path / "scores.csv")]
    features = whole(serve(fs.Pipeline(fs.Join(parts, key="file_name"), features=["text", "score"]))).features
    assert (features["text"].tolist(), features["score"].tolist()) == (["aa", "aa", "bb", "bb"], [1, 1, 2, 2])
    with pytest.raises(fs.PipelineError, match="several samples must be the first source"):
        serve(fs.Pipeline(fs.Join(parts[::-1], key="file_name")))
    parts[0] = fs.AudioFolder(tmp_path / "sounds")
    features = whole(serve(fs.Pipeline(fs.Join(parts, key="file_name"), features=["transcript", "score"]))).features
    assert (features["transcript"].tolist(), features["score"].tolist()) == (["ay", "bee"], [1, 2])


def species_of(record):
    return record["file_name"].partition("_")[0]


def test_a_map_and_a_filter_get_the_files_name(serve, tmp_path):
    source = fs.ImageFolder(pictures(tmp_path, ["cat_1", "cow_1", "dog_1"]))
    steps = [fs.Filter(lambda r: "cow" not in r["file_name"]), fs.NumpyMap(lambda r: r | {"label": species_of(r)})]
    client = serve(fs.Pipeline(source, steps))
    assert (client.pipelines()["train"].classes, whole(client).labels.tolist()) == (["cat", "dog"], [0, 1])


def test_a_pipeline_that_does_not_ask_stays_as_it_was(serve, tmp_path):
    photos, masks = fs.ImageFolder(pictures(tmp_path / "x")), fs.ImageFolder(pictures(tmp_path / "y"), field="other")
    pipelines = {
        "plain": fs.Pipeline(photos, features="*"),
        "joined": fs.Pipeline(fs.Join([photos, masks])),
    }
    before = serve(pipelines).pipelines()
    WRITERS["txt"](tmp_path / "x")
    (tmp_path / "y/metadata.csv").write_text('file_name,label\n"a.png,1\n')
    for name, info in serve(pipelines).pipelines().items():
        assert (info.features, info.output_fingerprint) == (before[name].features, before[name].output_fingerprint)
    with pytest.raises(fs.PipelineError, match=r'unknown field "caption".* also gets file_name, text$'):
        serve(fs.Pipeline(photos, features=["image", "caption"]))


def test_the_parts_of_a_join_and_of_a_mix_have_their_own(serve, tmp_path):
    WRITERS["txt"](pictures(tmp_path / "x"))
    WRITERS["csv"](pictures(tmp_path / "y"))
    x, y = fs.ImageFolder(tmp_path / "x"), fs.ImageFolder(tmp_path / "y")
    pipelines = {
        "join": fs.Pipeline(fs.Join([x, fs.ImageFolder(y.path, prefix="y_")]), features=["file_name", "y_text"]),
        "mix": fs.Pipeline(fs.Mix([x, y]), features="text"),
        "keep": fs.Pipeline(fs.Mix([x, fs.Rows([{"text": "row"}])], keep="text"), features="text"),
    }
    client, captions = serve(pipelines), [*CAPTIONS.values()]
    assert [column.tolist() for column in whole(client, "join").features.values()] == [
        ["a.png", "b.png", "c.png"],
        captions,
    ]
    assert whole(client, "mix").features.tolist() == captions * 2
    assert whole(client, "keep").features.tolist() == [*captions, "row"]


def test_labels_from_one_table_above_the_splits_share_their_classes(serve, tmp_path):
    pictures(tmp_path / "train")
    pictures(tmp_path / "test", "d")
    labels = {"train/a": "dog", "train\\b": "cat", "train/c": "ant", "test/d": "dog"}
    source = fs.ImageFolder(tmp_path / "train")
    state = serve(fs.Pipeline(source)).peek("train", 1).state
    write_rows(tmp_path / "metadata.jsonl", *({"file_name": f"{k}.png", "label": v} for k, v in labels.items()))
    client = serve(tmp_path)
    assert [client.labels(name).tolist() for name in ("train", "test")] == [[2, 1, 0], [2]]
    assert serve(tmp_path / "test").labels().tolist() == [2]
    assert next(client.stream("train", batch_size=2, state=state)).labels.tolist() == [1, 0]
    assert serve(fs.Pipeline(fs.ImageFolder(source.path, classes=[]))).peek().labels is None


@pytest.mark.parametrize(("labels", "classes"), [("yyz", ["one", "two"]), ("yzz", ["y", "z"])])
def test_folders_are_classes_unless_the_tables_labels_cut_across_them(serve, tmp_path, labels, classes):
    stems = ["one/a", "one/b", "two/c"]
    rows = [{"file_name": f"{stem}.png", "label": label} for stem, label in zip(stems, labels, strict=True)]
    write_rows(pictures(tmp_path, stems) / "metadata.jsonl", *rows)
    client = serve(tmp_path)
    assert (client.pipelines()["train"].classes, client.labels().tolist()) == (classes, [*map("yz".index, labels)])


def test_a_file_without_its_row_or_with_a_faulty_one_is_a_bad_sample(serve, tmp_path):
    pictures(tmp_path, "abcde")
    rows = [{"file_name": f"{stem}.png", "label": None if stem == "b" else 5} for stem in "bcdez"]
    write_rows(tmp_path / "metadata.jsonl", *rows)
    for stem, content in {"a": "{}", "b": "{}", "c": '{"n": ', "e": '{"n": 1}'}.items():
        (tmp_path / f"{stem}.json").write_text(content)
    with pytest.warns(feedline.BadSampleWarning):
        (batch,) = serve(tmp_path).stream(batch_size=5, shuffle=False)
    assert (batch.features["n"].tolist(), batch.labels.tolist()) == ([1], [5])
    causes = [
        "no row in metadata.jsonl",
        'label "label" is empty',
        "c.json: not JSON",
        "no .json file of the same stem",
    ]
    assert [cause in error.cause for cause, error in zip(causes, batch.errors, strict=True)] == [True] * 4


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.png", "b.png", "./a.png"], r'metadata\.jsonl:0 and metadata\.jsonl:2 both describe "\./a\.png"'),
        (["images/a.png"], r'3 of 3 samples have no row in metadata\.jsonl, such as "a\.png".* like "images/a\.png"'),
    ],
)
def test_a_table_that_does_not_fit_the_files_is_refused(serve, tmp_path, names, message):
    write_rows(pictures(tmp_path) / "metadata.jsonl", *({"file_name": name, "text": "x"} for name in names))
    with pytest.raises(fs.PipelineError, match=message):
        serve(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("a.json", '{"text": "x",}', "a.json: not JSON"), ("metadata.csv", "file,text\na.png,x", "no column `file_name`")],
)
def test_side_files_that_give_no_fields_are_named(serve, tmp_path, caplog, name, content, message):
    (pictures(tmp_path, "ab") / name).write_text(content)
    (tmp_path / "b.json").write_text("")
    assert (serve(tmp_path).peek().features.shape, message in caplog.text) == ((2, 8, 8, 3), True)


def test_boxes_are_not_served_beside_an_image_that_is_cropped_unasked(serve, tmp_path):
    row = {"file_name": "a.png", "objects": {"bbox": [[1, 2, 3, 4]], "category": [0]}, "text": "x"}
    write_rows(pictures(tmp_path, "a") / "metadata.jsonl", row)
    assert list(serve(tmp_path).peek().features) == ["image", "text"]


def test_a_changed_caption_renews_the_cache_and_a_damaged_index_is_repaired(serve, tmp_path):
    root, cache = pictures(tmp_path / "photos"), tmp_path / "cache"
    WRITERS["txt"](root)
    pipelines = {
        "plain": fs.Pipeline(fs.ImageFolder(root), features="text"),
        "cached": fs.Pipeline(fs.ImageFolder(root), [fs.Cache()], features="text"),
    }
    first = serve(pipelines, cache_dir=cache)
    assert whole(first, "cached").features[2] == "007"
    copy = fs.Pipeline(fs.ImageFolder(shutil.copytree(root, tmp_path / "copy")), features="text")
    assert serve(copy).pipelines()["train"].output_fingerprint == first.pipelines()["plain"].output_fingerprint

    (root / "c.txt").write_text("008")
    second = serve(pipelines, cache_dir=cache)
    assert whole(second, "cached").features[2] == "008"
    assert second.pipelines()["plain"].output_fingerprint != first.pipelines()["plain"].output_fingerprint
    (holder,) = (path for path in cache.glob("tables/*/*") if "a café".encode() in path.read_bytes())
    with holder.open("r+b") as file:
        file.write(b"?" * holder.stat().st_size)
    assert whole(second, "plain").features.tolist() == [CAPTIONS["a"], CAPTIONS["b"], "008"]
    assert "a café".encode() in holder.read_bytes()


def write_labels(root, labels):
    rows = [{"file_name": f"{stem}.png", "label": label} for stem, label in labels.items()]
    write_rows(pictures(root, labels) / "metadata.jsonl", *rows)


def test_a_tables_numbers_are_not_taken_for_those_of_class_folders_that_are_numbered_otherwise(serve, tmp_path):
    write_labels(tmp_path / "train", {"cat/a": 1, "dog/b": 0})
    write_labels(tmp_path / "test", {"c": 1})
    for path in (tmp_path, tmp_path / "test"):
        with pytest.raises(fs.PipelineError, match="the numbers in this split's table would mean other classes"):
            serve(path)
    for classes in (["dog", "cat"], []):
        sources = {name: fs.ImageFolder(tmp_path / name, classes=classes) for name in ("train", "test")}
        client = serve({name: fs.Pipeline(source, labels="label") for name, source in sources.items()})
        assert [client.labels(name).tolist() for name in sources] == [[1, 0], [1]]
    write_labels(tmp_path / "train", {"cat/a": 0, "dog/b": 1})
    assert serve(tmp_path).labels("test").tolist() == [1]


def test_numbers_that_cut_across_the_training_folders_are_the_labels_of_every_split(serve, tmp_path):
    write_labels(tmp_path / "train", {"one/a": 5, "one/b": 7, "two/c": 5})
    write_labels(tmp_path / "test", {"one/d": 7, "two/e": 5})
    client = serve(tmp_path)
    assert [client.labels(name).tolist() for name in ("train", "test")] == [[5, 7, 5], [7, 5]]


def test_asking_for_a_key_of_the_json_files_does_not_change_the_labels(serve, tmp_path):
    for stem, label in {"one/a": "y", "one/b": "z", "two/c": "z"}.items():
        (pictures(tmp_path, [stem]) / f"{stem}.json").write_text(json.dumps({"label": label, "text": stem}))
    for features in ("image", ["image", "text"]):
        assert serve(fs.Pipeline(fs.ImageFolder(tmp_path), features=features)).labels().tolist() == [0, 0, 1]


def test_a_table_with_a_column_that_only_ends_in_file_name_is_no_metadata(serve, tmp_path):
    (tmp_path / "metadata.csv").write_text("image_file_name,age\na.png,3\n")
    assert serve(pictures(tmp_path / "photos")).peek().features.shape == (3, 8, 8, 3)
