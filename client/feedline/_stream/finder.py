"""Asks the servers which pipelines they have, and waits for a pipeline whose cache is being filled."""

import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

from feedline._display.terminal import describe_warming, printable
from feedline._protocol.arguments import pipeline_name
from feedline._protocol.errors import FeedlineError, StalledError, UnavailableError
from feedline._protocol.schema import PipelineInfo, Warming, info_from_message
from feedline._transport.pool import ServerPool
from feedline.v1 import feedline_pb2 as pb

_POLL_SECONDS = 0.1
_FIRST_LINE_SECONDS, _LINE_SECONDS = 2.0, 10.0
_Check: TypeAlias = Callable[[PipelineInfo], object]
"""A function that raises if a server's pipeline is not the one wanted."""


class PipelineFinder:
    """Finds pipelines on a client's servers. `latest` holds the last answer that was used."""

    def __init__(self, servers: ServerPool) -> None:
        self.servers = servers
        self.latest: dict[str, PipelineInfo] = {}
        self._printed_at = -_LINE_SECONDS

    def fetch(self) -> dict[str, PipelineInfo]:
        self.latest = latest = next(self._listings(None, hurry=True))
        return dict(latest)

    def find(self, name: str | None, check: _Check = lambda info: None) -> PipelineInfo:
        """The pipeline from the first server where it is ready and passes `check`, or else from one that fills it."""
        found = self._survey(name, None, check, hurry=False)
        return found if isinstance(found, PipelineInfo) else found[0][0]

    def await_samples(
        self,
        name: str | None,
        samples: int | None,
        check: _Check = lambda info: None,
        while_waiting: Callable[[], None] = lambda: None,
    ) -> PipelineInfo:
        """Wait until a server has `samples` of the pipeline's samples, or all for None. `while_waiting` may raise."""
        began, idle, before = time.monotonic(), 0.0, None
        while not isinstance(found := self._survey(name, samples, check, hurry=True), PipelineInfo):
            work_done = [warming.work_done for _, warming in found]
            # Pauses are counted, and not the clock, so that a suspension of this process is no timeout.
            idle, before = idle + _POLL_SECONDS if work_done == before else 0.0, work_done
            info, warming = max(found, key=lambda each: each[1].done)
            if idle >= self.servers.timeout:
                raise self._stalled(warming)
            if time.monotonic() - began > _FIRST_LINE_SECONDS:
                self._show(info.name, warming)
            while_waiting()
            time.sleep(_POLL_SECONDS)
        return found

    def _survey(
        self, name: str | None, samples: int | None, check: _Check, *, hurry: bool
    ) -> PipelineInfo | list[tuple[PipelineInfo, Warming]]:
        """The first usable pipeline, or else those whose caches are filling. With neither, raise the first error."""
        unfinished: list[tuple[PipelineInfo, Warming]] = []
        errors: list[FeedlineError] = []
        for pipelines in self._listings(name, hurry=hurry):
            try:
                info = pipelines[pipeline_name(name, pipelines)]
                if (warming := info.warming) is not None and warming.error:
                    raise UnavailableError(f"the server cannot serve {info.name!r}: {warming.error}")
                if warming is None or (samples is not None and warming.readable >= samples):
                    check(info)
                    self.latest = pipelines
                    return info
                unfinished.append((info, warming))
            except FeedlineError as error:
                errors.append(error)
        if not unfinished:
            raise errors[0]
        return unfinished

    def _listings(self, name: str | None, *, hurry: bool) -> Iterator[dict[str, PipelineInfo]]:
        request = pb.ListPipelinesRequest(pipeline=name if isinstance(name, str) else None)
        answers = self.servers.answers("ListPipelines", request, hurry=hurry)
        for number, (server, answer) in enumerate(answers):
            server.note_size(response := pb.ListPipelinesResponse.FromString(answer))
            if not number and server.process_count > 1:  # Other servers' processes are found on first use.
                server.processes.refresh()
            yield {message.name: info_from_message(message) for message in response.pipelines}

    def _show(self, name: str, warming: Warming) -> None:
        if time.monotonic() - self._printed_at >= _LINE_SECONDS:
            self._printed_at = time.monotonic()
            print(
                printable(f"Waiting for the cache of {name}: {describe_warming(warming)}"), file=sys.stderr, flush=True
            )

    def _stalled(self, warming: Warming) -> StalledError:
        server = ", ".join(server.address for server in self.servers.all)
        where = f" on {warming.key!r}" if warming.key else ""
        why = f": {warming.obstacle}" if warming.obstacle else ""
        return StalledError(f'{server} made no progress for {self.servers.timeout:g} s in stage "warm"{where}{why}')
