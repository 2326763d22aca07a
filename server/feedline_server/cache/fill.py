"""Fills a cache: computes the inputs that its store lacks, together with any other processes that share the store.

Inputs are divided into runs. A lane claims a run by locking a file, and writes packs until the run is complete.
"""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from feedline._display.terminal import counted
from feedline._protocol.errors import BAD_SAMPLES_ALWAYS_ALLOWED
from feedline_server.cache.claims import Claims
from feedline_server.cache.contents import CacheContents
from feedline_server.cache.dependencies import Record
from feedline_server.cache.entries import NOTHING_CACHED
from feedline_server.cache.meter import FillMeter
from feedline_server.cache.packs import DamagedError, Pack, load_pack
from feedline_server.cache.stores import CLAIM, PackStore
from feedline_server.cache.work import CachedWork, Compute, InputFailedError, Lane, LaneLostError, Lanes, StoppedError
from feedline_server.core.errors import BadSampleError, PipelineError, elided, unwritable
from feedline_server.core.samples import Ids
from feedline_server.host.progress import ProgressView

_TICK_SECONDS = 0.1
_PACK_SECONDS = 0.25  # A lane aims to commit a pack this often, so a kill loses about this much work.
_STOP_SECONDS = 5.0
_TRACEBACKS_LOGGED = 10
_log = logging.getLogger("feedline")


class UnfilledError(Exception):
    """Opening a pipeline cannot go on until this cache has more samples."""

    def __init__(self, fill: "CacheFill") -> None:
        self.fill = fill


class CacheFill:
    """Opens the store of some work and takes in its packs. `run` then computes the missing inputs."""

    def __init__(self, work: CachedWork, cache_dir: Path, progress: ProgressView) -> None:
        self.work = work
        self.stopped = threading.Event()
        self.computed = 0
        """The number of inputs that this process has computed."""
        self.reasons: list[str] = []
        """Why inputs had to be computed, in words for the user."""
        self._claims = Claims()
        self._counting = threading.Lock()
        self._first_record: Record | None
        outdated: list[str] = []
        for store in PackStore.all_of(cache_dir, work.recipe):
            self.store, self.contents, self._first_record = store, CacheContents(work), None
            store.open(work.what, work.recipe)
            try:
                self._take_stock(progress)
                break
            except _OutdatedError as reason:
                outdated.append(str(reason))
                store.close()
            except BaseException:
                self.close()
                raise
        self.meter = FillMeter(work, self.contents, self.store.folder)
        if outdated and not self.contents.done:
            self.reasons = outdated[:1]
            _log.info("The cache of %s is computed again, because %s.", work.what, outdated[0])

    def run(self, on_tick: Callable[[], None], lanes: Lanes | None = None) -> None:
        """Computes the missing inputs, and returns once all are cached. After an error, it may be called again.

        Args:
            on_tick: Is called several times a second.
            lanes: Replaces the work's own lanes by ones that may come and go.
        """
        self._refuse_many_failures()
        missing, size = self.contents.missing(), self.work.claimed_together
        attempt = _Attempt(deque(np.unique(missing // size * size).tolist()), self.stopped)
        if self.store.is_read_only:  # The disk may only have been full.
            self.store.open(self.work.what, self.work.recipe)
        # The threads are not joined, since Ctrl-C during a join makes a thread look finished.
        busy: dict[Hashable, Future[None]] = {}
        self.meter.start()
        try:
            while (busy or attempt.runs) and not attempt.is_over():
                free = [(name, lane) for name, lane in (lanes or self._own_lanes)().items() if name not in busy]
                for name, lane in free[: len(attempt.runs)]:
                    ended = busy[name] = Future[None]()
                    threading.Thread(
                        target=self._lane, args=(lane, attempt, ended), name="feedline-fill", daemon=True
                    ).start()
                on_tick()
                self._claims.show_life()
                self.meter.warn_if_too_large()
                wait(busy.values(), _TICK_SECONDS) if busy else self.stopped.wait(_TICK_SECONDS)
                busy = {name: ended for name, ended in busy.items() if not ended.done()}
        except BaseException as error:
            attempt.errors.append(error)
            raise
        finally:
            wait(busy.values(), _STOP_SECONDS)  # The wait is limited, since a user's code cannot be interrupted.
        if attempt.is_over():
            raise attempt.errors[0] if attempt.errors else StoppedError

    def compute(self, inputs: Ids, compute: Compute, on_advance: Callable[[], None] = lambda: None) -> None:
        """Computes one pack and adds it to the contents. `on_advance` may raise `StoppedError`."""
        path = self.path_of(inputs[0])

        def report(samples: int, stored_bytes: int) -> None:
            if self.stopped.is_set():
                raise StoppedError
            on_advance()
            self.meter.advance(int(inputs[0]), samples, stored_bytes)

        try:
            report(0, 0)
            compute(inputs, path, report)
            inputs = inputs[: len((pack := load_pack(path)).counts)]
            self.contents.adopt(pack, inputs, np.arange(len(inputs)))
        except (OSError, DamagedError) as error:
            raise unwritable(self.work.what, self.store.folder, error) from None
        finally:
            self.meter.forget(int(inputs[0]))
        with self._counting:
            self.computed += len(inputs)

    def adopt(self, pack: Pack, inputs: Ids) -> int:
        """Adds those of `inputs` that the pack holds to the contents, and returns how many they are."""
        within = {key.tobytes(): number for number, key in enumerate(pack.keys)}
        found = np.array([within.get(key.tobytes(), -1) for key in self.work.keys[inputs]])
        if (there := found >= 0).any():
            self.contents.adopt(pack, inputs[there], found[there])
        return int(there.sum())

    def path_of(self, index: int) -> Path:
        return self.store.path(self.work.keys[index].tobytes())

    def close(self) -> None:
        self.stopped.set()
        self.store.close()

    def _take_stock(self, progress: ProgressView) -> None:
        """Adds the store's packs to the contents, and works out why any inputs are missing."""
        wanted = self.work.keys.view("S16")
        order, names, damaged = wanted.argsort(kind="stable"), [np.empty(0, "S8")], 0
        with progress(f"Opening the cache of {self.work.what}", "packs") as advance:
            for pack in self.store.packs():
                advance(1)
                if pack is None:
                    damaged += 1
                    continue
                self._check_dependencies(pack)
                names.append(pack.keys["name"])
                keys = pack.keys.view("S16")
                inputs = order[wanted.searchsorted(keys, sorter=order).clip(max=len(order) - 1)]
                if len(inputs := self.contents.missing(np.unique(inputs[wanted[inputs] == keys]))):
                    self.adopt(pack, inputs)
        for index in self.contents.missing() if self.store.is_read_only else ():
            if (failure := self.store.noted_failure(self.work.keys[index].tobytes())) is None:
                break
            self.contents.fail(int(index), failure)
        missing = self.work.keys["name"][self.contents.missing()]
        if len(missing):
            self.reasons = self._explain(int(np.isin(missing, np.concatenate(names)).sum()), len(missing), damaged)

    def _check_dependencies(self, pack: Pack) -> None:
        log = self.work.dependencies
        if (record := pack.dependencies) is None:
            if not log.is_complete:
                raise _OutdatedError("an earlier release made it, which kept no record of what the code reads")
            if self._first_record is None:
                self._first_record = self.store.first_record(log.fixed)
            record = self._first_record
        if changed := log.changes(record):
            raise _OutdatedError(f"its {elided(changed, 3)} changed")

    def _explain(self, changed: int, missing: int, damaged: int) -> list[str]:
        if not (changed or damaged or self.contents.done):
            parts = self.store.changes()
            return [f"its {' and '.join(parts)} changed" if parts else NOTHING_CACHED]
        if self.work.open_ended:
            return ["its data changed" if changed else "a part of it was missing or damaged"]
        unit, others = self.work.unit, missing - changed
        causes = {
            f"{changed:,} of its {unit} changed": changed,
            f"{counted(damaged, 'pack')} of the cache had been damaged": damaged,
            f"{others:,} of its {unit} were new or not finished": others > damaged,
        }
        return [cause for cause, holds in causes.items() if holds]

    def _own_lanes(self) -> dict[Hashable, Lane]:
        return dict.fromkeys(range(self.work.lanes), self.work.lane)

    def _lane(self, lane: Lane, attempt: "_Attempt", ended: Future[None]) -> None:
        """Works through the attempt's runs on this thread, until all are complete or the attempt is over."""
        runs = attempt.runs
        pending: list[int] = []  # The runs that this lane has taken, most of which other processes hold.
        try:
            with lane(attempt.is_over) as compute:
                pace = _Pace(self.work.packed_together)
                while not attempt.is_over() and (runs or pending):
                    if not runs:
                        self.stopped.wait(_TICK_SECONDS / 4)
                    # Others' runs are checked before each own run, so that their samples become readable soon.
                    pending += _next(runs)
                    pending = [start for start in pending if not self._finish(start, compute, pace, attempt)]
        except LaneLostError:
            runs.extendleft(pending)
        except OSError as error:
            attempt.errors.append(unwritable(self.work.what, self.store.folder, error))
        except BaseException as error:
            attempt.errors.append(error)
        finally:
            ended.set_result(None)

    def _inputs_from(self, start: int) -> Ids:
        return np.arange(start, min(start + self.work.claimed_together, self.contents.inputs))

    def _finish(self, start: int, compute: Compute, pace: "_Pace", attempt: "_Attempt") -> bool:
        """Completes one run of inputs, or returns False if another process is busy with it."""
        inputs, claim = self._inputs_from(start), self.path_of(start).with_suffix(CLAIM)
        if not len(self._still_missing(inputs)):
            return True

        def on_advance() -> None:
            if attempt.is_over():
                raise StoppedError
            self._claims.advance(claim)

        self.store.folder.mkdir(parents=True, exist_ok=True)
        with self._claims.hold(claim, partial(self.meter.advance_elsewhere, start)) as mine:
            while mine and len(missing := self._still_missing(inputs)):
                try:
                    began = time.monotonic()
                    self.compute(missing[: pace.size], compute, on_advance)
                    pace.adapt(time.monotonic() - began)
                except InputFailedError as failure:
                    self._note_failure(int(missing[0]), failure)
                self._refuse_many_failures()
        return mine

    def _still_missing(self, inputs: Ids) -> Ids:
        """Takes in the packs that other processes have committed meanwhile, and returns the inputs that remain."""
        with contextlib.suppress(FileNotFoundError, DamagedError, _OutdatedError):
            while len(missing := self.contents.missing(inputs)):
                self._check_dependencies(pack := load_pack(self.path_of(missing[0])))
                if not self.adopt(pack, missing):
                    break
        return missing

    def _note_failure(self, index: int, failure: InputFailedError) -> None:
        self.contents.fail(index, error := BadSampleError(failure.reason, failure.cause))
        self.store.note_failure(self.work.keys[index].tobytes(), error)
        work, failed = self.work, len(self.contents.failures)
        details = f"\n{failure.details}" if failure.details and failed <= _TRACEBACKS_LOGGED else ""
        _log.warning("%s failed on %r: %s%s", work.what, work.name(index), failure.cause, details)

    def _refuse_many_failures(self) -> None:
        work, failures = self.work, self.contents.failures
        allowed = max(BAD_SAMPLES_ALWAYS_ALLOWED, work.max_failed_fraction * len(work.keys))
        if failures and (len(failures) == len(work.keys) or len(failures) > allowed):
            index, last = [*failures.items()][-1]
            raise PipelineError(
                f"{work.what} failed on {len(failures):,} of its {len(work.keys):,} {work.unit}, more than "
                f"max_bad_fraction allows. The last is {work.name(index)!r}: {last.cause}"
            )


class _OutdatedError(Exception):
    """A pack was made with files, variables, libraries or objects that have changed since."""


@dataclass
class _Attempt:
    """What the lanes of one call of `CacheFill.run` share. Its first error ends them all."""

    runs: deque[int]
    stopped: threading.Event
    errors: list[BaseException] = field(default_factory=list)

    def is_over(self) -> bool:
        return bool(self.errors) or self.stopped.is_set()


class _Pace:
    """Adapts the number of inputs in a pack, so that a lane commits one about every `_PACK_SECONDS`."""

    def __init__(self, most: int) -> None:
        self._most = most
        self.size = 1

    def adapt(self, seconds: float) -> None:
        self.size = min(self.size * 2, self._most) if seconds < _PACK_SECONDS else max(self.size // 2, 1)


def _next(runs: deque[int]) -> list[int]:
    try:
        return [runs.popleft()]
    except IndexError:  # Another lane was quicker.
        return []
