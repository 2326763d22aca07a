"""From a source's definition to its reader."""

from feedline_server.sources.base import Context, Reader, Source
from feedline_server.sources.wrappers import Renamed
from feedline_server.storage import remembering


def open_source(source: Source, context: Context) -> Reader:
    """Equal sources share one reader, and so one scan."""
    key = source, context.label_names if any(part.depends_on_label for part in source.parts()) else None
    for other, reader in context.opened:
        if other == key:
            return reader
    with remembering():
        reader = source.open(context)
    if source.prefix:
        reader = Renamed(reader, {name: source.prefix + name for name in reader.schema})
    if reader.unfilled is None:
        context.opened.append((key, reader))
    return reader
