"""Serves a plain Python generator over a folder of videos: every frame, with its stretch of the sound track.

python examples/video_generator.py FOLDER
VIDEOS=FOLDER feedline warm examples/video_generator.py        (or serve)
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np

import feedline
import feedline_server as fs

EXTENSIONS = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm")
SIDE = 64
SAMPLE_RATE = 16_000
SIGNAL_LENGTH = 640  # 40 ms, which is one frame at 25 a second.


def list_videos(folder: Path) -> list[tuple[str, int]]:
    """Each video's path, and the number of the folder that it lies in."""
    paths = sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() in EXTENSIONS)
    if not paths:
        sys.exit(f"there are no videos under {folder}")
    labels = {parent: number for number, parent in enumerate(sorted({path.parent for path in paths}))}
    return [(str(path), labels[path.parent]) for path in paths]


def sound_track(path: str) -> tuple[Any, float]:
    """In mono, and the time at which it starts. It is empty if the video has none."""
    blocks: list[av.AudioFrame] = []
    with av.open(path) as container:
        if container.streams.audio:
            resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE, options={"rematrix_maxval": "1"})
            for frame in container.decode(audio=0):
                blocks += resampler.resample(frame)
            blocks += resampler.resample(None)
    if not blocks:
        return np.zeros(0, np.float32), 0
    return np.concatenate([block.to_ndarray()[0] for block in blocks]), blocks[0].time or 0


def samples_of(path: str, label: int) -> Iterator[tuple[tuple[Any, Any], list[int]]]:
    sound, start = sound_track(path)
    with av.open(path) as container:
        for frame in container.decode(video=0):
            places = round(((frame.time or 0) - start) * SAMPLE_RATE) + np.arange(SIGNAL_LENGTH)
            heard = (places >= 0) & (places < len(sound))
            signal = np.zeros(SIGNAL_LENGTH, np.float32)
            signal[heard] = sound[places[heard]]
            pixels = frame.to_ndarray(width=SIDE, height=SIDE, format="rgb24", threads=1)
            yield (signal, np.rot90(pixels, frame.rotation // 90)), [label]


if __name__ == "__main__" and len(sys.argv) > 1:
    os.environ["VIDEOS"] = sys.argv[1]  # The worker processes run this file too.
if "VIDEOS" not in os.environ:
    sys.exit("name a folder of videos, as the script's argument or in the variable VIDEOS")

pipelines = {"train": fs.Pipeline(fs.Generated(list_videos(Path(os.environ["VIDEOS"]).absolute()), samples_of))}

if __name__ == "__main__":
    with fs.serve(pipelines) as server, feedline.connect(server.target) as client:
        count = 0
        for batch in client.stream(batch_size=64):
            (signals, frames), labels = batch
            count += int(batch.valid.sum())
        print(f"{count} samples: signal {signals.shape[1:]}, frame {frames.shape[1:]}, label {labels.shape[1:]}")
