"""The loop that people really write, with no mask, counts each readable sample once."""

import json
from itertools import combinations

import grpc
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import feedline
import feedline_server as fs
from feedline._protocol.layout import Layout
from feedline._protocol.schema import leaves
from feedline._protocol.wire import ChunkDecoder
from feedline.v1 import feedline_pb2 as pb
from feedline_server.host.tensorflow import import_tensorflow
from tests.api.rpc.calls import ask
from tests.folders import file_of, label_of, numbered_folder, numbers_in

pytestmark = pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")

# By the number of samples. Some are bad at the very end, and some in runs that are longer than a batch.
BAD = {1: (), 2: (1,), 5: (), 9: (), 10: (0, 1, 2, 3), 13: (12,), 21: (4, 5, 6, 17, 18, 19, 20), 25: (), 33: (7, 30)}


def photos(root, count):
    """One job makes each step, and streams share its rows."""
    numbered_folder(root, count)
    for number in BAD[count]:
        file_of(root, number).write_bytes(b"not an image")
    return fs.ImageFolder(root)


def table(root, count):
    """One job makes several steps."""
    root.mkdir()
    rows = [f"{number},{number % 3}" + ",extra" * (number in BAD[count]) for number in range(count)]
    (root / "table.csv").write_text("\n".join(["n,label", *rows]))
    return fs.Csv(root / "table.csv", header=True, delimiter=",", skip_rows=0)


def sentences(root):
    """Sentence n has n + 1 words."""
    rows = [json.dumps({"words": [number] * (number + 1)}) for number in range(5)]
    (root / "sentences.jsonl").write_text("\n".join(rows))
    return fs.Jsonl(root / "sentences.jsonl")


def refuse_the_longest(record):
    if len(record["words"]) == 5:
        raise ValueError("too long")
    return record


def add_batch_size(features, labels):
    tf = import_tensorflow()
    return {"image": features, "rows": tf.zeros_like(labels) + tf.size(labels, tf.int64)}, labels


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    root, crop = tmp_path_factory.mktemp("data"), [fs.RandomCrop(8)]
    folders = {count: photos(root / f"photos{count}", count) for count in BAD}
    pipelines = {
        **{f"photos{count}": fs.Pipeline(source, crop) for count, source in folders.items()},
        **{f"table{count}": fs.Pipeline(table(root / f"table{count}", count), features="n") for count in BAD},
        "mixup": fs.Pipeline(folders[33], crop, batch_steps=[fs.MixUp()]),
        "cutmix": fs.Pipeline(folders[33], crop, batch_steps=[fs.CutMix()]),
        "batch_map": fs.Pipeline(folders[21], crop, batch_steps=[fs.BatchMap(add_batch_size)]),
        "views": fs.Pipeline(folders[33], [fs.Views([crop, crop])]),
        "balanced": fs.Pipeline(folders[33], crop, sampling="balanced"),
        "sentences": fs.Pipeline(sentences(root), [fs.NumpyMap(refuse_the_longest, on_error="fill")]),
    }
    with fs.serve(pipelines, cache_dir=root / "cache") as server, feedline.connect(server.target) as client:
        client.server = server
        yield client


def ranks(client, name, world_size, **options):
    return [client.stream(name, rank=rank, world_size=world_size, **options) for rank in range(world_size)]


def ids_by_step(streams):
    return [[batch.ids.tolist() for batch in step] for step in zip(*streams, strict=True)]


layouts = st.tuples(st.integers(1, 6), st.integers(1, 5))
# A run is cut so many steps before the end of its epoch, which is where steps are spread.
runs = st.lists(st.tuples(layouts, st.sampled_from([1, 1, 2, 3, 6])), max_size=3)


@settings(max_examples=100)
@given(st.sampled_from(["photos", "table"]), st.sampled_from(list(BAD)), runs, layouts, st.booleans())
@example("photos", 9, [((2, 4), 1)], (2, 4), False)
@example("table", 25, [((6, 4), 1)], (2, 5), True)
@example("table", 21, [((5, 2), 2), ((2, 5), 1)], (1, 4), False)
def test_interrupted_runs_give_each_readable_sample_once_and_a_filler_only_for_want_of_a_row(
    client, kind, count, cut_runs, last_layout, shuffle
):
    state, served, reported = None, [], []
    for (batch_size, world_size), steps_left in [*cut_runs, (last_layout, 0)]:
        options = {"batch_size": batch_size, "shuffle": shuffle, "state": state}
        left = count - len(served) - len(reported)
        is_bound_to_fill = left < world_size or (batch_size == 1 and left % world_size > 0)
        if is_bound_to_fill and not shuffle:
            with pytest.raises(feedline.InvalidRequestError, match=r'remainder="pad".*batch\.valid'):
                ranks(client, f"{kind}{count}", world_size, **options)
            options["_masked"] = True
        streams = ranks(client, f"{kind}{count}", world_size, **options)
        epochs = [next(stream.by_epoch()) for stream in streams]
        (length,) = set(map(len, epochs))
        assert length == -(-left // (batch_size * world_size))

        numbers = []
        for step in range(length - steps_left):
            batches = [next(epoch) for epoch in epochs]
            numbers += {batch.step for batch in batches}
            for batch in batches:
                assert 1 <= len(batch.ids) <= batch_size
                assert (numbers_in(batch.features) if kind == "photos" else batch.features).tolist() == list(batch.ids)
                assert batch.labels.tolist() == [label_of(n, count) if kind == "photos" else n % 3 for n in batch.ids]
                reported += [error.id for error in batch.errors]
                if batch.valid.all():
                    served += batch.ids.tolist()
                else:
                    assert batch.valid.tolist() == [False]
                    assert batch.errors or (is_bound_to_fill and step == length - 1)
        assert np.diff(numbers).tolist() == [1] * (len(numbers) - 1)
        assert steps_left or all(next(epoch, None) is None for epoch in epochs)
        (saved,) = {json.dumps(stream.state_dict()) for stream in streams}
        state = json.loads(saved)

    assert sorted(served) == sorted(set(range(count)) - set(BAD[count]))
    assert sorted(reported) == list(BAD[count])
    assert (state["epoch"], state["position"]) == (1, 0)


@pytest.mark.parametrize("name", ["photos9", "table9"])
def test_the_last_two_steps_are_spread_so_that_every_rank_has_rows(client, name):
    streams = ranks(client, name, 4, batch_size=2, shuffle=False, epochs=2)
    assert ids_by_step(streams) == [[[0], [1], [2], [3]], [[4, 5], [6], [7], [8]]] * 2
    assert [(len(stream), stream.stats().samples) for stream in streams] == [(4, 6), (4, 4), (4, 4), (4, 4)]


def test_a_state_from_before_a_last_step_that_was_not_spread_is_resumed(client):
    """Earlier releases saved such states, and padded streams do."""
    state = next(client.stream("photos9", batch_size=2, rank=0, world_size=4, remainder="pad")).state
    batches = [batch for stream in ranks(client, "photos9", 4, batch_size=2, state=state) for batch in stream]
    assert [batch.valid.tolist() for batch in batches] == [[True], [False], [False], [False]]
    assert batches[0].ids[0] == next(client.stream("photos9", batch_size=9)).ids[-1]


def test_an_unshuffled_stream_is_refused_for_the_epochs_that_it_will_read_only(client):
    options = {"batch_size": 1, "rank": 0, "world_size": 2, "shuffle": False}
    state = next(client.stream("table9", batch_size=1, shuffle=False)).state
    assert len(list(client.stream("table9", state=state, **options))) == 4
    assert not list(client.stream("table9", epochs=0, **options))
    with pytest.raises(feedline.InvalidRequestError, match="2 ranks with batch_size=1 cannot share 9 samples"):
        client.stream("table9", state=state, epochs=2, **options)


def test_a_bad_sample_shortens_its_batch_and_is_listed_and_warned_about(client):
    with feedline.connect(client.server.target) as fresh, pytest.warns(feedline.BadSampleWarning) as warned:
        batches = list(fresh.stream("photos21", batch_size=4, shuffle=False))
    assert [batch.ids.tolist() for batch in batches[:5]] == [[0, 1, 2, 3], [7], [8, 9, 10, 11], [12, 13, 14, 15], [16]]
    assert [(error.row, error.id) for error in batches[1].errors] == [(0, 4), (1, 5), (2, 6)]
    assert (batches[5].valid.tolist(), [error.id for error in batches[5].errors]) == ([False], [20])
    outcomes = [str(warning.message).split(" the bad sample")[0] for warning in warned]
    assert outcomes == ["photos21: leaving out"] * 6 + ["photos21: a filler stands in for"]


def test_streams_that_share_rows_each_get_their_own_remainder(client):
    options = {"batch_size": 8, "shuffle": False, "seed": 5}
    streams = [client.stream("photos33", remainder=remainder, **options) for remainder in ("keep", "pad", "keep")]
    for step in zip(*streams, strict=True):
        assert len(step[1].ids) == 8
        for one, other in combinations(step, 2):
            assert np.array_equal(one.features[one.valid], other.features[other.valid])


@pytest.mark.parametrize("name", ["mixup", "cutmix"])
@pytest.mark.parametrize("batch_size", [2, 7])
def test_the_real_rows_of_a_short_batch_are_mixed_as_in_a_padded_one(client, name, batch_size):
    options = {"batch_size": batch_size, "shuffle": False}
    for short, full in zip(
        client.stream(name, **options), client.stream(name, remainder="pad", **options), strict=True
    ):
        assert short.ids.tolist() == full.ids[full.valid].tolist()
        assert np.array_equal(short.features, full.features[full.valid])
        assert np.array_equal(short.labels, full.labels[full.valid])


def test_a_batch_step_sees_only_the_rows_that_are_sent(client):
    batches = list(client.stream("batch_map", batch_size=4, shuffle=False))
    assert [batch.features["rows"].tolist() for batch in batches] == [[4] * 4, [1], [4] * 4, [4] * 4, [1], [1]]


def test_all_views_of_a_bad_sample_are_left_out(client):
    batch = client.peek("views", 9)
    assert batch.ids.tolist() == [0, 1, 2, 3, 4, 5, 6, 8]
    assert [numbers_in(view).tolist() for view in batch.features] == [batch.ids.tolist()] * 2


def test_a_weighted_order_loses_only_the_positions_of_its_bad_samples(client):
    padded = next(client.stream("balanced", batch_size=33, remainder="pad"))
    steps = ids_by_step(ranks(client, "balanced", 4, batch_size=8))
    assert not padded.valid.all()
    assert [number for step in steps for ids in step for number in ids] == padded.ids[padded.valid].tolist()


def test_a_batch_is_padded_to_the_longest_of_the_rows_that_stay(client):
    batch = client.peek("sentences", 5)
    assert batch.features["words"].tolist() == [[0, 0, 0, 0], [1, 1, 0, 0], [2, 2, 2, 0], [3, 3, 3, 3]]
    assert batch.lengths["words"].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("name", ["photos21", "table21"])
@pytest.mark.parametrize(
    ("remainder", "expected"),
    [
        ("REMAINDER_KEEP", [[None, None, 7, 8, 9], [15, 16, None, None, None], [None]]),
        ("REMAINDER_EXACT", [[7, 8, 9], [13, 14, 15], [None]]),
    ],
)
def test_one_call_for_a_whole_epoch_gets_what_the_protocol_describes(client, name, remainder, expected):
    """Clients of the first release ask for REMAINDER_KEEP. None stands for a filler."""
    request = pb.ReadBatchesRequest(
        pipeline=name, batch_size=5, rank=1, world_size=2, steps=3, shuffle=False, remainder=remainder
    )
    with grpc.insecure_channel(client.server.target) as channel:
        _, _, chunks = ask(channel, "ReadBatches", request)
    info = client.pipelines()[name]
    decoder = ChunkDecoder(leaves(info.features, info.labels))
    payloads = [payload for event in map(decoder.feed, chunks) if isinstance(event, list) for payload in event]
    received = [np.where(payload.valid, payload.ids, None).tolist() for payload in payloads]
    assert received == expected


def test_a_server_of_the_first_release_refuses_with_advice_and_still_pads(client, monkeypatch):
    def first_release(*arguments, from_wire=Layout.from_wire):
        if arguments[4] > pb.ReadBatchesRequest.REMAINDER_DROP:
            raise feedline.InvalidRequestError(f"unknown remainder {arguments[4]}")
        return from_wire(*arguments)

    monkeypatch.setattr(Layout, "from_wire", first_release)
    with pytest.raises(feedline.InvalidRequestError, match=r'earlier release.*Upgrade the server.*remainder="pad"'):
        client.peek("table9")
    assert next(client.stream("table9", batch_size=12, remainder="pad")).valid.sum() == 9
