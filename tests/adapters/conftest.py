"""One server for all tests of the adapters. A framework runs in a process of its own, which is given its address."""

import os

import numpy as np
import pytest

import feedline
import feedline_server as fs
from tests.adapters.expected import BAD_OF_100
from tests.folders import file_of, noise, numbered_folder, save
from tests.tokenizing import EOS, PROSE, tokenizer_file

SAMPLES = 23


def _pipelines(root):
    photos = fs.ImageFolder(numbered_folder(root / "photos", SAMPLES))
    numbered_folder(root / "damaged", SAMPLES)
    next(root.glob("damaged/*/0005.png")).write_bytes(b"no image")
    numbered_folder(root / "flawed", 100)
    for number in BAD_OF_100:
        file_of(root / "flawed", number).write_bytes(b"no image")
    for number in range(5):
        save(root / f"scenes/{number}.png", noise(12, 12, number))
        save(root / f"masks/{number}.png", np.full((12, 12), number % 3, np.uint8))
    scenes = fs.Join([fs.ImageFolder(root / "scenes"), fs.ImageFolder(root / "masks", field="mask")])
    picture = (root / "scenes/0.png").read_bytes()
    objects = [{"image": picture, "boxes": [1.0, 2.0, 9.0, 8.0] * n, "kinds": [n] * n} for n in (1, 1, 1, 1, 3, 2)]

    def counted(rank, world_size):
        import tensorflow as tf

        return tf.data.Dataset.range(10).map(lambda number: (tf.stack([number, number]), number))

    def rows(count):
        return fs.Rows([{"x": float(n), "label": n % 3} for n in range(count)])

    flawed = fs.ImageFolder(root / "flawed")
    sentences = fs.Rows([{"tokens": [n + 1] * (n % 4 + 1), "tags": [n % 3] * (n % 4 + 1)} for n in range(SAMPLES)])
    words = PROSE[0].split()
    pairs = fs.Rows(
        [{"question": " ".join(words[: n % 5]), "text": " ".join(words[n % 7 : 9])} for n in range(SAMPLES)]
    )
    tokenize = fs.Tokenize(tokenizer_file(root / "tokenizer"), prompt="question", eos=EOS)
    crop = fs.CenterCrop(8)
    for number in range(32):
        save(root / f"shapes/class{number % 3}/{number}.png", noise(*((12, 24), (24, 12))[number % 2], number))
    buckets = fs.AspectBuckets(sizes=[(4, 8), (8, 4)])
    return {
        "train": fs.Pipeline(photos, [fs.RandomCrop(8), fs.RandomFlip()]),
        "validation": fs.Pipeline(photos, [crop], shuffle=False),
        "damaged": fs.Pipeline(fs.ImageFolder(root / "damaged"), [crop], shuffle=False),
        "large": fs.Pipeline(photos, [fs.Resize(size=(512, 512))]),
        "normalized": fs.Pipeline(photos, [crop, fs.Normalize(mean=0.5, std=0.25)], shuffle=False),
        "views": fs.Pipeline(photos, [fs.Views([[fs.RandomCrop(8)], [fs.RandomCrop(6)]])]),
        "buckets": fs.Pipeline(fs.ImageFolder(root / "shapes"), [buckets]),
        "mixed": fs.Pipeline(photos, [crop], batch_steps=[fs.MixUp()]),
        "masks": fs.Pipeline(scenes, [crop], fields={"mask": {"kind": "mask"}}, features="image", labels="mask"),
        "boxes": fs.Pipeline(
            fs.Rows(objects),
            [fs.DecodeImage("image")],
            fields={"boxes": {"kind": "boxes", "per_box": ["kinds"]}},
            features="image",
            shuffle=False,
        ),
        "rows": fs.Pipeline(rows(SAMPLES), features=fs.Stack("x")),
        "more_rows": fs.Pipeline(rows(200), features=fs.Stack("x")),
        **{f"{n}_rows": fs.Pipeline(rows(n), features=fs.Stack("x"), shuffle=False) for n in (3, 9, 341, 1000)},
        "flawed": fs.Pipeline(flawed, [crop], shuffle=False),
        "flawed_train": fs.Pipeline(flawed, [fs.RandomCrop(8), fs.RandomFlip()], features={"pixel_values": "image"}),
        "tokens": fs.Pipeline(sentences, features={"input_ids": "tokens"}, labels="tags", shuffle=False),
        "documents": fs.Pipeline(pairs, [tokenize]),
        "packed": fs.Pipeline(pairs, [tokenize, fs.Pack(64, split=False)]),
        "text": fs.Pipeline(fs.Rows([{"word": word, "big": 2**40} for word in ("a", "bé", "c")]), shuffle=False),
        "live": fs.Pipeline(fs.LiveDataset(counted)),
    }


@pytest.fixture(scope="package")
def target(tmp_path_factory):
    if given := os.environ.get("SERVED_FOR_CASES"):
        yield given
        return
    root = tmp_path_factory.mktemp("adapters")
    with fs.serve(_pipelines(root), cache_dir=root / "cache") as server:
        yield server.target


@pytest.fixture(scope="package")
def client(target):
    with feedline.connect(target) as client:
        yield client
