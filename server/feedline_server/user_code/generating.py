"""The task that runs a user's generator on one input, and writes its samples into a pack."""

import pickle
import traceback
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feedline_server.cache.packs import PackWriter
from feedline_server.cache.work import InputFailedError
from feedline_server.core.errors import BadSampleError, StorageError
from feedline_server.core.nesting import MisfitError, as_array, flatten
from feedline_server.storage.watch import may_pass
from feedline_server.user_code.calls import Call
from feedline_server.user_code.faults import summary_of


@dataclass(frozen=True)
class GenerateInput:
    given: bytes
    """The pickled arguments."""
    covered: Set[str]
    """The absolute paths whose state is part of `key`."""
    key: bytes
    pack: Path

    def __call__(self, call: Call) -> None:
        assert call.log is not None
        if call.tracker is not None:
            call.tracker.covered = self.covered
        with PackWriter(self.pack) as pack:
            for sample in _samples(call.function, self.given):
                try:
                    pack.add(*flatten(sample, as_array))
                except MisfitError as error:
                    raise InputFailedError(f"its sample {pack.samples} cannot be served: {error}") from None
                call.advance(pack.samples, pack.size)
            call.advance(pack.samples, pack.size)  # A thread that was left behind must not commit.
            pack.end_input(self.key)
            call.log.commit(pack)


def _samples(function: Callable[..., Any], given: bytes) -> Iterator[object]:
    """Yields the generator's samples. Only an exception of the user's code becomes an `InputFailedError`."""
    try:
        samples = function(*pickle.loads(given))
        if not isinstance(samples, Iterator | list):
            raise TypeError(f"the function must yield its samples, and it returned a {type(samples).__name__}")
        yield from samples
    except BadSampleError as error:
        raise InputFailedError(error.cause, reason=error.reason) from None
    except (Exception, SystemExit) as error:
        if may_pass(error):
            raise StorageError(summary_of(error)) from None
        raise InputFailedError(summary_of(error), traceback.format_exc().rstrip()) from None
