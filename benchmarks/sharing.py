"""Four trainers on one seed, started a second apart, each reading a whole epoch of ten times the shared cache."""

import math
import sys
import time
import urllib.request
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from benchmarks import photos
from benchmarks.processes import SERVING, awaited, running, serve_command
from benchmarks.race import spread
from benchmarks.recipe import SIDE
from benchmarks.served import Served, prepare
from benchmarks.setting import Setting
from benchmarks.trainer import TRANSPORTS

_TRAINERS = 4
_TIMES_THE_CACHE = 10


@dataclass(frozen=True)
class Epoch:
    rate: float
    """Of all trainers together, from the first one's start to the last one's end."""
    decodes_per_sample: float
    spans: list[tuple[float, float]]
    """When each trainer began and ended, in seconds from the first one's start."""


def run(setting: Setting) -> dict[str, Any]:
    paths = photos.jpegs(setting.photos)
    copy_bytes = min(sum(path.stat().st_size for path in paths), len(paths) * SIDE * SIDE * 3)
    copies = math.ceil(_TIMES_THE_CACHE * (setting.shared_cache << 20) / copy_bytes)
    folder = photos.linked(paths * copies, setting.scratch / "copies")
    data = f"{photos.describe(folder)} ({copies} links to each photo), a shared cache of {setting.shared_cache} MiB"

    ways = {way: prepare(way, folder, setting.scratch) for way in {"cold", *setting.chosen(["indexed"])}}
    cases: dict[str, tuple[Served, int, str]] = {}
    baselines: dict[str, str] = {}
    for transport in setting.transports:
        cases[alone := f"One trainer, cold, {TRANSPORTS[transport]}"] = ways["cold"], 1, transport
        for way in setting.chosen(("cold", "indexed")):
            cases[f"Four trainers, {way}, {TRANSPORTS[transport]}"] = ways[way], _TRAINERS, transport
        baselines |= {name: alone for name in cases if name not in baselines}
    runs: dict[str, list[Epoch]] = {name: [] for name in cases}
    for number in range(setting.rounds):
        for name, case in cases.items():
            runs[name].append(_epoch(*case, len(paths) * copies, setting.shared_cache))
            print(f"round {number + 1}: {name}: {runs[name][-1].rate:,.0f}/s", file=sys.stderr)

    ratios = {
        name: [run.rate / one.rate for run, one in zip(runs[name], runs[alone], strict=True)]
        for name, alone in baselines.items()
    }
    print(f"{data}. Medians of {setting.rounds} runs, with the range.\n")
    print("| Case | Samples/s in total | Decodes a sample | Against one trainer, cold |\n|---|---|---|---|")
    for name, epochs in runs.items():
        rates, decodes = [epoch.rate for epoch in epochs], [epoch.decodes_per_sample for epoch in epochs]
        print(f"| {name} | {spread(rates, ',.0f')} | {spread(decodes)} | {spread(ratios[name], unit='×')} |")
    warmings = {way: served.warming for way, served in ways.items() if served.warming}
    for name, warming in warmings.items():
        print(f"\n{name}: {warming}")
    return {
        "data": data,
        "runs": {name: [*map(asdict, epochs)] for name, epochs in runs.items()},
        "ratios": ratios,
        "warming": {name: asdict(warming) for name, warming in warmings.items()},
    }


def _epoch(served: Served, count: int, transport: str, samples: int, shared_cache: int) -> Epoch:
    with ExitStack() as stack:
        command = serve_command(served.file, *served.flags, "--shared-cache", str(shared_cache))
        server = stack.enter_context(running(command))
        target, metrics = awaited(server, SERVING), awaited(server, r"Metrics at (\S+)")
        command = [sys.executable, "-m", "benchmarks.trainer", target, transport]
        trainers = [stack.enter_context(running(command)) for _ in range(count)]
        for trainer in trainers:
            awaited(trainer, "(ready)")
        before, start = _processed(metrics), time.time() + 0.1
        for delay, trainer in enumerate(trainers):
            print(start + delay, file=trainer.stdin, flush=True)
        reports = [[float(word) for word in awaited(trainer, "read (.+)").split()] for trainer in trainers]
        decodes = _processed(metrics) - before

    if any(report[2:] != [samples, samples] for report in reports):
        raise SystemExit(f"A trainer did not get each of {samples:,} samples once: {reports}")
    spans = [(began - reports[0][0], ended - reports[0][0]) for began, ended, *_ in reports]
    return Epoch(count * samples / max(ended for _, ended in spans), decodes / samples, spans)


def _processed(url: str) -> float:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = (sample for family in families for sample in family.samples)
    return sum(sample.value for sample in samples if sample.name == "feedline_processed_samples_total")
