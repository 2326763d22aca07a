"""Read training batches from a Feedline server.

with feedline.connect("localhost:50051") as client:
    for images, labels in client.stream("train", batch_size=64):
        ...
"""

import importlib
from typing import TYPE_CHECKING

from feedline._protocol.batch import BadSample, Batch
from feedline._protocol.errors import (
    AccessDeniedError,
    BadDataError,
    BadSampleWarning,
    FeedlineError,
    InvalidRequestError,
    StalledError,
    StateMismatchError,
    UnavailableError,
)
from feedline._protocol.schema import FieldSpec, PipelineInfo, Warming
from feedline._stream.client import Client, connect
from feedline._stream.stats import StreamStats
from feedline._stream.stream import Epoch, Stream

__all__ = [
    "AccessDeniedError",
    "BadDataError",
    "BadSample",
    "BadSampleWarning",
    "Batch",
    "Client",
    "Epoch",
    "FeedlineError",
    "FieldSpec",
    "InvalidRequestError",
    "PipelineInfo",
    "StalledError",
    "StateMismatchError",
    "Stream",
    "StreamStats",
    "UnavailableError",
    "Warming",
    "connect",
]

if not TYPE_CHECKING:  # A type checker would let any misspelt name pass.

    def __getattr__(name):
        """Import an adapter when it is first named, since that imports its framework."""
        if name in ("jax", "keras", "tensorflow", "torch", "transformers"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
