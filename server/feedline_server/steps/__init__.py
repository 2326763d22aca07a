"""The steps that change each sample or each batch, one to a file. To register a step, import and list it here.

A step adds itself to a `PipelineBuilder` (builder.py) at start-up. What then runs on the samples is in stages/.
"""

from feedline_server.steps.batch.batch_map import BatchMap
from feedline_server.steps.batch.mixing import CutMix, MixUp, MixUpOrCutMix
from feedline_server.steps.batch.one_hot import OneHot
from feedline_server.steps.cache import Cache
from feedline_server.steps.cast import Cast
from feedline_server.steps.categorical import Categorical
from feedline_server.steps.center_crop import CenterCrop
from feedline_server.steps.color_jitter import ColorJitter
from feedline_server.steps.convert_boxes import ConvertBoxes
from feedline_server.steps.decode_image import DecodeImage
from feedline_server.steps.field_options import FieldOptions
from feedline_server.steps.filter import Filter
from feedline_server.steps.gaussian_blur import GaussianBlur
from feedline_server.steps.grayscale import Grayscale, RandomGrayscale
from feedline_server.steps.letterbox import Letterbox
from feedline_server.steps.map import Map
from feedline_server.steps.normalize import Normalize
from feedline_server.steps.numpy_map import NumpyMap
from feedline_server.steps.rand_augment import RandAugment, TrivialAugmentWide
from feedline_server.steps.random_affine import RandomAffine
from feedline_server.steps.random_crop import RandomCrop
from feedline_server.steps.random_erasing import RandomErasing
from feedline_server.steps.random_flip import RandomFlip
from feedline_server.steps.random_resized_crop import RandomResizedCrop
from feedline_server.steps.random_rotation import RandomRotation
from feedline_server.steps.random_solarize import RandomSolarize
from feedline_server.steps.resize import Resize
from feedline_server.steps.standardize import Standardize
from feedline_server.steps.views import View, Views

__all__ = [
    "BatchMap",
    "Cache",
    "Cast",
    "Categorical",
    "CenterCrop",
    "ColorJitter",
    "ConvertBoxes",
    "CutMix",
    "DecodeImage",
    "FieldOptions",
    "Filter",
    "GaussianBlur",
    "Grayscale",
    "Letterbox",
    "Map",
    "MixUp",
    "MixUpOrCutMix",
    "Normalize",
    "NumpyMap",
    "OneHot",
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
    "Standardize",
    "TrivialAugmentWide",
    "View",
    "Views",
]
