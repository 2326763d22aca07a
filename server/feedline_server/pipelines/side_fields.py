"""Finds out which side fields of its folders a pipeline asks for."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import replace

from feedline_server.core.errors import PipelineError, few
from feedline_server.pipelines.pipeline import FolderPipeline, Pipeline
from feedline_server.sources.context import Context
from feedline_server.sources.folders.folder_reader import FILE_NAME
from feedline_server.sources.reader import Reader
from feedline_server.sources.side_fields.asking import with_all_side_fields, with_side_fields
from feedline_server.steps.image_places import names_of_places
from feedline_server.user_code.identity import strings_in


def with_asked_fields(definition: Pipeline, reader: Reader, context: Context) -> tuple[Pipeline, Reader]:
    """Gives a source's reader the side fields that the pipeline names, in its options or in its functions' code."""
    if not _has_folders(reader):
        return definition, reader
    if isinstance(definition, FolderPipeline):
        return _with_all(definition, reader, context)
    naming = [getattr(definition, option) for option in _NAMING_OPTIONS]
    names = set(_strings(naming))
    if definition.labels is None and all(part.classes != () for part in definition.source.parts()):
        names.add("label")
    return definition, with_side_fields(reader, names, context)


def has_numbers_beside(opened: Reader, reader: Reader) -> bool:
    """Returns whether `with_asked_fields` has given a reader labels that are plain numbers."""
    label = reader.schema.get("label")
    return label is not None and label is not opened.schema.get("label") and not (label.is_text or label.classes)


def offer(reader: Reader, context: Context) -> str:
    """Returns a sentence on the side fields that could be asked for, for a message about an unknown field."""
    if not _has_folders(reader):
        return ""
    try:
        names = [name for name in with_all_side_fields(reader, context).schema if name not in reader.schema]
    except PipelineError as error:
        return f". The fields beside its files cannot be used: {error}"
    return f". A pipeline that names them also gets {few([FILE_NAME, *names], 20)}"


_NAMING_OPTIONS = [
    option.name for option in dataclasses.fields(Pipeline) if option.name not in ("source", "batch_steps", "on_error")
]


def _with_all(definition: Pipeline, reader: Reader, context: Context) -> tuple[Pipeline, Reader]:
    labels = context.pipeline.label_names
    whole = with_side_fields(reader, labels, context) if FILE_NAME in labels else reader
    whole = with_all_side_fields(whole, context)
    side = {name: field for name, field in whole.schema.items() if name not in (*reader.schema, *labels[:1])}
    if reader.schema[reader.main_field or ""].is_picture and (places := names_of_places(side)):
        whole.notes = [*whole.notes, f"not served, since a crop would move what they mark: {few(places)}"]
        side = {name: field for name, field in side.items() if name not in places}
    return replace(definition, features=[reader.main_field or "", *side]) if side else definition, whole


def _has_folders(reader: Reader) -> bool:
    folders: list[Reader] = []
    reader.side_reader(lambda folder, prefix: folders.append(folder))
    return bool(folders)


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _strings(item)
    elif callable(value):
        yield from strings_in(value)
    elif dataclasses.is_dataclass(value):
        yield from _strings([getattr(value, option.name) for option in dataclasses.fields(value)])
