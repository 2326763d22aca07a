"""Writes datasets with Hugging Face's package, and beside each what that package reads from it.

python -m tests.sources.hub.by_datasets FOLDER
"""

import json
import os
import sys
from pathlib import Path

ROOT = Path(sys.argv[1])
os.environ |= {"HF_HOME": str(ROOT / "home"), "HF_HUB_OFFLINE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}

import datasets  # noqa: E402
import numpy as np  # noqa: E402
import pyarrow as pa  # noqa: E402
from datasets.info import DatasetInfosDict  # noqa: E402
from datasets.utils.metadata import MetadataConfigs  # noqa: E402
from huggingface_hub import DatasetCard, DatasetCardData  # noqa: E402
from PIL import Image  # noqa: E402

RNG = np.random.default_rng(0)


def photo():
    return Image.fromarray(RNG.integers(0, 256, (9, 12, 3), np.uint8))


def make(names):
    """The classes are not in sorted order, one of them never occurs, and the test split has no labels."""
    features = datasets.Features(
        image=datasets.Image(),
        text=datasets.Value("string"),
        tags=datasets.List(datasets.ClassLabel(names=["O", "B"])),
        label=datasets.ClassLabel(names=names),
    )

    def split(labels):
        rows = [
            {"image": photo(), "text": f"café {RNG.integers(1000)}", "tags": RNG.integers(2, size=3), "label": label}
            for label in labels
        ]
        return datasets.Dataset.from_list(rows, features)

    return datasets.DatasetDict(
        train=split([0, 0, 1, 1, 3, 3, 3]), validation=split([3, 1]), test=split([-1, -1]), extra=split([0, 1])
    )


def write_repository(folder, configurations, with_readme=True):
    """Does what `push_to_hub` does, in a folder."""
    card = DatasetCardData()
    for config, splits in configurations.items():
        below = "data" if config == "default" else config
        for name, split in splits.items():
            for number in range(2):
                split.shard(2, number).to_parquet(folder / below / f"{name}-{number:05}-of-00002.parquet")
        files = [{"split": name, "path": f"{below}/{name}-*"} for name in splits]
        MetadataConfigs({config: {"data_files": files}}).to_dataset_card_data(card)
        info = datasets.DatasetInfo(features=splits["train"].features, config_name=config)
        DatasetInfosDict({config: info}).to_dataset_card_data(card)
    if with_readme:
        DatasetCard(f"---\n{card}\n---\n").save(folder / "README.md")


def record(layout, splits):
    def described(split):
        columns = {name: [np.asarray(row[name]).tolist() for row in split] for name in split.features}
        return {"columns": columns, "classes": getattr(split.features.get("label"), "names", None)}

    (ROOT / f"{layout}.json").write_text(json.dumps({name: described(split) for name, split in splits.items()}))


def write_captions(folder):
    for split in ("train", "test"):
        (folder / split / "images").mkdir(parents=True)
        rows = [{"file_name": f"images/{n}.png", "text": f"{split}, «{n}»", "size": [n, 2]} for n in range(3)]
        for row in rows:
            photo().save(folder / split / row["file_name"])
        (folder / split / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))


def write_sounds(folder):
    from tests.sources.media.recordings import write_wav

    files = [Path(write_wav(ROOT / f"sound-{n}.wav", RNG.integers(-9999, 9999, 400))) for n in range(2)]
    table = pa.table({"audio": [{"bytes": file.read_bytes(), "path": file.name} for file in files], "label": [1, 0]})
    features = datasets.Features(audio=datasets.Audio(8000), label=datasets.ClassLabel(names=["yes", "no"]))
    datasets.Dataset(table, datasets.DatasetInfo(features=features)).save_to_disk(folder)


def main():
    pets, answers = make(["dog", "cat", "unseen", "ant"]), make(["yes", "no", "007", "dog"])
    pets.save_to_disk(ROOT / "saved", num_shards=dict.fromkeys(pets, 2))
    datasets.load_from_disk(ROOT / "saved").map(lambda row: {"text": "changed"})  # It leaves its cache in the folder.
    record("saved", datasets.load_from_disk(ROOT / "saved"))
    pets["train"].shuffle(seed=1).save_to_disk(ROOT / "one_saved")
    record("one_saved", {"train": datasets.load_from_disk(ROOT / "one_saved")})

    write_repository(ROOT / "shards", {"default": pets}, with_readme=False)
    write_repository(ROOT / "with_readme", {"default": answers})
    write_captions(ROOT / "captions")
    for layout in ("shards", "with_readme", "captions"):
        record(layout, datasets.load_dataset(str(ROOT / layout)))
    write_repository(ROOT / "configurations", {"pets": pets, "answers": answers})
    loaded = {config: datasets.load_dataset(str(ROOT / "configurations"), config) for config in ("pets", "answers")}
    record("configurations", {f"{config}_{name}": each[name] for config, each in loaded.items() for name in each})
    write_sounds(ROOT / "sounds")


main()
