"""Shuffled rows of 2,048 tokens in batches of 32, as `int64` arrays in the trainer's memory. A sample is a row.

Feedline puts each row together from its documents, and checks what it reads. The peers get the same rows ready-made.
"""

import subprocess
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click
import numpy as np
import yaml

import feedline
from benchmarks.peers import packed_rows
from benchmarks.peers.packed_rows import BATCH_SIZE, LENGTH, Inputs
from benchmarks.processes import feedline_server
from benchmarks.race import Loader, spread, take_turns
from benchmarks.trainer import feedline_batches
from feedline_server.host.machine import usable_cores

# Each peer's format, its function, and that function's further arguments.
_PEERS: dict[str, tuple[str, str, tuple[int, ...]]] = {
    "datasets, in Arrow's format": ("datasets", "datasets_batches", ()),
    "datasets, in DataLoader workers": ("datasets", "datasets_batches_from_workers", (usable_cores(),)),
    "Grain, on a mapped array": ("grain", "grain_batches", ()),
    "LitData, with TokensLoader": ("litdata", "litdata_batches", ()),
    "Zephon": ("litdata", "zephon_batches", ()),
}


def serve(
    folder: Path, corpus: Sequence[Path], tokenizer: Path, python: Path, rounds: int, seconds: float, *, ids_only: bool
) -> None:
    """`python` is that of the peers' environment."""
    tokenize = {"field": "text", "tokenizer": str(tokenizer), "eos": "<|endoftext|>"}
    pipeline = {
        "source": {"type": "jsonl", "path": str(corpus[0].parent)},
        "steps": [{"tokenize": tokenize}, {"pack": LENGTH}],
    } | ({"features": ["input_ids"], "labels": []} if ids_only else {})
    file, flags = folder / "pipelines.yaml", ("--cache-dir", str(folder / "cache"))
    file.write_text(yaml.dump({"pipelines": {"train": pipeline}}))
    count = _save_rows(file, flags, folder / "rows.npy", inputs := Inputs(ids_only))

    failures = {name: _write(python, name, folder) for name in {name for name, *_ in _PEERS.values()}}
    absent = {title: why for title, (name, *_) in _PEERS.items() if (why := failures[name])}
    peers = {
        title: Loader(packed_rows.__name__, function, (folder / name, inputs, *more), str(python))
        for title, (name, function, more) in _PEERS.items()
        if title not in absent
    }
    ours = {"Feedline": Loader.of(partial(feedline_batches, file, BATCH_SIZE, *flags))}
    standings = take_turns(ours | peers, rounds, seconds, may_fail=peers)
    standings.absent.update(absent)

    fields = "input_ids" if ids_only else "input_ids, position_ids and labels"
    print(f"{count:,} rows, with {fields}. Medians of {rounds} runs of {seconds:g} s, with the range.\n")
    leads = standings.leads("Feedline", standings.runs.keys() - ours.keys())
    standings.print(
        "Lead over the fastest peer" + " that ran" * bool(standings.absent), {"Feedline": spread(leads, unit="×")}
    )


def _write(python: Path, name: str, folder: Path) -> str | None:
    """Writes the saved rows in a peer's format, or returns why it cannot."""
    if not python.exists():
        return "the peers are not installed"
    (folder / name).mkdir()
    command = [str(python), "-m", packed_rows.__name__, name, str(folder / "rows.npy"), str(folder / name)]
    written = subprocess.run(command, capture_output=True, text=True)
    return f"status {written.returncode}: {written.stderr.splitlines()[-1:]}" if written.returncode else None


def _save_rows(file: Path, flags: Sequence[str], path: Path, inputs: Inputs) -> int:
    """Saves Feedline's full rows for the peers, and checks that their trainers make the same arrays of them."""
    blocks = []
    with feedline_server(file, *flags) as (target, _), feedline.connect(target) as client:
        for batch in client.stream(batch_size=256, shuffle=False):
            is_full = batch.lengths["input_ids"] == LENGTH
            blocks.append(rows := batch.features["input_ids"][is_full].astype(np.uint16))
            for theirs, ours in zip(inputs(rows), [*batch.features.values(), batch.labels], strict=False):
                if not np.array_equal(theirs, ours[is_full]):
                    raise click.ClickException("the peers would give other arrays than Feedline")
    np.save(path, np.concatenate(blocks))
    return sum(map(len, blocks))
