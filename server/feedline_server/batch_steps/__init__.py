"""What is done to each whole batch. Importing a batch step here registers it under its name."""

from feedline_server.batch_steps.base import BatchStep
from feedline_server.batch_steps.batch_map import BatchMap
from feedline_server.batch_steps.mixing import CutMix, MixUp, MixUpOrCutMix
from feedline_server.batch_steps.one_hot import OneHot

__all__ = ["BatchMap", "BatchStep", "CutMix", "MixUp", "MixUpOrCutMix", "OneHot"]
