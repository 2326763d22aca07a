"""Work that is larger than its budget gets only the memory that the process has free."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from feedline_server.core.errors import OutageError
from feedline_server.host import spare_memory
from feedline_server.host.spare_memory import SpareMemory, TooLargeError, claimed_bytes
from tests.processes import eventually

MIB = 1 << 20


@pytest.fixture
def held(monkeypatch):
    held = SimpleNamespace(own=100 * MIB, idle_workers=[])
    monkeypatch.setattr(spare_memory, "held_bytes", lambda: held.own)
    monkeypatch.setattr(spare_memory, "_LOOK_SECONDS", 0.001)
    return held


def spare_of(held):
    """Seven eighths of its limit are 700 MiB."""
    workers = held.idle_workers
    return SpareMemory(800 * MIB, lambda: sum(workers), lambda: bool(workers and workers.pop()))


def take(claim):
    with claim:
        return claimed_bytes()


@pytest.mark.parametrize(("idle", "room"), [(100, 600), (5000, 188)])
def test_what_an_idle_process_has_no_room_for_is_refused(held, idle, room):
    held.own = idle * MIB
    spare = spare_of(held)
    assert take(spare.claim(room * MIB)) == room * MIB
    with pytest.raises(TooLargeError, match=f"up to {room + 1} MiB to process, and the server has room for {room} MiB"):
        take(spare.claim((room + 1) * MIB))


def test_a_claim_ends_idle_workers_but_no_more_than_it_needs(held):
    held.idle_workers += [200 * MIB] * 3
    take(spare_of(held).claim(300 * MIB))
    assert held.idle_workers == [200 * MIB]


def test_a_claim_waits_for_a_worker_that_is_starting(held):
    spare = spare_of(held)
    with ThreadPoolExecutor() as pool:
        with spare.starting_worker(400 * MIB):
            waiting = pool.submit(take, spare.claim(300 * MIB))
            eventually(lambda: claimed_bytes() == 700 * MIB)
        assert waiting.result() == 300 * MIB


def test_a_claim_that_finds_no_room_in_time_may_be_tried_again_and_a_worker_starts_anyway(held, monkeypatch):
    monkeypatch.setattr(spare_memory, "_WAIT_SECONDS", 0.0)
    spare = spare_of(held)
    with spare.claim(500 * MIB):
        held.own = 600 * MIB
        with pytest.raises(OutageError, match="needs up to 300 MiB"):
            take(spare.claim(300 * MIB))
        assert take(spare.starting_worker(300 * MIB)) == 800 * MIB
    assert claimed_bytes() == 0
