"""PyTorch's DataLoader, with a worker process for each core."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.io import ImageReadMode, decode_jpeg, read_file
from torchvision.transforms import v2

from benchmarks.recipe import BATCH_SIZE, SIDE, Crops
from benchmarks.timing import Batches

_CROP_AND_FLIP = v2.Compose([v2.RandomResizedCrop(SIDE, antialias=True), v2.RandomHorizontalFlip()])


@dataclass(frozen=True)
class _Tensors:
    """As torchvision's guide advises: v2 transforms on `uint8` tensors. They stay in PyTorch's order of axes.

    All epochs are one dataset, so the workers never wait at an epoch's end.
    """

    crops: Crops
    transform: Any = _CROP_AND_FLIP

    def __len__(self) -> int:
        return len(self.crops.order)

    def __getitem__(self, number: int) -> tuple[Any, int]:
        file = self.crops.order[number]
        return self._image(self.crops.paths[file], number), int(self.crops.labels[file])

    def _image(self, path: str, number: int) -> Any:
        return self.transform(decode_jpeg(read_file(path), ImageReadMode.RGB))


class _Pillows(_Tensors):
    """Some of RandAugment's operations are quicker on Pillow's images than on tensors."""

    def _image(self, path: str, number: int) -> Any:
        with Image.open(path) as image:
            return self.transform(image if image.mode == "RGB" else image.convert("RGB"))


class _Drafts(_Tensors):
    """torchvision has no scaled decode, so this uses Pillow's."""

    def _image(self, path: str, number: int) -> Any:
        (top, left, height, width), by = self.crops.windows[number].tolist(), int(self.crops.reductions[number])
        with Image.open(path) as image:
            image.draft("RGB", (image.width // by, image.height // by))
            rgb = image if image.mode == "RGB" else image.convert("RGB")
            crop = rgb.resize((SIDE, SIDE), Image.Resampling.BILINEAR, (left, top, left + width, top + height))
        return torch.from_numpy(np.array(crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if number % 2 else crop))


def torchvision_batches(crops: Crops, cores: int) -> Batches:
    return _batches(_Tensors(crops), cores)


def draft_batches(crops: Crops, cores: int) -> Batches:
    return _batches(_Drafts(crops), cores)


def augmented_batches(crops: Crops, cores: int, interpolation: str, pillow: bool) -> Batches:
    steps = [_CROP_AND_FLIP, v2.RandAugment(interpolation=v2.InterpolationMode(interpolation))]
    steps += [v2.PILToTensor()] * pillow + [v2.RandomErasing(inplace=True)]
    return _batches((_Pillows if pillow else _Tensors)(crops, v2.Compose(steps)), cores)


def _batches(dataset: Any, cores: int) -> Batches:
    torch.set_num_threads(1)
    for images, _ in torch.utils.data.DataLoader(dataset, BATCH_SIZE, num_workers=cores, prefetch_factor=4):
        yield len(images)
