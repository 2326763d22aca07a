"""Why servers have not answered one request, and the error that this comes to."""

from collections.abc import Sequence

from feedline._protocol.errors import FeedlineError, StalledError, UnavailableError
from feedline._transport.attempt import Attempt
from feedline._transport.route import Route
from feedline._transport.server import Server


class Setbacks:
    """What one server says may hold only for it: its storage, its limits, its tokens. So the others are asked too."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self.faults: dict[str, str] = {}
        """Why calls failed, since any server was last heard from."""
        self.refusals: dict[str, FeedlineError] = {}
        """These servers are not asked again."""
        self.shunned: set[str] = set()
        """These are, but only if there is no other."""
        self.in_a_row = 0
        """Refusals and outages, since the last batch."""
        self._outages: dict[str, str] = {}

    def note_fault(self, server: Server, why: str) -> None:
        self.faults[server.address] = why
        server.note_failure()

    def note_refusal(self, server: Server, error: FeedlineError) -> None:
        self.refusals[server.address] = error
        self.in_a_row += 1
        self.shun(server)

    def note_outage(self, server: Server, why: str) -> None:
        self._outages[server.address] = why
        self.in_a_row += 1
        self.shun(server)

    def note_batch(self) -> None:
        self._outages, self.in_a_row = {}, 0

    def shun(self, server: Server) -> None:
        self.shunned.add(server.address)
        self._route.pass_over(server)

    def none_left(self) -> FeedlineError:
        return next(iter(self.refusals.values()), None) or self._route.none_matches()

    def timed_out(self, attempts: Sequence[Attempt]) -> FeedlineError:
        timeout = self._route.servers.timeout
        for address, why in self._outages.copy().items():
            return UnavailableError(f"{address}: {why}. That has lasted for {timeout:g} s, the timeout of connect()")
        attempt = min(attempts, key=lambda attempt: attempt.silence, default=None)
        if attempt is None or attempt.server.address in self.faults:
            return next(iter(self.refusals.values()), None) or self._route.unavailable(self.faults.copy())
        stuck = f"{attempt.server.address} made no progress for {timeout:g} s"
        if (progress := attempt.progress) is None or attempt.silence > max(timeout / 2, 1):
            return StalledError(f'{stuck} in stage "network": nothing arrives, so it is frozen or cut off')
        file = f" on {progress.key!r}" if progress.key else ""
        return StalledError(f'{stuck} in stage "{progress.stage}"{file}')
