"""The source that reads a finite tf.data dataset once, into the cache."""

import bisect
import itertools
import logging
import pickle
import random
import shutil
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import KW_ONLY
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from feedline._display.terminal import size_text
from feedline_server.cache.dependencies import Dependencies, DependencyLog
from feedline_server.cache.encoding import SampleEncoder
from feedline_server.cache.packs import PACK, DamagedError, Pack, PackWriter, load_pack
from feedline_server.cache.work import Compute, OnSamples, keys_of
from feedline_server.core.definition import Function, definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.nesting import Array, MisfitError, names_in
from feedline_server.core.samples import Field, Ids
from feedline_server.host.deadlines import Patience
from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.sources.base import Source
from feedline_server.sources.cached_source import CachedSourceReader, SourceWork
from feedline_server.sources.context import Context
from feedline_server.storage.tfrecord_frames import crc32c
from feedline_server.user_code.calls import Call, Supervision
from feedline_server.user_code.faults import CallFailedError
from feedline_server.user_code.identity import name_of
from feedline_server.user_code.in_threads import ThreadedCode, within_deadline
from feedline_server.user_code.tf_dataset_graph import endless_loop_in
from feedline_server.user_code.tf_datasets import (
    Components,
    endlessness,
    flattened,
    is_batched,
    iterate,
    make_dataset,
    may_be_endless,
    randomness,
)
from feedline_server.user_code.tf_graphs import Graph
from feedline_server.user_code.tf_stamp import stamp_of
from feedline_server.user_code.tf_values import array_of, dense, served_dtype, short_summary, static_shape

_MOST_ELEMENTS = 2**40
_REPORTS_PER_SKIP = 4096
_FIRST_COMPARED = 32  # This counts pieces, each of which has one element so early on.
_PIECES_KEPT_FREE = 8  # These are an eighth of all that has been cached.
_AS_IT_IS = "or serve the dataset as it is with fs.LiveDataset"
_log = logging.getLogger("feedline")


def _piece_bounds() -> list[int]:
    """Returns where the pieces of a dataset begin. Each piece is a 64th as long as all before it together, so a kill
    loses little and even a huge dataset needs few files."""
    bounds = [0]
    while bounds[-1] < _MOST_ELEMENTS:
        bounds.append(bounds[-1] + 1 + bounds[-1] // 64)
    return bounds


_BOUNDS = _piece_bounds()
_MOST_COMPARED = bisect.bisect(_BOUNDS, 1000)


@definition
class TFDataset(Source):
    """Serves the elements of the finite, non-random `tf.data.Dataset` that `function()` returns. They are read once,
    into the cache.

    An element is a dict of fields, or `(features, labels)` nested in tuples and dicts.

    Attributes:
        function: Returns the dataset.
        version: Change this to recompute the cache after a change that Feedline cannot see, as in a database.
        batched: Whether the elements are batches, which are then taken apart. Required if the dataset ends in
            `batch()`.
    """

    function: Function
    _: KW_ONLY
    version: str | None = None
    batched: bool | None = None

    def open(self, context: Context) -> CachedSourceReader:
        recipe = context.shared.functions.recipe(self.function, self.version, context.pipeline.name)
        if self.batched:
            recipe |= {"batched": "true"}

        def work() -> _DatasetWork:
            what = f"TFDataset({name_of(self.function)})"
            watched = context.shared.functions.watch(self.function, self.version, is_dataset=True)
            function = (lambda: self.function().unbatch()) if self.batched else self.function
            dataset = within_deadline(what, partial(make_dataset, what, function), context.shared.isolation.timeout)
            return _DatasetWork(context, what, dataset, recipe, [watched], may_be_batched=self.batched is not None)

        # Functions with one recipe may still hold different datasets.
        return _open(context, (digest_of_value(recipe), id(self.function), self.batched), work)


def cached_dataset(
    context: Context, what: str, dataset: Any, components: Components, python: Sequence[Callable[..., Any]]
) -> CachedSourceReader:
    """Opens the cache of a dataset of flat tuples. `python` has the functions that its graph calls."""
    functions, tf = context.shared.functions, import_tensorflow()
    code = [functions.recipe(function, None, context.pipeline.name) for function in python]
    recipe = {part: digest_of_value([each[part] for each in code]) for part in ("code", "captured values")}
    recipe |= {"fields": digest_of_value(components.names), "pipeline": context.pipeline.name}

    def work() -> _DatasetWork:
        watched = [functions.watch(function, None, is_dataset=True) for function in python]
        with tf.device("/CPU:0"):
            named = dataset.map(tf.autograph.experimental.do_not_convert(lambda *each: components.pack(each)))
        return _DatasetWork(context, what, named, recipe, watched, may_be_batched=True)

    return _open(context, (digest_of_value(recipe), id(dataset)), work)


def _open(context: Context, key: Hashable, make_work: Callable[[], "_DatasetWork"]) -> CachedSourceReader:
    cache = context.open_cache(key, make_work)
    work = cache.fill.work
    assert isinstance(work, _DatasetWork)
    return CachedSourceReader(cache, work.declared)


class _DatasetWork(SourceWork):
    """Caches a dataset. The inputs of this work are consecutive pieces of the dataset."""

    unit, open_ended = "samples", True
    claimed_together = len(_BOUNDS) - 1

    def __init__(
        self,
        context: Context,
        what: str,
        dataset: Any,
        recipe: dict[str, str],
        watched: list[Dependencies],
        *,
        may_be_batched: bool,
    ) -> None:
        self.what, self.recipe, self.dependencies = what, recipe, DependencyLog(watched)
        self.threads = ThreadedCode(self.what, Patience(context.shared.isolation.timeout))
        graph = _checked_graph(self.what, dataset)
        self.nesting, self.dataset = flattened(self.what, dataset, dense)
        self.declared = {
            name: Field(served_dtype(spec.dtype), shape)
            for name, spec in self.dataset.element_spec.items()
            if (shape := static_shape(spec)) is not None
        }
        if not may_be_batched and is_batched(graph) and all(field.shape for field in self.declared.values()):
            raise PipelineError(
                f"{self.what} ends in batch(), and trainers choose their own batch_size. Take that out or set "
                f"batched=True; set batched=False if each batch is meant as one sample; {_AS_IT_IS}"
            )
        self.runs_python = any("PyFunc" in op for op in graph.ops())
        self._may_be_endless = may_be_endless(graph)
        self._total = count if (count := int(dataset.cardinality())) >= 0 else None
        with context.progress(f"Looking at the files of {self.what}", "files") as advance:
            try:
                stamp = stamp_of(graph, context.settings.cache_dir, advance)
            except import_tensorflow().errors.OpError as error:
                raise PipelineError(f"cannot look at the files of {self.what}: {short_summary(error)}") from None
        self.keys = keys_of((b"from %d" % start, stamp) for start in _BOUNDS[:-1])

    def stored(self, folder: Path, index: int) -> Pack | None:
        """Returns the pack of a piece, or None if it is missing or damaged."""
        try:
            pack = load_pack(folder / (self.keys[index].tobytes().hex() + PACK))
        except (FileNotFoundError, DamagedError):
            return None
        return pack if pack.keys.tobytes() == self.keys[index].tobytes() else None

    def refuse_to_fill_disk(self, folder: Path, index: int) -> None:
        """Stops a generator that shows no end before it writes a piece, while the disk still has some room."""
        if not self._may_be_endless or not index or (last := self.stored(folder, index - 1)) is None:
            return
        if (free := shutil.disk_usage(folder).free) < _PIECES_KEPT_FREE * last.size:
            raise PipelineError(
                f"{self.what} has not ended after {_BOUNDS[index]:,} elements, and its cache at {folder} leaves only "
                f"{size_text(free)} free. End its generator with take, or choose another --cache-dir; {_AS_IT_IS}"
            )

    def name(self, index: int) -> str:
        first, last = _BOUNDS[index], _BOUNDS[index + 1] - 1
        return f"element {first}" if first == last else f"elements {first} to {last}"

    def key(self, index: int, row: int) -> str:
        return f"element {_BOUNDS[index] + row}"

    def ends_with(self, index: int, samples: int) -> bool:
        return samples < _BOUNDS[index + 1] - _BOUNDS[index]

    def progress(self, inputs: int, samples: int) -> tuple[int, int | None]:
        return samples, self._total

    def lane(self, stopped: Callable[[], bool]) -> AbstractContextManager[Compute]:
        return closing(_PieceWriter(self, stopped))


class _PieceWriter:
    """Writes one piece in each call, and keeps its iterator between calls. It reports after each element, which lets
    the work be stopped."""

    def __init__(self, work: _DatasetWork, stopped: Callable[[], bool]) -> None:
        self._work, self._names, self._stopped = work, names_in(work.nesting), stopped
        self._elements: Any = None
        self._next: int | None = None

    def __call__(self, inputs: Ids, pack: Path, report: OnSamples) -> None:
        call, work, reports = Call(self._write, [0, 0, 0]), self._work, itertools.count(1)

        def advance(samples: int, stored_bytes: int) -> None:
            call.advance(next(reports))
            report(samples, stored_bytes)

        try:
            supervision = Supervision(lambda done: work.name(int(inputs[0])), stopped=self._stopped)
            work.threads.run(lambda call: self._write(inputs, pack, advance), call, supervision)
        except CallFailedError as error:
            raise PipelineError(f"at {work.name(int(inputs[0]))}, {work.what} {error}") from None

    def _write(self, inputs: Ids, pack: Path, report: OnSamples) -> None:
        (index,), work = inputs.tolist(), self._work
        stored = partial(work.stored, pack.parent)
        if index == 0 and work.runs_python and self._is_random(report):
            raise PipelineError(
                f"{work.what} is random: its Python code gives other first elements from pass to pass, and the cache "
                f"would keep one outcome for ever. Draw in an fs.Map, or seed the code in each pass; {_AS_IT_IS}"
            )
        if (following := stored(index + 1)) is None:
            work.refuse_to_fill_disk(pack.parent, index)
        if self._next != _BOUNDS[index]:
            self._skip_to(index, stored, report)
        self._next = None
        with PackWriter(pack) as writer:
            for number, values in self._piece(index):
                try:
                    writer.add(work.nesting, values)
                except MisfitError as error:
                    raise PipelineError(f"element {number} of {work.what} cannot be cached: {error}") from None
                report(writer.samples, writer.size)
            # A piece that is computed again must also fit the cached piece that follows it.
            if following is not None:
                self._compare(index + 1, following, lambda: report(writer.samples, writer.size))
            writer.end_input(work.keys[index].tobytes())
            work.dependencies.commit(writer)
        self._next = _BOUNDS[index + 1 + (following is not None)]

    def close(self) -> None:
        self._elements = self._next = None

    def _skip_to(self, index: int, stored: Callable[[int], Pack | None], report: OnSamples) -> None:
        """Starts a new pass and advances it to a piece, checking the first pieces and the last one against the cache.

        `Dataset.skip` would compute the skipped elements just the same, and report no progress meanwhile.
        """
        tf, dataset, last = import_tensorflow(), self._work.dataset, max(index - 1, 0)
        first_skipped = min(_FIRST_COMPARED, last)
        start, end = _BOUNDS[first_skipped], _BOUNDS[last]
        stride = 1 + end // _REPORTS_PER_SKIP
        if start < end:
            plain = tf.autograph.experimental.do_not_convert
            is_kept = plain(lambda number, _: (number < start) | (number >= end) | ((number - start) % stride == 0))
            dataset = dataset.enumerate().filter(is_kept).map(plain(lambda _, element: element))
        self._elements = self._guarded("at its start", lambda: iterate(dataset))
        for piece in range(first_skipped):
            self._compare(piece, stored(piece), lambda: report(0, 0))
        for _ in range(start, end, stride):
            self._take(f"on its way back to element {_BOUNDS[index]}")  # An early end shows in the last piece.
            report(0, 0)
        if index:
            self._compare(last, stored(last), lambda: report(0, 0))

    def _compare(self, index: int, stored: Pack | None, on_element: Callable[[], None]) -> None:
        """Takes a piece from the iterator, and raises if it differs from its pack. Without a pack, only its length is
        checked."""
        checks = self._checks(index, on_element)
        if stored is None:
            is_same = not self._work.ends_with(index, len(checks))
        else:
            is_same = checks == stored.places[["head_crc", "body_crc"]].tolist()
        if not is_same:
            raise PipelineError(
                f"{self._work.what} differs from pass to pass: what it gives as {self._work.name(index)} is not what "
                "an earlier pass has cached. If its data has changed, give it a new `version`. If it is random, take "
                f"that out and give it a new `version`, {_AS_IT_IS}"
            )

    def _is_random(self, report: OnSamples) -> bool:
        """Compares the first elements of two passes, since a graph does not show whether Python code is random."""
        first, state = self._first_checks(_FIRST_COMPARED, report), _random_state()
        if first != self._first_checks(_FIRST_COMPARED, report):
            return True
        # Something has drawn, perhaps for a change that is rare. It may also have been another thread.
        has_drawn = state != _random_state()
        return has_drawn and self._first_checks(_MOST_COMPARED, report) != self._first_checks(_MOST_COMPARED, report)

    def _first_checks(self, pieces: int, report: OnSamples) -> list[list[tuple[int, ...]]]:
        """Returns the checksums of the first elements of a new pass."""
        self._elements, self._next = self._guarded("at its start", lambda: iterate(self._work.dataset)), None
        return [self._checks(piece, lambda: report(0, 0)) for piece in range(pieces)]

    def _checks(self, index: int, on_element: Callable[[], None]) -> list[tuple[int, ...]]:
        encoder, checks = SampleEncoder(), []
        for _, values in self._piece(index):
            try:
                checks.append(tuple(crc32c(b"".join(parts)) for parts in encoder.encode(values)))
            except MisfitError:
                break
            on_element()
        return checks

    def _piece(self, index: int) -> Iterator[tuple[int, dict[str, Array]]]:
        for number in range(_BOUNDS[index], _BOUNDS[index + 1]):
            if (element := self._take(f"at element {number}")) is None:
                return
            yield number, {name: array_of(element[name]) for name in self._names}

    def _take(self, where: str) -> Any:
        return self._guarded(where, lambda: next(self._elements, None))

    def _guarded(self, where: str, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except Exception as error:
            _log.error("%s failed %s.", self._work.what, where, exc_info=error)
            raise PipelineError(f"{self._work.what} failed {where}: {short_summary(error)}") from None


def _random_state() -> bytes:
    """Returns the state of Python's and NumPy's global generators."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _checked_graph(what: str, dataset: Any) -> Graph:
    """Returns the dataset's graph, and refuses a dataset that is random or endless."""
    if (graph := Graph.of_dataset(dataset)) is None:
        raise PipelineError(
            f"{what} cannot be examined, since TensorFlow cannot write down its graph, as when that holds more than "
            f"2 GiB of arrays. Have it read its data from files, {_AS_IT_IS}"
        )
    unordered = "deterministic=False in its options" if dataset.options().deterministic is False else None
    if cause := randomness(graph) or unordered:
        raise PipelineError(
            f"{what} is random, because of {cause}, and the cache would keep one outcome for ever. Take that out, "
            f"since Feedline shuffles and fs.Map draws anew in each epoch; {_AS_IT_IS}"
        )
    infinite = dataset.cardinality() == import_tensorflow().data.INFINITE_CARDINALITY
    if cause := endlessness(graph, partial(endless_loop_in, graph)) or ("an endless input" if infinite else None):
        raise PipelineError(
            f"{what} never ends, because of {cause}. Take that out, since trainers choose their epochs; {_AS_IT_IS}"
        )
    return graph
