"""Reloads a whole server: all of its processes take up the new pipelines, or none does."""

import logging
import threading
import time

from feedline import FeedlineError
from feedline_server.api.metrics import UpkeepSeries
from feedline_server.core.errors import PipelineError
from feedline_server.server.editions.succession import Succession
from feedline_server.server.processes.siblings import Siblings

_LEAST_PATIENCE = 60.0
_log = logging.getLogger("feedline")


class Reloads:
    def __init__(self, succession: Succession, siblings: Siblings, series: UpkeepSeries) -> None:
        self._succession, self._siblings, self._series = succession, siblings, series
        self._lock = threading.Lock()

    def reload(self) -> None:
        with self._lock:
            before = self._succession.current.fingerprints()
            try:
                after = self._prepare()
            except Exception as error:
                known = isinstance(error, FeedlineError)
                cause = str(error) if known else f"internal error, {error!r}"
                self._series.count_reload(succeeded=False)
                _log.error("The reload failed, and the pipelines stay as they were. %s", cause, exc_info=not known)
                raise PipelineError(cause) from None
            self._succession.adopt()
            self._siblings.adopt()
            self._series.count_reload(succeeded=True)
            changed = [name for name, fingerprint in before.items() if after.get(name) != fingerprint]
            _log.info("Reloaded.%s", f" Changed or removed: {', '.join(changed)}." if changed else "")

    def _prepare(self) -> dict[str, str]:
        """This process goes first, so that listings and indexes are made once."""
        began = time.monotonic()
        fingerprints = self._succession.prepare()
        try:
            self._siblings.prepare(fingerprints, _LEAST_PATIENCE + 3 * (time.monotonic() - began))
        except BaseException:
            self._siblings.discard()
            self._succession.discard()
            raise
        return fingerprints
