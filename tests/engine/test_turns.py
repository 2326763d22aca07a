"""Whose slice gets the next thread."""

import queue
import threading

import pytest

from feedline_server.engine.turns import Turns


class Held:
    """A task that runs until it is let go."""

    def __init__(self, begun, trainer, pipeline, due, is_copy):
        self.trainer, self.pipeline, self.due, self.is_copy = trainer, pipeline, (due,), is_copy
        self.go, self._begun = threading.Event(), begun

    def process(self):
        self._begun.put(self)
        self.go.wait()

    def end(self):
        pass


@pytest.fixture
def turns():
    """Turns for one thread. `add` submits a task, and `begun` waits for the next that begins."""
    turns, begun, tasks = Turns(1), queue.SimpleQueue(), []

    def add(trainer, pipeline="train", due=0, is_copy=False):
        tasks.append(Held(begun, trainer, pipeline, due, is_copy))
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
