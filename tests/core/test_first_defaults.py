import dataclasses

import numpy as np

import feedline_server as fs
from feedline_server.core.definition import describe
from feedline_server.core.first_defaults import FIRST_DEFAULTS
from feedline_server.steps.base import Step
from feedline_server.steps.batch.base import BatchStep
from tests.folders import noise, save


def test_every_option_of_a_step_has_its_first_default_on_record():
    classes = {*Step.types.values(), *BatchStep.types.values(), fs.FieldOptions, fs.View}
    missing = [
        f"{cls.__name__}.{field.name}"
        for cls in classes
        for field in dataclasses.fields(cls)
        if field.default is not dataclasses.MISSING and field.name not in FIRST_DEFAULTS.get(cls.__name__, {})
    ]
    assert not missing


def test_keys_are_those_of_the_first_release():
    assert describe(fs.Resize(short_side=4)) == {"Resize": {"short_side": 4}}
    assert describe(fs.RandomResizedCrop(4, interpolation="bilinear"))["RandomResizedCrop"].keys() == {"size"}


def test_a_cache_is_computed_again_when_a_default_has_changed(serve, tmp_path, monkeypatch):
    save(tmp_path / "a/0.png", pixels := noise(6, 6))

    def served(step):
        return serve(fs.Pipeline(fs.ImageFolder(tmp_path), [step, fs.Cache()])).peek().features[0]

    assert not np.array_equal(served(fs.Resize(2)), pixels[1::3, 1::3])
    (option,) = (field for field in dataclasses.fields(fs.Resize) if field.name == "interpolation")
    monkeypatch.setattr(option, "default", "nearest")
    np.testing.assert_array_equal(served(fs.Resize(2, interpolation="nearest")), pixels[1::3, 1::3])
