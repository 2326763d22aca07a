import json

import numpy as np
import pytest
from hypothesis import given, settings

from feedline_server.core.errors import PipelineError
from feedline_server.sources.records.webdataset import WebDataset
from tests.sources.records.shards import mutate, mutations, npy, parse, write_tar


@pytest.fixture
def read(tmp_path):
    return lambda members, **options: parse(WebDataset(write_tar(tmp_path / "shard", members), **options))


@pytest.mark.parametrize(
    ("names", "fields"),
    [
        ("0.jpg 1.PNG 2.webp", [{"image": "0.jpg"}, {"image": "1.PNG"}, {"image": "2.webp"}]),
        ("0.seg.png 0.jpg", [{"image": "0.jpg", "seg.png": "0.seg.png"}]),
        ("0.input.jpg", [{"image": "0.input.jpg"}]),
        ("0.l.jpg 0.r.jpg 1.l.jpg", [{"l.jpg": "0.l.jpg", "r.jpg": "0.r.jpg"}, {"l.jpg": "1.l.jpg"}]),
        (
            "0.png 0.jpg 1.png 1.jpg 2.png",
            [{"image": "0.jpg", "png": "0.png"}, {"image": "1.jpg", "png": "1.png"}, None],
        ),
        ("0.jpg 0.image 0.key 0.label", [{"image": "0.jpg", ".image": "0.image", ".key": "0.key", "label": "0.label"}]),
    ],
)
def test_the_samples_one_image_is_the_field_image(read, names, fields):
    rows = read({name: name.encode() for name in names.split()}).rows
    assert [row and {name: data.decode() for name, data in row.items() if name != "key"} for row in rows] == fields


def test_the_extension_gives_the_type(read):
    members = {
        "0.cls": b" 7\n",
        "0.id": b"-9007199254740993",
        "0.txt": "é\n".encode(),
        "0.json": b"{}",
        "0.pyd": b"\x80",
    }
    expected = {"key": "0", "label": 7, "id": -9007199254740993, "txt": "é\n", "json": "{}", "pyd": b"\x80"}
    assert read(members).rows == [expected]


@pytest.mark.parametrize("array", [np.float16(2), np.arange(6, dtype=">i2").reshape(2, 3).T, np.zeros((0, 4), bool)])
def test_an_npy_member_is_an_array(read, array):
    rows = read({"0.npy": npy(array), "1.txt": b"", "2.npy": npy(array)}).rows
    assert [row.get("npy") for row in rows] == [array.tolist(), None, array.tolist()]


def test_arrays_of_different_ranks_are_an_error(read):
    with pytest.raises(PipelineError, match=r'"0\.npy" in shard is float64 of shape \(2,\), but "1\.npy"'):
        read({"0.npy": npy(np.zeros(2)), "1.npy": npy(np.zeros((1, 2)))})


@pytest.mark.parametrize(
    ("name", "data", "reason"),
    [
        ("cls", b"cat", "corrupt"),
        ("cls", b"1_0", "corrupt"),
        ("cls", b"9" * 19, "corrupt"),
        ("cls", b"", "empty"),
        ("txt", b"\xe6", "corrupt"),
        ("npy", npy(np.array([{}])), "unsupported"),
        ("npy", npy(np.zeros(9))[:-1], "truncated"),
        ("npy", b"PK", "corrupt"),
    ],
)
def test_a_member_that_is_not_what_its_extension_says_is_a_bad_sample(read, name, data, reason):
    error = read({f"0.{name}": data, "1.cls": b"1"}).bad[0]
    assert error.reason == reason
    assert error.cause.startswith(f'offset 512: "0.{name}" ')


def test_no_mutation_of_an_array_file_raises(read):
    original = npy(np.arange(4, dtype=np.uint8).reshape(2, 2))

    @settings(derandomize=True, deadline=None, database=None, max_examples=60)
    @given(mutations(original))
    def check(mutation):
        assert read({"0.npy": mutate(original, mutation), "1.txt": b"next"}).rows[1] == {"key": "1", "txt": "next"}

    check()


def test_a_sample_without_the_image_or_label_of_a_later_shard_is_bad(tmp_path):
    first = write_tar(tmp_path / "first", {"0.jpg": b""})
    second = write_tar(tmp_path / "second", {"1.cls": b"1", "2.jpg": b"", "2.cls": b"2"})
    causes = {row: error.cause for row, error in parse(WebDataset([first, second])).bad.items()}
    assert causes == {0: 'offset 0: the sample "0" has no label', 1: 'offset 0: the sample "1" has no image'}
    assert list(parse(WebDataset([first, second], defaults={"label": -1})).bad) == [1]


def test_json_keys_become_fields(read):
    documents = [{"label": 3, "size": {"h": 2}, "tags": ["a"]}, {"label": 4}, {"size": 1}]
    members = {f"{n}.json": json.dumps(document).encode() for n, document in enumerate(documents)} | {"3.json": b"{"}
    rows = read(members, json_fields=["label", "size.h", "tags"]).rows
    lifted = [row and (row["label"], row.get("size.h"), row.get("tags")) for row in rows]
    assert lifted == [(3, 2, ["a"]), (4, None, None), None, None]


@pytest.mark.parametrize(
    ("key", "message"),
    [("a", "do not make one field"), ("b", "hold objects"), ("c", "no sample has"), ("key", "already")],
)
def test_a_json_key_that_cannot_be_a_field_is_an_error(read, key, message):
    with pytest.raises(PipelineError, match=message):
        read({"0.json": b'{"a": 1, "b": {"x": 1}}', "1.json": b'{"a": "one"}'}, json_fields=[key])


def test_dots_in_keys_are_explained(read):
    with pytest.raises(PipelineError, match="no dot in their key"):
        read({f"photo.{n}.jpg": b"" for n in range(1001)})
