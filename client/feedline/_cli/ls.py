"""`feedline ls`."""

import json
from typing import Any

import click

from feedline._display import options
from feedline._display.terminal import describe_pipeline, pipeline_as_json, printable
from feedline._protocol.arguments import pipeline_name
from feedline._stream.client import connect


@click.command()
@options.target
@options.name
@options.json_flag
@options.connection
@options.logs
def ls(target: str, name: str | None, as_json: bool, **connection: Any) -> None:
    """List the pipelines of the server at TARGET. With NAME, that one and its classes."""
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
