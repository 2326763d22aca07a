"""Define pipelines and serve them.

pipelines = {"train": fs.Pipeline(fs.ImageFolder("photos"), [fs.RandomResizedCrop(224), fs.RandomFlip()])}
with fs.serve(pipelines) as server:
    print(server.target)
"""

from feedline_server.errors import PipelineError
from feedline_server.pipeline import Pipeline
from feedline_server.selection import Stack
from feedline_server.server import Server, serve
from feedline_server.sources import (
    Csv,
    Feature,
    ImageFolder,
    Join,
    Jsonl,
    Numpy,
    OnRequest,
    Parquet,
    Rows,
    TFRecord,
    WebDataset,
    Zip,
)
from feedline_server.steps import (
    Categorical,
    CenterCrop,
    DecodeImage,
    FieldOptions,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    Resize,
    Standardize,
)
from feedline_server.subsets import Limit, Split

__all__ = [
    "Categorical",
    "CenterCrop",
    "Csv",
    "DecodeImage",
    "Feature",
    "FieldOptions",
    "ImageFolder",
    "Join",
    "Jsonl",
    "Limit",
    "Numpy",
    "OnRequest",
    "Parquet",
    "Pipeline",
    "PipelineError",
    "RandomCrop",
    "RandomFlip",
    "RandomResizedCrop",
    "Resize",
    "Rows",
    "Server",
    "Split",
    "Stack",
    "Standardize",
    "TFRecord",
    "WebDataset",
    "Zip",
    "serve",
]
