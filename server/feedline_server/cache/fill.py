"""Fills a cache: computes the inputs that its store lacks, together with any other processes that share the store.

Inputs are divided into runs. A lane claims a run by locking a file, and writes packs until the run is complete.
"""

import contextlib
import logging
import os
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from pathlib import Path

import numpy as np

from feedline import Warming
from feedline._display.terminal import counted, size_text
from feedline._protocol.errors import BAD_SAMPLES_ALWAYS_ALLOWED
from feedline_server.cache.contents import MISSING, CacheContents
from feedline_server.cache.dependencies import Record
from feedline_server.cache.entries import NOTHING_CACHED
from feedline_server.cache.packs import DamagedError, Pack, load_pack
from feedline_server.cache.stores import CLAIM, PackStore
from feedline_server.cache.work import CachedWork, Compute, InputFailedError, Lane, LaneLostError, Lanes, StoppedError
from feedline_server.core.errors import BadSampleError, PipelineError, elided, unwritable
from feedline_server.core.samples import Ids
from feedline_server.host.locks import claim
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
        self._error: BaseException | None = None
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

    def run(
        self, on_tick: Callable[[], None], may_run: Callable[[], bool] = lambda: True, lanes: Lanes | None = None
    ) -> None:
        """Computes the missing inputs, and returns once all are cached.

        Args:
            on_tick: Is called several times a second.
            may_run: No run of inputs is begun while this returns False.
            lanes: Replaces the work's own lanes by ones that may come and go.
        """
        missing, size = self.contents.missing(), self.work.claimed_together
        runs = deque(np.unique(missing // size * size).tolist())
        # The threads are not joined, since Ctrl-C during a join makes a thread look finished.
        busy: dict[Hashable, Future[None]] = {}
        self.meter.start()
        try:
            while (busy or runs) and not self.stopped.is_set():
                free = [(name, lane) for name, lane in (lanes or self._own_lanes)().items() if name not in busy]
                for name, lane in free[: len(runs)]:
                    ended = busy[name] = Future[None]()
                    threading.Thread(
                        target=self._lane, args=(lane, runs, may_run, ended), name="feedline-fill", daemon=True
                    ).start()
                on_tick()
                self.meter.warn_if_too_large()
                wait(busy.values(), _TICK_SECONDS) if busy else self.stopped.wait(_TICK_SECONDS)
                busy = {name: ended for name, ended in busy.items() if not ended.done()}
        except BaseException:
            self.stopped.set()
            raise
        finally:
            wait(busy.values(), _STOP_SECONDS)  # The wait is limited, since a user's code cannot be interrupted.
        if self.stopped.is_set():
            raise self._error or StoppedError

    def compute(self, inputs: Ids, compute: Compute, heartbeat: Path | None = None) -> None:
        """Computes one pack and adds it to the contents. Touching `heartbeat` shows other processes that work goes
        on."""
        path, beaten_at = self.path_of(inputs[0]), time.monotonic()

        def report(samples: int, stored_bytes: int) -> None:
            nonlocal beaten_at
            if self.stopped.is_set():
                raise StoppedError
            self.meter.advance(int(inputs[0]), samples, stored_bytes)
            if heartbeat and time.monotonic() - beaten_at > _TICK_SECONDS:
                beaten_at = time.monotonic()
                os.utime(heartbeat)

        try:
            report(0, 0)
            compute(inputs, path, report)
            self.contents.adopt(load_pack(path), inputs, np.arange(len(inputs)))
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

    def _lane(self, lane: Lane, runs: deque[int], may_run: Callable[[], bool], ended: Future[None]) -> None:
        """Works through `runs` on this thread, until all are complete or the fill stops."""
        elsewhere: dict[int, int] = {}  # The runs that other processes held, and when each last advanced.
        in_hand: list[int] = []
        try:
            with lane(self.stopped.is_set) as compute:
                pace = _Pace(self.work.packed_together)
                while not self.stopped.is_set() and (runs or elsewhere):
                    if not runs or not may_run():
                        self.stopped.wait(_TICK_SECONDS / 4)
                        self._pass_finished(runs)
                    # Other processes' runs are checked after each own run, so that their samples become readable soon.
                    in_hand = [*elsewhere, *_next(runs)] if may_run() else []
                    for start in in_hand:
                        if self._finish(start, compute, pace):
                            elsewhere.pop(start, None)
                        elif elsewhere.get(start) != (beat := _changed_at(self._claim_of(start))):
                            elsewhere[start] = beat
                            self.meter.advance_elsewhere(start)
        except LaneLostError:
            runs.extendleft(in_hand)
        except BaseException as error:
            failure = unwritable(self.work.what, self.store.folder, error) if isinstance(error, OSError) else error
            self._error = self._error or failure
            self.stopped.set()
        finally:
            ended.set_result(None)

    def _pass_finished(self, runs: deque[int]) -> None:
        """Drops the runs that other processes have completed. This is cheap enough to do while computing is paused."""
        while not self.stopped.is_set() and (starts := _next(runs)):
            if len(self._still_missing(self._inputs_from(starts[0]))):
                runs.appendleft(starts[0])
                return

    def _inputs_from(self, start: int) -> Ids:
        return np.arange(start, min(start + self.work.claimed_together, self.contents.inputs))

    def _claim_of(self, start: int) -> Path:
        return self.path_of(start).with_suffix(CLAIM)

    def _finish(self, start: int, compute: Compute, pace: "_Pace") -> bool:
        """Completes one run of inputs, or returns False if another process has claimed it."""
        inputs = self._inputs_from(start)
        if not len(self._still_missing(inputs)):
            return True
        self.store.folder.mkdir(parents=True, exist_ok=True)
        with claim(held := self._claim_of(start)) as mine:
            while mine and len(missing := self._still_missing(inputs)):
                try:
                    began = time.monotonic()
                    self.compute(missing[: pace.size], compute, held)
                    pace.adapt(time.monotonic() - began)
                except InputFailedError as failure:
                    self._note_failure(int(missing[0]), failure)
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
        allowed = max(BAD_SAMPLES_ALWAYS_ALLOWED, work.max_failed_fraction * len(work.keys))
        if failed == len(work.keys) or failed > allowed:
            raise PipelineError(
                f"{work.what} failed on {failed:,} of its {len(work.keys):,} {work.unit}, more than max_bad_fraction "
                f"allows. The last is {work.name(index)!r}: {failure.cause}"
            )


class _OutdatedError(Exception):
    """A pack was made with files, variables, libraries or objects that have changed since."""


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


def _changed_at(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0


class FillMeter:
    """Measures how far a fill has come, its rate, and its final size. Lanes update it, and any thread may read it."""

    def __init__(self, work: CachedWork, contents: CacheContents, folder: Path) -> None:
        self._work = work
        self._contents = contents
        self._folder = folder
        self._in_hand: dict[int, tuple[int, int]] = {}  # Samples and bytes so far, by input.
        self._elsewhere: int | None = None
        self.will_not_fit = False
        self.work_done = 0
        self.start()

    def start(self) -> None:
        """Starts the clock. Samples that were cached earlier count as done, but not towards the rate."""
        self._began, self._samples_before, self._share_before = time.monotonic(), self._contents.samples, self._share()

    def advance(self, index: int, samples: int, stored_bytes: int) -> None:
        self._in_hand[index] = samples, stored_bytes
        self.work_done += 1

    def advance_elsewhere(self, index: int) -> None:
        self._elsewhere = index
        self.work_done += 1

    def forget(self, index: int) -> None:
        self._in_hand.pop(index, None)

    def status(self) -> Warming:
        work, contents, in_hand = self._work, self._contents, self._in_hand.copy()
        samples = contents.samples + sum(samples for samples, _ in in_hand.values())
        done, total = work.progress(contents.done, samples)
        elapsed, share = time.monotonic() - self._began, self._share()
        gained = share - self._share_before
        oldest = min(in_hand, default=self._elsewhere)
        stored = contents.stored_bytes + sum(size for _, size in in_hand.values())
        return Warming(
            what=work.what,
            done=done,
            total=total,
            unit=work.unit,
            samples=samples,
            stored_bytes=stored,
            samples_per_second=(samples - self._samples_before) / max(elapsed, 1e-3),
            seconds_left=elapsed * (1 - share) / gained if gained > 0 else None,
            projected_bytes=max(round(contents.stored_bytes / share), stored) if share else None,
            key="" if oldest is None else work.name(oldest),
        )

    def warn_if_too_large(self) -> None:
        if self.will_not_fit or not (status := self.status()).projected_bytes:
            return
        with contextlib.suppress(OSError):
            free = shutil.disk_usage(self._folder).free
            if (needed := status.projected_bytes - status.stored_bytes) > free:
                self.will_not_fit = True
                _log.warning(
                    "The cache of %s will not fit: going by the %s so far it needs %s more, and %s are free at %s. "
                    "Free some with `feedline cache prune`, or choose another --cache-dir.",
                    *(status.what, status.unit, size_text(needed), size_text(free), self._folder.parent.parent),
                )

    def _share(self) -> float:
        """Returns the fraction that is done, weighing inputs by their files' sizes if known. It is 0 while unknown."""
        if (weights := self._work.weights) is not None:
            return float(weights.sum(where=self._contents.pack_of != MISSING) / weights.sum())
        done, total = self._work.progress(self._contents.done, self._contents.samples)
        return min(done / total, 1.0) if total else 0.0
