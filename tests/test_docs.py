"""The manual's examples run, its links lead somewhere, and its reference leaves nothing out."""

import ast
import dataclasses
import functools
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import click
import griffe
import numpy as np
import pytest
import yaml

import feedline_server as fs
from benchmarks import randomness
from feedline._cli import main
from feedline_server.pipelines.loading import load
from feedline_server.storage.compression import zstd
from tests.folders import numbered_folder, save, write_examples
from tests.processes import running, server_process
from tests.requirements import ROOT
from tests.sources.hub.writing import IMAGE, picture, write_shard
from tests.sources.media.recordings import record, write_wav
from tests.sources.records.shards import write_tar
from tests.tokenizing import tokenizer_file, write_jsonl

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "docker/README.md", *sorted(DOCS.rglob("*.md"))]
MANUAL = [page for page in PAGES if page.name != "CHANGELOG.md"]

# For each guide, the shape of one sample's features in every pipeline that the guide defines in YAML.
PHOTO = (224, 224, 3)
SHAPES = {
    "cache": {"train": PHOTO},
    "datasets": {"train": (32, 32, 3), "pairs": {"image": PHOTO, "text": ()}},
    "detection": {"objects": (640, 640, 3), "segments": (256, 256, 3)},
    "images": {"classify": (176, 176, 3), "contrast": [PHOTO, PHOTO], "diffusion": (448, 576, 3)},
    "media": {
        "frames": PHOTO,
        "train": (16, *PHOTO),
        "val": (16, *PHOTO),
        "sounds": (32000,),
        "pieces": (16000,),
        "speech": {"audio": (24000,), "sentence": ()},
        "shards": (8000,),
    },
    "pipelines": {"train": PHOTO, "validation": PHOTO},
    "sampling": {"train": PHOTO},
    "storage": {"train": PHOTO},
    "text": {
        name: {"input_ids": (length,), "attention_mask": (length,)}
        for name, length in [("books", 3), ("answers", 5), ("chats", 17)]
    }
    | {name: {"input_ids": (n,), "position_ids": (n,)} for name, n in [("pretrain", 2048), ("finetune", 1024)]},
    "tables": {"train": (2,), "test": (2,), "records": {"depth": (2, 2), "image/encoded": PHOTO}, "tars": PHOTO},
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def guide(name):
    return DOCS / f"guides/{name}.md"


def pipeline_files(page):
    return [block for block in blocks(page, "yaml") if "pipelines" in yaml.safe_load(block)]


def shapes(features):
    if isinstance(features, dict):
        return {name: shapes(value) for name, value in features.items()}
    return [*map(shapes, features)] if isinstance(features, tuple) else features.shape[1:]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A folder with the files that the guides' examples name, apart from videos and sounds."""
    root = tmp_path_factory.mktemp("manual")
    for folder in ("photos/train", "photos/validation", "renders"):
        numbered_folder(root / folder, 6)
    jpeg = save(root / "scenes/images/1.jpg").read_bytes()
    save(root / "scenes/masks/1_mask.png")
    save(root / "captioned/1.jpg").with_suffix(".txt").write_text("grey")
    write_shard(root / "cifar10/train.parquet", {"img": [picture(1, 32)]}, {"img": IMAGE})

    save(root / "coco/images/1.png", np.zeros((20, 30, 3), np.uint8))
    coco = {
        "images": [{"id": 1, "file_name": "1.png", "height": 20, "width": 30}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [1, 2, 10, 5]}],
        "categories": [{"id": 1, "name": "car"}],
    }
    (root / "coco/instances.json").write_text(json.dumps(coco))

    (root / "people.csv").write_text("age,city,label\n" + "30,Oslo,a\n50,Lima,b\n,Rome,b\n" * 40)
    (root / "rows.csv").write_text("1,2,0\n3,4,1\n" * 40)
    (root / "shards").mkdir()
    write_examples(root / "shards/0.tfrecord", [{"image/encoded": jpeg, "label": 1, "depth": bytes(8)}])
    for shard in ("000", "001"):
        write_tar(root / f"shards/{shard}.tar", {f"{shard}.jpg": jpeg, f"{shard}.cls": b"1"})
    return root


def write_texts(root):
    tokenizer_file(root)
    (root / "books").mkdir()
    (root / "books/a.txt").write_text("The dog\n\nThe fox\n")
    write_jsonl(root / "gsm8k.jsonl", [{"question": "The dog", "answer": "The fox"}])
    chat = {"messages": [{"role": "user", "content": "The dog"}, {"role": "assistant", "content": "The fox"}]}
    (root / "web").mkdir()
    (root / "web/a.jsonl.zst").write_bytes(zstd.compress(b'{"text": "The dog"}'))
    (root / "chats").mkdir()
    (root / "chats/a.jsonl.zst").write_bytes(zstd.compress(json.dumps(chat).encode()))


@pytest.fixture
def serve_text(serve, data, monkeypatch):
    """Serves a pipeline file beside the data. A local folder stands in for the bucket."""
    monkeypatch.chdir(data)

    def start(text, name="pipelines.yaml"):
        (data / name).write_text(text.replace("s3://my-bucket/", ""))
        return serve(data / name)

    return start


def run(code, target, **names):
    """Runs Python code with `target` in place of every server that it names, and gives its variables."""
    exec(re.sub(r"[\w.-]+:50051", target, code), names)
    return names


@pytest.mark.parametrize("name", SHAPES)
def test_a_guides_pipelines_are_served(name, serve_text, data):
    if name == "media":
        record(data / "videos/train/a.mp4", "-s 320x240")
        record(data / "videos/val/b.mp4", "-s 320x240")
        sound = Path(write_wav(data / "sounds/a.wav", [0] * 12000)).read_bytes()
        (data / "transcripts.csv").write_text("path,sentence\na.wav,Nothing at all\n")
        write_tar(data / "speech-0.tar", {"a.wav": sound, "a.txt": b"Nothing at all"})
    if name == "text":
        write_texts(data)
    clients = [serve_text(text) for text in pipeline_files(guide(name))]
    served = {each: shapes(client.peek(each).features) for client in clients for each in client.pipelines()}
    assert served == SHAPES[name]


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_pipeline_in_yaml_is_valid(page, tmp_path):
    """A block is a whole file, or a part of one pipeline."""
    for text in blocks(page, "yaml"):
        if "pipelines" not in (given := yaml.safe_load(text)):
            text = yaml.dump({"pipelines": {"train": {"source": {"type": "image_folder", "path": "x"}, **given}}})
        (path := tmp_path / "pipelines.yaml").write_text(text)
        assert load(path).definitions


def test_the_plain_loops_run(serve_text):
    target = serve_text(*pipeline_files(guide("pipelines"))).server.target
    assert run(blocks("README.md", "python")[0], target)["images"].shape == (6, *PHOTO)

    streaming, loading = blocks(guide("pipelines"), "python")
    names = run(streaming, target)
    assert (names["images"].shape, names["checkpoint"]["data"]["epoch"]) == ((6, *PHOTO), 3)
    feedline = names["feedline"]
    assert run(loading, target, feedline=feedline)["images"].shape == (1, *PHOTO)
    with run(*blocks(guide("fleet"), "python"), target, feedline=feedline)["client"] as client:
        assert list(client.pipelines()) == ["train", "validation"]


def test_the_boxes_are_cut_to_their_lengths(serve_text):
    client = serve_text(*pipeline_files(guide("detection")))
    (target,) = run(*blocks(guide("detection"), "python"), client.server.target, client=client)["targets"]
    np.testing.assert_allclose(target["boxes"], np.array([1, 2, 11, 7]) * [[640 / 30, 427 / 20] * 2], 1e-6)


def test_the_balanced_mix_has_its_classes_equally_often(serve_text):
    labels = next(serve_text(*pipeline_files(guide("sampling"))).stream(batch_size=12)).labels
    assert labels.sum(axis=0) == pytest.approx([4, 4, 4])


def test_the_other_spellings_of_the_image_steps_give_the_same_pixels(serve_text):
    text, _ = pipeline_files(guide("images"))
    one = serve_text(text)
    other = serve_text(text.replace("color", "colour").replace("gray", "grey").replace("_wide", ""))
    for name in one.pipelines():
        assert np.array_equal(one.peek(name).features, other.peek(name).features)


def test_the_numpy_code_is_served(serve_text):
    client = serve_text(blocks(guide("code"), "python")[0], "pipelines.py")
    (values, about), labels = next(client.stream(batch_size=10, shuffle=False))
    assert (values.shape, about["start"].tolist(), labels.shape) == ((7, 4), [0, 2, 0, 2, 3, 4, 5], (7, 1))


def test_the_tensorflow_code_is_served(serve_text):
    client = serve_text(blocks(guide("code"), "python")[1], "pipelines.py")
    assert [array.shape for array in next(client.stream("live", batch_size=32))] == [(32, 2), (32,)]
    assert [array.shape for array in next(client.stream("train", batch_size=32))] == [(32, 2), (32, 10)]


@pytest.mark.heavy
def test_the_datasets_are_served(serve_text):
    (text,) = blocks(guide("tf-data"), "python")
    assert [array.shape for array in next(serve_text(text, "pipelines.py").stream())] == [(6, *PHOTO), (6,)]
    given = """
files = tf.io.gfile.glob("photos/train/*/*")
labels, decode_and_random_crop = range(len(files)), lambda path, label: (load(path)[0], label)
"""
    client = serve_text(text + given + blocks("README.md", "python")[1], "pipelines.py")
    assert sorted(next(client.stream()).labels) == [*range(6)]


def test_the_list_of_dicts_is_served(serve):
    rows = eval(re.search(r"`(fs\.Rows\(.*?\))`", guide("tables").read_text())[1], {"fs": fs})
    assert serve(fs.Pipeline(rows)).peek().features["x"].tolist() == [[0.5, 1.5], [2.5, 3.5]]


@pytest.mark.heavy
def test_the_tutorial_trains_resumes_and_evaluates(tmp_path):
    import torch

    page = DOCS / "tutorial.md"
    install, start, look = blocks(page, "sh")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def shell(script):
        options = {"cwd": tmp_path, "env": environment, "stdout": subprocess.PIPE, "text": True}
        return subprocess.run(["sh", "-ec", script], check=True, **options).stdout

    def take_weights():
        weights = torch.load(tmp_path / "checkpoint.pt")["model"]
        (tmp_path / "checkpoint.pt").unlink()
        return {name: tensor.tolist() for name, tensor in weights.items()}

    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "pipelines.yaml").write_text(*blocks(page, "yaml"))
    shell(re.sub(r"pip install .*\n", "", install))
    with server_process(*start.removeprefix("feedline serve").split(), cwd=tmp_path) as server:
        assert "validation" in shell(look.replace("localhost:50051", server.target))
        assert (tmp_path / "batch.png").exists()

        (tmp_path / "train.py").write_text(blocks(page, "python")[0].replace("localhost:50051", server.target))
        unbroken, weights = shell("python train.py"), take_weights()
        with running([sys.executable, "train.py"], cwd=tmp_path) as interrupted:
            assert interrupted.stdout.readline() == "Finished epoch 0\n"
            assert interrupted.stdout.readline() == "Finished epoch 1\n"
            interrupted.send_signal(signal.SIGINT)
            assert interrupted.wait() != 0
        resumed = shell("python train.py")

    assert (unbroken.endswith(resumed), "epoch 0" in resumed, "epoch 9" in resumed) == (True, False, True)
    assert take_weights() == weights
    right, total = map(int, re.search(r"(\d+) of (\d+) validation", resumed).groups())
    assert right > 0.6 * total


@functools.cache
def client_source():
    """The client as its source declares it, since importing a loader would import its framework."""
    return griffe.load("feedline", search_paths=[ROOT / "client"], allow_inspection=False)


@pytest.mark.parametrize("name", ["pytorch", "keras-tensorflow-jax"])
def test_the_frameworks_guides_call_what_exists(name):
    """The tests in tests/adapters run these examples."""
    nodes = [node for block in blocks(guide(name), "python") for node in ast.walk(ast.parse(block))]
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("feedline.")]
    assert calls
    for call in calls:
        called = client_source()[ast.unparse(call.func).removeprefix("feedline.")]
        accepted = {parameter.name for parameter in called.parameters}
        if "stream_arguments" in accepted:
            accepted |= {parameter.name for parameter in client_source()["Client.stream"].parameters}
        elif any(parameter.kind is griffe.ParameterKind.var_keyword for parameter in called.parameters):
            continue
        assert {keyword.arg for keyword in call.keywords} - {None} <= accepted, ast.unparse(call)


def code_in(*pages):
    """The lines of shell blocks, and the spans of code within sentences."""
    for page in pages:
        yield from (line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines())
        yield from re.findall(r"`([^`\n]+)`", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL))


def commands(command=main):
    yield command
    context = click.Context(command)
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from commands(command.get_command(context, name))


def flags_of(*some):
    return {flag for command in some for option in command.params for flag in option.opts if flag.startswith("--")}


def test_the_commands_flags_targets_and_extras_that_the_manual_names_exist():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    every_flag = flags_of(*commands())
    for line in code_in(*MANUAL):
        if called := re.match(r"(?:FEEDLINE_\w+=.*\) )?feedline ([a-z].*)", line):
            command, words = main, shlex.split(called[1], comments=True)
            while isinstance(command, click.Group) and words:
                command = command.get_command(click.Context(command), words.pop(0))
                assert command, line
            assert {word for word in words if word.startswith("--")} <= flags_of(command), line
        elif line.startswith("--"):
            assert line.split()[0] in every_flag
        elif line.startswith("make "):
            assert line.split()[1] in targets
        assert set(re.findall(r"pip install '\.\[(\w+)", line)) <= set(extras)


def test_the_reference_has_every_flag_definition_and_option():
    words = set(re.findall(r"[\w-]+", " ".join(code_in(*(DOCS / "reference").glob("*.md")))))
    definitions = filter(dataclasses.is_dataclass, map(vars(fs).get, fs.__all__))
    options = {field.name for cls in definitions for field in dataclasses.fields(cls)}
    flags = flags_of(*commands())
    assert "--dry-run" in flags
    assert {*fs.__all__, *options, *flags, *(command.name for command in commands())} - words == {main.name}


@pytest.mark.heavy
def test_the_table_on_the_block_shuffle_is_the_measured_one():
    table = re.search(r"^\| `shuffle` .*?\n\n", (DOCS / "performance.md").read_text(), re.MULTILINE | re.DOTALL)[0]
    assert set(table.strip().splitlines()) <= set(randomness.table())


def is_broken(path, anchor):
    if not path.exists() or not anchor:
        return not path.exists()
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return anchor not in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    links = re.findall(r'(?:\]\(|href="|src=")(?!http)([^)"#]*)#?([^)"]*)[)"]', page.read_text())
    assert [(path, anchor) for path, anchor in links if is_broken(page.parent / path if path else page, anchor)] == []


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\((docs/[^)#]+)", (ROOT / "README.md").read_text()))
    assert {str(page.relative_to(ROOT)) for page in DOCS.rglob("*.md")} <= linked


def test_code_and_configuration_point_to_pages_that_exist():
    search = ["git", "grep", "-IoP", r"(?<![\w/.])docs/[\w/-]+\.(md|png|svg)(#[\w-]+)?", "--", ":!*.md"]
    found = subprocess.run(search, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    pointers = {line: line.partition(":")[2].partition("#") for line in found}
    assert [line for line, (path, _, anchor) in pointers.items() if is_broken(ROOT / path, anchor)] == []
