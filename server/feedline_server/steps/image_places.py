"""Recognizes plain fields that mark places in an image, which steps that nobody has chosen must not invalidate."""

import re

from feedline_server.core.samples import Schema

_PLACES = re.compile(
    r"(?<![a-z])(b?box(es)?|(key|land)?(point|mark)s|polygons?|segmentations?)(?![a-z])", re.IGNORECASE
)


def names_of_places(schema: Schema) -> list[str]:
    """Returns the lists of numbers that are named like boxes or points, and the other fields of their structs."""
    lists = [name for name, field in schema.items() if field.kind == "data" and field.shape and not field.is_text]
    marks = [*filter(_PLACES.search, lists)]
    structs = {name.partition(".")[0] for name in marks}
    return marks + [name for name in schema if name.partition(".")[0] in structs and name not in marks]
