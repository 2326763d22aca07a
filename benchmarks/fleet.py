"""One trainer on one server and on two, each server pinned to a core of its own."""

import os
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click

import feedline
from benchmarks import photos
from benchmarks.cores import separate_cores
from benchmarks.processes import cap_memory, feedline_server
from benchmarks.race import Batches, race, race_options
from benchmarks.recipe import BATCH_SIZE
from benchmarks.served import prepare


def fleet_batches(file: Path, flags: tuple[str, ...], servers: tuple[int, ...], trainer: tuple[int, ...]) -> Batches:
    """`servers` has a core for each, and `trainer` those that it may run on."""
    with ExitStack() as stack:
        targets = []
        for core in servers:
            os.sched_setaffinity(0, {core})
            targets.append(stack.enter_context(feedline_server(file, *flags))[0])
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), trainer)
        for batch in stack.enter_context(feedline.connect(targets)).stream(batch_size=BATCH_SIZE, epochs=None):
            yield len(batch.ids)


@click.command(help=__doc__)
@click.argument("data", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@partial(race_options, rounds=3, seconds=5)
def main(data: Path | None, rounds: int, seconds: float) -> None:
    cap_memory()
    if len(cores := separate_cores()) < 2:
        raise click.ClickException("this needs Linux and two cores")
    with tempfile.TemporaryDirectory() as scratch:
        served = prepare("cold", folder := photos.photo_folder(data), Path(scratch))
        on, spare = partial(partial, fleet_batches, served.file, served.flags), cores[2:]
        loaders = {"Two servers": on(cores[:2], spare or cores), "One server": on(cores[:1], spare or cores[:1])}
        if not spare:
            print("The trainer runs on the servers' cores, since there are no others.")
            loaders["One server, and the other core for the trainer"] = on(cores[:1], cores[1:])
        race(photos.describe(folder), loaders, rounds, seconds)


if __name__ == "__main__":
    main()
