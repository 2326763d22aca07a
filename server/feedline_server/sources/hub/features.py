"""Reads what Hugging Face's features say about a table's fields, from their JSON form or from a README's YAML."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from feedline_server.core.errors import PipelineError
from feedline_server.sources.classes import MAX_CLASSES
from feedline_server.sources.columnar.source import ColumnarSource
from feedline_server.sources.tabular.chunks import MAX_COLUMNS
from feedline_server.storage import Place

_YAML_TYPES = {"class_label": "ClassLabel", "image": "Image", "audio": "Audio"}
_YAML_WRAPPERS = ("dtype", "struct", "list", "large_list", "sequence")
_Feature = tuple[str, str, Mapping[str, Any]]
"""A field's name, its type's name, and that type's options."""


@dataclass(frozen=True)
class Features:
    """The fields that are more than plain values. A struct's member is named `a.b`, as in every table."""

    classes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    images: list[str] = field(default_factory=list)
    sounds: dict[str, int | None] = field(default_factory=dict)
    """The rate that each field of sounds is to be resampled to, if one is set."""


def features_in_file(format: type[ColumnarSource], path: Place) -> Features | None:
    """Returns the features that `datasets` has written into a file, or None if another program has written it."""
    if (text := (format.schema_of(path).metadata or {}).get(b"huggingface")) is None:
        return None
    try:
        described = json.loads(text)["info"]["features"]
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    return features_of_json(described, path)


def features_of_json(described: object, where: Place) -> Features:
    return _collect(_in_json(described, ""), where)


def features_of_yaml(described: object, where: Place) -> Features:
    return _collect(_in_yaml(described, ""), where)


def _collect(found: Iterator[_Feature], where: Place) -> Features:
    features = Features()
    try:
        for name, kind, options in islice(found, MAX_COLUMNS):  # YAML's aliases can stand for any number.
            if kind == "Image":
                features.images.append(name)
            elif kind == "Audio":
                rate = str(options.get("sampling_rate"))
                features.sounds[name] = int(rate) if rate.isdecimal() else None
            elif kind == "ClassLabel":
                features.classes[name] = _class_names(options)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise PipelineError(f"{where}: its features are not as Hugging Face writes them: {cause}") from None
    return features


def _class_names(options: Mapping[str, Any]) -> tuple[str, ...]:
    names = options.get("names") or range(min(int(options["num_classes"]), MAX_CLASSES))
    if isinstance(names, Mapping):
        names = [names[str(number)] for number in range(len(names))]
    return tuple(map(str, names))


def _in_json(feature: Any, name: str) -> Iterator[_Feature]:
    if isinstance(feature, list):
        yield from _in_json(feature[0], name) if feature else ()
    elif not isinstance(kind := feature.get("_type"), str):
        for member, inner in feature.items():
            yield from _in_json(inner, _member(name, member))
    elif "feature" in feature:
        yield from _in_json(feature["feature"], name)
    else:
        yield name, kind, feature


def _in_yaml(feature: Any, name: str) -> Iterator[_Feature]:
    if isinstance(feature, list) and feature:
        for member in feature:
            yield from _in_yaml(member, _member(name, member["name"]))
    elif not isinstance(feature, Mapping):
        yield name, _YAML_TYPES.get(feature or "", ""), {}
    elif wrapper := next((key for key in _YAML_WRAPPERS if key in feature), None):
        yield from _in_yaml(feature[wrapper], name)
    else:
        kind = next((key for key in feature if key in _YAML_TYPES), "")
        yield name, _YAML_TYPES.get(kind, ""), feature.get(kind) or {}


def _member(name: str, member: str) -> str:
    return f"{name}.{member}" if name else member
