"""The steps that change each whole batch, after its features and labels have been picked."""

from feedline_server.steps.batch.base import BatchStep as BatchStep  # SHIM
from feedline_server.steps.batch.batch_map import BatchMap as BatchMap  # SHIM
from feedline_server.steps.batch.mixing import CutMix as CutMix  # SHIM
from feedline_server.steps.batch.mixing import MixUp as MixUp  # SHIM
from feedline_server.steps.batch.mixing import MixUpOrCutMix as MixUpOrCutMix  # SHIM
from feedline_server.steps.batch.one_hot import OneHot as OneHot  # SHIM
