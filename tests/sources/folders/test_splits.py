"""Which names stand for splits."""

import pytest

from feedline_server.sources.folders.splits import role_of


@pytest.mark.parametrize(
    ("role", "names"),
    [
        ("training", ["train", "Training", "train_small", "train2017"]),
        ("held out", ["val", "validation", "dev-clean", "testSet", "val_test"]),
        (None, ["photos", "latest", "contest", "trains", "train_eval"]),
    ],
)
def test_a_pipelines_name_says_what_it_is_for(role, names):
    assert [role_of(name) for name in names] == [role] * len(names)
