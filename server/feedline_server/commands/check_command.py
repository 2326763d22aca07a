"""`feedline check`."""

import asyncio
import json
from functools import partial
from typing import Any

import click

from feedline._display.options import json_flag
from feedline._display.progress import show_progress
from feedline._display.terminal import counted, describe_pipeline, pipeline_as_json, printable
from feedline_server.commands import options
from feedline_server.engine.checking import CheckReport, check_pipeline
from feedline_server.engine.warmer import fill_now, run_fill
from feedline_server.host.tensorflow import set_up_tensorflow
from feedline_server.pipelines.opening import PipelineSettings, open_catalog

_CLASSES_SHOWN = 20


@click.command()
@options.path
@json_flag
@options.settings(PipelineSettings())
def check(path: str, as_json: bool, settings: PipelineSettings) -> None:
    """Read every sample of PATH, and list the bad ones.

    PATH is what `feedline serve` takes. The command fills the caches first, and serves nothing. It reports each
    pipeline's fields, its counts by class and the range of numeric labels. It exits with 1 if a sample is bad.
    """
    set_up_tensorflow(settings.compute.device)
    reports = []
    with open_catalog(path, settings, show_progress) as catalog:
        for name in catalog.definitions:
            fill_now(catalog, name, partial(run_fill, name=name, progress=show_progress))
        for name in catalog.definitions:
            pipeline = catalog.pipelines[name]
            with show_progress(f"Checking {name}", "samples", len(pipeline.reader)) as advance:
                reports.append(asyncio.run(check_pipeline(pipeline, settings.compute.thread_count, advance)))
    bad = sum(len(report.bad) for report in reports)
    if as_json:
        click.echo(json.dumps({"pipelines": {r.info.name: _as_json(r) for r in reports}, "num_bad": bad}, indent=2))
    else:
        for report in reports:
            _print(report)
        unread = " A live dataset is not read." * any(report.info.live for report in reports)
        click.echo((f"{counted(bad, 'bad sample')}." if bad else "Every sample is readable.") + unread)
    if bad:
        raise SystemExit(1)


def _as_json(report: CheckReport) -> dict[str, Any]:
    bad = [{"id": bad.id, "key": bad.key, "reason": bad.reason, "cause": bad.cause} for bad in report.bad]
    return pipeline_as_json(report.info) | {
        "notes": report.notes,
        "class_counts": report.class_counts,
        "label_ranges": report.label_ranges,
        "bad_samples": bad,
    }


def _print(report: CheckReport) -> None:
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
