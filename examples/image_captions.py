"""Serves images with the captions that lie beside them, and learns to match the two, with a loss like CLIP's."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import feedline
import feedline_server as fs

COLOURS = {"red": (220, 40, 40), "green": (40, 180, 60), "blue": (50, 70, 220), "yellow": (230, 220, 50)}
WORDS = ["a", "wall", *COLOURS]


def write_pairs(folder: Path, count: int) -> None:
    """Writes `0.jpg` beside `0.txt`, and so on. A `metadata.jsonl` with `file_name` and `text` would serve as well."""
    rng = np.random.default_rng(count)
    folder.mkdir()
    for number, colour in enumerate(rng.choice(list(COLOURS), count)):
        pixels = rng.normal(COLOURS[colour], 20, (48, 64, 3)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.jpg")
        (folder / f"{number}.txt").write_text(f"a {colour} wall\n")


def of_images(images: Any) -> Any:
    return images.mean(axis=(1, 2)) / 128 - 1


def of_captions(captions: Any) -> Any:
    return np.array([[word in caption.split() for word in WORDS] for caption in captions], float)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_pairs(root / "train", 128)
        write_pairs(root / "test", 32)
        # Naming `text` is what makes the folder read its captions.
        features = ["image", "text"]
        pipelines = {
            "train": fs.Pipeline(fs.ImageFolder(root / "train"), [fs.RandomResizedCrop(32)], features=features),
            "test": fs.Pipeline(fs.ImageFolder(root / "test"), [fs.CenterCrop(32)], features=features),
        }
        with fs.serve(pipelines, cache_dir=root / "cache") as server, feedline.connect(server.target) as client:
            weights = np.zeros((3, len(WORDS)))
            for pairs, _ in client.stream("train", batch_size=16, epochs=3):
                images, captions = of_images(pairs["image"]), of_captions(pairs["text"])
                # Each image should score its own caption above the others in its batch.
                scores = np.exp(images @ weights @ captions.T)
                errors = scores / scores.sum(axis=1, keepdims=True) - np.eye(len(images))
                weights -= images.T @ errors @ captions / len(images)

            pairs, _ = next(client.stream("test", batch_size=32))
            best = (of_images(pairs["image"]) @ weights @ of_captions(pairs["text"]).T).argmax(axis=1)
            print(f"{(pairs['text'][best] == pairs['text']).sum()} of {len(best)} test images found their caption")


if __name__ == "__main__":
    main()
