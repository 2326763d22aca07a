import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from feedline import FeedlineError, FieldSpec, PipelineInfo
from feedline._protocol.schema import DTYPES, info_from_message, info_to_message
from feedline._protocol.wire import CHUNK_BYTES, ChunkDecoder, Payload, encode
from feedline.v1 import feedline_pb2 as pb


def payload_of(*columns, **extras):
    rows = len(columns[0])
    return Payload(np.arange(rows), np.ones(rows, bool), list(columns), **extras)


def decoded(chunks, specs):
    decoder = ChunkDecoder(specs)
    *before, (payload,) = [decoder.feed(chunk) for chunk in chunks]
    assert not any(before)
    return payload


@given(st.sampled_from(list(DTYPES)), arrays.array_shapes(min_dims=0, min_side=0), st.data())
def test_every_dtype_and_shape_arrives_unchanged(name, shape, data):
    elements = {"str": st.text(), "bytes": st.binary()}.get(name)
    column = data.draw(arrays.arrays(name if elements is None else object, (3, *shape), elements=elements))
    specs = [FieldSpec("x", DTYPES[name], shape)]
    chunks = [chunk for chunk, _ in encode([payload_of(column, lengths={"x": np.array([1, 0, 2])})], specs)]
    payload = decoded(chunks, specs)
    np.testing.assert_array_equal(payload.arrays[0], column, strict=True)
    assert payload.lengths["x"].tolist() == [1, 0, 2]


@pytest.mark.parametrize(
    "size", [CHUNK_BYTES - 10, CHUNK_BYTES - 9, CHUNK_BYTES - 8, CHUNK_BYTES + 119, 3 * CHUNK_BYTES]
)
def test_chunks_are_plain_protobuf_of_bounded_size(size):
    column = np.random.default_rng(0).integers(0, 256, (1, size), np.uint8)
    specs = [FieldSpec("x", column.dtype, (None,))]
    chunks, lasts = zip(*encode([payload_of(column)], specs), strict=True)
    pieces = [pb.Chunk.FromString(chunk).data for chunk in chunks]
    assert b"".join(pieces) == bytes(8) + b"\1" + column.tobytes()
    assert max(map(len, pieces)) <= CHUNK_BYTES
    assert lasts == (*[False] * (len(chunks) - 1), True)
    assert np.array_equal(decoded(chunks, specs).arrays[0], column)


@pytest.mark.parametrize("unknown", [b"", b"\x78\x01"])
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 0, 1), (1, 0, 2)])
def test_a_chunk_may_have_its_fields_in_any_order_and_unknown_ones(order, unknown):
    specs = [FieldSpec("x", np.dtype(np.uint8), (200,))]
    ((chunk, _),) = encode([payload_of(column := np.arange(200, dtype=np.uint8)[None])], specs)
    message = pb.Chunk.FromString(chunk)
    parts = [pb.Chunk(headers=message.headers).SerializeToString(), pb.Chunk(data=message.data).SerializeToString()]
    parts.append(unknown)
    assert np.array_equal(decoded([b"".join(parts[index] for index in order)], specs).arrays[0], column)


@pytest.mark.parametrize("chunk", [b"\x12", b"\x12\x05ab", b"\x0a\x80", b"\x12" + b"\xff" * 12])
def test_a_chunk_that_is_cut_short_is_refused(chunk):
    with pytest.raises(FeedlineError, match="malformed"):
        ChunkDecoder([]).feed(chunk)


@pytest.mark.parametrize(
    ("rows", "array", "data"),
    [
        (1, {"dtype": "int8", "shape": [1, 2], "byte_size": 2}, b""),
        (1, {"dtype": "uint8", "shape": [2, 2], "byte_size": 4}, b""),
        (1, {"dtype": "uint8", "shape": [1, 2, 1], "byte_size": 2}, b""),
        (1, {"dtype": "uint8", "shape": [1, 2**50], "byte_size": 2}, b""),
        (1, {"dtype": "uint8", "shape": [1, 2**50], "byte_size": 2**50}, b""),
        (1, {"dtype": "uint8", "shape": [1, 2], "byte_size": 2}, bytes(12)),
    ],
)
def test_a_batch_that_is_not_as_declared_is_refused(rows, array, data):
    chunk = pb.Chunk(headers=[pb.BatchHeader(rows=rows, arrays=[pb.Array(**array)])], data=data)
    with pytest.raises(FeedlineError, match="malformed"):
        ChunkDecoder([FieldSpec("x", np.dtype(np.uint8), (None,))]).feed(chunk.SerializeToString())


@pytest.mark.parametrize(
    ("sent", "batch_size"), [([2**27], None), ([4, 4, 4], None), ([8], 4), ([3], 4), ([4, 4, 4], 4)]
)
def test_other_rows_than_were_asked_for_are_refused_from_the_header(sent, batch_size):
    chunk = pb.Chunk(headers=[pb.BatchHeader(rows=rows) for rows in sent])
    with pytest.raises(FeedlineError, match=r"rows where \d+ were asked for"):
        ChunkDecoder([], None, 10, batch_size).feed(chunk.SerializeToString())


def test_nested_fields_survive_the_protocol():
    a, b = FieldSpec("a", np.dtype(str), ()), FieldSpec("b", np.dtype(np.float32), (None, 3))
    info = PipelineInfo("p", None, (a, {"z": b, "y": (a,)}), None, ["x"], True, False, 0.1, {"names": "1"}, "2")
    assert info_from_message(pb.Pipeline.FromString(info_to_message(info).SerializeToString())) == info


@pytest.mark.parametrize(
    ("dtype", "shape", "rest", "data"),
    [
        ("uint8", [1, 0, 2**62, 2**62], {}, b""),
        ("bytes", [1, 0, 2**62, 2**62], {}, b""),
        ("uint8", [1, 0, *[1] * 70], {}, b""),
        ("uint8", [1, 0], {"errors": [pb.BadSample(row=1)]}, b""),
        ("uint8", [1, 0], {"lengths": [pb.Array(name="x", dtype="int64", shape=[1], byte_size=8)] * 2}, b""),
        ("bytes", [1, 4], {}, np.full(4, 2**62).tobytes()),
    ],
)
def test_the_client_refuses_sizes_that_only_seem_to_add_up(dtype, shape, rest, data):
    header = pb.BatchHeader(rows=1, arrays=[pb.Array(dtype=dtype, shape=shape, byte_size=len(data))], **rest)
    decoder = ChunkDecoder([FieldSpec("x", np.dtype(dtype), (None,) * (len(shape) - 1))])
    with pytest.raises(FeedlineError, match="malformed"):
        decoder.feed(pb.Chunk(headers=[header], data=bytes(9) + data).SerializeToString())


@pytest.mark.parametrize(
    ("rows", "left_out", "bad_rows", "is_sound"),
    [
        (2, 2, [0, 3], True),
        (1, 3, [0, 1, 2, 3], True),
        (2, 1, [0], False),
        (2, 2, [0], False),
        (2, 2, [0, 4], False),
        (0, 4, [0, 1, 2, 3], False),
    ],
)
def test_a_batch_may_be_short_only_by_its_bad_samples_and_never_empty(rows, left_out, bad_rows, is_sound):
    header = pb.BatchHeader(rows=rows, rows_left_out=left_out, errors=[pb.BadSample(row=row) for row in bad_rows])
    chunk, decoder = pb.Chunk(headers=[header], data=bytes(9 * rows)).SerializeToString(), ChunkDecoder([], None, 8, 4)
    if is_sound:
        assert [(len(payload.ids), payload.rows_asked) for payload in decoder.feed(chunk)] == [(rows, 4)]
    else:
        with pytest.raises(FeedlineError, match="malformed"):
            decoder.feed(chunk)
