"""Empty labels, and missing values under `stack`, `standardize` and `cast`."""

import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline_server as fs
from feedline_server.core.errors import PipelineError
from tests.sources.records.shards import example, write_records, write_tar


def source_of(format, rows, folder, name="rows", **options):
    path = folder / f"{name}.{format}"
    if format == "rows":
        return fs.Rows(rows, **options)
    if format == "csv":
        lines = [rows[0], *(["" if value is None else str(value) for value in row.values()] for row in rows)]
        path.write_text("".join(",".join(line) + "\n" for line in lines))
    elif format == "jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    elif format == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif format == "tfrecord":
        rows = [{k: v.encode() if isinstance(v, str) else v for k, v in row.items()} for row in rows]
        write_records(path, [example(**{k: [v] for k, v in row.items() if v is not None}) for row in rows])
    else:
        write_tar(path, {f"{n}.json": json.dumps(row).encode() for n, row in enumerate(rows)})
        options["json_fields"] = list(rows[0])
    kinds = {"csv": fs.Csv, "jsonl": fs.Jsonl, "parquet": fs.Parquet, "tfrecord": fs.TFRecord, "tar": fs.WebDataset}
    return kinds[format](path, **options)


def labelled(*labels):
    return [{"x": number, "y": label} for number, label in enumerate(labels)]


def pipeline(source, steps=(), **options):
    return fs.Pipeline(source, steps, **{"labels": "y", "shuffle": False, "max_bad_fraction": 0.9, **options})


def batch_of(client, name="train"):
    """All samples, with fillers in the places of the bad ones."""
    with client.stream(name, batch_size=client.pipelines()[name].num_samples, remainder="pad") as stream:
        return next(iter(stream))


pytestmark = pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")
FORMATS = ["csv", "jsonl", "parquet", "tfrecord", "tar", "rows"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("labels", "expected", "classes"),
    [
        (["dog", None, "cat", ""], [1, 0], ["cat", "dog"]),
        ([7, None, 0, None], [7, 0], None),
        ([0.5, None, 2.0, math.nan], [0.5, 2.0], None),
    ],
    ids=["text", "whole", "fractions"],
)
def test_an_empty_label_is_a_bad_sample(serve, tmp_path, format, labels, expected, classes):
    client = serve(pipeline(source_of(format, labelled(*labels), tmp_path), features="x"))
    batch = batch_of(client)
    assert batch.valid.tolist() == [True, False, True, False]
    assert repr(batch.labels[batch.valid].tolist()) == repr(expected)
    assert client.pipelines()["train"].classes == classes


@pytest.mark.parametrize("format", ["csv", "jsonl", "parquet", "rows"])
@pytest.mark.parametrize("labels", [["cat", "dog"], [0, 1], [0.5, 1.5]], ids=str)
def test_a_split_whose_labels_are_all_empty_is_served_without_them(serve, tmp_path, format, labels):
    rows = {"train": labelled(*labels), "test": labelled(None, None)}
    sources = {name: source_of(format, rows[name], tmp_path, name) for name in rows}
    client = serve({name: pipeline(source, features=fs.Stack("*")) for name, source in sources.items()})
    batch = batch_of(client, "test")
    assert (batch.features.tolist(), batch.labels, batch.valid.all()) == ([[0], [1]], None, True)


def test_a_tar_whose_labels_are_all_empty_files_is_served_without_them(serve, tmp_path):
    path = write_tar(tmp_path / "test.tar", {"0.txt": b"a", "0.cls": b"", "1.txt": b"b", "1.cls": b""})
    batch = batch_of(serve(fs.Pipeline(fs.WebDataset(path), features="txt", shuffle=False)))
    assert (batch.features.tolist(), batch.labels, batch.valid.all()) == (["a", "b"], None, True)


def test_an_empty_label_is_bad_among_several_and_after_steps(serve, tmp_path):
    source = fs.Rows([{"x": 0, "y": "a", "z": 1}, {"x": 1, "y": "", "z": 2}, {"x": 2, "y": "b", "z": None}])
    client = serve(
        {
            "stacked": pipeline(source, features="x", labels=fs.Stack("z")),
            "numbered": pipeline(source, [fs.Categorical("y"), fs.Cast("int32", fields="z")], labels=["y", "z"]),
            "mapped": pipeline(source, [fs.NumpyMap(lambda row: {**row, "z": row["z"] * 2})], labels="z"),
            "balanced": pipeline(source, sampling={"balance": True}, shuffle=True),
            "cached": pipeline(source, [fs.Cache()]),
            "mixed": pipeline(fs.Mix([source, fs.Rows([{"x": 3, "y": "b", "z": 1}], classes=["a", "b"])])),
        }
    )
    assert batch_of(client, "stacked").valid.tolist() == [True, True, False]
    assert batch_of(client, "numbered").valid.tolist() == [True, False, False]
    assert client.pipelines()["numbered"].vocabularies == {"y": ["a", "b"]}
    assert batch_of(client, "mapped").valid.tolist() == [True, True, False]
    assert set(batch_of(client, "balanced").ids.tolist()) == {0, 2}
    assert batch_of(client, "cached").valid.tolist() == [True, False, True]
    assert batch_of(client, "mixed").valid.tolist() == [True, False, True, True]
    assert client.pipelines()["mixed"].classes == ["a", "b"]


def has_y(row):
    return not np.isnan(row["y"])


def test_empty_labels_may_be_filled_asked_for_or_filtered_out(serve):
    client = serve(
        {
            "filled": pipeline(fs.Rows(labelled(1, None), defaults={"y": -1})),
            "nan": pipeline(fs.Rows(labelled(1, None), defaults={"y": math.nan})),
            "class": pipeline(fs.Rows(labelled("a", None), defaults={"y": ""})),
            "filtered": pipeline(fs.Rows(labelled(1, None)), [fs.Filter(has_y)]),
        }
    )
    for name, expected in {"filled": [1, -1], "nan": [1, math.nan], "class": [1, 0], "filtered": [1]}.items():
        batch = batch_of(client, name)
        np.testing.assert_array_equal(batch.labels[batch.valid], expected)


@pytest.mark.parametrize("labels", [["1", "2", "3", "?"], ["1.5", "2.5"]], ids=str)
def test_text_that_spells_quantities_becomes_classes_only_when_told(serve, labels):
    with pytest.raises(PipelineError, match=r'"y" is text that is mostly numbers.*`dtypes'):
        serve(pipeline(fs.Rows(labelled(*labels))))
    assert serve(pipeline(fs.Rows(labelled(*labels), dtypes={"y": "str"}))).pipelines()["train"].classes == labels


GAPS = [{"x": 1.0, "y": 0}, {"x": None, "y": 1}, {"x": 3.0, "y": 0}]
USES = {
    "stack": ({"features": fs.Stack("x")}, [1, 2, 3]),
    "standardize": ({"features": "x", "steps": [fs.Standardize()]}, [-(1.5**0.5), 0, 1.5**0.5]),
    "cast": ({"features": "x", "steps": [fs.Cast("int32", fields="x")]}, [1, 2, 3]),
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("use", USES)
def test_missing_values_need_defaults(serve, tmp_path, format, use):
    options, expected = USES[use]
    with pytest.raises(PipelineError, match=r'"x" has missing values, the first in .*:1\. .*`defaults'):
        serve(pipeline(source_of(format, GAPS, tmp_path), **options))
    client = serve(pipeline(source_of(format, GAPS, tmp_path, defaults={"x": 2}), **options))
    np.testing.assert_allclose(batch_of(client).features.ravel(), expected, rtol=1e-6)


@pytest.mark.parametrize("nan", [".nan", "nan"])
def test_defaults_may_ask_for_nan(serve, tmp_path, nan):
    source_of("csv", GAPS, tmp_path)
    (file := tmp_path / "pipelines.yaml").write_text(
        f"pipelines: {{train: {{source: {{type: csv, path: rows.csv, defaults: {{x: {nan}}}}}, labels: y, "
        "steps: [standardize], features: {stack: x}, shuffle: false}}"
    )
    np.testing.assert_array_equal(batch_of(serve(file)).features.ravel(), [-1, np.nan, 1])


def test_a_stored_nan_and_a_missing_time_are_missing_values(serve, tmp_path):
    np.save(tmp_path / "a.npy", [[1, 2], [3, np.nan]])
    with pytest.raises(PipelineError, match=r'"data" has missing values, the first in a\.npy:1'):
        serve(fs.Pipeline(fs.Numpy(tmp_path / "a.npy"), features=fs.Stack("data")))
    times = fs.Rows([{"t": time} for time in np.array(["2024", "NaT"], "M8[s]")])
    with pytest.raises(PipelineError, match='"t" has missing values'):
        serve(fs.Pipeline(times, [fs.Standardize(fill_missing=True)]))


def fill(row):
    return {**row, "x": np.nan_to_num(row["x"])}


def test_only_gaps_that_reach_the_stack_are_refused(serve):
    source, stack = fs.Rows(GAPS), fs.Stack("x")
    assert batch_of(serve(pipeline(source, [fs.Filter(lambda row: row["x"] > 0)], features=stack))).features.size == 2
    assert batch_of(serve(pipeline(source, [fs.NumpyMap(fill)], features=stack))).features.tolist() == [[1], [0], [3]]
    with pytest.raises(PipelineError, match="has missing values"):
        serve(pipeline(source, [fs.NumpyMap(lambda row: row)], features=stack))
