"""Writes small files and gives back what a source serves from them."""

import math
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

from feedline_server.core.errors import PipelineError
from feedline_server.sources.text import files, json_rows
from tests.sources.reading import read_all

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=30)


@dataclass
class Served:
    columns: dict
    """Lists of values, with None for NaN and for a bad sample."""
    dtypes: dict
    bad: dict
    notes: str


def serve(source_type, content, **options):
    """`content` is one file's text or bytes, or a dict of them by name."""
    contents = content if isinstance(content, dict) else {f"data.{source_type.__name__.lower()}": content}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, data in contents.items():
            (folder / file).write_bytes(data.encode() if isinstance(data, str) else data)
        reader, samples = read_all(source_type(folder if len(contents) > 1 else folder / file, **options), folder)
    columns = {
        name: [
            None if row in samples.bad or _is_nan(value) else value
            for row, value in enumerate(samples.fields[name].tolist())
        ]
        for name in reader.schema
    }
    dtypes = {name: field.dtype.name for name, field in reader.schema.items()}
    bad = {row: error.cause for row, error in samples.bad.items()}
    return Served(columns, dtypes, bad, "\n".join(reader.notes))


def refusal(source_type, content, **options):
    with pytest.raises(PipelineError) as caught:
        serve(source_type, content, **options)
    return str(caught.value)


@contextmanager
def blocks_of(size, lines=2):
    with mock.patch.object(files, "BLOCK_BYTES", size), mock.patch.object(json_rows, "_PIECE_LINES", lines):
        yield


def _is_nan(value):
    return isinstance(value, float) and math.isnan(value)
