"""`feedline peek`."""

import json
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.table import Table
from rich.text import Text

from feedline._arguments import pipeline_name
from feedline._cli import options
from feedline._cli.contact_sheet import contact_sheet, is_picture, png
from feedline._client import connect
from feedline._errors import InvalidRequestError
from feedline._schema import FieldSpec, leaves
from feedline._terminal import describe_pipeline, printable

_VALUES_SHOWN = 8
_COLUMNS_SHOWN = 8


@click.command()
@options.target
@options.name
@options.option("--batch-size", type=click.IntRange(1), default=8, help="How many samples to show.")
@options.option("--shuffle", is_flag=True, help="Show samples from all over the data, not the first ones.")
@options.option("--image", type=click.Path(dir_okay=False, path_type=Path), help="Draw the batch into this PNG file.")
@options.json_flag
@options.connection
def peek(
    target: str, name: str | None, batch_size: int, shuffle: bool, image: Path | None, as_json: bool, **connection: Any
) -> None:
    """Show the first batch of the pipeline NAME, by default the first pipeline, at TARGET."""
    if image is not None and image.suffix.lower() != ".png":
        raise InvalidRequestError(f"{image}: the picture is a PNG, so its name must end in .png")
    with connect(target, **connection) as client:
        pipelines = client.pipelines()
        info = pipelines[pipeline_name(name or next(iter(pipelines)), pipelines)]
        batch = next(client.stream(info.name, batch_size=batch_size, shuffle=shuffle, rank=0, world_size=1))
        keys = client.keys(info.name, batch.ids)

    specs = leaves(info.labels, info.features)
    arrays = dict(zip((spec.name for spec in specs), _flatten((batch.labels, batch.features)), strict=True))
    rows = [
        {"id": int(batch.ids[row]), "key": key, "valid": bool(batch.valid[row])}
        | {"fields": {field: _brief(array[row]) for field, array in arrays.items()}}
        for row, key in enumerate(keys)
    ]
    if info.classes and isinstance(info.labels, FieldSpec) and info.labels.shape == ():
        for row, label in zip(rows, batch.labels, strict=True):
            row["class"] = info.classes[label]
    if image is not None:
        _draw(image, list(arrays.values()))

    if as_json:
        errors = [vars(error) for error in batch.errors]
        click.echo(json.dumps({"pipeline": info.name, "rows": rows, "errors": errors}, indent=2))
    else:
        click.echo(describe_pipeline(info))
        _print_table(rows)
        if image is not None:
            click.echo(f"Drew these rows, from left to right, into {printable(str(image))}")


def _flatten(nested: Any) -> list[NDArray[Any]]:
    if isinstance(nested, dict | tuple):
        return [array for item in (nested.values() if isinstance(nested, dict) else nested) for array in _flatten(item)]
    return [] if nested is None else [nested]


def _brief(value: Any) -> Any:
    """One sample's value as plain data, or a description if it is large."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace") if len(value) <= 40 else f"{len(value):,} bytes"
    if isinstance(value, np.floating):
        return float(str(value)) if np.isfinite(value) else str(value)
    if isinstance(value, np.ndarray):
        if value.size <= _VALUES_SHOWN:
            return [_brief(item) for item in value]
        mean = "" if value.dtype == object else f", mean {value.mean():.4g}"
        return f"{value.dtype}{list(value.shape)}{mean}"
    return value.item() if isinstance(value, np.generic) else value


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


def _draw(path: Path, arrays: list[NDArray[Any]]) -> None:
    images = next(filter(is_picture, arrays), None)
    if images is None:
        raise InvalidRequestError("this pipeline gives no images to draw")
    try:
        path.write_bytes(png(contact_sheet(images)))
    except OSError as error:
        raise InvalidRequestError(f"{path}: {error.strerror}") from None
