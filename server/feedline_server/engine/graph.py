"""The tf.data graph that runs a pipeline's stages."""

import asyncio
import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline_server.samples import Slice
from feedline_server.tensorflow import import_tensorflow


@dataclass
class _Ticket:
    process: Callable[[Slice], object]
    samples: Slice
    done: asyncio.Future[None]
    seconds: float = 0.0
    error: Exception | None = None


class Graph:
    """One long-lived dataset that maps slices in parallel, in whatever order they finish.

    Its elements are ticket numbers. The samples stay where they were read and the kernel writes into the batch, since
    putting either into tensors would copy them. Errors travel on the ticket, since one raised would end the dataset.
    """

    def __init__(self, threads: int) -> None:
        tf = import_tensorflow()
        self._numbers = itertools.count()
        self._tickets: dict[int, _Ticket] = {}
        self._entries: queue.SimpleQueue[int] = queue.SimpleQueue()

        options = tf.data.Options()
        options.autotune.enabled = False  # The scheduler in front decides what is in flight.
        options.experimental_optimization.inject_prefetch = False
        options.threading.private_threadpool_size = threads + 1  # One of them waits for entries.
        as_it_is = tf.autograph.experimental.do_not_convert
        with tf.device("/CPU:0"):
            # Not from_generator, which sets the whole process's allocator to give freed memory back at once.
            dataset = tf.data.Dataset.counter().map(as_it_is(lambda _: tf.numpy_function(self._enter, [], tf.int64)))
            dataset = dataset.take_while(as_it_is(lambda number: tf.reshape(number, ()) >= 0)).map(
                as_it_is(lambda number: tf.numpy_function(self._work, [number], tf.int64)),
                num_parallel_calls=threads,
                deterministic=False,
            )
            finished = dataset.with_options(options).as_numpy_iterator()
        self._drain = threading.Thread(target=self._hand_back, args=(finished,), name="feedline-graph", daemon=True)
        self._drain.start()

    async def run(self, process: Callable[[Slice], object], samples: Slice) -> float:
        """Return the seconds that the stages took. If cancelled, still wait for them: they hold a thread and memory."""
        number = next(self._numbers)
        ticket = self._tickets[number] = _Ticket(process, samples, asyncio.get_running_loop().create_future())
        self._entries.put(number)
        try:
            await asyncio.shield(ticket.done)
        except asyncio.CancelledError:
            await asyncio.shield(ticket.done)
            raise
        if ticket.error is not None:
            raise ticket.error
        return ticket.seconds

    def close(self) -> None:
        self._entries.put(-1)
        self._drain.join(10)

    def _enter(self) -> np.int64:
        return np.int64(self._entries.get())

    def _work(self, number: np.int64) -> np.int64:
        ticket = self._tickets[int(number)]
        began = time.perf_counter()
        try:
            ticket.process(ticket.samples)
        except Exception as error:
            ticket.error = error
        ticket.seconds = time.perf_counter() - began
        return number

    def _hand_back(self, finished: Iterator[Any]) -> None:
        for number in finished:
            done = self._tickets.pop(int(number)).done
            done.get_loop().call_soon_threadsafe(done.set_result, None)
