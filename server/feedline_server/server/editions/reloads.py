"""Reloads a whole server: all of its processes take up the new pipelines, or none does."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from feedline import FeedlineError
from feedline_server.core.errors import PipelineError
from feedline_server.server.editions.succession import Succession
from feedline_server.server.processes.siblings import Siblings

_LEAST_PATIENCE = 60.0
_log = logging.getLogger("feedline")


class UpkeepSeries(Collector):
    """How changes to the server's files have gone. The first process reports them, the same under each pipeline."""

    def __init__(self, pipelines: Collection[str], access_is_current: Callable[[], bool]) -> None:
        self._pipelines, self._access_is_current = pipelines, access_is_current
        self._reloads = {"succeeded": 0, "failed": 0}
        self._last_succeeded = True

    def count_reload(self, *, succeeded: bool) -> None:
        self._reloads["succeeded" if succeeded else "failed"] += 1
        self._last_succeeded = succeeded

    def collect(self) -> Iterator[Metric]:
        reloads = CounterMetricFamily("feedline_reloads", "Reloads of the pipelines.", labels=["pipeline", "result"])
        last = GaugeMetricFamily(
            "feedline_last_reload_successful", "0 from a failed reload until one succeeds.", labels=["pipeline"]
        )
        access = GaugeMetricFamily(
            "feedline_access_files_valid", "0 while a token or TLS file cannot be used.", labels=["pipeline"]
        )
        for pipeline in list(self._pipelines):
            for result, count in self._reloads.items():
                reloads.add_metric([pipeline, result], count)
            last.add_metric([pipeline], self._last_succeeded)
            access.add_metric([pipeline], self._access_is_current())
        yield from (reloads, last, access)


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
