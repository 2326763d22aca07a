"""Makes a few samples of a pipeline, as a trainer would get them, for the status page.

A preview is made like any batch, but counts in no metric and is shared with no stream. All viewers see the same
preview, and a new one is made so rarely that this takes at most a twentieth of the time.
"""

import asyncio
import base64
import io
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from PIL import Image

from feedline import FeedlineError
from feedline._display.drawing import Pixels
from feedline._display.samples import display_samples
from feedline._protocol.layout import Cursor, Layout
from feedline._protocol.schema import leaves
from feedline._protocol.wire import Payload
from feedline_server.api.rpc.listener import run_on_loop
from feedline_server.core.errors import StorageError
from feedline_server.engine.job import Job
from feedline_server.engine.metrics import PipelineMetrics
from feedline_server.engine.pipeline_set import PipelineSet
from feedline_server.engine.stream_spec import StreamSpec
from feedline_server.pipelines.compiled import CompiledPipeline

_ROWS, _BYTES = 12, 32 << 20
_SIDE, _LOSSLESS_SIDE = 320, 96
_MOST_VALUES, _LONGEST_TEXT = 8, 200
_TIMEOUT_SECONDS = 20.0
_LEAST_REST_SECONDS, _REST_PER_SECOND = 1.0, 19


@dataclass(frozen=True)
class PreviewSample:
    id: int
    key: str
    label: str
    pictures: list[str]  # Each is a `data:` URL.
    legend: list[tuple[str, str]]
    values: list[tuple[str, str]]


@dataclass(frozen=True)
class Preview:
    samples: list[PreviewSample] = field(default_factory=list)
    note: str = ""  # Why there are no samples.
    seconds_until_others: float = 0.0


@dataclass
class _CachedPreview:
    preview: Preview | None = None
    seed: int = 0
    renewable_at: float = 0.0
    lock: threading.Lock = field(default_factory=threading.Lock)


class Previews:
    """Keeps the latest preview of each pipeline. Use it from any thread but the event loop's."""

    def __init__(self, current: Callable[[], PipelineSet]) -> None:
        self._current = current
        self._cached = weakref.WeakKeyDictionary[CompiledPipeline, _CachedPreview]()
        self._uncounted = PipelineMetrics("")

    def of(self, name: str, *, others: bool) -> Preview | None:
        """The pipeline's preview, or None for an unknown name. `others` asks for new samples, if it is time."""
        if name not in (catalog := self._current().catalog).definitions:
            return None
        if not catalog.is_whole(name):
            return Preview(note="Samples are shown once the cache is full.")
        if (pipeline := catalog.pipelines[name]).info.live:
            return Preview(note="A live dataset is run only for trainers.")
        if pipeline.info.on_request:
            return Preview(note="This pipeline has no samples of its own.")
        cached = self._cached.setdefault(pipeline, _CachedPreview())
        with cached.lock:
            began = time.monotonic()
            if cached.preview is None or ((others or not cached.preview.samples) and began >= cached.renewable_at):
                cached.preview, cached.seed = self._make(pipeline, cached.seed), cached.seed + 1
                now = time.monotonic()
                cached.renewable_at = now + max((now - began) * _REST_PER_SECOND, _LEAST_REST_SECONDS)
            return replace(cached.preview, seconds_until_others=max(cached.renewable_at - time.monotonic(), 0))

    def _make(self, pipeline: CompiledPipeline, seed: int) -> Preview:
        try:
            payload, keys = run_on_loop(self._batch(pipeline, seed))
        except FeedlineError as error:
            return Preview(note=f"No samples can be shown: {error}")
        info, arrays = pipeline.info, iter(payload.arrays)
        features, labels = ({spec.name: next(arrays) for spec in leaves(part)} for part in (info.features, info.labels))
        shown = display_samples(
            features, labels, payload.lengths, info.classes or pipeline.sample_info.classes, info.box_formats
        )
        samples = [
            PreviewSample(
                number,
                _shortened(key),
                _shortened(each.label),
                [*map(_data_url, each.pictures)],
                [(_shortened(name), colour) for name, colour in each.legend.items()],
                [(_shortened(name), _shortened(value)) for name, value in list(each.values.items())[:_MOST_VALUES]],
            )
            for number, key, is_valid, each in zip(payload.ids.tolist(), keys, payload.valid, shown, strict=True)
            if is_valid
        ]
        return Preview(samples, "" if samples else "The samples that were drawn are all bad.")

    async def _batch(self, pipeline: CompiledPipeline, seed: int) -> tuple[Payload, list[str]]:
        pipeline_set = self._current()
        if pipeline_set.catalog.pipelines.get(pipeline.name) is not pipeline:
            raise StorageError("the server has just reloaded its pipelines")
        rows = min(max(_BYTES // max(pipeline.row_bytes, pipeline.batch_step_bytes, 1), 1), _ROWS)
        group_size = pipeline.info.group_size
        layout = Layout(pipeline.info.num_samples or 1, min(rows, group_size or rows), group_size=group_size)
        stream = StreamSpec(pipeline, layout, seed, True, "the status page")
        with pipeline_set.in_use():
            job = Job(pipeline_set.scheduler, stream, Cursor(0, 0), 1, self._uncounted)
            job.go_first()
            try:
                if not (await asyncio.wait([job.made], timeout=_TIMEOUT_SECONDS))[0]:
                    raise StorageError(f'they took over {_TIMEOUT_SECONDS:.0f} s, in stage "{job.progress().stage}"')
                if not (payloads := job.made.result()):
                    raise StorageError(job.fault)
                return payloads[0], pipeline.reader.keys(payloads[0].ids)
            finally:
                job.release()


def _shortened(value: object) -> str:
    text = str(value)
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…"


def _data_url(pixels: Pixels) -> str:
    (image := Image.fromarray(pixels)).thumbnail((_SIDE, _SIDE))
    kind = "png" if max(image.size) <= _LOSSLESS_SIDE else "jpeg"
    image.save(file := io.BytesIO(), kind, quality=88, subsampling=0)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
