"""Trains a small network on random clips, and evaluates it on three evenly spaced clips of each video.

python examples/classify_videos.py           draws videos of a square that moves in one of four directions
python examples/classify_videos.py FOLDER    uses FOLDER/train/CLASS/*.mp4 and FOLDER/val/CLASS/*.mp4
"""

import sys
import tempfile
from pathlib import Path

import av
import numpy as np
import torch
from torch import nn

import feedline
import feedline_server as fs

DIRECTIONS = {"down": (1, 0), "left": (0, -1), "right": (0, 1), "up": (-1, 0)}
CLIPS_PER_VIDEO = 3
EPOCHS = 6


def draw_videos(folder: Path) -> None:
    """No single frame shows a video's class."""
    rng = np.random.default_rng(0)
    for number, (name, direction) in enumerate(16 * [*DIRECTIONS.items()]):
        (path := folder / ("train" if number < 48 else "val") / name / f"{number}.mp4").parent.mkdir(
            parents=True, exist_ok=True
        )
        scene, start = np.zeros((48, 48, 3), np.uint8), rng.integers(48, size=2)
        scene[:14, :14] = rng.integers(128, 256, 3)
        with av.open(path, "w") as video:
            stream = video.add_stream("libx264", 25)
            stream.height, stream.width = 48, 48
            for moment in range(40):
                pixels = np.roll(scene, start + np.multiply(direction, moment), axis=(0, 1))
                video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
            video.mux(stream.encode())


def pipelines(folder: Path) -> dict[str, fs.Pipeline]:
    """There is no flip, which would turn left into right."""
    train = fs.VideoFolder(folder / "train", clip_length=8, frame_step=2, clips="random")
    val = fs.VideoFolder(folder / "val", clip_length=8, frame_step=2, clips_per_video=CLIPS_PER_VIDEO)
    return {
        "train": fs.Pipeline(train, [fs.RandomResizedCrop(32, scale=(0.7, 1))]),
        "val": fs.Pipeline(val, [fs.Resize(32), fs.CenterCrop(32)], features=["clip", "file_name"]),
    }


def as_input(clips: np.ndarray) -> torch.Tensor:
    """From bytes of batch × frames × height × width × 3 to the layout of `Conv3d`."""
    return torch.tensor(clips).permute(0, 4, 1, 2, 3) / 64


def evaluate(model: nn.Module, client: feedline.Client) -> str:
    """Adds up the probabilities of each video's clips."""
    votes: dict[tuple[str, int], torch.Tensor] = {}
    with torch.no_grad():
        for features, labels in client.stream("val", batch_size=16):
            scores = model(as_input(features["clip"])).softmax(1)
            for name, label, score in zip(features["file_name"], labels, scores, strict=True):
                votes[name, label] = votes.get((name, label), 0) + score
    return f"{sum(int(vote.argmax()) == label for (_, label), vote in votes.items())} of {len(votes)} videos right"


def main(folder: Path, cache_dir: Path | None = None) -> None:
    with fs.serve(pipelines(folder), cache_dir=cache_dir) as server, feedline.connect(server.target) as client:
        classes = client.stream("train", batch_size=8).info.classes or ()
        torch.manual_seed(0)
        layers = [nn.Conv3d(3, 16, (3, 5, 5), stride=(1, 2, 2)), nn.ReLU(), nn.Conv3d(16, 32, 3, stride=2), nn.ReLU()]
        model = nn.Sequential(*layers, nn.AdaptiveMaxPool3d(1), nn.Flatten(), nn.Linear(32, len(classes)))
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for epoch in range(EPOCHS):
            for clips, labels in client.stream("train", batch_size=8, first_epoch=epoch):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(as_input(clips)), torch.tensor(labels)).backward()
                optimizer.step()
            print(f"Epoch {epoch}: {evaluate(model, client)}")


if __name__ == "__main__":
    if sys.argv[1:]:
        main(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            draw_videos(Path(scratch, "videos"))
            main(Path(scratch, "videos"), Path(scratch, "cache"))
