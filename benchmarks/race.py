"""Measures several loaders side by side: each run in fresh processes, the loaders taking turns."""

import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click

from benchmarks.timing import Batches, Run
from feedline_server.host.machine import usable_cores

__all__ = ["Batches", "Loader", "LoaderError", "Standings", "race", "race_options", "spread", "take_turns"]


class LoaderError(click.ClickException):
    pass


@dataclass(frozen=True)
class Loader:
    """A function that gives `Batches`. It is named, not imported, since its framework may be in another environment."""

    module: str
    function: str
    arguments: tuple[Any, ...]
    python: str = sys.executable
    pinned_to: tuple[int, ...] = ()

    @classmethod
    def of(cls, call: "partial[Batches]") -> "Loader":
        spec = sys.modules[call.func.__module__].__spec__  # Knows the real name of __main__.
        assert spec is not None
        return cls(spec.name, call.func.__name__, call.args)

    def run(self, seconds: float) -> Run:
        def pin() -> None:
            if self.pinned_to:
                os.sched_setaffinity(0, self.pinned_to)

        request = self.module, self.function, self.arguments, seconds, len(self.pinned_to) or usable_cores()
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "request").write_bytes(pickle.dumps(request))
            with (folder / "log").open("w") as log:
                command = [self.python, "-m", "benchmarks.timing", name]
                status = subprocess.call(command, stdout=log, stderr=log, preexec_fn=pin)
            if not (folder / "run").exists():
                print(output := (folder / "log").read_text(errors="replace").strip(), file=sys.stderr)
                last_line = output.rpartition("\n")[2]
                raise LoaderError(f"{self.module} ended with status {status}: {last_line}")
            return Run(**json.loads((folder / "run").read_text()))


@dataclass(frozen=True)
class Standings:
    runs: dict[str, list[Run]]
    """Each loader's runs, one for each round."""
    absent: dict[str, str]
    """The loaders that have no runs, and why."""

    def rates(self, name: str) -> list[float]:
        return [run.rate for run in self.runs[name]]

    def leads(self, name: str, others: Collection[str]) -> list[float]:
        """For each round, over the fastest of the others in that round."""
        rounds = zip(self.rates(name), *map(self.rates, others), strict=True)
        return [rate / max(rest) for rate, *rest in rounds if rest]

    def print(self, last_heading: str, last_cells: Mapping[str, str]) -> None:
        print(f"| Loader | Samples/s | CPU µs a sample | Of that, in the trainer | Peak memory | {last_heading} |")
        print("|---" * 6 + "|")
        for name, runs in self.runs.items():
            cpu = _microseconds([run.cpu_seconds_per_sample for run in runs])
            own = _microseconds([run.trainer_cpu_seconds_per_sample for run in runs])
            memory = f"{max(run.peak_memory for run in runs) / 1e6:,.0f} MB"
            cells = name, spread(self.rates(name), ",.0f"), cpu, own, memory, last_cells.get(name, "")
            print(f"| {' | '.join(cells)} |")
        for name, why in self.absent.items():
            print(f"| {name} | absent: {why} | | | | |")
        sys.stdout.flush()


def spread(values: Sequence[float], form: str = ".2f", unit: str = "") -> str:
    """The median, with the least and the greatest."""
    if len(values) < 2:
        return f"{values[0]:{form}}{unit}" if values else ""
    return f"{statistics.median(values):{form}}{unit} ({min(values):{form}} to {max(values):{form}})"


def race_options(command: Callable[..., None], rounds: int = 5, seconds: float = 8) -> Any:
    for name, kind, default, text in (
        ("--seconds", click.FloatRange(0, min_open=True), seconds, "The timed part of a run."),
        ("--rounds", click.IntRange(1), rounds, "Runs of each loader."),
    ):
        command = click.option(name, type=kind, default=default, show_default=True, help=text)(command)
    return command


def take_turns(loaders: Mapping[str, Loader], rounds: int, seconds: float, may_fail: Collection[str] = ()) -> Standings:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    standings = Standings({name: [] for name in loaders}, {})
    for number in range(rounds):
        names = list(standings.runs)
        first = number * max(len(names) // rounds, 1) % max(len(names), 1)
        for name in names[first:] + names[:first]:
            try:
                standings.runs[name].append(run := loaders[name].run(seconds))
                print(f"round {number + 1}: {name}: {run.rate:,.0f}/s", file=sys.stderr)
            except LoaderError as error:
                if name not in may_fail:
                    raise
                del standings.runs[name]
                standings.absent[name] = error.message
    return standings


def race(title: str, loaders: Mapping[str, "partial[Batches]"], rounds: int, seconds: float) -> None:
    """Print a table that compares the first loader with each of the others."""
    standings = take_turns({name: Loader.of(call) for name, call in loaders.items()}, rounds, seconds)
    first, *others = loaders
    print(f"\n{title}. Medians of {rounds} runs of {seconds:g} s, with the least and the greatest.\n")
    standings.print(f"{first}: lead", {name: spread(standings.leads(first, [name]), unit="×") for name in others})


def _microseconds(seconds: list[float]) -> str:
    median = statistics.median(seconds) * 1e6
    return f"{median:,.{0 if median >= 20 else 2}f}"
