"""How steps are registered and read."""

import importlib
import pkgutil

import pytest

import feedline_server as fs
from feedline_server.steps.base import Step
from feedline_server.steps.batch.base import BatchStep


def test_every_named_step_is_public():
    """Every module is imported first, so that a step whose registration is missing shows."""
    for module in pkgutil.walk_packages(fs.steps.__path__, "feedline_server.steps."):
        importlib.import_module(module.name)
    named = {cls.__name__ for cls in (*Step.types.values(), *BatchStep.types.values())}
    public = {name for name in fs.__all__ if getattr(fs, name).__module__.startswith("feedline_server.steps.")}
    assert named == public - {"FieldOptions", "View"}
    assert Step.types.keys().isdisjoint(BatchStep.types)


@pytest.mark.parametrize(
    ("written", "step"),
    [
        ({"colour_jitter": 0.4}, fs.ColorJitter(0.4)),
        ("greyscale", fs.Grayscale()),
        ("random_greyscale", fs.RandomGrayscale()),
        ("trivial_augment", fs.TrivialAugmentWide()),
        ({"to_dtype": {"dtype": "float32"}}, fs.Cast("float32")),
    ],
)
def test_other_spellings_give_the_same_step(written, step):
    assert list(fs.Pipeline(fs.OnRequest(), [written]).steps) == [step]
