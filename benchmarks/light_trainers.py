"""Trainers as coroutines. They ask as Feedline's client does, without its thread for each call, of which a small
machine cannot run a thousand."""

import asyncio
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

import grpc

from feedline._layout import Cursor, Layout
from feedline._read_ahead import _FEWEST_REQUESTS, _REQUEST_BYTES, _REQUEST_STEPS
from feedline._schema import FieldSpec, info_from_message, leaves
from feedline._wire import Decoder
from feedline.v1 import feedline_pb2 as pb

_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]


def read_all(target: str, batch_size: int, start: float, end: float, seeds: range) -> list[int]:
    """The samples that each stream, on a connection of its own, gets between two times."""

    async def together() -> list[int]:
        return await asyncio.gather(*(_read(target, batch_size, start, end, seed) for seed in seeds))

    return asyncio.run(together())


async def _read(target: str, batch_size: int, start: float, end: float, seed: int) -> int:
    samples = 0

    async def keep_asking() -> None:
        nonlocal samples
        for request in requests:
            decoder = Decoder(specs)
            async for chunk in channel.unary_stream("/feedline.v1.Feedline/ReadBatches")(request.SerializeToString()):
                if isinstance(payloads := decoder.feed(chunk), list) and start < time.time() < end:
                    samples += sum(len(payload.ids) for payload in payloads)

    channel: Any = grpc.aio.insecure_channel(target, _OPTIONS)
    async with channel:
        listed = await channel.unary_unary("/feedline.v1.Feedline/ListPipelines")(b"")
        info = info_from_message(pb.ListPipelinesResponse.FromString(listed).pipelines[0])
        specs = leaves(info.features, info.labels)
        requests = _requests(Layout(info.num_samples or 0, batch_size), specs, seed)
        calls = [asyncio.ensure_future(keep_asking()) for _ in range(_FEWEST_REQUESTS)]
        failed, _ = await asyncio.wait(calls, timeout=end - time.time(), return_when=asyncio.FIRST_EXCEPTION)
        for call in calls:
            call.cancel()
        for call in failed:
            raise SystemExit(f"The stream of seed {seed} failed: {call.exception()}")
    return samples


def _requests(layout: Layout, specs: list[FieldSpec], seed: int) -> Iterator[pb.ReadBatchesRequest]:
    batch_bytes = layout.batch_size * sum(spec.typical_bytes for spec in specs)
    most, cursor = min(max(_REQUEST_BYTES // batch_bytes, 1), _REQUEST_STEPS), Cursor(0, 0)
    template: dict[str, Any] = {"batch_size": layout.batch_size, "seed": seed}
    for number in count():
        steps = min(2 ** min(number, 5), most, layout.steps_from(cursor.position))
        yield pb.ReadBatchesRequest(**template, **cursor._asdict(), steps=steps, trainer=pb.Trainer(id=str(seed)))
        cursor = layout.advance(cursor, steps)
