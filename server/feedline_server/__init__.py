"""Define pipelines and serve them.

pipelines = {"train": fs.Pipeline(fs.ImageFolder("photos"), [fs.RandomResizedCrop(224), fs.RandomFlip()])}
with fs.serve(pipelines) as server:
    print(server.target)
"""

from feedline_server.core.errors import PipelineError
from feedline_server.core.selection import Stack
from feedline_server.pipelines.pipeline import Pipeline, Sampling
from feedline_server.server.serving import Server, serve
from feedline_server.sources.block_shuffle import BlockShuffle
from feedline_server.sources.coco.source import Coco
from feedline_server.sources.combined.join import Join
from feedline_server.sources.combined.mix import Mix
from feedline_server.sources.combined.zip import Zip
from feedline_server.sources.folders.image_folder import ImageFolder
from feedline_server.sources.generated import Generated
from feedline_server.sources.live_dataset import LiveDataset
from feedline_server.sources.media.audio import AudioFolder
from feedline_server.sources.media.video import VideoFolder
from feedline_server.sources.numpy_files import Numpy
from feedline_server.sources.on_request import OnRequest
from feedline_server.sources.parquet import Parquet
from feedline_server.sources.records import Feature, TFRecord, WebDataset
from feedline_server.sources.rows import Rows
from feedline_server.sources.subsets import Limit, Split
from feedline_server.sources.text import Csv, Jsonl
from feedline_server.sources.tf_dataset import TFDataset
from feedline_server.steps import (
    Cache,
    Cast,
    Categorical,
    CenterCrop,
    ColorJitter,
    ConvertBoxes,
    DecodeImage,
    FieldOptions,
    Filter,
    GaussianBlur,
    Grayscale,
    Letterbox,
    Map,
    Normalize,
    NumpyMap,
    RandAugment,
    RandomAffine,
    RandomCrop,
    RandomErasing,
    RandomFlip,
    RandomGrayscale,
    RandomResizedCrop,
    RandomRotation,
    RandomSolarize,
    Resize,
    Standardize,
    TrivialAugmentWide,
)
from feedline_server.steps.batch.batch_map import BatchMap
from feedline_server.steps.batch.mixing import CutMix, MixUp, MixUpOrCutMix
from feedline_server.steps.batch.one_hot import OneHot
from feedline_server.steps.views import View, Views

__all__ = [
    "AudioFolder",
    "BatchMap",
    "BlockShuffle",
    "Cache",
    "Cast",
    "Categorical",
    "CenterCrop",
    "Coco",
    "ColorJitter",
    "ConvertBoxes",
    "Csv",
    "CutMix",
    "DecodeImage",
    "Feature",
    "FieldOptions",
    "Filter",
    "GaussianBlur",
    "Generated",
    "Grayscale",
    "ImageFolder",
    "Join",
    "Jsonl",
    "Letterbox",
    "Limit",
    "LiveDataset",
    "Map",
    "Mix",
    "MixUp",
    "MixUpOrCutMix",
    "Normalize",
    "Numpy",
    "NumpyMap",
    "OnRequest",
    "OneHot",
    "Parquet",
    "Pipeline",
    "PipelineError",
    "RandAugment",
    "RandomAffine",
    "RandomCrop",
    "RandomErasing",
    "RandomFlip",
    "RandomGrayscale",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomSolarize",
    "Resize",
    "Rows",
    "Sampling",
    "Server",
    "Split",
    "Stack",
    "Standardize",
    "TFDataset",
    "TFRecord",
    "TrivialAugmentWide",
    "VideoFolder",
    "View",
    "Views",
    "WebDataset",
    "Zip",
    "serve",
]
