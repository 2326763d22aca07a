"""Answers the calls of the Feedline service.

Every call enters at `Service._let_in`, which checks its token and the server's limits. A call for batches goes on to
`_read_batches`, which checks its request and starts a `Delivery`.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import grpc
import numpy as np
from prometheus_client import Counter

from feedline import InvalidRequestError, StateMismatchError
from feedline._protocol.arguments import pipeline_name
from feedline._protocol.layout import Cursor, Layout
from feedline._protocol.releases import name_in, split_name
from feedline._protocol.rpc import SERVICE
from feedline._protocol.schema import group_size_in, info_to_message, leaves
from feedline._protocol.shared_memory import MAILBOX_HEADER
from feedline._protocol.state import without_schedule
from feedline._protocol.wire import MAX_KEYS_PER_CALL, encode
from feedline.v1 import feedline_pb2 as pb
from feedline_server.api.access import AccessControl
from feedline_server.api.lending.lender import Lender
from feedline_server.api.reports import ProcessReport
from feedline_server.api.rpc.activity import PipelineActivity
from feedline_server.api.rpc.admission import Admission, BusyError, GrpcContext, RequestReceiver, further_requests
from feedline_server.api.rpc.delivery import Delivery, WriteTimeouts
from feedline_server.api.rpc.live import LiveDelivery
from feedline_server.api.rpc.progress import ProgressPacer
from feedline_server.api.rpc.statuses import with_statuses
from feedline_server.api.tokens import OutOfScopeError, Scope
from feedline_server.core.errors import StorageError
from feedline_server.core.samples import Ids
from feedline_server.engine.labels import read_labels
from feedline_server.engine.metrics import gauge
from feedline_server.engine.pipeline_set import PipelineSet
from feedline_server.engine.stream_spec import LoadedItems, StreamSpec
from feedline_server.host.limits import Limits, ProcessPlan
from feedline_server.pipelines.compiled import CompiledPipeline
from feedline_server.pipelines.info import has_output
from feedline_server.pipelines.tally import source_names

MAX_STEPS = 1024
_STARTING = "the server is still opening its pipelines"
_Answer: TypeAlias = Callable[[Any, "Call"], Awaitable[bytes | None]]


@dataclass(frozen=True)
class Call:
    """A call that has been let in. It keeps the pipelines that were current then, whatever is reloaded meanwhile."""

    context: GrpcContext
    trainer: str
    scope: Scope
    pipeline_set: PipelineSet
    admission: Admission
    pacer: ProgressPacer

    def names(self) -> list[str]:
        """The pipelines that the call's token is for."""
        return self.scope.among(self.pipeline_set.catalog.definitions)

    def name(self, asked: str, fingerprint: str = "") -> str:
        """Resolve a pipeline's name and check access to it. A refusal does not reveal whether the pipeline exists."""
        if asked and not self.scope.allows(asked):
            raise OutOfScopeError(f"the token is not for the pipeline {asked[:200]!r}")
        if asked and fingerprint and asked not in self.pipeline_set.catalog.definitions:
            raise StateMismatchError(f"it does not serve the pipeline {asked[:200]!r}")
        return pipeline_name(asked[:10_000] or None, self.names())

    def find(self, asked: str, fingerprint: str = "") -> CompiledPipeline:
        if (pipeline := self.pipeline_set.catalog.pipelines.get(name := self.name(asked, fingerprint))) is None:
            raise StorageError(f"the pipeline {name!r} has no samples yet, since its cache is being filled")
        if fingerprint and not has_output(pipeline.info, fingerprint):
            raise StateMismatchError(
                f"its pipeline {pipeline.name!r} has other samples, other steps or another image kernel than the "
                "stream began with"
            )
        return pipeline

    async def await_pipeline(self, asked: str, fingerprint: str, samples: int = 0) -> CompiledPipeline:
        """Report progress until the pipeline's caches are full or, for a stream that reads along, have `samples`."""
        name = self.name(asked, fingerprint)
        while (warming := self.pipeline_set.warmer.warming(name)) is not None:
            if warming.error:
                raise StorageError(f"the server cannot serve {name!r}: {warming.error}")
            early = self.pipeline_set.catalog.pipelines.get(name)
            if early and fingerprint == early.info.early_output_fingerprint and 0 < samples <= len(early.reader):
                return early
            # A cache may take hours to fill, so this call must not hold up a shutdown or a reload.
            self.admission.check_open()
            if self.pipeline_set.is_retired:
                raise BusyError("reloaded", "the server has reloaded its pipelines")
            progress = pb.Progress(work_done=warming.work_done, stage="warm", key=warming.key)
            report = partial(self.context.write, pb.Chunk(progress=progress).SerializeToString())
            await self.pacer.wait(asyncio.Future(), report)
        return self.find(name, fingerprint)


class Service:
    """Answers UNAVAILABLE until it has adopted pipelines, so that the port can be bound before the data is scanned."""

    def __init__(self, plan: ProcessPlan, limits: Limits, guard: AccessControl) -> None:
        self.plan, self.limits, self.guard = plan, limits, guard
        self.admission = Admission(limits)
        self.lender = Lender(limits.lent_memory)
        self.refusals = Counter(
            "feedline_refused_requests_total",
            "gRPC calls that were turned away, by reason: token, scope, invalid, requests, trainer_requests, slow, "
            "starting, draining or reloaded. The pipeline label is empty.",
            ["pipeline", "reason"],
            registry=None,
        )
        self.pipeline_set: PipelineSet | None = None
        self.published: pb.Status | None = None
        """The latest status of the whole server. It is replaced, and never changed in place."""
        self._pacer = ProgressPacer()
        self._receiver = RequestReceiver(limits.upload_bytes)
        self._activity: dict[str, PipelineActivity] = {}  # A pipeline stays here after a reload has removed it.
        self._write_timeouts = WriteTimeouts()

    async def adopt(self, pipeline_set: PipelineSet) -> None:
        """Serve these pipelines to all new calls."""
        names = list(pipeline_set.catalog.definitions)
        self._activity = self._activity | {name: PipelineActivity(name) for name in names if name not in self._activity}
        for name, definition in pipeline_set.catalog.definitions.items():
            self._activity[name].metrics.note_sources(len(source_names(definition.source)))
        before, self.pipeline_set = self.pipeline_set, pipeline_set
        if before is not None:
            before.retire()
        self.guard.note_served(names)

    def current(self) -> PipelineSet:
        if self.pipeline_set is None:
            raise BusyError("starting", _STARTING)
        return self.pipeline_set

    def report(self) -> ProcessReport:
        """The metrics and trainers of this process. Any thread may ask."""
        activities = self._activity
        families = [*self.refusals.collect(), *(family for each in activities.values() for family in each.series())]
        if self.pipeline_set is not None:
            catalog = self.pipeline_set.catalog
            is_warm = {(name,): catalog.is_whole(name) for name in catalog.definitions}
            families.append(gauge("warm", "1 once all of the pipeline's caches are full.", is_warm))
        trainers = {name: activity.trainers() for name, activity in activities.items()}
        return ProcessReport(families, trainers, {name: activity.status() for name, activity in activities.items()})

    def status(self, scope: Scope) -> pb.Status:
        """The server's status, with only the pipelines in `scope`. Any thread may ask."""
        if self.published is None:
            raise BusyError("starting", _STARTING)
        (status := pb.Status()).CopyFrom(self.published)
        for index in reversed(range(len(status.pipelines))):
            if not scope.allows(status.pipelines[index].name):
                del status.pipelines[index]
        return status

    def scope_of(self, context: GrpcContext) -> Scope:
        """The pipelines that the call's token is for. Raises if the token is missing or wrong."""
        if self.guard.access.token_file is None:
            return self.guard.scope_of(None)
        scheme, _, token = str(_header(context, "authorization") or "").partition(" ")
        return self.guard.scope_of(token.strip() if scheme.lower() == "bearer" else None)

    def handlers(self) -> dict[str, Any]:
        """The gRPC handler of each method. They write responses as bytes, which spares batches a copy."""
        answers: dict[str, _Answer] = {
            "ListPipelines": self._list_pipelines,
            "ReadBatches": self._read_batches,
            "LoadBatch": self._load_batch,
            "ReadLive": self._read_live,
            "ReadLabels": self._read_labels,
            "GetKeys": self._get_keys,
            "EndStream": self._end_stream,
            "GetStatus": self._get_status,
        }
        handlers: dict[str, Any] = {}
        for method in SERVICE.methods:
            streams = method.server_streaming
            let_in = partial(self._let_in, answers[method.name], getattr(pb, method.input_type.name), streams)
            kind: Any = grpc.stream_stream_rpc_method_handler if streams else grpc.stream_unary_rpc_method_handler
            handlers[method.name] = kind(with_statuses(let_in, self.refusals))
        return handlers

    async def _let_in(self, answer: _Answer, kind: Any, for_batches: bool, context: GrpcContext) -> bytes | None:
        scope = self.scope_of(context)
        with self.admission.call(for_batches=for_batches):
            self.current()  # A call that comes too early is refused before its request is received.
            async with self._receiver.request(context, kind) as request:
                trainer = getattr(request, "trainer", pb.Trainer()).id[:64] or context.peer()
                with (
                    self.admission.trainer(trainer) if for_batches else nullcontext(),
                    self.current().in_use() as used,
                ):
                    asked = _set_for(request, scope, used)
                    return await answer(request, Call(context, trainer, scope, asked, self.admission, self._pacer))

    async def _list_pipelines(self, request: pb.ListPipelinesRequest, call: Call) -> bytes:
        plan, names, listed = self.plan, call.names(), call.pipeline_set.listed
        who = pb.ListPipelinesResponse(threads=plan.threads, processes=plan.processes, process=plan.process)
        if release := call.pipeline_set.release:
            info = call.pipeline_set.warmer.info(request.pipeline)
            who.pipelines.append(info_to_message(replace(info, name=name_in(release, info.name))))
            return who.SerializeToString()
        parts = [who.SerializeToString()]
        for name in () if request.omit_pipelines else names:  # Messages merge when they are joined.
            if (part := listed.get(name)) is None:
                info = call.pipeline_set.warmer.info(name)
                part = pb.ListPipelinesResponse(pipelines=[info_to_message(info)]).SerializeToString()
                if info.warming is None:
                    listed[name] = part
            parts.append(part)
        return b"".join(parts)

    async def _read_batches(self, request: pb.ReadBatchesRequest, call: Call) -> None:
        steps = request.steps if request.HasField("steps") else 1
        in_order = request.HasField("shuffle") and not request.shuffle and request.world_size <= 1
        needed = request.position + steps * request.batch_size if in_order else 0
        pipeline = await call.await_pipeline(request.pipeline, request.output_fingerprint, needed)
        layout = _layout(request, pipeline)
        allowed = min(layout.steps_from(request.position), MAX_STEPS)
        if not 1 <= steps <= allowed:
            raise InvalidRequestError(
                f"{steps} steps were asked for; from position {request.position} the most is {allowed}"
            )
        shuffle, asked = _shuffles(request, pipeline), request.output_fingerprint
        reads_along = bool(asked) and asked == pipeline.info.early_output_fingerprint
        shared = call.pipeline_set.shared_rows
        stream = StreamSpec(pipeline, layout, request.seed, shuffle, call.trainer, shared, reads_along=reads_along)
        await self._deliver(stream, Cursor(request.epoch, request.position), steps, request.trainer, call)

    async def _load_batch(self, request: pb.LoadBatchRequest, call: Call) -> None:
        pipeline = await call.await_pipeline(request.pipeline, request.output_fingerprint)
        pipeline, ids = await call.pipeline_set.load_compiler.compose(pipeline, request)
        layout, items = Layout(len(ids), len(ids)), LoadedItems(request.position, ids)
        stream = StreamSpec(pipeline, layout, request.seed, False, call.trainer, items=items)
        await self._deliver(stream, Cursor(0, 0), 1, request.trainer, call)

    async def _read_live(self, first: pb.ReadLiveRequest, call: Call) -> None:
        pipeline = call.find(first.pipeline)

        async def write(chunk: bytes) -> None:
            self.scope_of(call.context).among([pipeline.name])  # A pass may outlast its token.
            await call.context.write(chunk)

        delivery = LiveDelivery(pipeline, first, call.trainer, self._activity[pipeline.name], self.limits)
        await delivery.send(further_requests(call.context, pb.ReadLiveRequest), write)

    async def _deliver(self, stream: StreamSpec, start: Cursor, steps: int, report: pb.Trainer, call: Call) -> None:
        pipeline = stream.pipeline
        # If an epoch has only two steps and spreads them, the second may have the longer batch.
        rows = max(stream.layout.rows(0), stream.layout.rows(start.position))
        self.limits.check_batch(rows, max(pipeline.row_bytes, pipeline.batch_step_bytes))
        activity = self._activity[pipeline.name]
        activity.hear(stream.trainer, report, stream.layout)
        scheduler, timeouts = call.pipeline_set.scheduler, self._write_timeouts
        async with self.lender.call(_header(call.context, MAILBOX_HEADER)) as lender:
            if lender is not None and _is_sent_as_assembled(pipeline):
                stream = replace(stream, allocate=lender.allocate)
            delivery = Delivery(scheduler, timeouts, stream, start, steps, activity.metrics, lender)
            with closing(delivery), activity.delivering(stream.trainer, delivery):
                await delivery.send(call.context.write, call.pacer)

    async def _read_labels(self, request: pb.ReadLabelsRequest, call: Call) -> None:
        pipeline = await call.await_pipeline(request.pipeline, request.output_fingerprint)
        async for payload in read_labels(call.pipeline_set.scheduler, pipeline, request.first_id, call.trainer):
            for chunk, _ in encode([payload], leaves(pipeline.sample_info.labels)):
                await call.context.write(chunk)

    async def _get_keys(self, request: pb.GetKeysRequest, call: Call) -> bytes:
        if request.HasField("batch"):
            pipeline = call.find(request.pipeline, request.batch.output_fingerprint)
            keys = pipeline.reader.keys(_first_ids(request.batch, pipeline))
            return pb.GetKeysResponse(keys=keys).SerializeToString()
        largest, warming = max(request.ids, default=0), call.pipeline_set.warmer.warming(call.name(request.pipeline))
        if warming is not None and not warming.error and largest >= warming.readable:  # Another server may have it.
            raise BusyError("starting", f"the sample {largest} is not in the cache yet")
        pipeline = call.find(request.pipeline)
        theirs, ours = map(without_schedule, (request.order_fingerprint, pipeline.info.order_fingerprint))
        if theirs and theirs != ours:
            raise StateMismatchError(f"its pipeline {pipeline.name!r} has other samples than those that the ids are of")
        reader = pipeline.reader
        if len(request.ids) > MAX_KEYS_PER_CALL:
            raise InvalidRequestError(
                f"{len(request.ids):,} keys were asked for, and the limit is {MAX_KEYS_PER_CALL:,}"
            )
        if largest >= (2**63 if reader.live else len(reader)):
            raise InvalidRequestError(f"there is no sample {largest}: ids run from 0 to {len(reader) - 1}")
        return pb.GetKeysResponse(keys=reader.keys(np.array(request.ids, np.int64))).SerializeToString()

    async def _end_stream(self, request: pb.EndStreamRequest, call: Call) -> bytes:
        activity = self._activity[call.name(request.pipeline)]
        activity.hear(call.trainer, request.trainer)
        activity.note_end(call.trainer)
        return pb.EndStreamResponse().SerializeToString()

    async def _get_status(self, request: pb.GetStatusRequest, call: Call) -> bytes:
        names = [call.name(request.pipeline)] if request.pipeline else call.names()
        return self.status(Scope(frozenset(names))).SerializeToString()


def _set_for(request: Any, scope: Scope, current: PipelineSet) -> PipelineSet:
    """The set that has a request's pipeline. If an earlier release's form is meant, the request gets the plain name."""
    name, release = split_name(request.pipeline)
    if not (release and scope.allows(name) and current.catalog.has_recordings(name)):
        return current
    if (released := current.as_released(name, release)) is None:
        raise BusyError("starting", _STARTING)
    request.pipeline = name
    return released


def _is_sent_as_assembled(pipeline: CompiledPipeline) -> bool:
    """Whether to make batches right in shared memory. Mixing makes new arrays, and a GPU needs pinned memory."""
    return not (pipeline.batch_plan and pipeline.batch_plan.mixes_rows) and pipeline.kernel.name != "cuda"


def _header(context: GrpcContext, name: str) -> Any:
    metadata: Any = context.invocation_metadata()
    return next((value for key, value in metadata or () if key == name), None)


def _shuffles(request: pb.ReadBatchesRequest, pipeline: CompiledPipeline) -> bool:
    return request.shuffle if request.HasField("shuffle") else pipeline.info.shuffle


def _first_ids(request: pb.ReadBatchesRequest, pipeline: CompiledPipeline) -> Ids:
    """The samples of a request's first batch."""
    layout = _layout(request, pipeline)
    if layout.steps_from(request.position) < 1:
        raise InvalidRequestError(f"the epoch has no step from position {request.position}")
    share = layout.share(request.position)[:MAX_KEYS_PER_CALL]
    positions = np.arange(share.start, share.stop)
    stream = StreamSpec(pipeline, layout, request.seed, _shuffles(request, pipeline), trainer="")
    return stream.ids_at(Cursor(request.epoch, request.position), positions) if share else positions


def _layout(request: pb.ReadBatchesRequest, pipeline: CompiledPipeline) -> Layout:
    if pipeline.info.on_request:
        raise InvalidRequestError(f"the pipeline {pipeline.name!r} has no samples of its own; use LoadBatch")
    if pipeline.info.live:
        raise InvalidRequestError(f"the pipeline {pipeline.name!r} is a live dataset; use ReadLive")
    world_size = request.world_size if request.HasField("world_size") else 1
    if request.group_size != (group_size := group_size_in(pipeline.info, shuffle=_shuffles(request, pipeline))):
        raise InvalidRequestError(
            f"the request has the group_size {request.group_size}, and must have {group_size} for the pipeline "
            f"{pipeline.name!r}. If it comes from Feedline's client, upgrade that"
        )
    samples = pipeline.epoch_samples
    return Layout.from_wire(samples, request.batch_size, request.rank, world_size, request.remainder, group_size)
