"""Checks a set of pipelines, whether it was read from a file or passed in."""

from collections.abc import Mapping
from dataclasses import replace

from pydantic import ValidationError

from feedline_server.core.definition import build, explain
from feedline_server.core.errors import PipelineError
from feedline_server.pipelines.pipeline import Pipeline
from feedline_server.sources.splits import role_of


def validate(pipelines: object) -> dict[str, Pipeline]:
    if not isinstance(pipelines, Mapping) or not pipelines:
        raise PipelineError("`pipelines` must map at least one name, such as train, to a pipeline")
    valid = {}
    for key, value in pipelines.items():
        name = str(key)
        if not (0 < len(name) <= 200 and name.isprintable()) or name in valid:
            raise PipelineError(
                f"{name!r} cannot name a pipeline: use 1 to 200 printable characters, and each name once"
            )
        try:
            valid[name] = build(Pipeline, _as_meant(value) if isinstance(value, Mapping) else value)
        except ValidationError as error:
            raise PipelineError(explain(error, name)) from None
        except ValueError as error:
            raise PipelineError(f"{name}: {error}") from None
    return {name: _with_shuffle(pipeline, name) for name, pipeline in valid.items()}


def _with_shuffle(pipeline: Pipeline, name: str) -> Pipeline:
    if pipeline.shuffle is not None:
        return pipeline
    has_weights = pipeline.sampling is not None or pipeline.source.is_weighted  # They count only in a shuffle.
    return replace(pipeline, shuffle=has_weights or role_of(name) != "held out")


def _as_meant(options: Mapping[str, object]) -> Mapping[str, object]:
    """For the YAML form, where `labels: null` means none and not the default, and `steps:` may be left empty."""
    for name in ("type", "path", "classes", "classes_from", "dtypes", "defaults", "missing"):
        if name in options:
            raise ValueError(f'"{name}" is an option of the source, so it belongs under `source:`')
    lists = ("labels", "steps", "batch_steps")
    return {name: [] if value is None and name in lists else value for name, value in options.items()}
