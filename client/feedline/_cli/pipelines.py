"""The commands that read a server's pipelines: `feedline ls`, `feedline bench` and `feedline peek`."""

import json
import time
from pathlib import Path
from typing import Any

import click
from numpy.typing import NDArray
from rich.console import Console
from rich.table import Table
from rich.text import Text

from feedline._display import options
from feedline._display.drawing import contact_sheet, png
from feedline._display.progress import show_progress
from feedline._display.samples import DisplayedSample, brief_field, display_samples
from feedline._display.terminal import describe_pipeline, pipeline_as_json, printable
from feedline._protocol.arguments import pipeline_name
from feedline._protocol.batch import flatten
from feedline._protocol.errors import InvalidRequestError
from feedline._protocol.schema import Structure, group_size_in, leaves
from feedline._stream.client import connect

_COLUMNS_SHOWN = 8


@click.command()
@options.target
@options.name
@options.json_flag
@options.connection
@options.logs
def ls(target: str, name: str | None, as_json: bool, **connection: Any) -> None:
    """List the pipelines of the server at TARGET. With NAME, show only that pipeline, and list its classes."""
    with connect(target, **connection) as client:
        pipelines = client.pipelines()
    if name is not None:
        pipelines = {name: pipelines[pipeline_name(name, pipelines)]}
    if as_json:
        click.echo(
            json.dumps({"pipelines": {key: pipeline_as_json(info) for key, info in pipelines.items()}}, indent=2)
        )
        return
    for info in pipelines.values():
        click.echo(describe_pipeline(info))
        for label, class_name in enumerate(info.classes or () if name is not None else ()):
            click.echo(f"    {label}: {printable(class_name)}")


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


@click.command()
@options.target
@options.name
@options.option("--batch-size", type=click.IntRange(1), default=8, help="How many samples to show.")
@options.option("--shuffle", is_flag=True, help="Show samples from all over the data, not the first ones.")
@options.option("--image", type=click.Path(dir_okay=False, path_type=Path), help="Draw the batch into this PNG file.")
@options.json_flag
@options.connection
@options.logs
def peek(
    target: str, name: str | None, batch_size: int, shuffle: bool, image: Path | None, as_json: bool, **connection: Any
) -> None:
    """Show the first batch of the pipeline NAME, by default the first pipeline, at TARGET."""
    if image is not None and image.suffix.lower() != ".png":
        raise InvalidRequestError(f"{image}: the picture is a PNG, so its name must end in .png")
    with connect(target, **connection) as client:
        pipelines = client.pipelines()
        name = pipeline_name(name or next(iter(pipelines)), pipelines)
        batch_size = min(batch_size, group_size_in(pipelines[name], shuffle=shuffle) or batch_size)
        stream = client.stream(name, batch_size=batch_size, shuffle=shuffle, rank=0, world_size=1)
        batch, info = next(stream), stream.info  # A pipeline has no fields until its cache has samples.
        keys = client.keys(info.name, batch.ids)

    features, labels = _by_name(info.features, batch.features), _by_name(info.labels, batch.labels)
    shown = display_samples(features, labels, batch.lengths, info.classes, info.box_formats)
    rows = [
        {"id": int(batch.ids[row]), "key": key, "valid": bool(batch.valid[row])}
        | {"fields": {field: brief_field(field, array[row]) for field, array in (labels | features).items()}}
        for row, key in enumerate(keys)
    ]
    if any(sample.label for sample in shown):
        for row, sample in zip(rows, shown, strict=True):
            row["class"] = sample.label
    if image is not None:
        _draw(image, shown)

    if as_json:
        errors = [vars(error) for error in batch.errors]
        click.echo(json.dumps({"pipeline": info.name, "rows": rows, "errors": errors}, indent=2))
    else:
        click.echo(describe_pipeline(info))
        _print_table(rows)
        if image is not None:
            click.echo(f"Drew these rows, from left to right, into {printable(str(image))}")


def _by_name(structure: Structure, nested: Any) -> dict[str, NDArray[Any]]:
    return dict(zip((spec.name for spec in leaves(structure)), flatten(nested), strict=True))


def _print_table(rows: list[dict[str, Any]]) -> None:
    fields = list(rows[0]["fields"])[:_COLUMNS_SHOWN]
    first = [column for column in ("id", "key", "class") if column in rows[0]]
    table = Table(box=None, header_style="bold")
    for column in [*first, *fields, ""]:
        table.add_column(Text(printable(column)), overflow="fold")
    for row in rows:
        cells = [*(row[column] for column in first), *(row["fields"][field] for field in fields)]
        table.add_row(*(Text(printable(str(cell))) for cell in cells), "" if row["valid"] else "filler")
    console = Console()
    if not console.is_terminal:
        console.width = 10_000
    console.print(table)


def _draw(path: Path, shown: list[DisplayedSample]) -> None:
    if not (pictures := [picture for sample in shown for picture in sample.pictures]):
        raise InvalidRequestError("this pipeline gives no images to draw")
    try:
        path.write_bytes(png(contact_sheet(pictures, len(shown[0].pictures))))
    except OSError as error:
        raise InvalidRequestError(f"{path}: {error.strerror}") from None
