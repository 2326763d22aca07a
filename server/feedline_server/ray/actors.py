"""A process on a node of a Ray cluster that holds one object, and calls to that object."""

import contextlib
import functools
import math
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from feedline_server.core.errors import PipelineError

_G = TypeVar("_G")
_T = TypeVar("_T")
_P = ParamSpec("_P")
_POLL_SECONDS = 0.1
_START_SECONDS = 120.0
_TRANSFER_SECONDS = 120.0
_SPARE_THREADS = 4  # Beside one call for each CPU.


class LostError(Exception):
    """The process is gone, or has been given up. The message says how."""


@functools.cache
def _host(ray: Any) -> Any:
    # A local class travels by value, and this one names nothing of Feedline. So it can say if a node lacks that.
    class Feedline:
        def version(self) -> tuple[str | None, str]:
            import importlib.metadata

            try:
                importlib.import_module("feedline_server")
                return importlib.metadata.version("feedline"), ""
            except Exception as error:
                return None, f"{type(error).__name__}: {error}"

        def hold(self, make: Any) -> tuple[None, None]:
            self.held = make()
            return None, None

        def call(self, method: Any, *arguments: Any, **named: Any) -> tuple[Any, Exception | None]:
            import traceback

            try:
                return method(self.held, *arguments, **named), None
            except Exception as error:
                error.add_note(traceback.format_exc())
                return None, error

    return ray.remote(Feedline)


class Actor(Generic[_G]):
    """Ray never starts it again, and ends it with this process, even if that is killed."""

    def __init__(self, ray: Any, node: str, where: str, cpus: int, gpus: int) -> None:
        self._ray = ray
        self.node, self.where, self.cpus, self.gpus = node, where, cpus, gpus
        self.is_placed = False
        self._fate: str | None = None
        there = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        options = {"num_cpus": cpus, "num_gpus": gpus, "max_concurrency": cpus + _SPARE_THREADS, "max_restarts": 0}
        self._handle = _host(ray).options(scheduling_strategy=there, **options).remote()

    @property
    def has_ended(self) -> bool:
        return self._fate is not None

    def start(self, make: Callable[[], _G], waiting: Callable[[], None] = lambda: None) -> None:
        theirs, fault = self._await(self._send("version"), waiting, _START_SECONDS)
        self.is_placed = True
        if theirs != (ours := version("feedline")):
            found = f"cannot import Feedline ({fault})" if theirs is None else f"has Feedline {theirs}"
            raise PipelineError(f"{self.where} {found}. Install Feedline {ours} in the Python that runs Ray there")
        self._await(self._send("hold", make), waiting, _START_SECONDS)

    def ask(self, method: Callable[Concatenate[_G, _P], _T], /, *args: _P.args, **kwargs: _P.kwargs) -> "Answer[_T]":
        return Answer(functools.partial(self._await, self._send("call", method, *args, **kwargs)))

    def end(self, fate: str = "was stopped") -> None:
        if self._fate is None:
            self._fate = fate
            with contextlib.suppress(self._ray.exceptions.RayError):
                self._ray.kill(self._handle)

    def _send(self, name: str, *arguments: object, **named: object) -> Any:
        if self._fate is not None:
            raise LostError(self._fate)
        return getattr(self._handle, name).remote(*arguments, **named)

    def _await(self, reference: Any, waiting: Callable[[], None], seconds: float) -> Any:
        ray, deadline = self._ray, time.monotonic() + seconds
        while self._fate is None:
            # A `get` that times out drops what it has fetched, so the short waits fetch nothing.
            if ray.wait([reference], timeout=_POLL_SECONDS, fetch_local=False)[0]:
                try:
                    return ray.get(reference, timeout=_TRANSFER_SECONDS)
                except ray.exceptions.RayTaskError:
                    raise
                except ray.exceptions.RayError as error:
                    short = isinstance(error, ray.exceptions.OutOfMemoryError)
                    self.end("was killed for lack of memory" if short else f"was lost ({type(error).__name__})")
            elif time.monotonic() > deadline:
                self.end(f"did not answer for {seconds:.0f} seconds")
            else:
                waiting()
        raise LostError(self._fate)


class Answer(Generic[_T]):
    def __init__(self, await_it: Callable[[Callable[[], None], float], tuple[_T, Exception | None]]) -> None:
        self._await = await_it

    def result(self, seconds: float = math.inf, waiting: Callable[[], None] = lambda: None) -> _T:
        """Raises what the method did. After `seconds` the actor is given up. `waiting` is called now and then."""
        value, error = self._await(waiting, seconds)
        if error is not None:
            raise error
        return value
