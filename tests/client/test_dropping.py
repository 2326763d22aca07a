import gc
import threading

from feedline._stream.stream import CloseOnDrop
from feedline._transport.pool import ServerPool
from tests.processes import eventually


def test_what_is_dropped_is_closed_at_once_and_only_once():
    closed = []
    CloseOnDrop(lambda: closed.append("dropped"))
    closer = CloseOnDrop(lambda: closed.append("called"))
    closer(), closer()
    del closer
    assert closed == ["dropped", "called"]


def test_collecting_a_stream_needs_no_lock_that_the_collecting_thread_holds(client, monkeypatch):
    """gRPC allocates while it holds the lock for starting a call, and closing a stream starts a call."""
    lock, got_it = threading.Lock(), []
    monkeypatch.setattr(ServerPool, "notify", lambda *_: got_it.append(lock.acquire(timeout=20)) or lock.release())
    next(stream := client.stream(batch_size=4))
    stream.cycle = stream
    del stream
    with lock:
        gc.collect()
    eventually(lambda: got_it)
    assert all(got_it)


def test_nor_does_collecting_a_young_cycle_that_holds_an_old_stream():
    closed_in = []
    closer = CloseOnDrop(lambda: closed_in.append(threading.get_ident()))
    gc.collect()
    cycle = [closer]
    cycle.append(cycle)
    del closer, cycle
    gc.collect(1)
    eventually(lambda: closed_in)
    assert closed_in != [threading.get_ident()]
