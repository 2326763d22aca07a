import weakref

import numpy as np
import pytest

import feedline_server as fs
from feedline._protocol import recycling as _recycling
from feedline._protocol.recycling import Recycler

FLOAT = np.dtype(np.float32)


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(_recycling, "_SMALLEST_BYTES", 400)
    monkeypatch.setattr(_recycling, "_SPARE_BYTES", 10_000)


def memory_of(array):
    return weakref.ref(array.base.base.obj)


@pytest.mark.parametrize("hold", [lambda a: a, lambda a: a[2:].T[1], memoryview, np.from_dlpack, lambda a: a.flat])
def test_memory_is_used_again_only_when_nothing_can_reach_it(hold):
    recycler = Recycler()
    array = recycler.empty((10, 10), FLOAT)
    memory, held = memory_of(array), hold(array)
    del array
    other = recycler.empty((10, 10), FLOAT)
    assert memory_of(other)() is not memory()
    del held
    assert memory_of(recycler.empty((10, 10), FLOAT))() is memory() is not None


def test_spare_memory_is_bounded_and_goes_at_the_end():
    recycler = Recycler()
    arrays = [recycler.empty((1000,), FLOAT) for _ in range(6)]
    memories, last = list(map(memory_of, arrays)), arrays.pop()
    del arrays
    assert sum(memory() is not None for memory in memories[:-1]) == 2
    recycler.close()
    del last
    assert all(memory() is None for memory in memories)


def test_rows_that_a_trainer_keeps_stay_as_they_are(serve):
    client = serve(fs.Pipeline(fs.Rows([{"x": np.full(50, n, np.float32)} for n in range(2000)]), features="x"))
    kept = [(batch.ids[0], batch.features[0]) for batch in client.stream(batch_size=4) if batch.step % 3 == 0]
    assert all(row.flags.writeable and (row == sample).all() for sample, row in kept)
