"""Which functions are certain to leave a label alone."""

from functools import partial

import pytest

from feedline_server.steps.numpy_map import passed_through


def in_place(record, rng):
    if rng.random() < 0.5:
        return record
    record["image"] = record["image"][::-1]
    return record


def rarely(record):
    if record["n"] == 3:
        record["label"] = 0
    return record


def by_another(record):
    rarely(record)
    return record


def by_an_inner_function(record):
    def own():
        return record

    own()["label"] = 0
    return record


def by_the_result(record):
    result = record | {"image": 0}
    result["label"] = 0
    return result


CERTAIN = [
    in_place,
    lambda record: record | {"image": 255 - record["image"]},
    lambda record: {**record, "image": 0, "more": record["n"]},
    lambda r: {"image": r["image"] + 1, "label": r["label"]},
]
UNCERTAIN = [
    rarely,
    by_another,
    by_an_inner_function,
    by_the_result,
    partial(in_place, rng=None),
    lambda record: record | {"label": 0},
    lambda record: record | {record["key"]: 0},
    lambda record: {**record, **record["more"]},
    lambda record: {"label": record["n"]},
    lambda record: {**record, "image": record["label"].fill(0)},
    lambda record: {**record, "image": record.update(label=0)},
    lambda record, other: other,
]


@pytest.mark.parametrize("function", CERTAIN + UNCERTAIN)
def test_only_a_function_whose_text_shows_it_passes_the_label_through(function):
    assert passed_through(function, ["label"]) == ({"label"} if function in CERTAIN else set())
