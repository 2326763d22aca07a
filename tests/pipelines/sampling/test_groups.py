"""Groups of samples of like length: the order itself, and what trainers see of it."""

import json
from collections import Counter
from dataclasses import replace

import hypothesis
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline
import feedline_server as fs
from feedline.v1 import feedline_pb2 as pb
from feedline_server.core.keyed import RandomKeys
from feedline_server.pipelines.sampling.groups import GroupedOrder
from feedline_server.sources.tabular.reader import TableReader
from tests.requirements import shared_data
from tests.sources.media.recordings import write_wav
from tests.sources.records.shards import write_tar

pytestmark = pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")

LENGTHS = np.random.default_rng(0).lognormal(3.5, 0.5, 150).astype(int)
BAD = {7, 90}


def groups_of(order, seed=0, epoch=0):
    count = max(len(order.sizes) // order.group_size, 1)
    return [order.group_at(seed, epoch, number * order.group_size, shuffle=True).ids for number in range(count)]


def write_lengths(path, lengths, bad=()):
    """Each sample's tokens are its own number."""
    lines = ("{" if n in bad else json.dumps({"tokens": [n] * int(size), "n": n}) for n, size in enumerate(lengths))
    path.write_text("\n".join(lines))
    return fs.Jsonl(path)


def grouped(source, *steps, group_size=24, **options):
    return fs.Pipeline(source, steps, shuffle={"group_by": "length", "group_size": group_size}, **options)


def padding(batches, name):
    lengths = [batch.lengths[name] for batch in batches]
    return 1 - sum(map(np.sum, lengths)) / sum(len(each) * each.max() for each in lengths)


def test_the_order_is_pinned():
    order = GroupedOrder(np.arange(23, dtype=np.uint8) * 7 % 23 + 100, 4)
    expected = [0, 20, 10, 7, 17, 4, 14, 1, 11, 21, 18, 5, 19, 16, 3, 13, 8, 15, 2, 12, 9, 22, 6]
    assert np.concatenate(groups_of(order, 5, 2)).tolist() == expected
    large = GroupedOrder((np.arange(200_000) * 7919 % 1000).astype(np.uint16), 256)
    firsts = [large.group_at(5, 2, position, shuffle=True).ids[:2].tolist() for position in (300, 199_999)]
    assert firsts == [[67725, 194688], [39448, 24559]]


@given(st.integers(1, 300), st.integers(1, 40), st.sampled_from([0, 2**64 - 1]), st.integers(0, 3))
def test_groups_have_each_sample_once_and_do_not_overlap_in_length(count, group_size, seed, epoch):
    sizes = 1.1 ** np.random.default_rng(count).integers(50, 90, count)
    groups = groups_of(GroupedOrder(sizes := sizes.astype(np.uint16), group_size), seed, epoch)
    assert sorted(np.concatenate(groups)) == [*range(count)]
    assert {len(group) for group in groups[:-1]} <= {group_size}
    by_length = np.concatenate(sorted((sizes[group] for group in groups), key=lambda each: (each[0], each[-1])))
    assert by_length.tolist() == sorted(sizes)


def test_each_window_rearranges_its_own_part_of_the_plain_order():
    order = GroupedOrder(np.random.default_rng(0).integers(1, 999, count := 150_001).astype(np.uint16), 1000)
    ids, plain = np.concatenate(groups_of(order)), RandomKeys(0, 0, np.arange(count)).shuffled(count)
    assert [*map(order.window_start, (0, 64_999, 65_000, count - 1))] == [0, 0, 65_000, 65_000]
    for window in (slice(65_000), slice(65_000, None)):
        assert np.array_equal(np.sort(ids[window]), np.sort(plain[window]))
    assert abs(np.corrcoef(order.sizes[ids[::1000]], np.arange(151))[0, 1]) < 0.25


def test_bad_samples_are_spread_over_the_groups():
    sizes = np.where(np.arange(3200) % 10, np.arange(3200), 0).astype(np.uint16)
    assert max((sizes[group] == 0).sum() for group in groups_of(GroupedOrder(sizes, 32))) <= 16


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    """Two servers, each with its own copy of the data and its own cache."""

    def serve(threads):
        root = tmp_path_factory.mktemp("data")
        pipeline = grouped(write_lengths(root / "rows.jsonl", LENGTHS, BAD), features="tokens", labels="n")
        return fs.serve({"train": pipeline}, threads=threads, cache_dir=root / "cache")

    with serve(2) as one, serve(1) as other, feedline.connect(one.target) as a, feedline.connect(other.target) as b:
        a.server = one
        yield a, b


def ranks_of(client, layout, **options):
    world_size, batch_size = layout
    return [client.stream(batch_size=batch_size, rank=n, world_size=world_size, **options) for n in range(world_size)]


def served(steps):
    return [(batch.epoch, int(number)) for step in steps for batch in step for number in batch.ids[batch.valid]]


layouts = st.integers(1, 4).flatmap(lambda ranks: st.tuples(st.just(ranks), st.integers(3, 24 // ranks)))


@hypothesis.settings(max_examples=5)
@given(layouts, layouts, st.sampled_from(["keep", "pad"]), st.integers(0, 3), st.data())
def test_each_sample_comes_once_across_a_resume_under_another_layout(clients, first, second, remainder, seed, data):
    expected = served([clients[0].stream(batch_size=24, seed=seed, epochs=2)])
    assert sorted(expected) == [(epoch, n) for epoch in (0, 1) for n in range(len(LENGTHS)) if n not in BAD]

    ranks = ranks_of(clients[0], first, seed=seed, epochs=2)
    before = [[*map(next, ranks)] for _ in range(data.draw(st.integers(1, ranks[0].steps_per_epoch)))]
    (state,) = {json.dumps(stream.state_dict()) for stream in ranks}
    resumed = ranks_of(clients[1], second, epochs=2, state=json.loads(state), remainder=remainder)
    after = list(zip(*resumed, strict=True))
    assert served(before + after) == expected

    group_of = {sample: min(place // 24, 5) for place, sample in enumerate(_with_bad(clients[0], seed))}
    for step in (step for step in before + after if step[0].epoch == 0):
        assert len({group_of[number] for batch in step for number in batch.ids}) == 1  # Fillers too.
        for batch in step:
            assert batch.features.sum(axis=1).tolist() == (batch.labels * LENGTHS[batch.ids]).tolist()


def _with_bad(client, seed):
    """The first epoch's order, with the bad samples in their places."""
    for batch in client.stream(batch_size=24, seed=seed):
        ids = batch.ids.tolist()
        for error in batch.errors:
            ids.insert(error.row, error.id)
        yield from ids


def test_a_stream_fails_over_within_a_group(clients, tmp_path):
    pipeline = grouped(write_lengths(tmp_path / "rows.jsonl", LENGTHS, BAD), features="tokens", labels="n")
    expected = [batch.ids.tolist() for batch in clients[0].stream(batch_size=5, epochs=3)]
    with (
        fs.serve({"train": pipeline}, cache_dir=tmp_path / "cache") as doomed,
        feedline.connect([doomed.target, clients[0].server.target]) as client,
    ):
        stream = client.stream(batch_size=5, epochs=3)
        before = [next(stream).ids.tolist() for _ in range(3)]
        doomed.stop()
        assert before + [batch.ids.tolist() for batch in stream] == expected


def test_a_step_larger_than_a_group_is_refused_and_an_unshuffled_stream_has_no_groups(clients):
    with pytest.raises(feedline.InvalidRequestError, match=r"up to 12 \(these give full batches: 1, 2, 3, 4, 6, 12\)"):
        clients[0].stream(batch_size=16, rank=0, world_size=2)
    assert next(clients[0].stream(batch_size=50, shuffle=False)).ids.tolist() == sorted({*range(50)} - BAD)
    assert 'groups of 24 by the length of "tokens"' in clients[0].server.summary


def test_a_client_that_knows_nothing_of_groups_is_refused(clients):
    request = pb.GetKeysRequest(pipeline="train", batch=pb.ReadBatchesRequest(batch_size=5))
    with pytest.raises(feedline.InvalidRequestError, match="must have 24"):
        clients[0]._servers.call("GetKeys", request)


def test_a_state_fits_only_the_same_groups(serve, tmp_path):
    source = write_lengths(tmp_path / "rows.jsonl", LENGTHS)
    client = serve({"a": grouped(source), "b": grouped(source, group_size=12), "c": fs.Pipeline(source)})
    state = next(client.stream("a", batch_size=4)).state
    for other in "bc":
        with pytest.raises(feedline.StateMismatchError, match="groups have changed"):
            client.stream(other, batch_size=4, state=state)


@pytest.mark.heavy
def test_the_lengths_are_those_after_splits_mixes_and_code(serve, tmp_path):
    source = write_lengths(tmp_path / "rows.jsonl", LENGTHS)
    other = write_lengths(tmp_path / "other.jsonl", LENGTHS[:40] * 2)
    invert = fs.NumpyMap(lambda record: {"tokens": np.zeros(200 - len(record["tokens"]) * 7 % 101)})
    two = fs.Rows([{"short": [0] * (n % 5 + 1), "long": [0] * int(size)} for n, size in enumerate(LENGTHS)])
    pipelines = {
        "part": grouped(source, limit=100),
        "mix": grouped(fs.Mix([other, source], weights=[1, 1])),
        "code": grouped(source, invert),
        "cached": grouped(source, invert, fs.Cache()),
        "long": grouped(two),
        "short": replace(grouped(two), shuffle=fs.GroupedShuffle("length", field="short")),
    }
    client = serve(pipelines | {"ungrouped": fs.Pipeline(fs.Mix([other, source], weights=[1, 1]))})
    for name in pipelines:
        batches = [*client.stream(name, batch_size=4)]
        assert padding(batches, name if name in ("long", "short") else "tokens") < 0.08, name
    counts = [Counter(served([client.stream(name, batch_size=24)])) for name in ("mix", "ungrouped")]
    assert counts[0] == counts[1]
    assert client.server.summary.count("each start runs your code") == 1


def test_a_schedule_may_be_edited_only_beyond_the_window_that_is_being_served(serve, tmp_path):
    sources = [write_lengths(tmp_path / f"{name}.jsonl", LENGTHS[:48]) for name in "ab"]

    def changing_at(start):
        schedule = [{"from": 0, "weights": [1, 0]}, {"from": start, "weights": [0, 1]}]
        return grouped(fs.Mix(sources, schedule=schedule))

    client = serve({str(start): changing_at(start) for start in (190, 192, 999)})
    first = next(client.stream("999", batch_size=8, first_epoch=1))
    with pytest.raises(feedline.StateMismatchError, match="changed from sample 96 on"):
        client.stream("190", batch_size=8, epochs=3, state=first.state)
    rest = served([client.stream("192", batch_size=5, epochs=3, state=first.state)])
    assert Counter(served([[first]]) + rest) == {(1 + n // 48, n): 2 for n in range(96)}


def assert_tight_and_new_in_each_epoch(client, name, field):
    epochs = [[*epoch] for epoch in client.stream(name, batch_size=32, epochs=3).by_epoch()]
    assert max(padding(batches, field) for batches in epochs) < 0.05
    assert padding(client.stream(name, batch_size=32, shuffle=False), field) > 0.35
    assert {len(batch.ids) for batches in epochs for batch in batches[:-1]} == {32}
    made_up = [frozenset(batch.ids.tolist()) for batches in epochs for batch in batches]
    assert len(set(made_up)) > 0.95 * len(made_up)


@pytest.mark.heavy
def test_real_text_has_under_five_percent_padding(serve):
    source = fs.Jsonl(shared_data("text/gsm8k/test.jsonl"))
    fields = {"question": {"field": "question"}, "both": {"prompt": "question", "field": "answer"}}
    steps = {name: fs.Tokenize("openai-community/gpt2", **given) for name, given in fields.items()}
    client = serve({name: grouped(source, step, group_size=256) for name, step in steps.items()})
    for name in fields:
        assert_tight_and_new_in_each_epoch(client, name, "input_ids")


@pytest.mark.heavy
def test_sounds_of_like_spread_have_under_five_percent_padding(serve, tmp_path):
    """The sounds are as many as the texts, and their lengths are in proportion to those of the texts."""
    for number, line in enumerate(shared_data("text/gsm8k/test.jsonl").read_text().splitlines()):
        write_wav(tmp_path / f"{number}.wav", np.zeros(3 * len(line)), rate=16_000)
    write_tar(tmp_path / "all.tar", {path.name: path.read_bytes() for path in sorted(tmp_path.iterdir())})
    folder = grouped(fs.AudioFolder(tmp_path), group_size=256)
    tar = grouped(fs.WebDataset(tmp_path / "all.tar"), fs.DecodeAudio("wav"), group_size=256)
    client = serve({"audio": folder, "wav": tar})
    for name in client.pipelines():
        assert_tight_and_new_in_each_epoch(client, name, name)


def test_lengths_come_from_the_index_and_a_restart_remembers_them(serve, tmp_path, monkeypatch):
    pipeline = grouped(write_lengths(tmp_path / "rows.jsonl", np.arange(1000) % 9 + 1), features="tokens", labels=[])
    read, measured = [], []
    fetch, lengths = TableReader.fetch, TableReader.lengths
    monkeypatch.setattr(TableReader, "fetch", lambda self, ids, names: read.extend(ids) or fetch(self, ids, names))
    monkeypatch.setattr(
        TableReader, "lengths", lambda self, ids, name: measured.extend(ids) or lengths(self, ids, name)
    )
    first = next(serve(pipeline).stream(batch_size=8)).ids
    assert (len(read) < 100, len(set(measured))) == (True, 1000)
    measured.clear()
    assert next(serve(pipeline).stream(batch_size=8)).ids.tolist() == first.tolist()
    assert len(measured) < 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle": {"group_by": "length"}, "features": "n", "labels": []}, "nothing to group by"),
        ({"shuffle": {"group_by": "length"}, "fields": {"tokens": {"pad_to": 4}}}, "nothing to group by"),
        ({"shuffle": {"group_by": "length", "field": "n"}}, 'whose length varies, like "tokens"'),
        ({"shuffle": {"group_by": "aspect_ratio"}}, "aspect_buckets: 512"),
        ({"shuffle": {"group_by": "lenght"}}, "shuffle.group_by: expected 'length'"),
        ({"shuffle": {"group_by": "length", "group_size": 10**6}}, "group_size: .* 16384"),
    ],
)
def test_a_mistake_is_explained(serve, tmp_path, options, message):
    write_lengths(tmp_path / "rows.jsonl", [1, 2, 3])
    pipelines = {"pipelines": {"train": {"source": {"type": "jsonl", "path": "rows.jsonl"}, **options}}}
    (tmp_path / "pipelines.yaml").write_text(json.dumps(pipelines))
    with pytest.raises(fs.PipelineError, match=message):
        serve(tmp_path / "pipelines.yaml")
