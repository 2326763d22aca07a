"""How often a pretrained network makes the same prediction from Feedline's validation batches as from torchvision's.

DATA is a folder of real photos, in a folder for each class. The network is downloaded from Hugging Face.
"""

import tempfile
from pathlib import Path

import click
import timm
import torch
import yaml
from PIL import Image, ImageOps
from torchvision import transforms

import feedline.torch
from benchmarks import photos
from benchmarks.processes import cap_memory, feedline_server

_SHORT_SIDE, _SIDE, _TARGET = 256, 224, 0.99


def _write_pipeline(folder: Path, file: Path) -> Path:
    steps = [{"resize": {"short_side": _SHORT_SIDE}}, {"center_crop": {"size": _SIDE}}]
    pipeline = {"source": {"type": "image_folder", "path": str(folder)}, "steps": steps, "on_error": "fail"}
    file.write_text(yaml.dump({"pipelines": {"validation": pipeline}}))
    return file


def _opened(path: Path) -> tuple[Image.Image, bool]:
    """As torchvision's `ImageFolder` opens it, and whether Feedline would turn it upright."""
    with Image.open(path) as image:
        return image.convert("RGB"), ImageOps.exif_transpose(image).tobytes() != image.tobytes()


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--model", "model_name", default="timm/resnet18.a1_in1k")
@click.option("--limit", type=click.IntRange(1), default=5000, help="The most photos to use.")
def main(data: Path, model_name: str, limit: int) -> None:
    cap_memory()
    if not (paths := photos.pick(photos.photo_folder(data), limit)):
        raise click.UsageError(f"{data} holds no JPEGs")
    model = timm.create_model(f"hf_hub:{model_name}", pretrained=True).eval().requires_grad_(False)
    mean, std = model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
    geometry = transforms.Resize(_SHORT_SIDE), transforms.CenterCrop(_SIDE)
    transform = transforms.Compose([*geometry, transforms.ToTensor(), transforms.Normalize(mean, std)])

    same, levels, turned = [], [], 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = photos.linked(paths, Path(scratch, "photos"))
        file = _write_pipeline(folder, Path(scratch, "pipelines.yaml"))
        with feedline_server(file, "--cache-dir", scratch) as (target, _), feedline.connect(target) as client:
            for batch in feedline.torch.DataLoader(client, batch_size=32, mean=mean, std=std):
                opened = [_opened(folder / key) for key in client.keys("validation", batch.ids.tolist())]
                theirs = torch.stack([transform(image) for image, _ in opened])
                same.append(model(batch.features).argmax(1) == model(theirs).argmax(1))
                difference = (batch.features - theirs).abs() * torch.tensor(std)[:, None, None] * 255
                levels.append(difference.round().mean((1, 2, 3)))
                turned += sum(is_turned for _, is_turned in opened)

    agreed = int(torch.cat(same).sum())
    print(f"{model_name}: the same top-1 class for {agreed:,} of {len(paths):,} photos ({agreed / len(paths):.1%}).")
    print(f"Pixels differ by {torch.cat(levels).mean():.3f} levels of 255 on average.")
    print(f"{turned} photos have an EXIF orientation, which torchvision ignores.")
    if agreed < _TARGET * len(paths):
        raise SystemExit(f"That is below {_TARGET:.0%}.")


if __name__ == "__main__":
    main()
