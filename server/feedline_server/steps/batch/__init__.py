"""What is done to each whole batch. Importing a batch step here registers it under its name."""

from feedline_server.steps.batch.base import BatchStep
from feedline_server.steps.batch.batch_map import BatchMap
from feedline_server.steps.batch.mixing import CutMix, MixUp, MixUpOrCutMix
from feedline_server.steps.batch.one_hot import OneHot

__all__ = ["BatchMap", "BatchStep", "CutMix", "MixUp", "MixUpOrCutMix", "OneHot"]
