"""Datasets that Hugging Face's own package has written are served as it reads them, split by split."""

import json
import subprocess
import sys
import wave

import numpy as np
import pytest

from tests.pipelines.test_inference import whole
from tests.requirements import ROOT

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("datasets")
    subprocess.run([sys.executable, "-m", "tests.sources.hub.by_datasets", root], cwd=ROOT, check=True)
    return root


@pytest.mark.parametrize("layout", ["saved", "one_saved", "shards", "with_readme", "configurations", "captions"])
def test_samples_labels_and_class_names_are_the_same(serve, root, layout):
    expected = json.loads((root / f"{layout}.json").read_text())
    client = serve(root / layout)
    assert sorted(client.pipelines()) == sorted(expected)
    for name, split in expected.items():
        features, labels = whole(client, name)
        columns = split["columns"]
        if set(theirs := columns.pop("label", [-1])) == {-1}:
            assert labels is None
        else:
            assert (labels.tolist(), client.pipelines()[name].classes) == (theirs, split["classes"])
        assert {field: values.tolist() for field, values in features.items()} == columns


def test_sounds_are_the_same(serve, root):
    """`datasets` needs another package to decode them, so the `wave` module decodes the bytes that it has stored."""
    features, labels = whole(serve(root / "sounds"))
    assert labels.tolist() == [1, 0]
    for number, waveform in enumerate(features):
        with wave.open(str(root / f"sound-{number}.wav")) as file:
            np.testing.assert_array_equal(waveform, np.frombuffer(file.readframes(400), "<i2") / 32768)
