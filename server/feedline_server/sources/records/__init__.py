"""The sources for shards of records: TFRecord files and WebDataset tars."""

from feedline_server.sources.records.features import Feature
from feedline_server.sources.records.tfrecord import TFRecord
from feedline_server.sources.records.webdataset import WebDataset

__all__ = ["Feature", "TFRecord", "WebDataset"]
