"""`feedline top`, which asks every server for its status and shows the result."""

import contextlib
import json
import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import click
import grpc
from rich.console import Console
from rich.live import Live

from feedline._cli.top_screen import screen
from feedline._display import options
from feedline._display.verdict import overview_of
from feedline._protocol.errors import FeedlineError, InvalidRequestError, UnavailableError, final_error
from feedline._transport.channels import Address, Channel, Credentials, Targets
from feedline.v1 import feedline_pb2 as pb

_WATCHING_TIMEOUT = 3.0
_RETRY_SECONDS = 0.2


class _StatusPoller:
    """Asks all addresses at once, whereas a client asks only until one answers, and avoids those that are down."""

    def __init__(self, target: str, name: str | None, credentials: Credentials) -> None:
        self._targets = Targets([*filter(None, map(str.strip, target.split(",")))] or [target], credentials)
        self._request, self._credentials = pb.GetStatusRequest(pipeline=name), credentials
        self._channels: dict[Address, Channel] = {}

    def ask(self, seconds: float) -> dict[str, pb.Status | str]:
        """Return each server's status, or why it gave none. Raise if none gives it and one has refused to."""
        calls = {channel.address: channel.call("GetStatus", self._request, seconds) for channel in self._connect()}
        answers: dict[str, pb.Status | str] = {}
        refusal: FeedlineError | None = None
        for address, call in calls.items():
            try:
                answers[address] = pb.Status.FromString(call.result())
            except grpc.RpcError as error:
                refusal = (final := final_error(error, address)) or refusal
                answers[address] = str(final).removeprefix(address).lstrip(": ") if final else _fault(error)
        if refusal is not None and _all_down(answers):
            raise refusal
        return answers

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()

    def _connect(self) -> list[Channel]:
        self._targets.look_up()
        before, wanted = self._channels, self._targets.addresses()
        self._channels = {each: before.get(each) or Channel(each, self._credentials) for each in wanted}
        for gone in before.keys() - wanted:
            before[gone].close()
        return list(self._channels.values())


@click.command()
@options.target
@options.name
@options.option("--once", is_flag=True, help="Print the status once. That is the default outside a terminal.")
@options.json_flag
@options.connection
@options.logs
def top(target: str, name: str | None, once: bool, as_json: bool, timeout: float, **given: Any) -> None:
    """Watch the servers at TARGET: whether their trainers wait for data, and why. With NAME, only that pipeline."""
    if not 0 < timeout <= 1e8:
        raise InvalidRequestError(f"--timeout must be a positive number of seconds, not {timeout:g}")
    console = Console(highlight=False)
    with contextlib.closing(_StatusPoller(target, name, Credentials(**given))) as fleet:
        if as_json:
            click.echo(json.dumps(asdict(overview_of(_first_answers(fleet, timeout))), indent=2))
        elif once or not console.is_terminal:
            console.width = console.width if console.is_terminal else 120
            console.print(screen(overview_of(_first_answers(fleet, timeout)), console.width))
        else:
            _watch(fleet, console, min(timeout, _WATCHING_TIMEOUT))


def _watch(fleet: _StatusPoller, console: Console, timeout: float) -> None:
    with contextlib.suppress(KeyboardInterrupt), Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(screen(overview_of(fleet.ask(timeout)), console.width, console.height), refresh=True)
            time.sleep(1)


def _first_answers(fleet: _StatusPoller, timeout: float) -> dict[str, pb.Status | str]:
    """Wait for a server that is still starting, as the other commands do."""
    deadline, answers = time.monotonic() + timeout, fleet.ask(timeout)
    while _all_down(answers):
        if (left := deadline - time.monotonic() - _RETRY_SECONDS) < _RETRY_SECONDS:
            each = "; ".join(f"{address} ({why})" for address, why in answers.items())
            raise UnavailableError(f"no server was ready within {timeout:g} s: {each}")
        time.sleep(_RETRY_SECONDS)
        answers = fleet.ask(left)
    return answers


def _all_down(answers: Mapping[str, pb.Status | str]) -> bool:
    return all(isinstance(answer, str) for answer in answers.values())


def _fault(error: grpc.RpcError) -> str:
    """Say briefly why a call failed. gRPC's account of a failed connection ends with its cause."""
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return "no answer in time"
    details = error.details() or "the call failed"
    return "connection refused" if "Connection refused" in details else details.rpartition("last error: ")[2]
