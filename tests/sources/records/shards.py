"""Writes small shards with TensorFlow's writer and with tarfile, and shows what a parser makes of them."""

import io
import tarfile
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from hypothesis import strategies as st

from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.sources.tabular.chunks import DataFile, TableScan


def feature(values):
    """None gives a feature of no kind, and a type an empty list of that kind."""
    tf = import_tensorflow()
    if values is None:
        return tf.train.Feature()
    kind, values = (values, []) if isinstance(values, type) else (type(values[0]), values)
    return tf.train.Feature(**{{int: "int64_list", float: "float_list", bytes: "bytes_list"}[kind]: {"value": values}})


def example(**features):
    features = {name: feature(values) for name, values in features.items()}
    return import_tensorflow().train.Example(features={"feature": features}).SerializeToString(deterministic=True)


def sequence_example(context, **lists):
    return (
        import_tensorflow()
        .train.SequenceExample(
            context={"feature": {name: feature(values) for name, values in context.items()}},
            feature_lists={"feature_list": {name: {"feature": map(feature, steps)} for name, steps in lists.items()}},
        )
        .SerializeToString(deterministic=True)
    )


def write_records(path, records, compression=""):
    with import_tensorflow().io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
    return path


def link(target, kind=tarfile.SYMTYPE):
    member = tarfile.TarInfo()
    member.type, member.linkname = kind, target
    return member


def write_tar(path, members, compression="", **options):
    """`members` has names, each with its bytes or its TarInfo."""
    with tarfile.open(path, f"w:{compression}", **options) as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            member = data if isinstance(data, tarfile.TarInfo) else tarfile.TarInfo()
            member.name = name
            member.size = 0 if member is data else len(data)
            tar.addfile(member, None if member is data else io.BytesIO(data))
    return path


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


@st.composite
def edits(draw, size):
    """A place, how many bytes go, and what comes instead."""
    new = draw(st.binary(max_size=4))
    lost = draw(st.sampled_from([len(new), len(new), 0, 1, 600, size]))
    return draw(st.sampled_from(range(size + 1))), lost, new


def mutations(data):
    return st.lists(edits(len(data)), min_size=1, max_size=3)


def mutate(data, mutation):
    for at, lost, new in mutation:
        data = data[:at] + new + data[at + lost :]
    return data


@dataclass
class Parsed:
    rows: list = field(default_factory=list)
    """Dicts without their missing values. A bad sample's is None."""
    bad: dict = field(default_factory=dict)
    notes: list = field(default_factory=list)
    extents: int = 0

    @property
    def good(self):
        return [row for row in self.rows if row is not None]


def parse(source):
    paths = [source.path] if isinstance(source.path, Path) else source.path
    files = [DataFile(path, path.name, path.stat().st_size) for path in paths]
    parsed, steps = Parsed(), []

    def fetch(value, data):
        if isinstance(value, dict):
            parsed.extents += 1
            return data[value["feedline.offset"] :][: value["feedline.size"]]
        return [fetch(item, data) for item in value] if isinstance(value, list) else value

    with tempfile.TemporaryDirectory() as scratch:
        for chunk in source.parse(files, TableScan(steps.append, Path(scratch), parsed.notes)):
            chunk.table.validate(full=True)
            data = chunk.file.path.read_bytes()
            parsed.bad |= {len(parsed.rows) + row: error for row, error in chunk.bad.items()}
            rows = chunk.table.to_pylist() or [{}] * chunk.rows
            assert len(rows) == chunk.rows
            for number, row in enumerate(rows):
                values = {name: fetch(value, data) for name, value in row.items() if value is not None}
                parsed.rows.append(None if number in chunk.bad else values)
    assert sum(steps) == sum(file.size for file in files)
    return parsed
