"""Define pipelines and serve them.

pipelines = {"train": fs.Pipeline(fs.ImageFolder("photos"), [fs.RandomResizedCrop(224), fs.RandomFlip()])}
with fs.serve(pipelines) as server:
    print(server.target)
"""

import typing

from feedline_server.core.errors import PipelineError as PipelineError
from feedline_server.core.selection import Stack as Stack
from feedline_server.pipelines.pipeline import GroupedShuffle as GroupedShuffle
from feedline_server.pipelines.pipeline import Pipeline as Pipeline
from feedline_server.pipelines.pipeline import Sampling as Sampling
from feedline_server.server.serving import Server as Server
from feedline_server.server.serving import serve as serve
from feedline_server.sources.arrow import Arrow as Arrow
from feedline_server.sources.block_shuffle import BlockShuffle as BlockShuffle
from feedline_server.sources.coco.source import Coco as Coco
from feedline_server.sources.combined.join import Join as Join
from feedline_server.sources.combined.mix import Mix as Mix
from feedline_server.sources.combined.zip import Zip as Zip
from feedline_server.sources.folders.image_folder import ImageFolder as ImageFolder
from feedline_server.sources.generated import Generated as Generated
from feedline_server.sources.hub.source import HuggingFace as HuggingFace
from feedline_server.sources.live_dataset import LiveDataset as LiveDataset

# One line here registers a source or a step. The import enters its name for YAML, and `as` makes the class public.
from feedline_server.sources.media.audio import AudioFolder as AudioFolder
from feedline_server.sources.media.video import VideoFolder as VideoFolder
from feedline_server.sources.numpy_files import Numpy as Numpy
from feedline_server.sources.on_request import OnRequest as OnRequest
from feedline_server.sources.parquet import Parquet as Parquet
from feedline_server.sources.records.features import Feature as Feature
from feedline_server.sources.records.tfrecord import TFRecord as TFRecord
from feedline_server.sources.records.webdataset import WebDataset as WebDataset
from feedline_server.sources.rows import Rows as Rows
from feedline_server.sources.subsets import Limit as Limit
from feedline_server.sources.subsets import Split as Split
from feedline_server.sources.text.csv import Csv as Csv
from feedline_server.sources.text.jsonl import Jsonl as Jsonl
from feedline_server.sources.text.plain import Text as Text
from feedline_server.sources.tf_dataset import TFDataset as TFDataset
from feedline_server.steps.aspect_buckets import AspectBuckets as AspectBuckets
from feedline_server.steps.batch.batch_map import BatchMap as BatchMap
from feedline_server.steps.batch.mixing import CutMix as CutMix
from feedline_server.steps.batch.mixing import MixUp as MixUp
from feedline_server.steps.batch.mixing import MixUpOrCutMix as MixUpOrCutMix
from feedline_server.steps.batch.one_hot import OneHot as OneHot
from feedline_server.steps.cache import Cache as Cache
from feedline_server.steps.cast import Cast as Cast
from feedline_server.steps.categorical import Categorical as Categorical
from feedline_server.steps.center_crop import CenterCrop as CenterCrop
from feedline_server.steps.color_jitter import ColorJitter as ColorJitter
from feedline_server.steps.convert_boxes import ConvertBoxes as ConvertBoxes
from feedline_server.steps.decode_audio import DecodeAudio as DecodeAudio
from feedline_server.steps.decode_image import DecodeImage as DecodeImage
from feedline_server.steps.field_options import FieldOptions as FieldOptions
from feedline_server.steps.filter import Filter as Filter
from feedline_server.steps.gaussian_blur import GaussianBlur as GaussianBlur
from feedline_server.steps.grayscale import Grayscale as Grayscale
from feedline_server.steps.grayscale import RandomGrayscale as RandomGrayscale
from feedline_server.steps.letterbox import Letterbox as Letterbox
from feedline_server.steps.map import Map as Map
from feedline_server.steps.normalize import Normalize as Normalize
from feedline_server.steps.numpy_map import NumpyMap as NumpyMap
from feedline_server.steps.pack import Pack as Pack
from feedline_server.steps.rand_augment import RandAugment as RandAugment
from feedline_server.steps.rand_augment import TrivialAugmentWide as TrivialAugmentWide
from feedline_server.steps.random_affine import RandomAffine as RandomAffine
from feedline_server.steps.random_audio_crop import RandomAudioCrop as RandomAudioCrop
from feedline_server.steps.random_crop import RandomCrop as RandomCrop
from feedline_server.steps.random_erasing import RandomErasing as RandomErasing
from feedline_server.steps.random_flip import RandomFlip as RandomFlip
from feedline_server.steps.random_resized_crop import RandomResizedCrop as RandomResizedCrop
from feedline_server.steps.random_rotation import RandomRotation as RandomRotation
from feedline_server.steps.random_solarize import RandomSolarize as RandomSolarize
from feedline_server.steps.resize import Resize as Resize
from feedline_server.steps.standardize import Standardize as Standardize
from feedline_server.steps.tokenize import Tokenize as Tokenize
from feedline_server.steps.truncate import Truncate as Truncate
from feedline_server.steps.views import View as View
from feedline_server.steps.views import Views as Views

if not typing.TYPE_CHECKING:  # Type checkers go by `as`, and would take a computed list for an empty one.
    __all__ = sorted(name for name, value in globals().items() if callable(value))
