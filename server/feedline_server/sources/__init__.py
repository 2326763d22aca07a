"""Sources give numbered samples. Importing a source here registers it under its `type`."""

from feedline_server.sources.base import AnySource, Source
from feedline_server.sources.coco import Coco
from feedline_server.sources.generated import Generated
from feedline_server.sources.image_folder import ImageFolder
from feedline_server.sources.join import Join
from feedline_server.sources.live_dataset import LiveDataset
from feedline_server.sources.media import AudioFolder, VideoFolder
from feedline_server.sources.mix import Mix
from feedline_server.sources.numpy_files import Numpy
from feedline_server.sources.on_request import OnRequest
from feedline_server.sources.parquet import Parquet
from feedline_server.sources.reader import Reader
from feedline_server.sources.records import Feature, TFRecord, WebDataset
from feedline_server.sources.rows import Rows
from feedline_server.sources.text import Csv, Jsonl
from feedline_server.sources.tf_dataset import TFDataset
from feedline_server.sources.zip import Zip

__all__ = [
    "AnySource",
    "AudioFolder",
    "Coco",
    "Csv",
    "Feature",
    "Generated",
    "ImageFolder",
    "Join",
    "Jsonl",
    "LiveDataset",
    "Mix",
    "Numpy",
    "OnRequest",
    "Parquet",
    "Reader",
    "Rows",
    "Source",
    "TFDataset",
    "TFRecord",
    "VideoFolder",
    "WebDataset",
    "Zip",
]
