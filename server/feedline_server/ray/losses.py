"""Finds the input that ends every process that touches it, which would otherwise go round for ever."""

import threading
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext

from feedline_server.cache.work import LaneLostError, Work
from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Ids
from feedline_server.ray.actors import LostError

_SUSPECT_LOSSES = 2  # After one, they still run together: nodes are lost for many reasons.


class Losses:
    """A process that ends takes the inputs of all its lanes with it. So suspects take turns in each process."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self._counts = Counter[int]()
        self._turns: dict[Hashable, threading.Lock] = {}
        self._lost: set[Hashable] = set()

    @contextmanager
    def counting(self, process: Hashable, inputs: Ids) -> Iterator[None]:
        """Surrounds the work on one pack. A new lane's first pack has one input, so a culprit ends up alone in one."""
        numbers = inputs.tolist()
        is_suspect = any(self._counts[number] >= _SUSPECT_LOSSES for number in numbers)
        with self._turns.setdefault(process, threading.Lock()) if is_suspect else nullcontext():
            if process in self._lost:
                raise LaneLostError
            try:
                yield
            except LostError as fate:
                self._lost.add(process)
                self._counts.update(numbers)
                if not is_suspect or len(numbers) > 1:
                    raise LaneLostError from None
                raise PipelineError(
                    f"{self._counts[numbers[0]]} processes on Ray have ended while {self._work.what} was at work on "
                    f"{self._work.name(numbers[0])!r}, and the last {fate}. If they ran out of memory, lower --threads"
                ) from None
