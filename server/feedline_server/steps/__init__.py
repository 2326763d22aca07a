"""What is done to each sample. Importing a step here registers it under its name."""

from feedline_server.steps.base import AnyStep, Stage, Step
from feedline_server.steps.center_crop import CenterCrop
from feedline_server.steps.random_crop import RandomCrop
from feedline_server.steps.random_flip import RandomFlip
from feedline_server.steps.random_resized_crop import RandomResizedCrop
from feedline_server.steps.resize import Resize

__all__ = ["AnyStep", "CenterCrop", "RandomCrop", "RandomFlip", "RandomResizedCrop", "Resize", "Stage", "Step"]
