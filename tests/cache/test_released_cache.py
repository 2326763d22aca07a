"""What the first release has stored still opens. All constants here were written by that release."""

import base64
import hashlib
import zlib

import feedline
import feedline_server as fs
from feedline_server.user_code.identity import identify

PIPELINES = """
import feedline_server as fs
from feedline import BadDataError
from feedline_server import PipelineError


def count(up_to):
    if up_to < 0:
        raise PipelineError("negative")
    for number in range(up_to):
        yield {"x": number / 2, "label": up_to}


def double(record):
    if record["x"] < 0:
        raise BadDataError("negative")
    return record | {"x": record["x"] * 2}


rows = fs.Rows([{"x": float(number), "label": number} for number in range(2)])
pipelines = {
    "generated": fs.Pipeline(fs.Generated([1, 2], count), shuffle=False),
    "cached": fs.Pipeline(rows, [fs.NumpyMap(double), fs.Cache()], shuffle=False),
}
"""
PACKS = {
    "81e8c3692b59d98102538b46/0e3f831ef5c5251771857576257465c7.pack": (
        "eNqTYYCAEwenyoJoDiiGAUYorZy7wggmpsk8g/3Gq6ZFCjD+25UBfPbNcl+PqooXtpaWqZakHmdkQAV7bl6ukYCyF9d7K8HEZaC00AnVgyCa"
        "OXBS2C6omOBaI/5qpbLUouLM/DwlKwVDHQWltPyi3GIgOzo6WqlCCSSQk59YYmYCZBroKKQl5hSnxuooRCvlJCal5oDkM/PQZGOB8krFmel5"
        "iSWlRakgo6qBJlkpQIyD6LOCMWp1FCCy0UgWRYNsABsDUx0NtwYqVxtby/NmaxQsJP+3qfDbwEJ6++IgAAzbVgM="
    ),
    "81e8c3692b59d98102538b46/b3c006b656e3f97871857576257465c7.pack": (
        "eNqTYYCAEwenyoJoDiiGASYoPUu+0hEmpsk8g/3Gq6ZFMnj1PrCH6T1tFKKFrlcBxn+7MmDzAbZtYY9/VhS2lpaplqQeZ2JABWFX9h4zgLKn"
        "fr0QDxOH2V/tnygFom3QxF8c/rkYRPcmzQnYBRUTXGvEX61UllpUnJmfp2SlYKijoJSWX5RbDGRHR0crVSiBBHLyE0vMTIBMAx2FtMSc4tRY"
        "HYVopZzEpNQckHxmHppsLFBeqTgzPS+xpLQoFWRUNdAkKwWIcRB9VjBGrY4CRDYayaJokA1gY2Cqo+HWQOVqY2t53myNgoXw/zYV/gooe9FS"
        "xaMAUG5leg=="
    ),
    "b5b30519da1e46c3713616ff/4a3c318b2cdf1ab8c74caf81e6b5a21c.pack": (
        "eNqTYYCAEwenyoJoDihGB9y/3/LA2JrMM9hvvGpapADjv10Z4GVj2K1zX2rHcZ/1jc+2LpJhRNM/5/jLMgkoe3G9txJMXAZKm26V7ADbk1sa"
        "tAsqJrjWiL9aqSy1qDgzP0/JSsFQR0EpLb8otxjIjo6OVqpQAgnk5CeWmJkAmQY6CmmJOcWpsToK0Uo5iUmpOSD5zDw02VigvFJxZnpeYklp"
        "USrIqGqgSVYKEOMg+qxgjFodBYhsNJJF0SAbwMbAVEfDrYHK1cbW8rzZGgULyf9tKvw2sJDevjgIANhxV3Q="
    ),
    "b5b30519da1e46c3713616ff/db5172cca8c5abd81f499fb7f61a6064.pack": (
        "eNqTYYCAEwenyoJoDiiGAgdGKGM5z8FWmKAm8wz2G6+aFinA+G9XBtwOLDqz4ujqG/Ke87d/k0pIYWRABeclmnokoOzF9d5KMHEZKD3/43MB"
        "ED2TtTltF1RMcK0Rf7VSWWpRcWZ+npKVgqGOglJaflFuMZAdHR2tVKEEEsjJTywxMwEyDXQU0hJzilNjdRSilXISk1JzQPKZeWiysUB5peLM"
        "9LzEktKiVJBR1UCTrBQgxkH0WcEYtToKENloJIuiQTaAjYGpjoZbA5Wrja3lebM1ChaS/9tU+G1gIb19cRAA5jZZVw=="
    ),
}
STATES = {
    "generated": {
        "version": 1,
        "num_samples": 3,
        "order": {"content": "92ccd49c24d05a873d97a762", "labels": "750b16161126fefd69c731a6"},
        "seed": "0",
        "shuffle": False,
        "epoch": 0,
        "position": 1,
    },
    "cached": {
        "version": 1,
        "num_samples": 2,
        "order": {
            "content": "ea1578d189aefbbf4f169eb3",
            "labels": "750b16161126fefd69c731a6",
            "names": "590f9e2b8a8c15ae22c4ee1d",
        },
        "seed": "0",
        "shuffle": False,
        "epoch": 0,
        "position": 1,
    },
}
NAMES = """
AccessDeniedError AudioFolder BadDataError BadSample BadSampleWarning Batch BatchMap BlockShuffle Cache Cast Categorical
CenterCrop Client Coco ColorJitter ConvertBoxes Csv CutMix DecodeImage Epoch Feature FeedlineError FieldOptions
FieldSpec Filter GaussianBlur Generated Grayscale ImageFolder InvalidRequestError Join Jsonl Letterbox Limit LiveDataset
Map Mix MixUp MixUpOrCutMix Normalize Numpy NumpyMap OnRequest OneHot Parquet Pipeline PipelineError PipelineInfo
RandAugment RandomAffine RandomCrop RandomErasing RandomFlip RandomGrayscale RandomResizedCrop RandomRotation
RandomSolarize Resize Rows Sampling Server Split Stack StalledError Standardize StateMismatchError Stream StreamStats
TFDataset TFRecord TrivialAugmentWide UnavailableError VideoFolder View Views Warming WebDataset Zip connect serve
"""


def test_a_released_cache_is_served_whole_and_its_states_resume(serve, tmp_path):
    (file := tmp_path / "pipelines.py").write_text(PIPELINES)
    packs = {tmp_path / "cache/samples" / name: zlib.decompress(base64.b64decode(text)) for name, text in PACKS.items()}
    for path, data in packs.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    client = serve(file, cache_dir=tmp_path / "cache")

    for name, rows in {"generated": [(0.0, 1), (0.0, 2), (0.5, 2)], "cached": [(0.0, 0), (2.0, 1)]}.items():
        assert [(x["x"].item(), label.item()) for x, label in client.stream(name, batch_size=1)] == rows
        resumed = client.stream(name, batch_size=1, state=STATES[name])
        assert [(x["x"].item(), label.item()) for x, label in resumed] == rows[1:]
    # A pack that was computed again would have a record of its dependencies, and so other bytes.
    assert {path: path.read_bytes() for path in tmp_path.glob("cache/samples/*/*.pack")} == packs


def test_functions_that_mention_feedlines_names_keep_their_released_digests():
    def mentioning(x):
        return lambda: x

    things = [getattr(feedline if name in feedline.__all__ else fs, name) for name in NAMES.split()]
    digests = [identify(mentioning(thing)).values for thing in things]
    assert hashlib.sha256("".join(digests).encode()).hexdigest()[:16] == "acc092465f660b18"
