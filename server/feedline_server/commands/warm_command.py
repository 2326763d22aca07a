"""`feedline warm`."""

import json
import logging
import signal
from contextlib import ExitStack, closing
from typing import Any

import click

from feedline._display.options import json_flag, option
from feedline._display.progress import show_progress
from feedline._display.terminal import counted, printable, size_text
from feedline._protocol.arguments import pipeline_name
from feedline_server.cache.fill import CacheFill
from feedline_server.commands import options
from feedline_server.engine.jpeg_indexer import open_jpeg_index
from feedline_server.engine.warmer import fill_now, run_fill
from feedline_server.host.tensorflow import set_up_tensorflow
from feedline_server.pipelines.catalog import Catalog
from feedline_server.pipelines.opening import PipelineSettings, open_catalog
from feedline_server.ray.cluster import connect
from feedline_server.ray.warming import ClusterWarmer


@click.command()
@options.path
@click.argument("names", nargs=-1)
@json_flag
@option("--no-verify", is_flag=True, help="Do not check what is cached already. Damage then shows when it is served.")
@option("--ray", metavar="ADDRESS", help='Compute on the Ray cluster whose head is at this host:port, or "auto".')
@options.settings(PipelineSettings())
def warm(
    path: str, names: tuple[str, ...], as_json: bool, no_verify: bool, ray: str | None, settings: PipelineSettings
) -> None:
    """Fill the caches and indexes of PATH ahead of time.

    PATH is what `feedline serve` takes, and NAMES picks some of its pipelines. The command reports each pipeline's
    number of samples, what was computed and why, and the inputs that failed.

    Ctrl-C or SIGTERM keeps what is done, and exits with 130. The same command then goes on from there.
    """
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    click.get_current_context().call_on_close(lambda: signal.signal(signal.SIGTERM, before))
    set_up_tensorflow(settings.compute.device)
    try:
        with ExitStack() as parts:
            cluster = None if ray is None else parts.enter_context(connect(ray))
            catalog = parts.enter_context(open_catalog(path, settings, show_progress, warming=True))
            on_ray = None
            if cluster is not None:
                on_ray = parts.enter_context(closing(ClusterWarmer(cluster, path, settings, catalog)))
            wanted = [pipeline_name(name, catalog.definitions) for name in names] or list(catalog.definitions)
            for name in wanted:  # So that a mistake in the last shows before the first has taken hours.
                catalog.open(name)
            reports = {name: _warm(catalog, name, on_ray, verify=not no_verify) for name in wanted}
    except KeyboardInterrupt:
        logging.getLogger("feedline").info("Stopped. What is done is kept, and the same command goes on from there.")
        raise SystemExit(130) from None
    if as_json:
        click.echo(json.dumps({"pipelines": reports}, indent=2))
    else:
        click.echo("\n".join(printable(line) for name, report in reports.items() for line in _lines(name, report)))


def _warm(catalog: Catalog, name: str, on_ray: ClusterWarmer | None, *, verify: bool) -> dict[str, Any]:
    def run(fill: CacheFill, title: str = name) -> None:
        run_fill(fill, name, show_progress, title=title, lanes=on_ray.lanes_for(name, fill.work) if on_ray else None)

    fill_now(catalog, name, run)
    if index := open_jpeg_index(catalog, name, show_progress):
        run(index, f"the JPEG index of {name}")
    fills = [cache.fill for cache in catalog.caches_of(name)]
    for cache in catalog.caches_of(name) if verify else ():
        with show_progress(f"Verifying the cache of {name}", "bytes", cache.unverified_bytes()) as advance:
            cache.verify(advance)
    pipeline = catalog.pipelines[name]
    return {
        "num_samples": pipeline.info.num_samples,
        "cached_bad_samples": max((fill.contents.bad_samples for fill in fills), default=0),
        "computed_inputs": sum(fill.computed for fill in fills),
        "stored_bytes": sum(fill.contents.stored_bytes for fill in fills),
        "rebuilt": [*catalog.rebuilt(name), *(f"{fill.work.what}: {why}" for fill in fills for why in fill.reasons)],
        "failed_inputs": [
            {"key": fill.work.name(index), "cause": error.cause}
            for fill in fills
            for index, error in sorted(fill.contents.failures.items())
        ],
        "notes": list(pipeline.notes),
    }


def _lines(name: str, report: dict[str, Any]) -> list[str]:
    count = "no samples of its own" if report["num_samples"] is None else counted(report["num_samples"], "sample")
    stored = f", {size_text(report['stored_bytes'])} cached" if report["stored_bytes"] else ""
    bad = f", {report['cached_bad_samples']:,} of them bad" if report["cached_bad_samples"] else ""
    return [
        f"{name}: {count}{bad}{stored}",
        *(f"  computed: {reason}" for reason in report["rebuilt"]),
        *(f"  failed: {failure['key']}: {failure['cause']}" for failure in report["failed_inputs"]),
        *(f"  {note}" for note in report["notes"]),
    ]
