"""Formats pipelines, numbers and users' text for a terminal."""

import unicodedata
from datetime import timedelta
from typing import Any

from feedline._protocol.schema import DTYPE_NAMES, FieldSpec, PipelineInfo, Structure, Warming, leaves, nest

_FIELDS_SHOWN = 12


def printable(text: str, *, lines: bool = False) -> str:
    """Escape the characters that would control a terminal, as a file name may hold. `lines` keeps line breaks."""

    def is_safe(character: str) -> bool:
        return character.isprintable() or unicodedata.category(character) == "Zs" or (lines and character == "\n")

    return "".join(character if is_safe(character) else ascii(character)[1:-1] for character in text)


def summary_of_pipeline(info: PipelineInfo) -> str:
    facts = ["an unknown number of samples" if info.num_samples is None else counted(info.num_samples, "sample")]
    if info.classes:
        facts.append(counted(len(info.classes), "class", "classes"))
    facts = ["batches on request"] if info.on_request else [*facts, "shuffled" if info.shuffle else "in order"]
    return "a live dataset" if info.live else ", ".join(facts)


def describe_pipeline(info: PipelineInfo) -> str:
    lines = [f"{info.name}: {summary_of_pipeline(info)}"]
    if info.features is not None or info.warming is None:
        lines.append(f"  features: {'as requested' if info.features is None else _describe(info.features)}")
        lines.append(f"  labels: {_describe(info.labels)}")
    if warming := info.warming:
        lines.append(f"  failed: {warming.error}" if warming.error else f"  warming: {describe_warming(warming)}")
    return "\n".join(map(printable, lines))


def pipeline_as_json(info: PipelineInfo) -> dict[str, Any]:
    def structure(fields: Structure) -> Any:
        specs = leaves(fields)
        return nest(fields, ({"name": s.name, "dtype": DTYPE_NAMES[s.dtype], "shape": s.shape} for s in specs))

    warming = info.warming and vars(info.warming)
    return vars(info) | {"features": structure(info.features), "labels": structure(info.labels), "warming": warming}


def counted(count: int, one: str, several: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else several or one + 's'}"


def number_text(number: float) -> str:
    """Format a measurement: as a whole number from 10 on, and with two digits below that."""
    return f"{number:,.0f}" if number >= 10 else f"{number:.2g}"


def size_text(size: float) -> str:
    from rich import filesize  # A trainer imports this module, and should not have to load rich.

    return filesize.decimal(round(size))


def describe_warming(warming: Warming) -> str:
    """Describe in one line how far a cache has been filled."""
    facts = [f"{warming.done:,}" + ("" if warming.total is None else f" of {warming.total:,}") + f" {warming.unit}"]
    if warming.unit != "samples":
        facts.append(counted(warming.samples, "sample"))
    facts.append(f"{warming.samples_per_second:,.{0 if warming.samples_per_second >= 10 else 1}f} samples/s")
    if warming.seconds_left is not None:
        facts.append(f"{timedelta(seconds=round(warming.seconds_left))} left")
    whole = "" if warming.projected_bytes is None else f" of about {size_text(warming.projected_bytes)}"
    waiting = f"; waiting: {warming.obstacle}" if warming.obstacle else ""
    return ", ".join([*facts, f"{size_text(warming.stored_bytes)}{whole} on disk"]) + waiting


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
