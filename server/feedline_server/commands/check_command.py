"""`feedline check`."""

import asyncio
import json
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

import click

from feedline._cli.options import json_flag
from feedline._cli.progress import show_progress
from feedline._terminal import describe_pipeline, pipeline_as_json, printable
from feedline_server.checking import Report, check_pipeline
from feedline_server.commands import options
from feedline_server.engine.catalog import Catalog
from feedline_server.engine.scheduler import Scheduler
from feedline_server.kernels import load_kernel
from feedline_server.loading import load
from feedline_server.machine import default_cache_dir, usable_cores

_CLASSES_SHOWN = 20


@click.command()
@options.path
@json_flag
@options.labels
@options.cache_dir
@options.threads
@options.kernel
def check(
    path: Path,
    as_json: bool,
    labels: str | None,
    cache_dir: Path | None,
    threads: int | None,
    kernel: Literal["native", "reference"] | None,
) -> None:
    """Read every sample of PATH whole, without serving. Exits with 1 if one is bad."""
    definitions, folder = load(path, labels)
    cache_dir = cache_dir or default_cache_dir()
    pipelines = Catalog(definitions, folder, cache_dir, load_kernel(kernel), show_progress).pipelines

    async def check_all(scheduler: Scheduler) -> list[Report]:
        reports = []
        for name, pipeline in pipelines.items():
            with show_progress(f"Checking {name}", "samples", len(pipeline.reader)) as advance:
                reports.append(await check_pipeline(scheduler, pipeline, advance))
        return reports

    with closing(Scheduler(pipelines, threads or usable_cores())) as scheduler:
        reports = asyncio.run(check_all(scheduler))
    bad = sum(len(report.bad) for report in reports)
    if as_json:
        click.echo(json.dumps({"pipelines": {r.info.name: _as_json(r) for r in reports}, "num_bad": bad}, indent=2))
    else:
        for report in reports:
            _print(report)
        click.echo(f"{bad:,} bad sample{'s' * (bad != 1)}." if bad else "Every sample is readable.")
    if bad:
        raise SystemExit(1)


def _as_json(report: Report) -> dict[str, Any]:
    bad = [{"id": bad.id, "key": bad.key, "reason": bad.reason, "cause": bad.cause} for bad in report.bad]
    return pipeline_as_json(report.info) | {
        "notes": report.notes,
        "class_counts": report.class_counts,
        "label_ranges": report.label_ranges,
        "bad_samples": bad,
    }


def _print(report: Report) -> None:
    lines = list(report.notes)
    lines += [f"{name} runs from {least:g} to {greatest:g}" for name, (least, greatest) in report.label_ranges.items()]
    if report.class_counts:
        counts = list(report.class_counts.items())
        largest = max(max(report.class_counts.values()), 1)
        lines.append("readable samples by class:")
        if len(counts) > _CLASSES_SHOWN:
            lines[-1] = f"readable samples in the largest and the smallest of {len(counts):,} classes (--json has all):"
            counts.sort(key=lambda item: -item[1])
            del counts[_CLASSES_SHOWN // 2 : -_CLASSES_SHOWN // 2]
        width = max(len(name) for name, _ in counts)
        lines += [f"  {name:<{width}} {count:>9,} {'#' * round(30 * count / largest)}" for name, count in counts]
    lines += [f"bad: {bad.key}: {bad.cause}" for bad in report.bad]
    click.echo("\n".join([describe_pipeline(report.info), *(f"  {printable(line)}" for line in lines)]))
