"""TFRecord files, from the path to the arrays."""

import numpy as np
import pytest

from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Field
from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.sources.records import tfrecord
from feedline_server.sources.records.tfrecord import TFRecord
from tests.requirements import shared_data
from tests.sources.reading import read_all
from tests.sources.records.shards import example, flip, sequence_example, write_records

INT64, FLOAT32, BYTES = np.dtype(np.int64), np.dtype(np.float32), np.dtype(bytes)
KINDS = {"int64_list": "int64", "float_list": "float32", "bytes_list": "string"}


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.setattr(tfrecord, "_BATCH_RECORDS", 2)
    return lambda records, **options: read_all(
        TFRecord(write_records(tmp_path / "shard", records), **options), tmp_path
    )


@pytest.mark.parametrize(
    "name", ["chicago-taxi", "fake-imagenet", "mnist", "penguin/Split-train", "penguin/Split-eval", "sequence-example"]
)
def test_real_files_equal_what_tensorflow_reads(tmp_path, name):
    tf = import_tensorflow()
    folder = shared_data(f"tfrecord/{name}")
    reader, samples = read_all(TFRecord(folder), tmp_path)
    paths = sorted(str(path) for path in folder.rglob("*") if path.is_file())
    records = (
        tf.data.TFRecordDataset(paths, "GZIP" if paths[0].endswith(".gz") else "").batch(10**5).get_single_element()
    )
    context, lists = {}, {}
    for message in map(tf.train.SequenceExample.FromString, records.numpy()[:300]):
        for key, feature in message.context.feature.items():
            context[key] = feature.WhichOneof("kind") or context.get(key)
        lists |= {key: steps.feature[0].WhichOneof("kind") for key, steps in message.feature_lists.feature_list.items()}
    specs = [
        {key: tf.io.RaggedFeature(KINDS[kind or "float_list"]) for key, kind in part.items()}
        for part in (context, lists)
    ]
    expected = tf.io.parse_sequence_example(records, *specs)[:2] if lists else [tf.io.parse_example(records, specs[0])]

    assert (len(reader), samples.bad) == (len(records), {})
    assert list(reader.schema) == sorted(context | lists)
    for key, ragged in (item for part in expected for item in part.items()):
        served, present, flat = samples.fields[key], ragged.row_lengths().numpy() > 0, ragged.flat_values.numpy()
        if key in samples.lengths:
            assert samples.lengths[key].tolist() == ragged.row_lengths().numpy().tolist()
            present = np.arange(served.shape[1]) < samples.lengths[key][:, None]
        elif not present.all():
            assert (served[~present] == b"" if flat.dtype == object else np.isnan(served[~present])).all()
        else:
            assert served.dtype == flat.dtype
        assert served[present].ravel().tolist() == flat.tolist()


def test_shapes_come_from_all_records_and_fields_are_sorted(serve):
    records = [example(one=[1], pair=[0.5, 1.5], some=[b"a"])] * 3
    reader, samples = serve([*records, example(a=[0.5], one=[2**62], pair=[0.5, 1.5], some=[b"a", b"b\0"])])
    shapes = {"a": Field(FLOAT32), "one": Field(INT64), "pair": Field(FLOAT32, (2,)), "some": Field(BYTES, (None,))}
    assert list(reader.schema.items()) == list(shapes.items())
    assert samples.fields["one"].tolist() == [1, 1, 1, 2**62]
    assert (samples.fields["some"][3].tolist(), samples.lengths["some"].tolist()) == ([b"a", b"b\0"], [1, 1, 1, 2])


def test_a_feature_that_is_absent_or_has_no_kind_is_a_missing_value(serve):
    records = [example(n=[1], pair=[0.5, 1.5], text=[b"a"]), example(n=None, pair=None, text=None), example()]
    _, samples = serve(records)
    np.testing.assert_array_equal(samples.fields["n"], [1, np.nan, np.nan])
    np.testing.assert_array_equal(samples.fields["pair"][1:], np.full((2, 2), np.nan))
    assert samples.fields["text"].tolist() == [b"a", b"", b""]
    assert serve(records, defaults={"n": -1})[1].fields["n"].tolist() == [1, -1, -1]
    with pytest.raises(PipelineError, match=r'"n" has missing values.*defaults'):
        serve(records, schema={"n": {"dtype": "int32"}})


def test_a_feature_list_has_a_step_on_its_first_axis(serve):
    reader, samples = serve([sequence_example({}, token=[[7]] * n, point=[[0.5, 1.5]] * n) for n in (1, 3, 2)])
    assert reader.schema == {"point": Field(FLOAT32, (None, 2)), "token": Field(INT64, (None,))}
    assert samples.fields["token"].tolist() == [[7, 0, 0], [7, 7, 7], [7, 7, 0]]


def test_a_declared_shape_holds_whatever_the_data_has(serve):
    schema = {"boxes": {"shape": [None, 4]}, "ids": {"shape": [None]}, "one": {"shape": [1], "dtype": "uint8"}}
    reader, samples = serve([example(boxes=[0.0, 0.0, 1.0, 1.0], ids=[3], one=[1], other=[1])] * 3, schema=schema)
    assert reader.schema == {
        "boxes": Field(FLOAT32, (None, 4)),
        "ids": Field(INT64, (None,)),
        "one": Field(np.dtype("u1"), (1,)),
    }
    assert samples.lengths["boxes"].tolist() == [1, 1, 1]


def test_shards_of_all_kinds_are_served_in_order_around_a_bad_record(tmp_path):
    images = [bytes([n]) * 3000 for n in range(6)]
    records = [example(image=[image], label=[n + 1]) for n, image in enumerate(images)]
    write_records(tmp_path / "a", records[:2], "GZIP")
    write_records(tmp_path / "b.tfrecord", [])
    flip(write_records(tmp_path / "c", records[2:5]), 4000)
    write_records(tmp_path / "d", records[5:], "ZLIB")
    (tmp_path / "features.json").write_text("{}")
    reader, samples = read_all(TFRecord(tmp_path), tmp_path)
    good = [0, 1, 2, 4, 5]
    assert (list(samples.bad), reader.keys(np.array([3]))) == ([3], ["c:1"])
    assert samples.fields["image"][good].tolist() == [images[n] for n in good]
    assert samples.fields["label"][good].tolist() == [1, 2, 3, 5, 6]
    assert reader.schema["label"] == Field(INT64)
