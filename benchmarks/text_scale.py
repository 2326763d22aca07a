"""Ever more short documents, packed whole. The first start indexes, tokenizes and plans.

Before the restart the text is overwritten with zeros, under its old size and time, so reading it would fail the run.
"""

import os
import shutil
import time
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import click
import numpy as np
import yaml

import feedline
from benchmarks.processes import family, feedline_server, peak_memory

_WORDS = "the of and to in is that for it as with was on be by at this from or have an not are"
_IN_A_FILE = 250_000


def write_documents(folder: Path, count: int) -> list[Path]:
    """Each document has its number and up to 12 words."""
    rng = np.random.default_rng(0)
    phrases = [" ".join(rng.choice(_WORDS.split(), size)) for size in rng.integers(1, 13, 10_007)]
    folder.mkdir()
    for first in range(0, count, _IN_A_FILE):
        numbers = range(first, min(first + _IN_A_FILE, count))
        lines = (f'{{"text": "{number} {phrases[number % len(phrases)]}"}}\n' for number in numbers)
        (folder / f"{first:09}.jsonl").write_text("".join(lines))
    return sorted(folder.iterdir())


def grow(folder: Path, tokenizer: Path, counts: Sequence[int]) -> None:
    headings = "Documents", "First start", "µs a document", "Its peak memory", "Restart", "Its peak memory"
    print(f"| {' | '.join(headings)} | First batch after a resume |\n{'|---' * 7}|")
    tokenize = {"field": "text", "tokenizer": str(tokenizer), "eos": "<|endoftext|>"}
    steps = [{"tokenize": tokenize}, {"pack": {"length": 2048, "split": False}}]
    file, flags = folder / "pipelines.yaml", ("--cache-dir", str(folder / "cache"))
    file.write_text(yaml.dump({"pipelines": {"train": {"source": {"type": "jsonl", "path": "text"}, "steps": steps}}}))
    for count in counts:
        texts = write_documents(folder / "text", count)
        began = time.perf_counter()
        with feedline_server(file, *flags) as (target, server), feedline.connect(target) as client:
            stream = client.stream(batch_size=8, first_epoch=5)
            next(stream)
            first, first_memory = time.perf_counter() - began, sum(map(peak_memory, family(server)))
            last, expected = islice(stream, late := len(stream) * 4 // 5, late + 2)
        for text in texts:
            _blank(text)
        began = time.perf_counter()
        with feedline_server(file, *flags) as (target, server), feedline.connect(target) as client:
            restart, began = time.perf_counter() - began, time.perf_counter()
            batch = next(client.stream(batch_size=2, rank=0, world_size=4, epochs=None, state=last.state))
            resume, memory = time.perf_counter() - began, sum(map(peak_memory, family(server)))
        if not np.array_equal(batch.features["input_ids"], expected.features["input_ids"][:2]):
            raise click.ClickException("the resumed stream has other rows")
        cells = [f"{count:,}", f"{first:.1f} s", f"{first / count * 1e6:.1f}", f"{first_memory / 1e6:,.0f} MB"]
        cells += [f"{restart:.1f} s", f"{memory / 1e6:,.0f} MB", f"{resume * 1000:.0f} ms"]
        print(f"| {' | '.join(cells)} |", flush=True)
        for made in ("text", "cache"):
            shutil.rmtree(folder / made)


def _blank(path: Path) -> None:
    before = path.stat()
    os.truncate(path, 0)
    os.truncate(path, before.st_size)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
