"""The main job on each kind of source, with a real server. `test_install.py` also runs this at both ends of the ranges
of Python and the libraries."""

import io
import json
import tarfile
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from PIL import Image
from pyarrow import feather
from tokenizers import Tokenizer, models

import feedline
import feedline_server as fs
from feedline._cli import main
from feedline_server.storage.compression import zstd
from tests.folders import save, write_examples
from tests.processes import metric, server_process
from tests.sources.hub.writing import IMAGE, class_label, picture, write_shard
from tests.sources.media.recordings import ffmpeg, write_wav

COUNT = 6
NUMBERS = list(range(COUNT))
LEVELS = [20 + 40 * number for number in NUMBERS]
"""Each sample is of one value throughout, which for pictures is their grey."""
LABELS = [number // 3 for number in NUMBERS]
ROWS = [{"level": level, "label": label} for level, label in zip(LEVELS, LABELS, strict=True)]

YAML = """
pipelines:
  images:
    source: {type: image_folder, path: images}
    steps: [{random_resized_crop: {size: 8}}, random_flip]
  csv: {source: {type: csv, path: rows.csv}, features: level, labels: label}
  jsonl: {source: {type: jsonl, path: rows.jsonl}, features: level, labels: label}
  parquet: {source: {type: parquet, path: rows.parquet}, features: level, labels: label}
  arrow: {source: {type: arrow, path: rows.feather}, features: level, labels: label}
  huggingface: {source: {type: huggingface, path: hub}}
  numpy: {source: {type: numpy, path: rows.npz}, features: level, labels: label}
  tfrecord: {source: {type: tfrecord, path: rows.tfrecord}, features: level, labels: label}
  webdataset:
    source: {type: webdataset, path: shard.tar}
    steps: [{decode_image: {field: png}}]
    features: png
    labels: cls
  coco: {source: {type: coco, path: coco.json, root: images}, steps: [{resize: {size: [8, 8]}}], labels: labels}
  text:
    source: {type: zip, sources: [{type: text, path: lines.txt.zst}, {type: csv, path: rows.csv}]}
    steps: [{tokenize: numbers.json}]
    features: input_ids
  video: {source: {type: video_folder, path: videos}}
  clips: {source: {type: video_folder, path: videos, clip_length: 1, clips_per_video: 3}}
  audio: {source: {type: audio_folder, path: sounds}}
  audio_list: {source: {type: csv, path: sounds.csv}, steps: [{decode_audio: file}], features: file, labels: label}
"""
PYTHON = f"""
import feedline_server as fs

def rows(level, label):
    yield level, label

def dataset():
    import tensorflow as tf  # The generator's worker runs this file too, and need not wait for TensorFlow.

    return tf.data.Dataset.from_tensor_slices(({LEVELS}, {LABELS}))

pipelines = {{
    "generator": fs.Pipeline(fs.Generated(list(zip({LEVELS}, {LABELS})), rows)),
    "tf_data": fs.Pipeline(fs.TFDataset(dataset)),
}}
"""
KINDS = {
    "pipelines.yaml": (
        "images csv jsonl parquet arrow huggingface numpy tfrecord webdataset coco text video clips audio audio_list"
    ),
    "pipelines.py": "generator tf_data",
}


def grey(level):
    return np.full((16, 16, 3), level, np.uint8)


def write_pictures(root):
    suffixes = "jpg", "png", "webp", "tiff", "bmp", "jpg"
    names = [f"class{LABELS[number]}/{number}.{suffixes[number]}" for number in NUMBERS]
    for name, level in zip(names, LEVELS, strict=True):
        save(root / "images" / name, grey(level))
    box = {"bbox": [2, 2, 8, 8], "area": 64, "iscrowd": 0}
    coco = {
        "images": [{"id": number, "file_name": names[number], "width": 16, "height": 16} for number in NUMBERS],
        "annotations": [{"id": n, "image_id": n, "category_id": LABELS[n] + 1, **box} for n in NUMBERS],
        "categories": [{"id": 1, "name": "dark"}, {"id": 2, "name": "light"}],
    }
    (root / "coco.json").write_text(json.dumps(coco))
    with tarfile.open(root / "shard.tar", "w") as shard:
        for number in NUMBERS:
            Image.fromarray(grey(LEVELS[number])).save(file := io.BytesIO(), "png")
            for suffix, content in (("png", file.getvalue()), ("cls", b"%d" % LABELS[number])):
                (member := tarfile.TarInfo(f"{number}.{suffix}")).size = len(content)
                shard.addfile(member, io.BytesIO(content))


def write_tables(root):
    (root / "rows.csv").write_text("level,label\n" + "".join("{level},{label}\n".format(**row) for row in ROWS))
    (root / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    pq.write_table(pa.Table.from_pylist(ROWS), root / "rows.parquet")
    feather.write_feather(pa.Table.from_pylist(ROWS), root / "rows.feather")
    columns = {"image": [*map(picture, LEVELS)], "label": LABELS}
    write_shard(root / "hub/train.parquet", columns, {"image": IMAGE, "label": class_label("dark", "light")})
    np.savez(root / "rows.npz", level=LEVELS, label=LABELS)
    write_examples(root / "rows.tfrecord", ROWS)
    (root / "lines.txt.zst").write_bytes(zstd.compress("\n".join(map(str, LEVELS)).encode()))
    vocabulary = {str(number): number for number in range(256)}
    Tokenizer(models.WordLevel(vocabulary, "0")).save(str(root / "numbers.json"))


def write_recordings(root):
    for label in (0, 1):
        (frames := root / "frames.rgb").write_bytes(b"".join(grey(each).tobytes() for each in LEVELS[3 * label :][:3]))
        (video := root / f"videos/class{label}/clip.mp4").parent.mkdir(parents=True)
        ffmpeg("-f", "rawvideo", "-pix_fmt", "rgb24", "-s", "16x16", "-i", frames, "-pix_fmt", "yuv420p", video)
    for number in NUMBERS:
        write_wav(root / f"sounds/class{LABELS[number]}/{number}.wav", [128 * LEVELS[number]] * 800)
    rows = [f"sounds/class{LABELS[number]}/{number}.wav,{LABELS[number]}\n" for number in NUMBERS]
    (root / "sounds.csv").write_text("file,label\n" + "".join(rows))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    for write in (write_pictures, write_tables, write_recordings):
        write(root)
    (root / "pipelines.yaml").write_text(YAML)
    (root / "pipelines.py").write_text(PYTHON)
    return root


@pytest.fixture(scope="module")
def servers(root):
    """By the kind of source that each serves."""
    with ExitStack() as stack:
        settings = {"http_port": 0, "threads": 1, "cache_dir": root / "cache"}
        started = {file: stack.enter_context(fs.serve(root / file, **settings)) for file in KINDS}
        yield {kind: started[file] for file, kinds in KINDS.items() for kind in kinds.split()}


@pytest.mark.parametrize("kind", " ".join(KINDS.values()).split())
def test_a_shuffled_epoch_is_resumed_and_has_each_sample_once_with_its_label(servers, kind):
    with feedline.connect(servers[kind].target) as client:
        with client.stream(kind, batch_size=2, seed=1) as stream:
            batches, state = [next(stream)], json.dumps(stream.state_dict())
        batches += client.stream(kind, batch_size=3, state=json.loads(state))
    samples = sorted(
        (float(np.mean(features)) * (256 if kind.startswith("audio") else 1), int(np.sum(label)))
        for batch in batches
        for features, label in zip(*batch, strict=True)
    )
    assert [label for _, label in samples] == LABELS
    assert [level for level, _ in samples] == pytest.approx(LEVELS, abs=3)
    assert metric(servers[kind], "samples_total", pipeline=kind) >= COUNT


def test_the_commands_run(root, servers):
    target = servers["images"].target
    check = ["check", root / "pipelines.yaml", "--cache-dir", root / "cache"]
    for command in (["ls", target], ["peek", target, "images"], ["top", target], check):
        result = CliRunner().invoke(main, [*map(str, command)], catch_exceptions=False)
        assert (result.exit_code, "images" in result.stdout) == (0, True), result.stderr


def test_a_server_runs_as_a_command(root):
    with server_process(root / "images") as server, feedline.connect(server.target) as client:
        assert client.peek().labels.tolist() == LABELS
        assert metric(server, "samples_total", pipeline="train") >= COUNT
