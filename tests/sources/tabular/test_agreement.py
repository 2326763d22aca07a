"""A field has one type in a training pipeline and in those that are held out from it."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline_server as fs


def served(serve, sources):
    client = serve({name: fs.Pipeline(source, shuffle=False) for name, source in reversed(sources.items())})
    return {name: client.peek(name).features["x"] for name in sources}


@pytest.mark.parametrize(
    ("cells", "dtype"),
    [
        ({"train": ["37.7749295"], "validation": ["0.1"], "test": ["3"]}, "float64"),
        ({"train": ["0.1"], "validation": ["37.7749295"], "test": ["0.3"]}, "float64"),
        ({"train": ["0.1"], "test": ["123456789"]}, "float64"),
        ({"train": ["0.1"], "test": ["3"]}, "float32"),
        ({"train": ["1", "NA"], "test": ["3"]}, "float32"),
        ({"train": ["007"], "test": ["12", "1.50"]}, "object"),
    ],
    ids=str,
)
def test_text_files_agree_and_keep_their_values(serve, tmp_path, cells, dtype):
    for name, column in cells.items():
        (tmp_path / f"{name}.csv").write_text("x,label\n" + "".join(f"{cell},cat\n" for cell in column))
    for name, column in served(serve, {name: fs.Csv(tmp_path / f"{name}.csv") for name in cells}).items():
        expected = cells[name] if dtype == "object" else [float(cell.replace("NA", "nan")) for cell in cells[name]]
        np.testing.assert_array_equal(column, np.array(expected, dtype), strict=True)


@pytest.mark.parametrize(
    ("train", "test", "unit"),
    [
        (np.array(["2024-01-01"], "M8[ms]"), np.array(["2024-01-02"], "M8[ns]"), "ms"),
        (np.array(["2024-01-01"], "M8[us]"), np.array(["9999-12-31"], "M8[us]"), "us"),
    ],
)
def test_times_have_one_unit(serve, tmp_path, train, test, unit):
    times = {"train": train, "test": test}
    for name, column in times.items():
        pq.write_table(pa.table({"x": column}), tmp_path / name, use_deprecated_int96_timestamps=unit == "us")
    for name, column in served(serve, {name: fs.Parquet(tmp_path / name) for name in times}).items():
        np.testing.assert_array_equal(column.view(f"M8[{unit}]"), times[name])


def test_held_out_labels_may_be_the_numbers_of_the_training_classes(serve, tmp_path):
    (tmp_path / "train.csv").write_text("x,label\n1,bird\n2,cat\n3,dog\n")
    (tmp_path / "val.csv").write_text("x,label\n1,0\n2,2\n")
    client = serve({name: fs.Pipeline(fs.Csv(tmp_path / f"{name}.csv")) for name in ("train", "val")})
    assert client.peek("val").labels.tolist() == [0, 2]


def test_held_out_fractions_and_gaps_are_kept_beside_whole_numbers_in_training(serve, tmp_path):
    (tmp_path / "train.csv").write_text("x,n\n1,1\n2,1\n")
    (tmp_path / "test.csv").write_text("x,n\n1.5,1\n,1\n16777217,1\n")
    columns = served(serve, {name: fs.Csv(tmp_path / f"{name}.csv") for name in ("train", "test")})
    np.testing.assert_array_equal(columns["train"], np.array([1, 2]), strict=True)
    np.testing.assert_array_equal(columns["test"], np.array([1.5, np.nan, 16777217]), strict=True)
