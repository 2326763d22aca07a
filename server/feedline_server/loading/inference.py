"""The pipelines for data that comes without a pipeline file."""

from pathlib import Path

from feedline_server.errors import PipelineError
from feedline_server.pipeline import Pipeline
from feedline_server.sources import ImageFolder
from feedline_server.sources.image_files import is_image_file
from feedline_server.sources.listing import holds, subfolders
from feedline_server.sources.splits import find_splits, warn_of_strays
from feedline_server.steps import CenterCrop, RandomFlip, RandomResizedCrop, Resize

_TRAIN_STEPS = (RandomResizedCrop(224), RandomFlip())
_VALIDATION_STEPS = (Resize(short_side=256), CenterCrop(224))


def infer_pipelines(path: Path) -> dict[str, Pipeline]:
    if not path.is_dir():
        raise PipelineError(f"{path}: expected a folder of images, or a pipeline file that ends in .yaml, .yml or .py")
    splits = find_splits(path, is_image_file)
    if splits:
        warn_of_strays(path, splits, is_image_file)
    folders = {name: path / folder for name, folder in splits.items()} or {"train": path}

    # Labels must mean the same in every split, so all take their classes from the first that has any.
    first = next((name for name, folder in folders.items() if len(folders) > 1 and _has_classes(folder)), None)
    return {
        name: Pipeline(
            ImageFolder(folder, classes_from=None if name == first else first),
            _TRAIN_STEPS if name == "train" else _VALIDATION_STEPS,
            shuffle=name == "train",
        )
        for name, folder in folders.items()
    }


def _has_classes(folder: Path) -> bool:
    return any(holds(folder / name, is_image_file) for name in subfolders(folder))
