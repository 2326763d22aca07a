"""How far a cache has been filled, how fast that goes, and what it will come to."""

import contextlib
import logging
import shutil
import time
from pathlib import Path

from feedline import Warming
from feedline._display.terminal import size_text
from feedline_server.cache.contents import MISSING, Contents
from feedline_server.cache.work import Work

_log = logging.getLogger("feedline")


class Meter:
    """The lanes write, and any thread reads."""

    def __init__(self, work: Work, contents: Contents, folder: Path) -> None:
        self._work = work
        self._contents = contents
        self._folder = folder
        self._in_hand: dict[int, tuple[int, int]] = {}  # Samples and bytes so far, by input.
        self._elsewhere: int | None = None
        self.will_not_fit = False
        self.work_done = 0
        self.start()

    def start(self) -> None:
        """What was cached before now counts as done, but not towards the rate."""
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
        """Of the whole work, by the size of the inputs' files where they have any. 0 while that is unknown."""
        if (weights := self._work.weights) is not None:
            return float(weights.sum(where=self._contents.pack_of != MISSING) / weights.sum())
        done, total = self._work.progress(self._contents.done, self._contents.samples)
        return min(done / total, 1.0) if total else 0.0
