"""How steps are registered and read."""

import pytest

import feedline_server as fs
from feedline_server import steps
from feedline_server.steps.base import Step
from feedline_server.steps.batch.base import BatchStep


def test_every_named_step_is_public():
    named = {cls.__name__ for cls in (*Step.types.values(), *BatchStep.types.values())}
    assert named == set(steps.__all__) - {"FieldOptions", "View"}
    assert named <= set(fs.__all__)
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
