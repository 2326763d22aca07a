import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from feedline_server.core.errors import PipelineError
from feedline_server.sources import numpy_files
from feedline_server.sources.array_files import ArrayFile
from feedline_server.sources.numpy_files import Numpy
from tests.sources.reading import read_all

CUBE = np.arange(60).reshape(5, 4, 3)


def served(tmp_path, files, **options):
    for name, array in files.items():
        np.save(tmp_path / name, array)
    return read_all(Numpy(tmp_path, **options), tmp_path)


@pytest.mark.parametrize(
    "array",
    [CUBE.astype("u1"), CUBE.astype(">f4"), np.asfortranarray(CUBE), CUBE > 9, CUBE[:, 0, 0].astype("f2"), CUBE[:, :0]],
)
def test_an_array_keeps_its_values_shape_and_type(tmp_path, monkeypatch, array):
    monkeypatch.setattr(numpy_files, "_CHUNK_BYTES", 200)
    _, samples = served(tmp_path, {"a": array})
    assert_array_equal(samples.fields["data"], array.astype(array.dtype.newbyteorder("=")), strict=True)


def test_structured_arrays_give_a_field_for_each_member(tmp_path):
    dtype = [("box", ">i2", (2,)), ("name", ">U3"), ("raw", "S3"), ("day", "M8[D]")]
    _, samples = served(tmp_path, {"a": np.array([([1, 2], "é", b"a\0b", "1970-01-04")], dtype)})
    assert {name: column.tolist() for name, column in samples.fields.items()} == {
        "data.box": [[1, 2]],
        "data.name": ["é"],
        "data.raw": [b"a\0b"],
        "data.day": [3],
    }


def test_numbered_files_are_shards(tmp_path):
    _, samples = served(tmp_path, {"part-0": CUBE[:2], "part-1": CUBE[:0], "part-2": CUBE[2:]})
    assert_array_equal(samples.fields["data"], CUBE)


def test_differently_named_files_are_fields_unless_one_is_named(tmp_path):
    reader, samples = served(tmp_path, {"x_0": [1, 2], "x_1": [3], "y_0": [4, 5], "y_1": [6]})
    assert {name: column.tolist() for name, column in samples.fields.items()} == {"x": [1, 2, 3], "y": [4, 5, 6]}
    assert reader.files == [("x_0.npy", 2), ("x_1.npy", 1)]
    assert served(tmp_path, {}, field="all")[1].fields["all"].tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"x": [1, 2], "y": [1]}, r"x\.npy has 2, y\.npy has 1.*`field:`"),
        ({"x0": [1], "x1": [1], "y0": [1], "y2": [1]}, "do not pair up"),
        ({"x": np.array([{}], object)}, "pickled"),
        ({"x": [1j]}, "complex128"),
        ({"x": 1}, "single value"),
    ],
)
def test_what_is_ambiguous_or_unsafe_is_refused(tmp_path, files, message):
    with pytest.raises(PipelineError, match=message):
        served(tmp_path, files)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_gives_a_field_for_each_chosen_array(tmp_path, save):
    save(tmp_path / "a.npz", x_train=np.asfortranarray(CUBE), y_train=np.arange(5), y_test=[1])
    with pytest.raises(PipelineError, match=r"y_train has 5, y_test has 1.*`arrays:`"):
        served(tmp_path, {})
    with pytest.raises(PipelineError, match='did you mean "x_train"'):
        served(tmp_path, {}, arrays=["xtrain"])
    assert list(served(tmp_path, {}, arrays=["y_test"])[0].schema) == ["y_test"]
    assert_array_equal(served(tmp_path, {}, arrays={"image": "x_train", "label": "y_train"})[1].fields["image"], CUBE)


@pytest.mark.parametrize(("name", "save"), [("a.npy", np.save), ("a.npz", np.savez)])
@pytest.mark.parametrize("kept", [0, 20, -30])
def test_a_file_cut_short_is_named(tmp_path, name, save, kept):
    save(tmp_path / name, CUBE)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:kept])
    with pytest.raises(PipelineError, match=f"{name}:? cannot be read"):
        served(tmp_path, {})


def in_folders(tmp_path, names, **options):
    """Each file holds its own name."""
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / name, [name])
    return {name: column.tolist() for name, column in served(tmp_path, {}, **options)[1].fields.items()}


@pytest.mark.parametrize(
    "fields",
    [
        {"x": ["x/0", "x/1", "x/2"], "y": ["y/0", "y/1", "y/2"]},
        {"x": ["x/x_2", "x/x_10"], "y": ["y/y_02", "y/y_10"]},
        {"images": ["images/ann", "images/bob"], "masks": ["masks/ann", "masks/bob"]},
        {"x": ["1/x/0", "2/x/0"], "y": ["1/y/0", "2/y/0"]},
        {"x": ["ann/x", "bob/x"], "y": ["ann/y", "bob/y"]},
        {"data": ["2020/0", "2021/0"]},
        {"data": ["cat/0", "dog/1"]},
    ],
)
def test_folders_of_files_that_pair_up_are_fields(tmp_path, fields):
    assert in_folders(tmp_path, [name for names in fields.values() for name in names]) == fields


def test_a_file_without_its_partner_in_the_other_folder_is_refused(tmp_path):
    with pytest.raises(PipelineError, match="do not pair up"):
        in_folders(tmp_path, ["x/0", "x/1", "y/0", "y/2"])


def test_folders_that_may_be_fields_or_further_samples_need_a_setting(tmp_path):
    with pytest.raises(PipelineError, match=r"`arrays: \[a, b\]`.*`field:`"):
        in_folders(tmp_path, ["a/0", "b/0"])
    assert in_folders(tmp_path, [], arrays=["a", "b"]) == {"a": ["a/0"], "b": ["b/0"]}
    assert in_folders(tmp_path, [], field="all") == {"all": ["a/0", "b/0"]}


@pytest.mark.parametrize("order", ["C", "F"])
def test_rows_are_read_in_either_order_and_a_file_that_is_cut_meanwhile_is_refused(tmp_path, order):
    array = np.arange(24_000, dtype=">i4").reshape(4000, 2, 3)
    np.save(path := tmp_path / "a.npy", np.asarray(array, order=order))
    file = ArrayFile(path, "a.npy")
    assert np.array_equal(file.rows(5, 3000), array[5:3000])
    os.truncate(path, 200)
    with pytest.raises(PipelineError, match="cut short"):
        file.rows(3000, 4000)
