"""Measures how a fill advances."""

import contextlib
import logging
import shutil
import time
from datetime import timedelta
from pathlib import Path

from feedline import Warming
from feedline._display.terminal import size_text
from feedline_server.cache.contents import MISSING, CacheContents
from feedline_server.cache.work import CachedWork

STILL_SECONDS = 5.0  # A fill that has not advanced for so long is said to stand still.
_log = logging.getLogger("feedline")


class FillMeter:
    """Measures how far a fill has come, its rate, and its final size. Lanes update it, and any thread may read it."""

    def __init__(self, work: CachedWork, contents: CacheContents, folder: Path) -> None:
        self._work = work
        self._contents = contents
        self._folder = folder
        self._in_hand: dict[int, tuple[int, int]] = {}  # Samples and bytes so far, by input.
        self._elsewhere: int | None = None
        self._has_warned = False
        self.work_done = 0
        self._seen = 0, time.monotonic()  # How much work had been done, and since when.
        self.start()

    def start(self) -> None:
        """Starts the clock. Samples that were cached earlier count as done, but not towards the rate."""
        self._began, self._share_before = time.monotonic(), self._share()
        self._samples_before = self._work.samples_in(self._contents.done, self._contents.samples)
        self._seen = self.advances, self._began

    @property
    def advances(self) -> int:
        """A number that grows whenever the fill advances, in this process or in another."""
        return self.work_done + self._contents.done

    def stands_still(self) -> bool:
        """Tells whether nothing has advanced for a while. This must be asked regularly to be accurate."""
        if (advances := self.advances) != self._seen[0]:
            self._seen = advances, time.monotonic()
        return not self._contents.whole and time.monotonic() - self._seen[1] > STILL_SECONDS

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
        samples = work.samples_in(contents.done, contents.samples + sum(samples for samples, _ in in_hand.values()))
        done, total = work.progress(contents.done, samples)
        elapsed, share = time.monotonic() - self._began, self._share()
        gained = share - self._share_before
        oldest = min(in_hand, default=self._elsewhere)
        stored = contents.stored_bytes + sum(size for _, size in in_hand.values())
        key, is_still = "" if oldest is None else work.name(oldest), self.stands_still()
        pause = timedelta(seconds=round(time.monotonic() - self._seen[1]))
        return Warming(
            what=work.what,
            done=done,
            total=total,
            unit=work.unit,
            samples=samples,
            stored_bytes=stored,
            samples_per_second=(samples - self._samples_before) / max(elapsed, 1e-3),
            seconds_left=elapsed * (1 - share) / gained if gained > 0 and not is_still else None,
            projected_bytes=max(round(contents.stored_bytes / share), stored) if share else None,
            key=key,
            obstacle=f"{key!r} has made no progress for {pause}" if key and is_still else "",
        )

    def warn_if_too_large(self) -> None:
        if self._has_warned or not (status := self.status()).projected_bytes:
            return
        with contextlib.suppress(OSError):
            free = shutil.disk_usage(self._folder).free
            if (needed := status.projected_bytes - status.stored_bytes) > free:
                self._has_warned = True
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
