import dataclasses

import pytest

import feedline_server as fs
from feedline_server.core.definition import describe

FIRST_DEFAULTS = {
    "BatchMap": {"version": None},
    "Cast": {"scale": False, "fields": None},
    "Categorical": {"fields": None, "fit_from": None, "min_count": 1},
    "ColorJitter": {"brightness": None, "contrast": None, "saturation": None, "hue": None, "p": 1.0},
    "ConvertBoxes": {"format": "xyxy", "normalized": False},
    "CutMix": {"alpha": 1.0, "num_classes": None, "p": 1.0},
    "DecodeImage": {"field": "image", "root": None, "scaled": False},
    "FieldOptions": {
        "kind": None,
        "fill": None,  # It was 0, which is left out of keys too wherever it is the field's own fill.
        "dtype": None,
        "pad_to": None,
        "format": "xyxy",
        "normalized": False,
        "columns": None,
        "per_box": None,
        "min_size": 1,
        "min_visible": 0,
    },
    "Filter": {"version": None, "on_error": "fail"},
    "GaussianBlur": {"sigma": (0.1, 2.0), "p": 1.0},
    "Grayscale": {"num_output_channels": 1},
    "Letterbox": {"fill": 0, "align": "center", "enlarge": True, "interpolation": "bilinear"},
    "Map": {"version": None, "on_error": "fail", "shapes": None},
    "MixUp": {"alpha": 1.0, "num_classes": None, "p": 1.0},
    "MixUpOrCutMix": {"mixup_alpha": 1.0, "cutmix_alpha": 1.0, "num_classes": None, "p": 1.0, "cutmix_p": 0.5},
    "NumpyMap": {"version": None, "on_error": "fail", "shapes": None},
    "OneHot": {"num_classes": None, "label_smoothing": 0.0},
    "RandAugment": {
        "num_ops": 2,
        "magnitude": 9,
        "num_magnitude_bins": 31,
        "interpolation": "nearest",
        "fill": 0,
        "p": 1.0,
    },
    "RandomAffine": {
        "translate": None,
        "scale": None,
        "shear": None,
        "interpolation": "nearest",
        "fill": 0,
        "center": None,
        "p": 1.0,
    },
    "RandomCrop": {"size": None, "fraction": None, "padding": 0},
    "RandomErasing": {"p": 0.5, "scale": (0.02, 0.33), "ratio": (0.3, 3.3), "value": 0},
    "RandomFlip": {"p": 0.5, "direction": "horizontal"},
    "RandomGrayscale": {"p": 0.1},
    "RandomResizedCrop": {"scale": (0.08, 1.0), "ratio": (0.75, 4 / 3), "interpolation": "bilinear"},
    "RandomRotation": {"interpolation": "nearest", "expand": False, "center": None, "fill": 0, "p": 1.0},
    "RandomSolarize": {"p": 0.5},
    "Resize": {"size": None, "short_side": None, "interpolation": "bilinear"},
    "Standardize": {"fields": None, "fit_from": None, "fill_missing": False},
    "TrivialAugmentWide": {"num_magnitude_bins": 31, "interpolation": "nearest", "fill": 0, "p": 1.0},
    "View": {"steps": (), "count": 1},
}


@pytest.mark.parametrize("name", FIRST_DEFAULTS)
def test_no_released_default_has_changed(name):
    """Cache keys leave out an option that has its default, so a cache would outlive the change."""
    defaults = {field.name: field.default for field in dataclasses.fields(getattr(fs, name))}
    assert FIRST_DEFAULTS[name].items() <= defaults.items()


def test_keys_are_those_of_the_first_release():
    assert describe(fs.Resize(short_side=4)) == {"Resize": {"short_side": 4}}
    assert describe(fs.RandomResizedCrop(4, interpolation="bilinear"))["RandomResizedCrop"].keys() == {"size"}
