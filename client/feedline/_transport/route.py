"""Holds what the transfers of one stream share: their call, and what they have found out about servers and batches."""

import contextlib
import time
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import grpc

from feedline._protocol.errors import BadDataError, FeedlineError, StateMismatchError, UnavailableError
from feedline._protocol.recycling import Recycler
from feedline._protocol.schema import FieldSpec, PipelineInfo, info_from_message, leaves
from feedline._protocol.state import differs_only_in_schedule, how_to_go_on, pictures_differ, state_carries_over
from feedline._transport.mailbox import Borrower
from feedline._transport.pool import ServerPool
from feedline._transport.processes import ANSWER_SECONDS
from feedline._transport.server import RemoteServer
from feedline.v1 import feedline_pb2 as pb

LEFT_OUT_SECONDS = 30.0  # A server with other output is then asked again, since it may have been mended.
PASSED_OVER_SECONDS = 10.0
_MOST_NAMED = 256


class _LeftOut(NamedTuple):
    why: str
    until: float
    info: PipelineInfo | None


class ScheduleEditedError(StateMismatchError):
    """All servers serve the stream's pipeline with another schedule, which the stream may be able to follow."""

    info: PipelineInfo


class Route:
    """A server is *left out* if its pipeline has other output, and *passed over* if it has lately given no batch."""

    def __init__(self, servers: ServerPool, method: str, specs: Sequence[FieldSpec], info: PipelineInfo) -> None:
        self.servers, self.method, self.specs, self.info = servers, method, specs, info
        self.recycler = Recycler()
        self.uses_shared_memory = method != "ReadLabels"
        self._warned: dict[str, bool] = {}  # For each reason to leave a server out, whether the caller knows it.
        self._left_out: dict[str, _LeftOut] = {}
        self._passed_over_until: dict[str, float] = {}
        self._blamed: dict[tuple[int, int], str] = {}
        self.edited: ScheduleEditedError | None = None
        """Set once any transfer has met an edited schedule, which may be long before that transfer's turn."""

    def borrower(self) -> contextlib.AbstractContextManager[Borrower]:
        """Let one call get its arrays in shared memory, if it can."""
        mailbox = self.servers.mailbox() if self.uses_shared_memory else None
        return contextlib.nullcontext(Borrower()) if mailbox is None else mailbox.call()

    def left_out(self) -> dict[str, str]:
        """The servers with other output, and what differs."""
        now = time.monotonic()
        return {address: left.why for address, left in self._left_out.copy().items() if now < left.until}

    def leave_out(self, server: RemoteServer, said: str) -> None:
        if server.address not in self.left_out():
            ours, theirs = self.info, self._info_at(server)
            found = " and ".join(_differences(ours, theirs)) if theirs else ""
            why = f"{server.address}: its pipeline differs from the stream's in {found}" if found else said
            self._left_out[server.address] = _LeftOut(why, time.monotonic() + LEFT_OUT_SECONDS, theirs)
            self._warned.setdefault(why, False)

    def passed_over(self) -> set[str]:
        """The servers to ask only when no other is left."""
        now = time.monotonic()
        return {address for address, until in self._passed_over_until.copy().items() if now < until}

    def pass_over(self, server: RemoteServer) -> None:
        self._passed_over_until[server.address] = time.monotonic() + PASSED_OVER_SECONDS

    def note_batch(self, server: RemoteServer) -> None:
        self._passed_over_until.pop(server.address, None)

    def warn(self, stacklevel: int) -> None:
        """Warn once about each server that is left out. Call this from the trainer's thread."""
        for why in [why for why, warned in self._warned.copy().items() if not warned and len(self.servers.all) > 1]:
            self._warned[why] = True
            warnings.warn(f"leaving out the server {why}", RuntimeWarning, stacklevel=stacklevel + 1)

    def none_matches(self) -> StateMismatchError:
        left_out = self._left_out.copy().values()
        reasons = "; ".join(left.why for left in left_out)
        if self.method != "ReadBatches":
            return StateMismatchError(f"{reasons}. To go on with what is served now, call again")
        fits_state = any(left.info is None or state_carries_over(self.info, left.info) for left in left_out)
        message = f"{reasons}. {how_to_go_on(with_state=fits_state)}"
        # If the servers had different schedules, the ranks of one run might follow different ones.
        known = {server.address for server in self.servers.all}
        served = [left.info for address, left in self._left_out.copy().items() if address in known]
        agree = len({info and info.output_fingerprint for info in served}) == 1
        if agree and (info := served[0]) is not None and differs_only_in_schedule(self.info, info):
            (edited := ScheduleEditedError(message)).info = info
            self.edited = edited
            return edited
        return StateMismatchError(message)

    def unavailable(self, faults: dict[str, str]) -> UnavailableError:
        error = self.servers.unavailable(faults | dict.fromkeys(self.left_out(), "left out"))
        return UnavailableError(f"{error}. {self.none_matches()}") if self.left_out() else error

    def start_afresh(self) -> None:
        self._left_out.clear()
        self.edited = None

    def follow(self, info: PipelineInfo) -> None:
        """Take up the pipeline as it is now served, so that the reasons to leave servers out hold no longer."""
        self.specs, self.info, self._warned = leaves(info.features, info.labels), info, {}

    def blame(self, request: Any, servers: Sequence[str]) -> BadDataError:
        """Return the error for a batch that was being made when each of these servers died, and remember it."""
        message = (
            f"{' and then '.join(servers)} died while making one batch, so it is not sent to another server. It has "
            f"{self._samples_of(request)}. The servers' logs may say why, and `feedline check` reads every sample"
        )
        if isinstance(request, pb.ReadBatchesRequest):
            self._blamed[request.epoch, request.position] = message
        return BadDataError(message)

    def check_not_blamed(self, request: Any) -> None:
        if isinstance(request, pb.ReadBatchesRequest) and (said := self._blamed.get((request.epoch, request.position))):
            raise BadDataError(said)

    def _samples_of(self, request: Any) -> str:
        if isinstance(request, pb.ReadLabelsRequest):
            return f"the labels from sample {request.first_id} on"
        if isinstance(request, pb.LoadBatchRequest):
            names = [value.text for value in request.columns[0].values if value.HasField("text")]
            return f"the items from number {request.position} on{_listed(names)}"
        keys: Sequence[str] = ()
        with contextlib.suppress(FeedlineError):
            question = pb.GetKeysRequest(pipeline=request.pipeline, batch=request)
            keys = pb.GetKeysResponse.FromString(self.servers.call("GetKeys", question, self.left_out())).keys
        return f"rank {request.rank}'s samples from position {request.position} of epoch {request.epoch}{_listed(keys)}"

    def _info_at(self, server: RemoteServer) -> PipelineInfo | None:
        try:
            question = pb.ListPipelinesRequest(pipeline=self.info.name)
            answer = server.channel.call("ListPipelines", question, ANSWER_SECONDS).result()
        except (grpc.RpcError, ValueError):
            return None
        listed = pb.ListPipelinesResponse.FromString(answer).pipelines
        return next((info_from_message(each) for each in listed if each.name == self.info.name), None)


def _differences(ours: PipelineInfo, theirs: PipelineInfo) -> list[str]:
    """Name the differences between two pipelines, leaving out those that follow from others."""
    if None in (ours.num_samples, theirs.num_samples):
        return []
    if ours.num_samples != theirs.num_samples:
        return [f"the number of samples ({theirs.num_samples:,}, not {ours.num_samples:,})"]
    aspects = sorted({aspect for aspect, _ in ours.order_fingerprint.items() ^ theirs.order_fingerprint.items()})
    if aspects:
        return [f"the samples' {aspect}" for aspect in aspects]
    if pictures_differ(ours.content_fingerprint, theirs):
        return ["the content of the image files"]
    found = []
    if ours.kernel != theirs.kernel:
        found.append(f"the image kernel ({theirs.kernel or 'none'}, not {ours.kernel or 'none'})")
    one, other = (", ".join(map(str, leaves(info.features, info.labels))) for info in (theirs, ours))
    if one != other:
        found.append(f"the output ({one}, not {other})")
    return found or ["its steps, their code, the source's options or how its processor rounds sounds"]


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return f": {', '.join(map(repr, names[:_MOST_NAMED]))}{more}" if names else ""
