"""Runs decoders in the worker processes, where a crash or a hang costs only the sample that has caused it."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedline_server.core.errors import BadSampleError, OutageError, Reason, StorageError
from feedline_server.sources.context import Context
from feedline_server.storage.watch import may_pass
from feedline_server.user_code.calls import DONE, Call, Supervision
from feedline_server.user_code.faults import CallFailedError, HungSampleError, summary_of
from feedline_server.user_code.identity import identify

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_WHAT = "the decoder"
_HUNG_SECONDS = 20.0  # For one packet. A trainer waits longer, so it gets its batch without the sample.
_TICKS = 1 << 40  # A call's counter has the number of the item in hand times this, plus the item's ticks.
# A tick counts two, and the counter is odd while the decoder waits for storage.
_CALL = ContextVar[Call | None]("decoding call", default=None)
_log = logging.getLogger("feedline")


class Decoders:
    """Many threads may use it at once, and each keeps to one worker where it can."""

    def __init__(self, context: Context) -> None:
        isolation = context.shared.isolation
        timeout = isolation.timeout or _HUNG_SECONDS
        self._function = isolation.step(_WHAT, _apply, identify(_apply), None, "step", timeout)

    @contextmanager
    def map(
        self,
        function: Callable[[_Item], _Result],
        items: Sequence[_Item],
        key_of: Callable[[int], str],
        stopped: Callable[[], bool] = lambda: False,
    ) -> Iterator[list[_Result | BadSampleError]]:
        """Yields what a module's function gives for each item. Large arrays are valid only within the block.

        The error of an item that has crashed or hung its worker has the reason "failed".
        """
        results: dict[int, _Result | BadSampleError] = {}
        with ExitStack() as held:
            while left := [number for number in range(len(items)) if number not in results]:
                task = _MapItems(function, [items[number] for number in left])
                supervision = Supervision(lambda done: key_of(left[done // _TICKS]), stopped=stopped)
                try:
                    made = held.enter_context(self._function.call(task, supervision, affinity=threading.get_ident()))
                except CallFailedError as error:
                    key, cause = key_of(number := left[error.done // _TICKS]), f"{_WHAT} {error}"
                    if error.fault == "hang" and error.done % 2:
                        raise OutageError(f"cannot read {key!r}: the storage does not answer") from None
                    if error.fault == "kill" or supervision.is_abandoned:  # The sample itself may be sound.
                        raise HungSampleError(f"the sample {key!r} failed: {cause}") from None
                    _log.error("The sample %r failed: %s.", key, cause)
                    results[number] = BadSampleError("failed", cause)
                else:
                    for number, result in zip(left, made, strict=True):
                        results[number] = BadSampleError(*result) if isinstance(result, _Bad) else result
            yield [results[number] for number in range(len(items))]


def tick() -> None:
    """Shows that the decoding of an item advances. Outside `Decoders.map` it does nothing."""
    if (call := _CALL.get()) is not None:
        call.advance(call.counters[DONE] + 2)


@contextmanager
def in_storage() -> Iterator[None]:
    """Marks an access to storage. If that hangs, the item is not at fault."""
    if (call := _CALL.get()) is not None:
        call.counters[DONE] += 1
    try:
        yield
    finally:
        if call is not None:
            call.counters[DONE] += 1


def shared_empty(shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> NDArray[Any]:
    """Allocates a result where the server can read it without a copy."""
    return np.empty(shape, dtype) if (call := _CALL.get()) is None else call.empty(shape, np.dtype(dtype))


class _Bad(NamedTuple):
    reason: Reason
    cause: str


@dataclass(frozen=True)
class _MapItems:
    function: Callable[[Any], Any]
    items: Sequence[Any]

    def __call__(self, call: Call) -> list[Any]:
        results, token = [], _CALL.set(call)
        try:
            for number, item in enumerate(self.items):
                call.advance(number * _TICKS)
                results.append(call.function(self.function, item))
        finally:
            _CALL.reset(token)
        return results


def _apply(function: Callable[[Any], Any], item: Any) -> Any:
    try:
        return function(item)
    except BadSampleError as error:
        return _Bad(error.reason, error.cause)
    except OSError as error:
        raise (OutageError if may_pass(error) else StorageError)(f"cannot read a file: {error}") from None
    except (ValueError, ArithmeticError, LookupError) as error:  # PyAV raises these for what it cannot represent.
        return _Bad("unsupported", f"it cannot be decoded: {summary_of(error)}")
