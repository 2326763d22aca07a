"""The full benchmark, on the JPEGs in DATA or on drawn ones. Each part prints a table and writes JSON."""

import json
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import click

from benchmarks import chart, cores, images, large, photos, pixels, resized, sharing
from benchmarks.processes import cap_memory
from benchmarks.race import race_options
from benchmarks.served import WAYS
from benchmarks.setting import Setting
from benchmarks.trainer import TRANSPORTS

_PARTS = {"images": images, "resized": resized, "large": large, "sharing": sharing, "cores": cores, "pixels": pixels}
_CHARTS = {
    "images": "Images a second: random resized crop to 224 and flip",
    "large": "Images a second: 12-megapixel mosaics, with scaled decoding",
}
_LOADERS = (*WAYS, "resized", *images.PEERS)
_FOLDER = click.Path(file_okay=False, path_type=Path)


def _loader_names(context: click.Context, option: click.Parameter, text: str | None) -> tuple[str, ...]:
    return tuple(click.Choice(_LOADERS).convert(name, option, context) for name in text.split(",")) if text else ()


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("data", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--only", type=click.Choice(list(_PARTS)), multiple=True, help="Run this part. May be repeated.")
@click.option("--loaders", callback=_loader_names, metavar="A,B", help=f"Only these, of: {', '.join(_LOADERS)}.")
@click.option("--transport", "transports", type=click.Choice(list(TRANSPORTS)), multiple=True, default=list(TRANSPORTS))
@partial(race_options, rounds=3, seconds=5)
@click.option("--limit", type=click.IntRange(1), default=5000, help="The most photos to use. All are cached decoded.")
@click.option("--shared-cache", type=click.IntRange(1), default=256, help="In MiB, for the part sharing.")
@click.option("--peers", type=_FOLDER, default=".venv-peers", help="The peers' virtual environment.")
@click.option("--out", type=_FOLDER, default="out/bench", help="Where each part's JSON and chart go.")
def main(data: Path | None, only: tuple[str, ...], limit: int, out: Path, **choices: Any) -> None:
    cap_memory()
    if not (paths := photos.pick(photos.photo_folder(data), limit)):
        raise click.UsageError(f"{data} holds no JPEGs")
    out.mkdir(parents=True, exist_ok=True)
    for name in only or _PARTS:
        print(f"\n## {name}\n\n{_PARTS[name].__doc__}", flush=True)
        began = time.perf_counter()
        with tempfile.TemporaryDirectory() as scratch:
            setting = Setting(photos.linked(paths, Path(scratch, "photos")), Path(scratch), **choices)
            report = setting.record() | _PARTS[name].run(setting)
        (out / f"{name}.json").write_text(json.dumps(report, indent=2) + "\n")
        if name in _CHARTS:
            (out / f"{name}.svg").write_text(chart.draw(_CHARTS[name], report), encoding="utf-8")
        print(f"\nWrote {out / name}.*, after {time.perf_counter() - began:.0f} s.", flush=True)


if __name__ == "__main__":
    main()
