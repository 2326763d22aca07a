"""Run as a program with a file's path: replaces the calls pickled there by what torchvision makes of them."""

import pickle
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2


def tensor(image):
    return torch.from_numpy(image).permute(2, 0, 1)


def pixels(result):
    return result.permute(1, 2, 0).numpy()


def functional(image, name, options):
    return pixels(getattr(v2.functional, name)(tensor(image), **options))


def on_pillow(image, name, options):
    return np.asarray(getattr(v2.functional, name)(Image.fromarray(image), **options))


def boxes(image, corners, name, options):
    given = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=image.shape[:2], dtype=torch.float32)
    return getattr(v2.functional, name)(given, **options).numpy()


def normalized(image, mean, std):
    return pixels(v2.Normalize(mean, std)(v2.ToDtype(torch.float32, scale=True)(tensor(image))))


def policy(image, name, choice, strength, sign, interpolation):
    """One operation of a policy, by its place and at a magnitude from the policy's own table."""
    step = getattr(v2, name)()
    operation, (magnitudes_for, signed) = list(step._AUGMENTATION_SPACE.items())[choice]
    magnitudes = magnitudes_for(31, *image.shape[:2])
    magnitude = 0.0 if magnitudes is None else float(magnitudes[strength]) * (sign if signed else 1)
    return pixels(step._apply_image_or_video_transform(tensor(image), operation, magnitude, interpolation, step._fill))


def choices(name, count):
    """The operations that a policy picks for so many images, and their magnitudes."""
    step, picked = getattr(v2, name)(), []
    step._apply_image_or_video_transform = lambda image, *choice, **_: picked.append(choice) or image
    for _ in range(count):
        step(torch.zeros((3, 8, 8), dtype=torch.uint8))
    return [np.reshape(column, (count, -1)) for column in zip(*picked, strict=True)]


def parameters(image, name, options, count):
    step, inputs = getattr(v2, name)(**options), [tensor(image)]
    drawn = [step.make_params(inputs) for _ in range(count)]
    return {key: np.array([each[key] for each in drawn], float) for key in drawn[0] if key != "v"}


def mixed(name, images, labels, kept, y, x):
    """A batch's images and labels after MixUp or CutMix, with these draws."""
    step = getattr(v2, name)(num_classes=4)
    step._dist = mock.Mock(sample=lambda shape: kept)
    with mock.patch("torch.randint", side_effect=[torch.tensor([x]), torch.tensor([y])]):
        images, soft = step(torch.from_numpy(images).permute(0, 3, 1, 2) / 255, torch.from_numpy(labels))
    return images.permute(0, 2, 3, 1).numpy(), soft.numpy()


def kept_by_cutmix(count):
    step = v2.CutMix(alpha=1.0, num_classes=4)
    return np.array([step.make_params([torch.zeros(2, 3, 20, 30)])["lam_adjusted"] for _ in range(count)])


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    path = Path(sys.argv[1])
    calls = pickle.loads(path.read_bytes())
    path.write_bytes(pickle.dumps({key: globals()[name](*arguments) for key, (name, *arguments) in calls.items()}))
