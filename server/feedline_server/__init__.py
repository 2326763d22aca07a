"""Define pipelines and serve them.

pipelines = {"train": fs.Pipeline(fs.ImageFolder("photos"), [fs.RandomResizedCrop(224), fs.RandomFlip()])}
with fs.serve(pipelines) as server:
    print(server.target)
"""

from feedline_server.batch_steps import BatchMap, CutMix, MixUp, MixUpOrCutMix, OneHot
from feedline_server.block_shuffle import BlockShuffle
from feedline_server.errors import PipelineError
from feedline_server.pipeline import Pipeline
from feedline_server.sampling.options import Sampling
from feedline_server.selection import Stack
from feedline_server.server import Server, serve
from feedline_server.sources import (
    AudioFolder,
    Csv,
    Feature,
    Generated,
    ImageFolder,
    Join,
    Jsonl,
    LiveDataset,
    Mix,
    Numpy,
    OnRequest,
    Parquet,
    Rows,
    TFDataset,
    TFRecord,
    VideoFolder,
    WebDataset,
    Zip,
)
from feedline_server.steps import (
    Cache,
    Categorical,
    CenterCrop,
    DecodeImage,
    FieldOptions,
    Filter,
    Map,
    NumpyMap,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    Resize,
    Standardize,
)
from feedline_server.subsets import Limit, Split

__all__ = [
    "AudioFolder",
    "BatchMap",
    "BlockShuffle",
    "Cache",
    "Categorical",
    "CenterCrop",
    "Csv",
    "CutMix",
    "DecodeImage",
    "Feature",
    "FieldOptions",
    "Filter",
    "Generated",
    "ImageFolder",
    "Join",
    "Jsonl",
    "Limit",
    "LiveDataset",
    "Map",
    "Mix",
    "MixUp",
    "MixUpOrCutMix",
    "Numpy",
    "NumpyMap",
    "OnRequest",
    "OneHot",
    "Parquet",
    "Pipeline",
    "PipelineError",
    "RandomCrop",
    "RandomFlip",
    "RandomResizedCrop",
    "Resize",
    "Rows",
    "Sampling",
    "Server",
    "Split",
    "Stack",
    "Standardize",
    "TFDataset",
    "TFRecord",
    "VideoFolder",
    "WebDataset",
    "Zip",
    "serve",
]
