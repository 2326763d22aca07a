"""Mixes whose weights change during the run, and the states and streams that meet an edited schedule."""

from itertools import accumulate, islice, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline
import feedline_server as fs
from feedline_server.core.keyed import RandomKeys
from feedline_server.pipelines.loading import load
from feedline_server.pipelines.sampling.orders import GroupTurnsOrder
from feedline_server.pipelines.sampling.schedule import ScheduledOrder
from tests.adapters.test_passes import Loader
from tests.processes import eventually

SEEDS = st.integers(0, 2**64 - 1)
SIZES = [40, 7, 3]
BOUNDS = np.cumsum([0, *SIZES])
SOURCES = [fs.Rows([{"n": n} for n in range(*BOUNDS[at : at + 2].tolist())]) for at in range(3)]
FIRST = [(0, [3, 1, 0]), (60, [1, 1, 1])]


def mix(phases, sources=SOURCES, **options):
    schedule = [{"from": start, "weights": weights} for start, weights in phases]
    return fs.Pipeline(fs.Mix(sources, schedule=schedule), **options)


def ids_of(batches):
    return [number for batch in batches for number in batch.ids[batch.valid].tolist()]


def scheduled(phases, sizes):
    starts, sizes = np.cumsum(sizes) - sizes, np.array(sizes)

    def order(weights):
        drawn = np.flatnonzero(weights)
        return GroupTurnsOrder(np.array(weights)[drawn] / sum(weights), starts[drawn], sizes[drawn])

    return ScheduledOrder([(start, order(weights)) for start, weights in phases])


def run_of(order, num_samples, length, seed):
    epochs = range(-(-length // num_samples))
    return np.concatenate([order.ids(RandomKeys(seed, n, np.arange(num_samples)), num_samples) for n in epochs])


def assert_none_repeats_early(ids, bounds):
    ids = np.array(ids)
    for low, high in pairwise(bounds):
        own = ids[(low <= ids) & (ids < high)].tolist()
        assert all(len(set(part := own[at : at + high - low])) == len(part) for at in range(0, len(own), high - low))


@st.composite
def schedules(draw):
    sizes = draw(st.lists(st.integers(5, 60), min_size=2, max_size=6))
    weights = st.lists(st.sampled_from([0, 1, 1, 2, 7, 0.1]), min_size=len(sizes), max_size=len(sizes)).filter(any)
    lengths = draw(st.lists(st.integers(1, 90), min_size=1, max_size=4))
    return sizes, [(start, draw(weights)) for start in accumulate([0, *lengths])]


@given(schedules(), SEEDS)
def test_each_phase_has_its_shares_and_each_source_goes_on_where_it_was(schedule, seed):
    sizes, phases = schedule
    bounds, length = np.cumsum([0, *sizes]), phases[-1][0] + 80
    ids = run_of(scheduled(phases, sizes), sum(sizes), length, seed)
    assert_none_repeats_early(ids, bounds.tolist())
    sources = bounds.searchsorted(ids, "right") - 1
    for (start, weights), (stop, _) in zip(phases, [*phases[1:], (len(ids), None)], strict=True):
        counts = np.cumsum(sources[start:stop, None] == np.arange(len(sizes)), axis=0)
        assert np.abs(counts - np.outer(np.arange(1, stop - start + 1), weights) / sum(weights)).max() < 3
        assert not counts[-1, np.array(weights) == 0].any()
    without_last = run_of(scheduled(phases[:-1], sizes), sum(sizes), length, seed)
    assert np.array_equal(without_last[: phases[-1][0]], ids[: phases[-1][0]])


def test_a_late_position_needs_none_of_those_before_it_and_never_changes():
    order = scheduled([(0, [7, 2, 0]), (10**15, [1, 1, 1]), (10**15 + 100, [0, 1, 3])], [10**12, 12, 30])
    keys = RandomKeys(7, 1000, np.arange(4000))
    ids = order.ids(keys, 10**12)
    assert np.array_equal(order.ids(keys[np.array([3999, 0, 100])], 10**12), ids[[3999, 0, 100]])
    assert_none_repeats_early(ids, [10**12 + 12, 10**12 + 42])
    assert ids[[0, 1, 2, 100, 101]].tolist() == [648957248910, *(10**12 + n for n in (23, 6, 0, 32))]


def test_a_state_resumes_at_any_world_size_under_an_edit_to_what_is_still_to_come(serve):
    edits = {
        "same": FIRST,
        "later": [*FIRST, (110, [0, 1, 5])],
        "earlier": [FIRST[0], (25, [0, 1, 5])],
        "moved": [FIRST[0], (61, [1, 1, 1])],
        "ended": FIRST[:1],
    }
    first_change = {"same": 200, "later": 110, "earlier": 25, "moved": 60, "ended": 60}
    client = serve({name: mix(phases) for name, phases in edits.items()})
    runs = {name: ids_of(client.stream(name, batch_size=50, epochs=3, seed=5)) for name in edits}
    states = [batch.state for batch in client.stream("same", batch_size=5, epochs=3, seed=5)]

    @settings(max_examples=12)
    @given(st.sampled_from(list(edits)), st.integers(1, 25), st.integers(1, 3), st.integers(11, 30))
    def resume(name, steps, world_size, batch_size):
        options = {"batch_size": batch_size, "world_size": world_size, "remainder": "pad", "epochs": 3}
        if (served := 5 * steps) > first_change[name]:
            message = f"changed from sample {first_change[name]} on, and the run has had {served} samples"
            with pytest.raises(feedline.StateMismatchError, match=message):
                client.stream(name, rank=0, state=states[steps - 1], **options)
            return
        ranks = [client.stream(name, rank=rank, state=states[steps - 1], **options) for rank in range(world_size)]
        run = runs["same"][:served] + ids_of(batch for step in zip(*ranks, strict=True) for batch in step)
        assert run == runs[name]
        assert_none_repeats_early(run, BOUNDS.tolist())

    resume()
    for name, steps in (("earlier", 5), ("earlier", 6), ("moved", 12), ("moved", 13)):
        resume.hypothesis.inner_test(name, steps, 2, 30)


def test_a_released_state_of_weights_resumes_under_a_schedule_that_begins_with_them(serve):
    order = {"content": "7b65c73bf698d24b3f61c550", "names": "63a142b2c4a2088738554d29"}
    state = {"version": 1, "num_samples": 50, "content": "", "seed": "3", "shuffle": True, "epoch": 1, "position": 13}
    state["order"], following = order | {"weights": "9c0b07f824a69c218d2e6445"}, [48, 47, 40, 42, 40, 43, 45, 49]
    client = serve(
        {
            "weights": fs.Pipeline(fs.Mix(SOURCES, [0, 3, 1])),
            "schedule": mix([(0, [0, 3, 1]), (20, [0, 6, 2]), (71, [1, 0, 0])]),
            "other": mix([(0, [1, 3, 1]), (71, [1, 0, 0])]),
        }
    )
    assert next(client.stream("weights", batch_size=8, epochs=2, state=state)).ids.tolist() == following
    rest = ids_of(client.stream("schedule", batch_size=8, epochs=2, state=state))
    assert (rest[:8], len(rest), max(rest[8:]) < 40) == (following, 37, True)
    with pytest.raises(feedline.StateMismatchError, match="weights have changed"):
        client.stream("other", batch_size=8, state=state)


def test_unshuffled_streams_and_fillers(serve):
    client = serve({"train": mix([(0, [1, 0, 0]), (50, [0, 0, 1])]), "edited": mix([(0, [1, 0, 0]), (5, [0, 1, 0])])})
    first, second = client.stream("train", batch_size=80, epochs=2, remainder="pad")
    assert (first.ids.max(), second.ids.min()) == (39, 47)
    state = next(client.stream("train", batch_size=30, shuffle=False)).state
    assert ids_of(client.stream("edited", batch_size=30, state=state)) == list(range(30, 50))
    note = "from sample 50, the sources have 0.0%, 0.0%, 100.0%, and an epoch has them 0, 0, 16.7 times"
    assert note in client.server.summary


def test_sampling_holds_within_the_shares_of_each_phase(serve):
    sources = [fs.Rows([{"label": label, "w": int(label == "a")} for label in each]) for each in ("aaaaaabb", "abcc")]
    phases = [(0, [1, 0]), (6, [1, 3])]
    client = serve(
        {
            "classes": mix(phases, sources, sampling="balanced"),
            "weights": mix(phases, sources, sampling={"weights": "w"}),
        }
    )
    ids = ids_of(client.stream("classes", batch_size=12, epochs=9))
    assert_none_repeats_early(ids, [0, 6, 8, 9, 10, 12])
    assert np.histogram(ids[:6], [0, 6, 8])[0].tolist() == [3, 3]
    assert np.histogram(ids[6:102], [0, 6, 8, 9, 10, 12])[0].tolist() == [12, 12, 24, 24, 24]
    ids = ids_of(client.stream("weights", batch_size=12, epochs=2))
    assert (max(ids[:6]) < 6, ids[12:].count(8), {*ids} - {*range(6)}) == (True, 9, {8})


def test_with_groups_an_edit_must_lie_in_a_window_that_has_not_begun(serve):
    sources = [fs.Rows([{"x": [0] * (1 + n % 9)} for n in range(size)]) for size in (40, 24)]
    edits = {"same": [], "begun": [(120, [0, 1])], "ahead": [(130, [0, 1])]}
    shuffle = {"group_by": "length", "group_size": 8}
    client = serve({name: mix([(0, [3, 1]), *edit], sources, shuffle=shuffle) for name, edit in edits.items()})
    served = list(islice(client.stream("same", batch_size=8, epochs=3), 9))
    rest = ids_of(client.stream("ahead", batch_size=8, epochs=3, state=served[-1].state))
    assert ids_of(served) + rest == ids_of(client.stream("ahead", batch_size=4, epochs=3))
    with pytest.raises(feedline.StateMismatchError, match="changed from sample 64 on, and the run has had 72"):
        client.stream("begun", batch_size=8, epochs=3, state=served[-1].state)


def write(folder, phases, features="n"):
    for number, size in enumerate(SIZES):
        (folder / f"{number}.csv").write_text("n\n" + "".join(f"{BOUNDS[number] + n}\n" for n in range(size)))
    sources = [{"type": "csv", "path": f"{number}.csv", "header": True} for number in range(3)]
    source = {"type": "mix", "sources": sources, "schedule": [{"from": at, "weights": each} for at, each in phases]}
    (folder / "pipelines.yaml").write_text(str({"pipelines": {"rows": {"source": source, "features": features}}}))
    return folder / "pipelines.yaml"


def test_running_streams_and_loaders_follow_a_reloaded_schedule(serve, tmp_path):
    client = serve(write(tmp_path, FIRST))
    ranks = [client.stream(batch_size=13, epochs=16, rank=rank, world_size=2) for rank in range(2)]
    steps, loader = zip(*ranks, strict=True), Loader(client, batch_size=25)
    streamed, loaded = [*next(steps)], list(loader)

    write(tmp_path, [*FIRST, (600, [0, 0, 1])])
    client.server.reload()
    assert client.keys(None, [0]) == ["sources[0]/0.csv:0"]
    streamed += [batch for step in steps for batch in step]
    loaded += [batch for _ in range(15) for batch in loader]
    expected = ids_of(client.stream(batch_size=50, epochs=16))
    assert ids_of(streamed) == ids_of(loaded) == expected
    assert min(expected[600:]) == 47
    for state in (ranks[0].state_dict(), loader.state_dict()):
        assert min(next(client.stream(batch_size=9, epochs=None, state=state)).ids) == 47


def test_an_edit_may_begin_among_the_batches_that_a_stream_has_read_ahead(serve, tmp_path):
    client = serve(write(tmp_path, FIRST))
    stream = client.stream(batch_size=1, epochs=12)
    received, before = [*islice(stream, 200)], stream._feed.info
    eventually(lambda: all(transfer._ended.is_set() for transfer in stream._feed._read_ahead._transfers))
    write(tmp_path, [*FIRST, (240, [0, 0, 1])])
    client.server.reload()
    received += islice(stream, 33)  # No request has more steps, so a new one has been sent.
    eventually(lambda: stream._feed._route.edited or stream._feed.info is not before)
    assert ids_of([*received, *stream]) == ids_of(client.stream(batch_size=50, epochs=12))


@pytest.mark.parametrize(
    ("phases", "features", "message"),
    [
        ([FIRST[0], (10, [1, 1, 1])], "n", "changed from sample 10 on"),
        ([*FIRST, (9000, [1, 1, 2])], ["n"], None),
    ],
)
def test_a_running_stream_stops_at_an_edit_that_it_cannot_follow(serve, tmp_path, phases, features, message):
    client = serve(write(tmp_path, FIRST))
    expected, stream = ids_of(client.stream(batch_size=50, epochs=20)), client.stream(batch_size=25, epochs=20)
    received = [next(stream)]
    write(tmp_path, phases, features)
    client.server.reload()
    with pytest.raises(feedline.StateMismatchError, match=message):
        received.extend(stream)
    assert ids_of(received) == expected[: 25 * len(received)]


@pytest.mark.filterwarnings("ignore:leaving out the server")
def test_a_stream_keeps_its_schedule_until_the_whole_fleet_has_another(serve, tmp_path):
    servers = [serve(write(tmp_path, FIRST)).server for _ in range(2)]
    with feedline.connect([server.target for server in servers]) as client:
        stream = client.stream(batch_size=50, epochs=None)
        before = stream.state_dict()["order"]
        write(tmp_path, [*FIRST, (2500, [0, 0, 1])])
        servers[0].reload()
        assert all(batch.state["order"] == before for batch in islice(stream, 20))
        servers[1].reload()
        assert [batch.ids.min() == 47 for batch in islice(stream, 32)] == [False] * 30 + [True] * 2


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:leaving out the server")
def test_a_server_that_is_down_may_have_the_old_schedule_so_only_a_new_stream_goes_on(serve, tmp_path):
    servers = [serve(write(tmp_path, FIRST)).server for _ in range(2)]
    with feedline.connect([server.target for server in servers], timeout=3) as client:
        stream = client.stream(batch_size=50, epochs=60)
        received = [next(stream)]
        servers[0].stop()
        write(tmp_path, [*FIRST, (2500, [0, 0, 1])])
        servers[1].reload()
        with pytest.raises(feedline.UnavailableError, match=r"schedule.*open a new stream"):
            received.extend(stream)
        received += client.stream(batch_size=50, epochs=60, state=stream.state_dict())
        assert [batch.ids.min() == 47 for batch in received] == [False] * 50 + [True] * 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": []}, "first entry must have `from: 0`"),
        ({"schedule": [{"from": 5, "weights": [1, 1]}]}, "first entry must have `from: 0`"),
        ({"schedule": [{"from": 0, "weights": [1, 1]}] * 2}, r"schedule\[1\]: `from` must grow"),
        ({"schedule": [{"from": n, "weights": [1, 1]} for n in range(257)]}, "the limit is 256"),
        ({"schedule": [{"from": 0, "weights": [1]}]}, r"schedule\[0\]: there are 2 sources"),
        ({"schedule": [{"from": 0, "weights": [0, 0]}]}, r"schedule\[0\]: at least one"),
        ({"schedule": [{"from": 0, "weights": [1, -1]}]}, r"schedule\[0\].weights\[1\]: .*greater than or equal to 0"),
        ({"schedule": [{"from": 0.5, "weights": [1, 1]}]}, r"schedule\[0\].from: .*integer"),
        ({"schedule": [{"form": 0, "weights": [1, 1]}]}, r"schedule\[0\]: expected an entry such as"),
        ({"schedule": [{"from": 0, "weights": [1, 1]}], "weights": [1, 1]}, "either weights or a schedule"),
    ],
)
def test_a_wrong_schedule_is_explained(options, message):
    sources = [{"type": "csv", "path": name} for name in "ab"]
    with pytest.raises(fs.PipelineError, match=message):
        load({"train": {"source": {"type": "mix", "sources": sources, **options}}})
