"""Random clips of 16 frames, every fourth, with a random resized crop to 224 and a flip: Feedline beside torchcodec and
decord under a tuned DataLoader.

DATA is a folder of MP4 files. Without it, videos of 10 seconds are drawn, and encoded with x264's usual GOPs.
"""

import itertools
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import av
import click
import numpy as np
import yaml
from numpy.typing import NDArray
from PIL import Image

from benchmarks.processes import cap_memory
from benchmarks.race import Loader, race_options, spread, take_turns
from benchmarks.recipe import CLIP_BATCH_SIZE, CLIP_LENGTH, FRAME_STEP, SIDE
from benchmarks.trainer import feedline_batches
from feedline_server.host.machine import usable_cores

_DRAWN, _FILES, _FRAMES, _RATE = 8, 256, 300, 30
_PEERS = {
    "torchcodec": "torchcodec, then torchvision",
    "torchcodec-transforms": "torchcodec with its decoder's transforms",
    "decord": "decord, then torchvision",
}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("data", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--peer", "chosen", type=click.Choice(list(_PEERS)), multiple=True, default=list(_PEERS))
@click.option("--height", type=click.IntRange(SIDE), default=360, help="Of the drawn videos.")
@click.option("--b-frames", type=click.IntRange(0), default=3, help="The most in a row. With 0, no frame is skipped.")
@partial(race_options, rounds=3, seconds=5)
@click.option("--peers", type=click.Path(file_okay=False, path_type=Path), default=".venv-peers")
def main(
    data: Path | None, chosen: tuple[str, ...], height: int, b_frames: int, rounds: int, seconds: float, peers: Path
) -> None:
    cap_memory()
    videos = sorted(data.rglob("*.mp4")) if data else [_drawn(number, height, b_frames) for number in range(_DRAWN)]
    if not videos:
        raise click.UsageError(f"{data} holds no MP4 files")
    with tempfile.TemporaryDirectory() as name:
        paths = _linked(videos, Path(name, "videos"))
        source = {"type": "video_folder", "path": "videos", "clips": "random"}
        source_options = {"clip_length": CLIP_LENGTH, "frame_step": FRAME_STEP}
        pipeline = {"source": source | source_options, "steps": [{"random_resized_crop": SIDE}, "random_flip"]}
        (file := Path(name, "pipelines.yaml")).write_text(yaml.dump({"pipelines": {"train": pipeline}}))
        flags = "--cache-dir", str(cache := Path(name, "cache"))
        subprocess.run([sys.executable, "-m", "feedline", "warm", file, *flags], check=True, stdout=subprocess.DEVNULL)

        peer = partial(Loader, "benchmarks.peers.video", "clip_batches", python=str(peers / "bin/python"))
        theirs = {_PEERS[each]: peer((each, [*map(str, paths)], usable_cores())) for each in chosen}
        ours = Loader.of(partial(feedline_batches, file, CLIP_BATCH_SIZE, *flags))
        standings = take_turns({"Feedline": ours} | theirs, rounds, seconds, may_fail=theirs)
        size, stored = (sum(path.stat().st_size for path in each) for each in (paths, _files_under(cache)))

    print(f"{len(paths)} files of {len(videos)} videos, such as {_described(videos[0])}. A sample is a clip.")
    print(f"Medians of {rounds} runs of {seconds:g} s on {usable_cores()} cores, with the range.\n")
    leads = standings.leads("Feedline", standings.runs.keys() - {"Feedline"})
    standings.print("Lead over the fastest peer", {"Feedline": spread(leads, unit="×")})
    print(f"\nAfter all runs the cache holds {stored / 1e6:,.2f} MB, which is {stored / size:.2%} of the videos' size.")


def _linked(videos: list[Path], folder: Path) -> list[Path]:
    """Repeats a few videos, so that an epoch has many batches. No loader keeps anything decoded."""
    paths = [folder / str(number % 4) / f"{number}.mp4" for number in range(max(_FILES, len(videos)))]
    for path, video in zip(paths, itertools.cycle(videos)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(video.absolute())
    return paths


def _files_under(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def _described(path: Path) -> str:
    with av.open(path) as video:
        stream = video.streams.video[0]
        form = f"{stream.codec_context.name} of {stream.width} × {stream.height}"
        return f"{form} with {stream.frames:,} frames at {(stream.bit_rate or 0) / 1000:,.0f} kbit/s"


def _drawn(number: int, height: int, b_frames: int) -> Path:
    """A camera sways over a texture, before which some things move. The file is kept for later runs."""
    if (path := Path(f"out/videos/{height}p-{b_frames}/{number}.mp4")).exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    rng, width = np.random.default_rng(number), height * 8 // 9 * 2
    scene, things = _texture(rng, 2 * height, 2 * width), [_texture(rng, height // 3, height // 4) for _ in range(5)]
    speeds, phases = rng.uniform(0.004, 0.03, (6, 2)), rng.uniform(0, 2 * np.pi, (6, 2))
    grain = rng.integers(0, 5, (2 * height, width, 1), np.uint8).repeat(3, axis=2)
    with av.open(part := path.with_suffix(".part"), "w", "mp4") as video:
        stream = video.add_stream("libx264", _RATE, {"preset": "veryfast", "bf": str(b_frames)})
        stream.height, stream.width = height, width
        for moment in range(_FRAMES):
            (top, left), *places = (1 + np.sin(speeds * moment + phases)) / 2
            box = left * width / 2, top * height / 2, (left / 2 + 1) * width, (top / 2 + 1) * height
            frame = scene.resize((width, height), Image.Resampling.BILINEAR, box)
            for thing, (y, x) in zip(things, places, strict=True):
                frame.paste(thing, (int(x * width * 0.8), int(y * height * 0.7)))
            pixels: NDArray[np.uint8] = np.asarray(frame) + grain[rng.integers(height) :][:height]
            video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        video.mux(stream.encode())
    return part.rename(path)


def _texture(rng: np.random.Generator, height: int, width: int) -> Image.Image:
    """Has detail at all scales, and less of it at the finer ones, as photos do."""
    total = np.full((height, width, 3), 125.0)
    for cell, strength in (128, 50), (32, 35), (8, 22), (3, 12):
        noise = rng.integers(0, 256, (height // cell + 2, width // cell + 2, 3 if cell > 8 else 1), np.uint8)
        layer = Image.fromarray(noise.squeeze()).resize((width, height), Image.Resampling.BICUBIC)
        total += (np.atleast_3d(np.asarray(layer)) / 128 - 1) * strength
    return Image.fromarray(total.clip(0, 250).astype(np.uint8))


if __name__ == "__main__":
    main()
