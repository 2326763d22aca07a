"""Programs are written against these names. Add to the lists freely, but never take anything away."""

import feedline
import feedline_server as fs
from tests.processes import run_python


def test_the_client_keeps_its_names():
    assert set(feedline.__all__) == {
        *("connect", "Client", "Stream", "Epoch", "Batch", "BadSample", "PipelineInfo", "FieldSpec", "StreamStats"),
        *("FeedlineError", "UnavailableError", "StalledError", "InvalidRequestError", "BadDataError"),
        *("StateMismatchError", "AccessDeniedError", "BadSampleWarning", "Warming"),
    }
    errors = [getattr(feedline, name) for name in feedline.__all__ if name.endswith("Error")]
    assert all(issubclass(error, feedline.FeedlineError) for error in errors)


def test_the_server_keeps_its_names():
    assert set(fs.__all__) == {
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
    }
    assert all(hasattr(fs, name) for name in fs.__all__)


def test_the_client_imports_nothing_heavy(client):
    code = "import feedline, sys; feedline.connect(sys.argv[1]).peek(); print(*sys.modules)"
    imported = {name.partition(".")[0] for name in run_python(code, client.server.target).split()}
    assert "grpc" in imported
    assert not imported & {"tensorflow", "feedline_server", "PIL", "pydantic", "click", "rich"}


def test_defining_pipelines_does_not_import_tensorflow():
    assert run_python("import feedline_server.commands, sys; print('tensorflow' in sys.modules)") == "False\n"
