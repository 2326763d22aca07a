"""Which files make up the splits and configurations of a Hugging Face dataset."""

import json

import pytest

import feedline_server as fs
from tests.folders import save
from tests.pipelines.test_inference import whole
from tests.sources.hub.writing import class_label, write_shard
from tests.sources.reading import open_source

CARD = """---
license: mit
configs:
- config_name: en
  default: true
  data_files:
  - split: train
    path: [a.parquet, "more/*"]
  - split: test
    path: b.parquet
- config_name: fr
  data_files: c.parquet
- config_name: de
  data_files: de/*
dataset_info:
- config_name: en
  features:
  - name: x
    dtype: int64
  - name: label
    dtype:
      class_label:
        names:
          0: no
          '1': 007
---
# About
"""


def write(root, files):
    for name, numbers in files.items():
        write_shard(root / name, {"x": numbers, "label": [1] * len(numbers)}, {"label": class_label("a", "b")})


def served(client):
    return {name: whole(client, name).features["x"].tolist() for name in client.pipelines()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_readme_gives_the_files_and_the_classes(serve, tmp_path, caplog, encoding):
    write(tmp_path, {"a.parquet": [1], "more/d.parquet": [2], "b.parquet": [3], "c.parquet": [4], "old.parquet": [5]})
    (tmp_path / "README.md").write_text(CARD, encoding, newline="\n" if encoding == "utf-8" else "\r\n")
    for number in range(6):
        save(tmp_path / f"figures/{number}.png")
    client = serve(tmp_path)
    assert served(client) == {"train": [1, 2], "test": [3], "fr_train": [4]}
    described = [(info.classes, info.shuffle) for info in client.pipelines().values()]
    assert described == [(["no", "007"], True), (["no", "007"], False), (["a", "b"], True)]
    assert "none of their tables is here: the configurations de" in caplog.text


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {
                "data/train_sft-00000-of-00002.parquet": [1],
                "data/train_sft-00001-of-00002.parquet": [2],
                "data/train_gen-00000-of-00001-0a1b2c3d.parquet": [3],
                "data/unsupervised-00000-of-00001.parquet": [4],
            },
            {"train_sft": [1, 2], "train_gen": [3], "unsupervised": [4]},
        ),
        (
            {"data/seen-00000-of-00001.parquet": [1], "data/unseen-00000-of-00001.parquet": [2]},
            {"seen": [1], "unseen": [2]},
        ),
        ({"train.parquet": [1], "dev.parquet": [2]}, {"train": [1], "dev": [2]}),
        ({"part-00000-of-00002.parquet": [1], "part-00001-of-00002.parquet": [2]}, {"train": [1, 2]}),
        ({"en/train.parquet": [1], "fr/train.parquet": [2]}, {"en_train": [1], "fr_train": [2]}),
        (
            {"en/train/0000.parquet": [1], "en/test/0000.parquet": [2], "fr/test/0000.parquet": [3]},
            {"en_train": [1], "en_test": [2], "fr_test": [3]},
        ),
        (
            {"data/train-00000-of-00001.parquet": [1], "small/train-00000-of-00001.parquet": [2]},
            {"train": [1], "small_train": [2]},
        ),
    ],
)
def test_without_a_readme_names_give_the_splits_and_folders_the_configurations(serve, tmp_path, files, expected):
    write(tmp_path, files)
    client = serve(tmp_path)
    assert served(client) == expected
    assert all(info.classes == ["a", "b"] for info in client.pipelines().values())


def test_a_saved_dataset_has_only_the_files_of_its_state(serve, tmp_path):
    write(tmp_path, {"train/data-00000-of-00001.arrow": [1], "train/cache-0a1b.arrow": [9], "extra/data-0.arrow": [2]})
    for split, file in {"train": "data-00000-of-00001.arrow", "extra": "data-0.arrow"}.items():
        (tmp_path / split / "state.json").write_text(json.dumps({"_data_files": [{"filename": file}]}))
        (tmp_path / split / "dataset_info.json").write_text(json.dumps({"features": {"label": class_label("c", "d")}}))
    assert served(serve(tmp_path)) == {"extra_train": [2], "train_train": [1]}
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["extra", "train"]}')
    client = serve(tmp_path)
    assert (served(client), client.pipelines()["extra"].classes) == ({"train": [1], "extra": [2]}, ["c", "d"])
    assert served(serve(tmp_path / "train")) == {"train": [1]}
    (tmp_path / "train/data-00000-of-00001.arrow").unlink()
    with pytest.raises(fs.PipelineError, match=r"data-00000-of-00001\.arrow: no such file"):
        serve(tmp_path)


def test_a_readme_keeps_text_files_and_folders_of_images_apart(serve, tmp_path):
    (tmp_path / "README.md").write_text(CARD.replace(".parquet", ".jsonl"))
    save(tmp_path / "de/1.png")
    with pytest.raises(fs.PipelineError, match=r"lists several configurations \(en, fr, de\), which would be merged"):
        serve(tmp_path)
    for number, name in enumerate("abc"):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"x": number, "label": ["no", "007", "other"][number]}))
    client = serve(tmp_path)
    assert served(client) == {"train": [0], "test": [1], "fr_train": [2]}
    assert [client.labels(name).tolist() for name in client.pipelines()] == [[0], [1], [0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "several configurations. Choose one under `config:`: en, fr"),
        ({"config": "en"}, "several splits. Choose one under the source's `split:`: train, test"),
        ({"config": "es"}, 'unknown configuration "es"'),
        ({"config": "en", "split": "tests"}, 'unknown split "tests"'),
    ],
)
def test_a_source_must_say_which_split_it_means(serve, tmp_path, options, message):
    write(tmp_path, {"en/train.parquet": [1], "en/test.parquet": [2], "fr/test.parquet": [3]})
    with pytest.raises(fs.PipelineError, match=message):
        serve(fs.Pipeline(fs.HuggingFace(tmp_path, **options)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("path: b.parquet", "path: [b.parquet", "the YAML at its top cannot be read.*line 10"),
        ("- config_name: fr", "- name: fr", "needs a `config_name`"),
        ("split: test", "name: test", '`data_files` of "en" must be patterns'),
        ("0: no", "2: no", "its features are not as Hugging Face writes them: it lacks '0'"),
    ],
)
def test_a_faulty_readme_is_refused(serve, tmp_path, old, new, message):
    write(tmp_path, {"a.parquet": [1], "b.parquet": [3]})
    (tmp_path / "README.md").write_text(CARD.replace(old, new))
    with pytest.raises(fs.PipelineError, match=rf"README\.md: .*{message}"):
        serve(tmp_path)


def test_a_file_that_is_named_as_no_split_is_not_merged_with_one_or_left_out_in_silence(serve, tmp_path, caplog):
    write(tmp_path / "one", {"reviews.parquet": [1], "reviews_test.parquet": [2]})
    with pytest.raises(fs.PipelineError, match=r'"reviews_test\.parquet" is named as a split, and "reviews\.parquet"'):
        serve(fs.Pipeline(fs.HuggingFace(tmp_path / "one")))
    write(tmp_path / "two", {"en/train.parquet": [1], "fr/train.parquet": [2], "de/all.parquet": [3]})
    assert served(serve(tmp_path / "two")) == {"en_train": [1], "fr_train": [2]}
    assert "belong to no split: de/all.parquet" in caplog.text


def test_folders_of_images_that_a_readme_lists_as_splits_do_not_become_classes(serve, tmp_path):
    files = "[{split: train, path: 'seen/*'}, {split: test, path: 'unseen/*'}]"
    (tmp_path / "README.md").write_text(f"---\nconfigs: [{{config_name: default, data_files: {files}}}]\n---\n")
    save(tmp_path / "seen/1.png")
    assert list(serve(tmp_path).pipelines()) == ["train"]
    save(tmp_path / "unseen/1.png")
    with pytest.raises(fs.PipelineError, match="lists the splits train, test, which would not be kept apart"):
        serve(tmp_path)


def test_a_configuration_does_not_stand_in_for_a_default_one_that_is_not_downloaded(serve, tmp_path):
    write(tmp_path, {"c.parquet": [4]})
    (tmp_path / "README.md").write_text(CARD)
    assert served(serve(tmp_path)) == {"fr_train": [4]}
    with pytest.raises(fs.PipelineError, match="there are no tables here"):
        serve(fs.Pipeline(fs.HuggingFace(tmp_path)))


def test_an_unfinished_download_is_pointed_out(serve, tmp_path):
    write(tmp_path, {"data/train-00000-of-00003.parquet": [1], "data/train-00002-of-00003.parquet": [2]})
    assert 'only 2 of the 3 files of "train" are served' in open_source(fs.HuggingFace(tmp_path), tmp_path).notes
    (tmp_path / "data/train-00001-of-00003.parquet").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(fs.PipelineError, match=r"00001-of-00003\.parquet: this is a Git LFS pointer"):
        serve(tmp_path)
