"""Crop, flip, RandAugment and erasing: Feedline over gRPC beside a tuned DataLoader with torchvision v2."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import click

from benchmarks import photos
from benchmarks.contest import contest
from benchmarks.crops import draw_crops
from benchmarks.processes import cap_memory
from benchmarks.race import Loader, race_options
from benchmarks.setting import Setting
from feedline_server.host.machine import usable_cores

_WAYS = ("cold", "indexed")
_PEERS = {"torch": "uint8 tensors", "torch-pillow": "Pillow images"}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("data", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--loader", "loaders", type=click.Choice([*_WAYS, *_PEERS]), multiple=True, help="May be repeated.")
@click.option("--interpolation", type=click.Choice(["nearest", "bilinear"]), default="nearest", help="RandAugment's.")
@partial(race_options, rounds=3, seconds=5)
@click.option("--limit", type=click.IntRange(1), default=5000, help="The most photos to use.")
@click.option("--peers", type=click.Path(file_okay=False, path_type=Path), default=".venv-peers")
def main(data: Path | None, interpolation: str, limit: int, **choices: Any) -> None:
    cap_memory()
    if not (paths := photos.pick(photos.photo_folder(data), limit)):
        raise click.UsageError(f"{data} holds no JPEGs")
    fixed: dict[str, Any] = {"shared_cache": 0, "transports": ("shared_memory",)}
    with tempfile.TemporaryDirectory() as scratch:
        setting = Setting(photos.linked(paths, Path(scratch, "photos")), Path(scratch), **fixed, **choices)
        arguments = draw_crops(setting.photos, setting.seconds), usable_cores(), interpolation
        peer = partial(Loader, "benchmarks.peers.data_loader", "augmented_batches", python=str(setting.peers_python))
        peers = {
            name: (f"PyTorch DataLoader, {form}", peer((*arguments, name == "torch-pillow")))
            for name, form in _PEERS.items()
        }
        steps = [{"rand_augment": {"interpolation": interpolation}}, "random_erasing"]
        contest(setting, setting.photos, _WAYS, peers, more_steps=steps)


if __name__ == "__main__":
    main()
