"""Hugging Face's `datasets` under PyTorch's DataLoader. Run as a module, it writes a dataset in its own layouts."""

import sys
from pathlib import Path
from typing import Any

import datasets
import torch
from torchvision.io import ImageReadMode, decode_jpeg
from torchvision.transforms import v2

from benchmarks.recipe import BATCH_SIZE, SIDE
from benchmarks.timing import Batches

_CROP_AND_FLIP = v2.Compose([v2.RandomResizedCrop(SIDE, antialias=True), v2.RandomHorizontalFlip()])
_EPOCHS = 1000


def _load(folder: Path, cache: Path) -> Any:
    """The first call copies the Parquet files into Arrow files in the cache, which are then mapped into memory."""
    return datasets.Dataset.from_parquet([*map(str, sorted(folder.rglob("*.parquet")))], cache_dir=str(cache))


def _with_torchvision(rows: dict[str, Any]) -> dict[str, Any]:
    files = (torch.frombuffer(image["bytes"], dtype=torch.uint8) for image in rows["image"])
    return {"image": [_CROP_AND_FLIP(decode_jpeg(file, ImageReadMode.RGB)) for file in files], "label": rows["label"]}


def _with_pillow(rows: dict[str, Any]) -> dict[str, Any]:
    images = (image if image.mode == "RGB" else image.convert("RGB") for image in rows["image"])
    return {"image": [v2.functional.pil_to_tensor(_CROP_AND_FLIP(image)) for image in images], "label": rows["label"]}


def batches(folder: Path, cache: Path, cores: int, pillow: bool) -> Batches:
    """Has a worker for each core. All epochs are one pass, so the workers never wait at an epoch's end."""
    torch.set_num_threads(1)
    dataset = _load(folder, cache).cast_column("image", datasets.Image(decode=pillow))
    dataset.set_transform(_with_pillow if pillow else _with_torchvision)
    order = torch.utils.data.RandomSampler(dataset, num_samples=_EPOCHS * len(dataset))
    for batch in torch.utils.data.DataLoader(dataset, BATCH_SIZE, sampler=order, num_workers=cores, prefetch_factor=4):
        yield len(batch["image"])


def _write(folder: Path, cache: Path, *layouts: Path) -> None:
    datasets.disable_progress_bars()
    dataset = _load(folder, cache)
    for layout in layouts:
        if layout.name == "save_to_disk":
            datasets.DatasetDict(train=dataset).save_to_disk(layout)
        else:
            (layout / "data").mkdir(parents=True)
            dataset.to_parquet(layout / "data/train-00000-of-00001.parquet")


if __name__ == "__main__":
    _write(*map(Path, sys.argv[1:]))
