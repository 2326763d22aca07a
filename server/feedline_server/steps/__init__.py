"""What is done to each sample. Importing a step here registers it under its name."""

from feedline_server.steps.base import AnyStep, Step
from feedline_server.steps.categorical import Categorical
from feedline_server.steps.center_crop import CenterCrop
from feedline_server.steps.decode_image import DecodeImage
from feedline_server.steps.field_options import FieldOptions
from feedline_server.steps.random_crop import RandomCrop
from feedline_server.steps.random_flip import RandomFlip
from feedline_server.steps.random_resized_crop import RandomResizedCrop
from feedline_server.steps.resize import Resize
from feedline_server.steps.standardize import Standardize

__all__ = [
    "AnyStep",
    "Categorical",
    "CenterCrop",
    "DecodeImage",
    "FieldOptions",
    "RandomCrop",
    "RandomFlip",
    "RandomResizedCrop",
    "Resize",
    "Standardize",
    "Step",
]
