"""The rules that all adapters share, without any framework."""

import copy
import json
from itertools import islice

import pytest

import feedline
from feedline._adapters.passes import Pass, Passes
from feedline._adapters.ranks import Ranks
from feedline._protocol.layout import Cursor
from tests.adapters.expected import batch_ids, ids_of, joined, order
from tests.processes import run_python

STAND_INS = """
import importlib.machinery, os, sys, unittest.mock

class StandIns:
    asked = set()

    def find_spec(self, name, *_):
        if (top := name.partition(".")[0]) in ("torch", "keras", "tensorflow", "jax"):
            self.asked.add(top)
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        bases = "utils.PyDataset", "callbacks.Callback", "data.DataLoader", "data.DistributedSampler"
        return unittest.mock.MagicMock(**dict.fromkeys(bases, object))

    def exec_module(self, module):
        pass

sys.meta_path.insert(0, StandIns())
import feedline
print(hasattr(feedline, "caffe"), *StandIns.asked, flush=True)
for framework in sys.argv[1:]:
    if not os.fork():
        importlib.import_module("feedline." + framework)
        print(*StandIns.asked, flush=True)
        os._exit(0)
    os.wait()
"""


class Loader(Passes):
    def __init__(self, client, name="rows", *, ranks=Ranks, ahead=0, runs_on=False, **arguments):
        super().__init__(client, name, {"batch_size": 4} | arguments, ranks, runs_on=runs_on)
        self.ahead = ahead

    def __iter__(self):
        return Pass(self, lambda batch: batch, self.ahead)


def peek(loader):
    return next(iter(loader))


def take(loader, count):
    return ids_of(islice(loader, count))


def test_each_pass_gives_the_next_epoch(client):
    loader = Loader(client, seed=3, first_epoch=2)
    assert (len(loader), loader.epoch) == (6, 2)
    assert [ids_of(loader) for _ in range(3)] == [batch_ids(client, seed=3, epoch=epoch) for epoch in (2, 3, 4)]
    assert (loader.epoch, loader.stats().batches) == (5, 18)


def test_a_peek_or_an_unread_iterator_leaves_no_trace(client):
    loader = Loader(client)
    for epoch in range(2):
        iter(loader)
        state = loader.state_dict()
        assert [peek(loader).epoch, peek(loader).epoch] == [epoch, epoch]
        assert loader.state_dict() == state
        assert ids_of(loader) == batch_ids(client, epoch=epoch)


def test_a_peek_within_a_pass_does_not_disturb_it(client):
    loader = Loader(client)
    for batch in loader:
        peek(loader) if batch.step == 3 else None
        assert loader.state_dict()["position"] == batch.state["position"]
    assert ids_of(loader) == batch_ids(client, epoch=1)


@pytest.mark.parametrize("count", [1, 2, 6])
@pytest.mark.parametrize("ranks", [Ranks(), Ranks(1, 2)])
def test_passes_that_are_cut_short_do_not_repeat_one_order_for_ever(client, count, ranks):
    loader = Loader(client, ranks=lambda: ranks, batch_size=2)
    epochs = [min(batch.epoch for batch in islice(loader, count)) for _ in range(7)]
    assert epochs == sorted(epochs)
    assert (epochs[-1] >= 3) if count == 1 else (epochs == list(range(7)))


def test_ranks_stay_in_step_when_one_peeks_alone_or_they_stop_at_different_batches(client):
    first, second = (Loader(client, rank=rank, world_size=2, batch_size=2) for rank in range(2))
    peek(first), peek(first)
    assert joined(map(list.__add__, ids_of(first), ids_of(second))) == order(client)
    take(first, 2), take(second, 5)
    assert joined(map(list.__add__, ids_of(first), ids_of(second))) == order(client, epoch=2)


def test_set_epoch_picks_the_epoch_even_after_iter(client):
    loader = Loader(client)
    for epoch in (5, 5, 2, 3):
        batches = iter(loader)
        loader.set_epoch(epoch)
        assert ids_of(batches) == batch_ids(client, epoch=epoch)


@pytest.mark.parametrize("ahead", [0, 2, 10])
@pytest.mark.parametrize("taken", [1, 3, 6])
def test_a_state_counts_what_was_received_and_survives_a_peek_and_set_epoch(client, ahead, taken):
    loader = Loader(client, seed=9, first_epoch=1, ahead=ahead)
    before = joined(take(_still_open := iter(loader), taken))
    resumed = Loader(client, batch_size=5)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert resumed.epoch == 1
    if taken < 6:
        peek(resumed)
    resumed.set_epoch(1)
    assert before + joined(ids_of(resumed)) == order(client, seed=9, epoch=1)
    assert joined(ids_of(resumed)) == order(client, seed=9, epoch=2)


@pytest.mark.parametrize(("skipped", "taken"), [(0, 0), (2, 0), (6, 0), (7, 0), (2, 2), (6, 6), (0, 6)])
def test_skipping_counts_from_the_epochs_start_also_after_a_state_was_loaded(client, skipped, taken):
    first, resumed = Loader(client), Loader(client)
    take(first, taken)
    resumed.load_state_dict(first.state_dict())
    resumed._skip(skipped)
    epoch = int(taken == 6 and not skipped)
    assert ids_of(resumed) == batch_ids(client, epoch=epoch)[skipped:]
    assert ids_of(resumed) == batch_ids(client, epoch=epoch + 1)


def test_steps_are_counted_rightly_where_the_last_two_are_spread(client):
    loader = Loader(client, batch_size=11, rank=1, world_size=2)
    places = [(batch.state["epoch"], batch.state["position"]) for _ in range(2) for batch in loader]
    assert [loader._after(Cursor(0, 0), steps) for steps in range(1, 5)] == places == [(0, 12), (1, 0), (1, 12), (2, 0)]


def test_states_pass_between_loaders_and_streams(client):
    loader = Loader(client)
    take(loader, 6)
    assert next(client.stream("rows", batch_size=4, epochs=2, state=loader.state_dict())).epoch == 1
    state = next(client.stream("rows", batch_size=4)).state
    assert ids_of(Loader(client, state=state)) == batch_ids(client)[1:]
    with pytest.raises(feedline.StateMismatchError, match="23 samples"):
        Loader(client, "more_rows").load_state_dict(state)


def test_epochs_ends_the_passes_or_runs_on_through_them(client):
    loader = Loader(client, epochs=1)
    list(loader)
    with pytest.raises(feedline.InvalidRequestError, match="Leave epochs out"):
        peek(loader)
    loader = Loader(client, epochs=2, runs_on=True, ahead=2)
    assert len(loader) == 12
    before = take(loader, 7)
    after = ids_of(Loader(client, epochs=2, runs_on=True, state=loader.state_dict()))
    assert before + after == batch_ids(client, epochs=2)


def test_a_loader_follows_a_group_that_forms_later(client):
    found = [Ranks()]
    loader = Loader(client, ranks=lambda: found[-1])
    peek(loader)
    found.append(Ranks(1, 2))
    assert (len(loader), ids_of(loader)) == (3, batch_ids(client, rank=1, world_size=2))


@pytest.mark.parametrize(
    ("other", "what"),
    [
        ({"seed": 1}, "the seed"),
        ({"name": "more_rows"}, "the pipeline"),
        ({"batch_size": 5}, "batch_size"),
        ({"first_epoch": 1}, "where to start"),
    ],
)
def test_ranks_that_disagree_get_an_error(client, other, what):
    texts = []

    def exchange(occasion, text):
        texts.append(text)
        return texts

    for rank in range(2):
        Loader(client, ranks=lambda rank=rank: Ranks(rank, 3, exchange))
    with pytest.raises(feedline.StateMismatchError, match=f"disagree on {what}"):
        Loader(client, ranks=lambda: Ranks(2, 3, exchange), **other)


def test_a_rank_without_the_checkpoint_that_another_has_gets_an_error(client):
    texts = {}

    def exchange(occasion, text):
        texts.setdefault(occasion.partition("/")[2], []).append(text)
        return texts[occasion.partition("/")[2]]

    has, lacks = (Loader(client, ranks=lambda rank=rank: Ranks(rank, 2, exchange)) for rank in range(2))
    has.load_state_dict(next(client.stream("rows", batch_size=4)).state)
    with pytest.raises(feedline.StateMismatchError, match="disagree on where to start"):
        lacks.load_state_dict({})


def test_a_live_dataset_has_passes_but_no_length_or_state(client):
    loader = Loader(client, "live")
    assert [joined(batch.labels.tolist() for batch in loader) for _ in range(2)] == [list(range(10))] * 2
    assert loader.state_dict() == {}
    with pytest.raises(TypeError, match="live"):
        len(loader)


def test_a_loader_is_not_copied(client):
    with pytest.raises(TypeError, match="cannot be pickled"):
        copy.deepcopy(Loader(client))


def test_feedline_imports_no_framework_and_an_adapter_imports_only_its_own():
    """With stand-ins for all four, since the real ones import each other."""
    frameworks = ["torch", "keras", "tensorflow", "jax"]
    assert run_python(STAND_INS, *frameworks).splitlines() == ["False", *frameworks]
