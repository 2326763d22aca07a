"""A program that follows a release's manual keeps working, so the names that the manual shows stay.

One leaves these lists only where users gain by that, and with an upgrade step in CHANGELOG.md. Names that the manual
does not show are not listed, and may change freely.
"""

import importlib
import inspect
import re

import pytest

import feedline
import feedline_server as fs
from tests.processes import run_python
from tests.requirements import ROOT

RELEASED_NAMES = {
    "feedline": {
        *("connect", "Batch", "PipelineInfo", "FieldSpec"),
        *("FeedlineError", "UnavailableError", "StalledError", "InvalidRequestError", "BadDataError"),
        *("StateMismatchError", "AccessDeniedError", "BadSampleWarning"),
    },
    "feedline_server": {
        *("serve", "Server", "Pipeline", "PipelineError"),
        *("ImageFolder", "Csv", "Jsonl", "Parquet", "Numpy", "Rows", "TFRecord", "Feature", "WebDataset"),
        *("Zip", "Join", "OnRequest", "Split", "Limit", "Stack", "FieldOptions", "BlockShuffle"),
        *("Generated", "TFDataset", "LiveDataset", "VideoFolder", "AudioFolder"),
        *("Map", "NumpyMap", "Filter", "Cache", "BatchMap"),
        *("Mix", "Sampling", "OneHot", "MixUp", "CutMix", "MixUpOrCutMix"),
        *("DecodeImage", "Categorical", "Standardize"),
        *("Resize", "CenterCrop", "RandomCrop", "RandomResizedCrop", "RandomFlip"),
        *("Letterbox", "Views", "View", "Coco", "ConvertBoxes"),
        *("ColorJitter", "Grayscale", "RandomGrayscale", "RandomSolarize", "GaussianBlur", "Normalize", "Cast"),
        *("RandomRotation", "RandomAffine", "RandAugment", "TrivialAugmentWide", "RandomErasing"),
    },
}
RELEASED_ARGUMENTS = {
    feedline.connect: "target token ca cert key timeout",
    feedline.Client.stream: "name batch_size seed epochs first_epoch shuffle rank world_size remainder state tag",
}


@pytest.mark.parametrize("package", RELEASED_NAMES)
def test_the_names_that_a_released_manual_shows_stay(package):
    module = importlib.import_module(package)
    assert RELEASED_NAMES[package] <= set(module.__all__) <= set(dir(module))


@pytest.mark.parametrize("function", RELEASED_ARGUMENTS, ids=lambda function: function.__name__)
def test_the_arguments_that_a_released_manual_shows_stay(function):
    assert set(RELEASED_ARGUMENTS[function].split()) <= set(inspect.signature(function).parameters)


def test_the_manual_shows_only_public_names():
    """The next release promises whatever it shows."""
    manual = "".join(page.read_text() for page in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md")))
    assert set(re.findall(r"\bfs\.(\w+)", manual)) <= set(fs.__all__)
    assert set(re.findall(r"\bfeedline\.([A-Z]\w*|\w+(?=\())", manual)) <= set(feedline.__all__)


def test_one_class_catches_every_error():
    errors = [getattr(feedline, name) for name in feedline.__all__ if name.endswith("Error")]
    assert all(issubclass(error, feedline.FeedlineError) for error in errors)


def test_the_client_imports_nothing_heavy(client):
    code = "import feedline, sys; feedline.connect(sys.argv[1]).peek(); print(*sys.modules)"
    imported = {name.partition(".")[0] for name in run_python(code, client.server.target).split()}
    assert "grpc" in imported
    assert not imported & {"tensorflow", "feedline_server", "PIL", "pydantic", "click", "rich"}


def test_defining_pipelines_does_not_import_tensorflow():
    assert run_python("import feedline_server.commands, sys; print('tensorflow' in sys.modules)") == "False\n"
