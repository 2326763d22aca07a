"""What the features of a Hugging Face dataset make of its columns."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import feedline
import feedline_server as fs
from feedline_server.host.progress import silent
from feedline_server.sources.context import Context, CurrentPipeline, OpeningSettings, SharedState
from tests.pipelines.test_inference import whole
from tests.sources.hub.writing import IMAGE, class_label, picture, write_shard
from tests.sources.media.recordings import write_wav
from tests.storage.buckets import upload

PETS = class_label("dog", "cat", "ant")


def write_pets(root, labels, name="label", side=8):
    for split, numbers in labels.items():
        columns = {"img": [picture(10 * row, side) for row in range(len(numbers))], name: numbers}
        write_shard(root / f"data/{split}-00000-of-00001.parquet", columns, {"img": IMAGE, name: PETS})
    return root


@pytest.mark.parametrize("name", ["label", "labels", "species"])
def test_images_are_decoded_and_minus_one_is_no_label(serve, tmp_path, name):
    client = serve(write_pets(tmp_path, {"train": [1, 0], "validation": [2, -1, None, 3], "test": [-1, -1]}, name))
    images, labels = whole(client)
    assert (images[:, 0, 0, 0].tolist(), labels.tolist()) == ([0, 10], [1, 0])
    assert client.pipelines()["train"].classes == client.pipelines()["validation"].classes == ["dog", "cat", "ant"]
    with pytest.warns(feedline.BadSampleWarning):
        (batch,) = client.stream("validation", batch_size=4)
    assert (batch.labels.tolist(), batch.labels.dtype) == ([2], np.int64)
    assert [error.reason for error in batch.errors] == ["missing", "missing", "corrupt"]
    images, labels = whole(client, "test")
    assert (images.shape, labels) == ((2, 8, 8, 3), None)


def test_photos_get_the_usual_steps_unless_boxes_lie_beside_them(serve, tmp_path):
    client = serve(write_pets(tmp_path / "pets", {"train": [1], "test": [0]}, side=230))
    assert [client.peek(name).features.shape for name in ("train", "test")] == [(1, 224, 224, 3)] * 2
    objects = [{"bbox": [[1.0, 2, 3, 4]], "category": [2]}]
    features = {"image": IMAGE, "objects": {"feature": {"category": PETS}, "_type": "Sequence"}}
    path = write_shard(tmp_path / "boxes/a.parquet", {"image": [picture(1, 230)], "objects": objects}, features)
    with pytest.raises(fs.PipelineError, match=r'"objects\.bbox" marks places in the image'):
        serve(path)
    boxes = {"objects.bbox": {"kind": "boxes", "format": "xywh", "per_box": "objects.category"}}
    client = serve(fs.Pipeline(fs.HuggingFace(path), [fs.Resize([460, 460])], fields=boxes))
    assert client.peek().labels["objects.bbox"].tolist() == [[[2, 4, 8, 12]]]
    assert client.pipelines()["train"].classes == ["dog", "cat", "ant"]


def test_the_sources_classes_renumber_the_labels_or_leave_them_as_stored(serve, tmp_path):
    write_pets(tmp_path, {"train": [0, 2, 1], "test": [-1, 1]})
    sorted_classes = fs.HuggingFace(tmp_path, split="train", classes=["ant", "bee", "cat", "dog"])
    assert serve(fs.Pipeline(sorted_classes)).labels().tolist() == [3, 0, 2]
    assert serve(fs.Pipeline(fs.HuggingFace(tmp_path, split="test", classes=[]))).labels().tolist() == [-1, 1]
    with pytest.raises(fs.PipelineError, match='the class "ant" is not among'):
        serve(fs.Pipeline(fs.HuggingFace(tmp_path, split="train", classes=["cat", "dog"])))


def test_images_that_are_only_paths_are_read_from_their_files(serve, tmp_path):
    (tmp_path / "a.png").write_bytes(picture(70)["bytes"])
    images = pa.array([{"path": str(tmp_path / "a.png")}], pa.struct({"bytes": pa.binary(), "path": pa.string()}))
    path = write_shard(tmp_path / "rows/a.parquet", {"image": images, "text": ["grey"]}, {"image": IMAGE})
    features = serve(path).peek().features
    assert (features["image"][0, 0, 0].tolist(), features["text"].tolist()) == ([70] * 3, ["grey"])


def test_sounds_are_decoded_at_the_stated_rate(serve, tmp_path):
    sound = {"bytes": Path(write_wav(tmp_path / "a.wav", [8192] * 800)).read_bytes(), "path": "a.wav"}
    features = {"speech": {"sampling_rate": 16000, "_type": "Audio"}}
    path = write_shard(tmp_path / "rows/a.parquet", {"speech": [sound], "text": ["hum"]}, features)
    waveform = serve(path).peek().features["speech"]
    assert (waveform.shape, waveform[0, 800]) == ((1, 1600), pytest.approx(0.25, abs=1e-3))
    for rate, length in {None: 1600, 8000: 800}.items():
        steps = [fs.DecodeAudio("speech", sample_rate=rate)]
        assert serve(fs.Pipeline(fs.HuggingFace(path), steps)).peek().features["speech"].shape == (1, length)


def test_a_small_mask_is_not_served_as_a_photo(serve, tmp_path):
    columns = {"image": [picture(1)], "annotation": [picture(2)]}
    with pytest.raises(fs.PipelineError, match="kind: mask"):
        serve(write_shard(tmp_path / "a.parquet", columns, dict.fromkeys(columns, IMAGE)))


def test_a_restart_measures_no_image_again(serve, tmp_path, caplog):
    caplog.set_level("INFO", "feedline")
    write_pets(tmp_path, {"train": [1, 0], "test": [0]})
    for _ in range(2):
        serve(tmp_path)
    assert "Rebuilding" not in caplog.text


def test_the_splits_agree_on_a_type(serve, tmp_path):
    for split, values in {"train": [1, None], "test": [2]}.items():
        write_shard(tmp_path / f"{split}-00000-of-00001.parquet", {"x": values})
    client = serve(tmp_path)
    assert whole(client, "test").features["x"].dtype == whole(client).features["x"].dtype == np.float64


@pytest.mark.parametrize("labels", [{"train": [1, 0, 2]}, {"train": [1, 0, 2], "test": [1, 1]}])
def test_a_state_from_the_plain_table_of_the_same_files_resumes(serve, tmp_path, labels):
    """Released servers have served such a folder as plain tables."""
    write_pets(tmp_path, labels)
    path = tmp_path if len(labels) == 1 else [tmp_path / "data/train-00000-of-00001.parquet"]
    with serve(fs.Pipeline(fs.Parquet(path))).stream(batch_size=1, seed=3) as stream:
        state = next(stream).state
        rest = [batch.labels.item() for batch in stream]
    assert [batch.labels.item() for batch in serve(tmp_path).stream("train", batch_size=1, state=state)] == rest


@pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")
@pytest.mark.parametrize("labels", [[-1, -1], [None, None], [1, None]])
def test_a_state_from_a_plain_table_resumes_on_a_split_with_missing_labels(serve, tmp_path, labels):
    write_pets(tmp_path, {"train": [1, 0], "test": labels})
    state = serve(fs.Pipeline(fs.Parquet([tmp_path / "data/test-00000-of-00001.parquet"]))).peek("train", 1).state
    assert len(list(serve(tmp_path).stream("test", batch_size=1, state=state, remainder="pad"))) == 1


@pytest.mark.heavy
@pytest.mark.parametrize("layout", ["readme", "names", "saved"])
def test_a_dataset_in_a_bucket_is_served_as_its_local_copy_is(serve, tmp_path, layout):
    if layout == "saved":
        (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
        for split in ("train", "test"):
            write_shard(tmp_path / split / "data.arrow", {"img": [picture(9)] * 2, "label": [1, 0]})
            (tmp_path / split / "state.json").write_text('{"_data_files": [{"filename": "data.arrow"}]}')
            (tmp_path / split / "dataset_info.json").write_text(json.dumps({"features": {"img": IMAGE, "label": PETS}}))
    else:
        write_pets(tmp_path, {"train": [1, 0], "test": [1, 0]})
    if layout == "readme":
        files = [{"split": split, "path": f"data/{split}-*"} for split in ("train", "test")]
        (tmp_path / "README.md").write_text(f"---\nconfigs: [{{config_name: default, data_files: {files}}}]\n---\n")
    local, remote = serve(tmp_path), serve(upload(tmp_path))
    for name in ("train", "test"):
        images, labels = whole(remote, name)
        assert (images.tolist(), labels.tolist()) == (whole(local, name).features.tolist(), [1, 0])
        assert remote.pipelines()[name].output_fingerprint == local.pipelines()[name].output_fingerprint


def test_files_that_number_other_classes_are_not_read_as_one_table(serve, tmp_path):
    for name, classes in {"a": PETS, "b": class_label("ant", "bee")}.items():
        write_shard(tmp_path / f"{name}.parquet", {"x": [1], "label": [0]}, {"label": classes})
    with pytest.raises(fs.PipelineError, match='have different classes in "label"'):
        serve(tmp_path)
    mix = fs.Mix([fs.HuggingFace(tmp_path / f"{name}.parquet") for name in "ab"])
    client = serve(fs.Pipeline(mix))
    assert [client.pipelines()["train"].classes[label] for label in client.labels()] == ["dog", "ant"]


def test_the_summary_names_the_possible_labels_and_not_the_paths_that_images_lack(tmp_path):
    columns = {"img": [picture(1), picture(2) | {"path": None}], "fine": [0, 1], "coarse": [1, 1]}
    path = write_shard(tmp_path / "a.parquet", columns, {"img": IMAGE, "fine": PETS, "coarse": PETS})
    settings, pipeline = OpeningSettings(tmp_path / "cache"), CurrentPipeline(label_names=("label",))
    reader = fs.HuggingFace(path).open(Context(settings, SharedState(tmp_path), silent, pipeline))
    assert reader.notes == ["for labels, choose one of fine, coarse with --labels or `labels:`"]
