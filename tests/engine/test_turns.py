"""Whose slice gets the next thread."""

import queue
import threading

import pytest

from feedline_server.engine.turns import Lead, Turns


class Held:
    """A task that runs until it is let go."""

    def __init__(self, begun, trainer, pipeline, due, is_copy, lead):
        self.trainer, self.pipeline, self.due, self.is_copy = trainer, pipeline, (due,), is_copy
        self.lead, self.go, self._begun = lead, threading.Event(), begun

    def process(self):
        self._begun.put(self)
        self.go.wait()

    def end(self):
        pass


@pytest.fixture
def turns(request):
    """Turns for one thread by default. `add` submits a task, and `begun` waits for the next that begins."""
    turns, begun, tasks = Turns(getattr(request, "param", 1)), queue.SimpleQueue(), []

    def add(trainer, pipeline="train", due=0, is_copy=False, lead=None):
        tasks.append(Held(begun, trainer, pipeline, due, is_copy, lead))
        turns.submit(tasks[-1])
        return tasks[-1]

    turns.add, turns.begun = add, lambda: begun.get(timeout=30)
    yield turns
    for task in tasks:
        task.go.set()
    turns.close()


def test_trainers_take_turns_and_each_gets_its_earliest_slice_first(turns):
    for trainer, due in [("a", 0), ("a", 3), ("a", 1), ("a", 2), ("b", 9), ("b", 8)]:
        turns.add(trainer, due=due)
    order = []
    for _ in range(6):
        task = turns.begun()
        order.append(f"{task.trainer}{task.due[0]}")
        task.go.set()
    assert order == ["a0", "a1", "b8", "a2", "b9", "a3"]


def test_copies_of_shared_rows_go_first_and_cost_their_trainer_no_turn(turns):
    running, behind, ahead = turns.add("ahead"), turns.add("behind"), turns.add("ahead")
    copies = [turns.add("behind", due=due, is_copy=True) for due in (1, 2)]
    for task in (running, *copies, behind, ahead):
        assert turns.begun() is task
        task.go.set()


@pytest.mark.parametrize(
    ("lead", "patience", "expected"),
    [
        (Lead("rows", 0, 9), 1000, "bbobboaoaoaa"),
        (Lead("rows", 0, 9), 0, "abo" * 4),
        (Lead("rows", 5, 9), 1000, "abo" * 4),
        (Lead("other rows", 0, 9), 1000, "abo" * 4),
    ],
)
def test_a_trainer_gives_way_briefly_to_one_that_is_just_behind_in_the_same_rows(
    turns, monkeypatch, lead, patience, expected
):
    monkeypatch.setattr("feedline_server.engine.turns._GIVE_WAY_SECONDS", patience)
    turns.add("first")
    running, order = turns.begun(), ""
    for due in range(4):
        turns.add("ahead", due=due, lead=lead)
        turns.add("behind", due=due, lead=Lead("rows", 0, due))
        turns.add("other", due=due)
    for _ in range(12):
        running.go.set()
        order += (running := turns.begun()).trainer[0]
    assert order == expected


@pytest.mark.parametrize("turns", [3], indirect=True)
def test_giving_way_takes_no_turn_from_a_third_trainer(turns, monkeypatch):
    monkeypatch.setattr("feedline_server.engine.turns._GIVE_WAY_SECONDS", 1000)
    firsts = [turns.add(name) for name in ("x", "y", "other")]
    assert {turns.begun() for _ in firsts} == {*firsts}
    for due in range(3):
        turns.add("ahead", due=due, lead=Lead("rows", 0, 9))
        turns.add("behind", due=due, lead=Lead("rows", 0, due))
        turns.add("other", due=due)
    order = ""
    for task in firsts:
        task.go.set()
        order += turns.begun().trainer[0]
    assert order == "bbo"


def test_a_slow_pipeline_leaves_a_turn_to_another(turns):
    slow, waiting, other = turns.add("a"), turns.add("a"), turns.add("b", "test")
    assert {turns.begun(), turns.begun()} == {slow, other}
    assert turns.stuck_seconds > 0
    assert [turns.withdraw(waiting), turns.withdraw(slow), turns.stuck_seconds] == [True, False, 0]


def test_slices_that_hang_pass_on_their_turns_until_their_pipeline_is_jammed(turns):
    first, second, third = (turns.add("a", due=due) for due in range(3))
    for task in (first, second):
        assert turns.begun() is task
        turns.set_aside(task)
    assert (turns.is_jammed("train"), turns.stuck_seconds) == (True, 0)
    other = turns.add("b", "test")
    assert turns.begun() is other
    first.go.set()
    assert turns.begun() is third
