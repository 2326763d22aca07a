"""Asks what is served, and waits for a pipeline whose cache is being filled."""

import sys
import time
from collections.abc import Callable

from feedline._arguments import pipeline_name
from feedline._errors import StalledError, UnavailableError
from feedline._schema import PipelineInfo, Warming, info_from_message
from feedline._servers import Servers
from feedline._terminal import describe_warming, printable
from feedline.v1 import feedline_pb2 as pb

_POLL_SECONDS = 0.1
_FIRST_LINE_SECONDS, _LINE_SECONDS = 2.0, 10.0


class Listing:
    def __init__(self, servers: Servers) -> None:
        self.servers = servers
        self.threads = 1
        self.latest: dict[str, PipelineInfo] = {}
        self._printed_at = -_LINE_SECONDS

    def fetch(self) -> dict[str, PipelineInfo]:
        response = pb.ListPipelinesResponse.FromString(self.servers.call("ListPipelines", pb.ListPipelinesRequest()))
        self.threads = response.threads
        self.servers.note_processes(response.processes)
        self.latest = latest = {message.name: info_from_message(message) for message in response.pipelines}
        return dict(latest)

    def await_samples(
        self, name: str | None, samples: int | None, check: Callable[[], None] = lambda: None
    ) -> PipelineInfo:
        """The pipeline, once `samples` of it can be read; or, with None, once all can. `check` may end the wait."""
        began, idle, work_done = time.monotonic(), 0.0, None
        while True:
            pipelines = self.fetch()
            info = pipelines[pipeline_name(name, pipelines)]
            if (warming := info.warming) is None:
                return info
            if warming.error:
                raise UnavailableError(f"the server cannot serve {info.name!r}: {warming.error}")
            if samples is not None and warming.readable >= samples:
                return info
            # Counted in pauses and not by the clock, so that the time this process is suspended is not.
            idle, work_done = idle + _POLL_SECONDS if warming.work_done == work_done else 0.0, warming.work_done
            if idle >= self.servers.timeout:
                raise self._stalled(warming)
            if time.monotonic() - began > _FIRST_LINE_SECONDS:
                self._show(info.name, warming)
            check()
            time.sleep(_POLL_SECONDS)

    def _show(self, name: str, warming: Warming) -> None:
        if time.monotonic() - self._printed_at >= _LINE_SECONDS:
            self._printed_at = time.monotonic()
            print(
                printable(f"Waiting for the cache of {name}: {describe_warming(warming)}"), file=sys.stderr, flush=True
            )

    def _stalled(self, warming: Warming) -> StalledError:
        server = ", ".join(server.address for server in self.servers.all)
        where = f" on {warming.key!r}" if warming.key else ""
        return StalledError(f'{server} made no progress for {self.servers.timeout:g} s in stage "warm"{where}')
