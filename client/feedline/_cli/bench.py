"""`feedline bench`."""

import json
import time
from typing import Any

import click

from feedline._display import options
from feedline._display.progress import show_progress
from feedline._display.terminal import printable
from feedline._protocol.arguments import pipeline_name
from feedline._stream.client import connect


@click.command()
@options.target
@options.name
@options.option("--batch-size", type=click.IntRange(1), default=64, help="Rows in each batch.")
@options.option("--seconds", type=click.FloatRange(0, min_open=True), default=10.0, help="How long to read.")
@options.json_flag
@options.connection
@options.logs
def bench(target: str, name: str | None, batch_size: int, seconds: float, as_json: bool, **connection: Any) -> None:
    """Measure how fast the pipeline NAME, by default the first, arrives from TARGET."""
    with connect(target, **connection) as client:
        pipelines = client.pipelines()
        name = pipeline_name(name or next(iter(pipelines)), pipelines)
        stream = client.stream(name, batch_size=batch_size, epochs=None, rank=0, world_size=1, tag="feedline bench")
        with show_progress(f"Reading {name}", "samples") as advance:
            end, cpu_before = time.monotonic() + seconds, time.process_time()
            for batch in stream:
                advance(len(batch.ids))
                if time.monotonic() >= end:
                    break
            cpu = time.process_time() - cpu_before
        stats = stream.stats()

    if as_json:
        extras = {"pipeline": name, "batch_size": batch_size, "client_cpu_seconds": cpu}
        click.echo(json.dumps(extras | vars(stats), indent=2))
        return
    click.echo(
        f"{printable(name)}: {stats.samples_per_second:,.0f} samples/s, "
        f"{stats.batches / stats.seconds:,.1f} batches/s, "
        f"{stats.bytes / stats.seconds / 1e6:,.1f} MB/s over {stats.seconds:.1f} s\n"
        f"Limited by: {stats.bottleneck}. This process spent {1000 * cpu / stats.samples:.3g} ms of CPU on each sample."
    )
