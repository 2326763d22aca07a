"""From JSON Lines to packed rows of 2,048 of GPT-2's tokens on disk. Feedline's time is that of the whole command
`feedline warm`, and the time of `datasets` leaves out its start and its imports."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import yaml

from feedline_server.host.machine import usable_cores

_LENGTH = 2048
_ROUNDS = 2
_OURS = "Feedline"


def _feedline(corpus: list[Path], tokenizer: Path, cache: Path) -> tuple[int, float]:
    steps = [{"tokenize": {"tokenizer": str(tokenizer), "eos": "<|endoftext|>"}}, {"pack": _LENGTH}]
    pipeline = {"source": {"type": "jsonl", "path": [*map(str, corpus)]}, "steps": steps}
    (file := cache / "pipelines.yaml").write_text(yaml.dump({"pipelines": {"train": pipeline}}))
    began = time.perf_counter()
    command = [sys.executable, "-m", "feedline", "warm", str(file), "--json", "--cache-dir", str(cache)]
    report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return report["pipelines"]["train"]["num_samples"], time.perf_counter() - began


def _datasets(python: Path, recipe: str, corpus: list[Path], tokenizer: Path, cache: Path) -> tuple[int, float]:
    arguments = [recipe, cache, tokenizer, _LENGTH, usable_cores(), *corpus]
    command = [str(python), "-m", "benchmarks.peers.packing_datasets", *map(str, arguments)]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}  # Each core has a process.
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout)
    return report["rows"], report["seconds"]


def _for_whole_texts(tokenizer: Path, folder: Path) -> Path:
    """Returns a tokenizer with the same tokens, and with a rule that keeps Feedline from going word by word."""
    unknown_rule = {"type": "Replace", "pattern": {"String": "\0"}, "content": "\0"}
    description = json.loads(tokenizer.read_bytes()) | {"normalizer": unknown_rule}
    (path := folder / "whole.json").write_text(json.dumps(description))
    return path


def prepare(folder: Path, corpus: list[Path], tokenizer: Path, peers_python: Path) -> None:
    ways: dict[str, Callable[[Path], tuple[int, float]]] = {
        _OURS: partial(_feedline, corpus, tokenizer),
        "Feedline, with a tokenizer that needs whole texts": partial(
            _feedline, corpus, _for_whole_texts(tokenizer, folder)
        ),
        "datasets, as in run_clm.py": partial(_datasets, peers_python, "usual", corpus, tokenizer),
        "datasets, with encode_batch_fast and NumPy": partial(_datasets, peers_python, "tuned", corpus, tokenizer),
    }
    rows, seconds = {}, {name: list[float]() for name in ways}
    for _ in range(_ROUNDS):
        for name, run in ways.items():
            with tempfile.TemporaryDirectory(dir=folder) as cache:
                rows[name], taken = run(Path(cache))
            seconds[name].append(taken)
    if any(not 0.98 * rows[_OURS] < count <= rows[_OURS] for count in rows.values()):
        raise RuntimeError(f"the loaders have made different numbers of rows: {rows}")

    megabytes, ours = sum(path.stat().st_size for path in corpus) / 1e6, statistics.median(seconds[_OURS])
    print(f"\n{megabytes:.0f} MB, {usable_cores()} cores. Medians of {_ROUNDS} runs in turns.\n")
    print("| Loader | Rows | Seconds | MB/s | Feedline's lead |\n|---|---|---|---|---|")
    for name, times in seconds.items():
        median = statistics.median(times)
        spread = f"{median:.1f} ({min(times):.1f} to {max(times):.1f})"
        print(f"| {name} | {rows[name]:,} | {spread} | {megabytes / median:.1f} | {median / ours:.2f}× |", flush=True)
