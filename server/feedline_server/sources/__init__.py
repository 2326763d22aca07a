"""Where samples come from. Importing a source here registers it under its `type`."""

from feedline_server.sources.base import AnySource, Context, Reader, Source
from feedline_server.sources.image_folder import ImageFolder
from feedline_server.sources.join import Join
from feedline_server.sources.numpy_files import Numpy
from feedline_server.sources.on_request import OnRequest
from feedline_server.sources.parquet import Parquet
from feedline_server.sources.records import Feature, TFRecord, WebDataset
from feedline_server.sources.rows import Rows
from feedline_server.sources.text import Csv, Jsonl
from feedline_server.sources.zip import Zip

__all__ = [
    "AnySource",
    "Context",
    "Csv",
    "Feature",
    "ImageFolder",
    "Join",
    "Jsonl",
    "Numpy",
    "OnRequest",
    "Parquet",
    "Reader",
    "Rows",
    "Source",
    "TFRecord",
    "WebDataset",
    "Zip",
]
