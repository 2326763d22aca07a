"""Opens sources and reads from them, without a server."""

import numpy as np

from feedline_server.core.keyed import RandomKeys
from feedline_server.core.samples import Slice
from feedline_server.host.progress import silent
from feedline_server.sources.context import Context, OpeningSettings, SharedState
from feedline_server.storage.watch import retrying


def open_source(source, tmp_path, progress=silent):
    # The cache is hidden, so that a source over `tmp_path` itself passes it over.
    return source.open(Context(OpeningSettings(tmp_path / ".cache"), SharedState(tmp_path), progress))


def read(reader, ids, fields=None, watch=retrying):
    ids = np.asarray(ids, np.int64)
    samples = Slice(ids, RandomKeys(0, 0, ids))
    reader.read(samples, list(reader.schema) if fields is None else fields, watch)
    return samples


def read_all(source, tmp_path):
    reader = open_source(source, tmp_path)
    return reader, read(reader, range(len(reader)))
