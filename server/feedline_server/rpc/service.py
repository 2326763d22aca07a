"""The calls of the Feedline service: checks each request, and hands it to the engine."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import Any, TypeAlias

import grpc
import numpy as np

from feedline import FeedlineError, InvalidRequestError, StateMismatchError
from feedline._arguments import pipeline_name
from feedline._channels import SERVICE
from feedline._client import KEYS_PER_CALL
from feedline._layout import REMAINDERS, Cursor, Layout
from feedline._schema import info_to_message, leaves
from feedline._status import ERROR_TRAILER, ERRORS
from feedline._wire import MAX_BATCH_BYTES, encode
from feedline.v1 import feedline_pb2 as pb
from feedline_server.engine.catalog import Catalog
from feedline_server.engine.compiled import CompiledPipeline
from feedline_server.engine.composed import Composer
from feedline_server.engine.job import Composed, StreamSpec
from feedline_server.engine.labels import read_labels
from feedline_server.engine.scheduler import Scheduler
from feedline_server.engine.warmer import Warmer
from feedline_server.errors import StorageError
from feedline_server.metrics import Metrics
from feedline_server.processes.reports import Report
from feedline_server.processes.team import Team
from feedline_server.rpc.activity import Activity
from feedline_server.rpc.delivery import PROGRESS_SECONDS, Delivery, EvictedError
from feedline_server.rpc.live import deliver_live

MAX_STEPS = 1024
MAX_BATCH_ROWS = 1 << 24
_MAX_DETAILS = 2000  # A status travels in a header, and gRPC drops those above 8 KB.
_log = logging.getLogger("feedline")
_Call: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


class Service:
    """Answers UNAVAILABLE until `open` is called, so that the port can be taken before the data is scanned."""

    def __init__(self, metrics: Metrics, team: Team) -> None:
        self._metrics = metrics
        self._team = team
        self._activity: dict[str, Activity] = {}

    def open(self, catalog: Catalog, warmer: Warmer, scheduler: Scheduler) -> None:
        self._catalog, self._warmer, self._scheduler, self._composer = catalog, warmer, scheduler, Composer(catalog)
        self._listed: dict[str, bytes] = {}  # Of the pipelines that no longer change.
        activities = {name: Activity(self._metrics, name) for name in catalog.definitions}
        for name, activity in activities.items():
            activity.metrics.read_warming_from(partial(warmer.status, name), partial(catalog.is_whole, name))
        self._activity = activities

    def report(self) -> Report:
        """This process's series. May be called from any thread."""
        trainers = {name: activity.trainers() for name, activity in self._activity.items()}
        return Report(list(self._metrics.registry.collect()), trainers)

    def handler(self) -> grpc.GenericRpcHandler:
        """Responses are written as bytes, which spares batches a copy."""
        calls: dict[str, Callable[[Any, _Call], Awaitable[bytes | None]]] = {
            "ListPipelines": self._list_pipelines,
            "ReadBatches": self._read_batches,
            "LoadBatch": self._load_batch,
            "ReadLive": self._read_live,
            "ReadLabels": self._read_labels,
            "GetKeys": self._get_keys,
            "EndStream": self._end_stream,
        }
        handlers: dict[str, Any] = {}
        for method in SERVICE.methods:
            sides = (
                "stream" if streaming else "unary" for streaming in (method.client_streaming, method.server_streaming)
            )
            kind = getattr(grpc, "{}_{}_rpc_method_handler".format(*sides))
            handlers[method.name] = kind(
                self._guarded(calls[method.name]), getattr(pb, method.input_type.name).FromString
            )
        return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)

    def _guarded(self, answer: Callable[[Any, _Call], Awaitable[bytes | None]]) -> Any:
        async def guarded(request: Any, call: _Call) -> bytes | None:
            if not self._activity:
                await call.abort(grpc.StatusCode.UNAVAILABLE, "the server is still opening its pipelines")
            async with _errors_as_statuses(call):
                return await answer(request, call)

        return guarded

    async def _list_pipelines(self, request: pb.ListPipelinesRequest, call: _Call) -> bytes:
        team = self._team
        who = pb.ListPipelinesResponse(threads=team.threads, processes=team.processes, process=team.process)
        parts = [who.SerializeToString()]
        for name in () if request.omit_pipelines else self._activity:  # Messages merge when they are joined.
            if (part := self._listed.get(name)) is None:
                info = self._warmer.info(name)
                part = pb.ListPipelinesResponse(pipelines=[info_to_message(info)]).SerializeToString()
                if info.warming is None:
                    self._listed[name] = part
            parts.append(part)
        return b"".join(parts)

    async def _read_batches(self, request: pb.ReadBatchesRequest, call: _Call) -> None:
        steps = request.steps if request.HasField("steps") else 1
        in_order = request.HasField("shuffle") and not request.shuffle and request.world_size <= 1
        needed = request.position + steps * request.batch_size if in_order else None
        pipeline = await self._await(request.pipeline, request.output_fingerprint, call, needed)
        layout = _layout(request, pipeline)
        allowed = min(layout.steps_from(request.position), MAX_STEPS)
        if not 1 <= steps <= allowed:
            raise InvalidRequestError(
                f"{steps} steps were asked for; from position {request.position} the most is {allowed}"
            )
        shuffle = request.shuffle if request.HasField("shuffle") else pipeline.info.shuffle
        early = (
            bool(request.output_fingerprint) and request.output_fingerprint == pipeline.info.early_output_fingerprint
        )
        stream = StreamSpec(pipeline, layout, request.seed, shuffle, _trainer(request.trainer, call), reads_along=early)
        await self._deliver(stream, Cursor(request.epoch, request.position), steps, request.trainer, call)

    async def _load_batch(self, request: pb.LoadBatchRequest, call: _Call) -> None:
        pipeline = await self._await(request.pipeline, request.output_fingerprint, call)
        pipeline, ids = await self._composer.compose(pipeline, request)
        layout, trainer = _checked(Layout(len(ids), len(ids)), pipeline), _trainer(request.trainer, call)
        stream = StreamSpec(pipeline, layout, request.seed, False, trainer, Composed(request.position, ids))
        await self._deliver(stream, Cursor(0, 0), 1, request.trainer, call)

    async def _read_live(self, requests: AsyncIterator[pb.ReadLiveRequest], call: _Call) -> None:
        requests = aiter(requests)
        if (first := await anext(requests, None)) is not None:
            pipeline = self._find(first.pipeline)
            await deliver_live(
                pipeline, first, requests, _trainer(first.trainer, call), self._activity[pipeline.name], call.write
            )

    async def _deliver(self, stream: StreamSpec, start: Cursor, steps: int, report: pb.Trainer, call: _Call) -> None:
        activity = self._activity[stream.pipeline.name]
        activity.note_wait(report)
        delivery = Delivery(self._scheduler, stream, start, steps, activity.metrics)
        with closing(delivery), activity.delivering(stream.trainer, delivery):
            await delivery.send(call.write)

    async def _read_labels(self, request: pb.ReadLabelsRequest, call: _Call) -> None:
        pipeline = await self._await(request.pipeline, request.output_fingerprint, call)
        async for payload in read_labels(self._scheduler, pipeline, request.first_id, call.peer()):
            for chunk, _ in encode([payload], leaves(pipeline.sample_info.labels)):
                await call.write(chunk)

    async def _get_keys(self, request: pb.GetKeysRequest, call: _Call) -> bytes:
        reader = self._find(request.pipeline).reader
        if len(request.ids) > KEYS_PER_CALL:
            raise InvalidRequestError(f"{len(request.ids):,} keys were asked for, and the limit is {KEYS_PER_CALL:,}")
        if (largest := max(request.ids, default=0)) >= (2**63 if reader.live else len(reader)):
            raise InvalidRequestError(f"there is no sample {largest}: ids run from 0 to {len(reader) - 1}")
        return pb.GetKeysResponse(keys=reader.keys(np.array(request.ids, np.int64))).SerializeToString()

    async def _end_stream(self, request: pb.EndStreamRequest, call: _Call) -> bytes:
        activity = self._activity[pipeline_name(request.pipeline or None, self._activity)]
        activity.note_wait(request.trainer)
        activity.note_end(_trainer(request.trainer, call))
        return pb.EndStreamResponse().SerializeToString()

    async def _await(self, name: str, fingerprint: str, call: _Call, samples: int | None = None) -> CompiledPipeline:
        """Reports progress until the pipeline is whole; or until it has `samples`, for a stream that reads along."""
        if fingerprint and name and name not in self._activity:
            raise StateMismatchError(f"it does not serve the pipeline {name!r}")
        name = pipeline_name(name or None, self._activity)
        while (warming := self._warmer.warming(name)) is not None:
            if warming.error:
                raise StorageError(f"the server cannot serve {name!r}: {warming.error}")
            early = self._catalog.pipelines.get(name)
            if (
                early
                and samples
                and fingerprint == early.info.early_output_fingerprint
                and len(early.reader) >= samples
            ):
                return early
            progress = pb.Progress(work_done=warming.work_done, stage="warm", key=warming.key)
            await call.write(pb.Chunk(progress=progress).SerializeToString())
            await asyncio.sleep(PROGRESS_SECONDS)
        return self._find(name, fingerprint)

    def _find(self, name: str, output_fingerprint: str = "") -> CompiledPipeline:
        if (pipeline := self._catalog.pipelines.get(name := pipeline_name(name or None, self._activity))) is None:
            raise StorageError(f"the pipeline {name!r} has no samples yet, since its cache is being filled")
        if output_fingerprint not in ("", pipeline.info.output_fingerprint, pipeline.info.early_output_fingerprint):
            raise StateMismatchError(
                f"its pipeline {pipeline.name!r} has other samples, other steps or another image kernel than the "
                "stream began with"
            )
        return pipeline


def _trainer(report: pb.Trainer, call: _Call) -> str:
    return report.id[:64] or call.peer()


def _layout(request: pb.ReadBatchesRequest, pipeline: CompiledPipeline) -> Layout:
    if pipeline.info.on_request:
        raise InvalidRequestError(f"the pipeline {pipeline.name!r} has no samples of its own; use LoadBatch")
    if pipeline.info.live:
        raise InvalidRequestError(f"the pipeline {pipeline.name!r} is a live dataset; use ReadLive")
    if request.remainder not in range(len(REMAINDERS)):
        raise InvalidRequestError(f"unknown remainder {request.remainder}")
    world_size = request.world_size if request.HasField("world_size") else 1
    layout = Layout(len(pipeline.reader), request.batch_size, request.rank, world_size, REMAINDERS[request.remainder])
    return _checked(layout, pipeline)


def _checked(layout: Layout, pipeline: CompiledPipeline) -> Layout:
    rows, row_bytes = layout.rows(0), max(pipeline.row_bytes, pipeline.batch_step_bytes)
    if rows > MAX_BATCH_ROWS or rows * (row_bytes + 9) > MAX_BATCH_BYTES:
        raise InvalidRequestError(
            f"a batch of {rows:,} rows would take {rows * row_bytes / 2**30:,.1f} GiB, and the limits are "
            f"{MAX_BATCH_BYTES >> 30} GiB and {MAX_BATCH_ROWS:,} rows; lower batch_size"
        )
    return layout


@asynccontextmanager
async def _errors_as_statuses(call: _Call) -> AsyncIterator[None]:
    try:
        yield
    except EvictedError:
        await call.abort(grpc.StatusCode.UNAVAILABLE, "the call was not being read, and others needed its memory")
    except grpc.aio.BaseError:
        pass  # A write failed: the trainer has gone.
    except Exception as error:
        kind = next((kind for kind, (_, cls) in ERRORS.items() if isinstance(error, cls)), "internal")
        if isinstance(error, StorageError):
            kind = "storage"
            _log.warning("%s", error)
        details = str(error)
        if not isinstance(error, FeedlineError):
            _log.exception("a request failed")
            details = f"internal error, {type(error).__name__}: {error}"
        details = details.encode(errors="backslashreplace")[:_MAX_DETAILS].decode(errors="ignore")
        await call.abort(ERRORS[kind][0], details, ((ERROR_TRAILER, kind),))
