"""A pipeline as its author defines it."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Literal

from feedline_server.definition import Fraction, definition
from feedline_server.selection import Selection
from feedline_server.sources import AnySource
from feedline_server.steps import AnyStep


@definition
class Pipeline:
    """A source of samples, the steps that change each one, and the fields that trainers get.

    Attributes:
        features: A field's name gives that array; a list of names or patterns gives a dict.
        labels: Likewise. By default the field `label`, if there is one.
        shuffle: Whether streams are shuffled unless they say otherwise.
        on_error: Whether a bad sample gives its row to a filler, or fails the stream.
        max_bad_fraction: A stream fails once more than this share of its epoch, and more than 10 samples, are bad.
    """

    source: AnySource
    steps: Sequence[AnyStep] = ()
    _: KW_ONLY
    features: Selection | None = None
    labels: Selection | None = None
    shuffle: bool = True
    on_error: Literal["fill", "fail"] = "fill"
    max_bad_fraction: Fraction = 0.05
