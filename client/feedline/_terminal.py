"""Pipelines and users' text, as commands show them."""

import unicodedata
from typing import Any

from feedline._schema import DTYPE_NAMES, FieldSpec, PipelineInfo, Structure, leaves, nest

_FIELDS_SHOWN = 12


def printable(text: str, *, lines: bool = False) -> str:
    """Spell out the characters that would steer a terminal, so that a file name can only ever be text."""

    def is_safe(character: str) -> bool:
        return character.isprintable() or unicodedata.category(character) == "Zs" or (lines and character == "\n")

    return "".join(character if is_safe(character) else ascii(character)[1:-1] for character in text)


def describe_pipeline(info: PipelineInfo) -> str:
    facts = ["an unknown number of samples" if info.num_samples is None else counted(info.num_samples, "sample")]
    if info.classes:
        facts.append(counted(len(info.classes), "class", "classes"))
    facts = ["batches on request"] if info.on_request else [*facts, "shuffled" if info.shuffle else "in order"]
    lines = [
        f"{info.name}: {', '.join(facts)}",
        f"  features: {'as requested' if info.features is None else _describe(info.features)}",
        f"  labels: {_describe(info.labels)}",
    ]
    return "\n".join(map(printable, lines))


def pipeline_as_json(info: PipelineInfo) -> dict[str, Any]:
    def structure(fields: Structure) -> Any:
        specs = leaves(fields)
        return nest(fields, ({"name": s.name, "dtype": DTYPE_NAMES[s.dtype], "shape": s.shape} for s in specs))

    return vars(info) | {"features": structure(info.features), "labels": structure(info.labels)}


def counted(count: int, one: str, several: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else several or one + 's'}"


def _describe(structure: Structure) -> str:
    if structure is None:
        return "none"
    if isinstance(structure, FieldSpec):
        return str(structure)
    if isinstance(structure, tuple):
        return f"({', '.join(map(_describe, structure))})"
    items = [f"{key}: {_describe(item)}" for key, item in list(structure.items())[:_FIELDS_SHOWN]]
    if len(structure) > _FIELDS_SHOWN:
        items.append(f"and {len(structure) - _FIELDS_SHOWN:,} more")
    return f"{{{', '.join(items)}}}"
