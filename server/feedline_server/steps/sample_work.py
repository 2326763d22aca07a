"""Work whose inputs are a source's samples: the cache step, filters and JPEG indexes."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np

from feedline._protocol.schema import DTYPE_NAMES
from feedline_server.cache.packs import PackWriter
from feedline_server.cache.reading import Shelf
from feedline_server.cache.work import Compute, Report, Work, keys_of
from feedline_server.core.definition import describe
from feedline_server.core.fingerprint import PICTURES, digest, digest_of_value, without_pictures
from feedline_server.core.samples import Ids, Slice
from feedline_server.sources.base import Context, Reader
from feedline_server.sources.opening import open_source
from feedline_server.steps.draft import Draft
from feedline_server.steps.misread_pictures import remove_misread
from feedline_server.steps.stages import Route
from feedline_server.storage.paths import canonical
from feedline_server.storage.watch import retrying

_BLOCK = 1 << 16
_SLICE_BYTES = 16 << 20


def source_digest(draft: Draft) -> str:
    """Where the samples lie and how they are read. Their names and stamps tell them apart only within that."""
    parts = [open_source(part, draft.context) for part in draft.source.parts()]
    roots = [part.lineage if part.root is None else canonical(part.root) for part in parts]
    fields = {name: [DTYPE_NAMES[f.dtype], f.shape, f.kind] for name, f in draft.reader.schema.items()}
    return digest_of_value([roots, [part.options for part in parts], fields])


class SampleWork(Work):
    unit = "samples"
    step: str | None = None

    def __init__(self, reader: Reader, route: Route, what: str, recipe: Mapping[str, str], lanes: int) -> None:
        reader.require_whole()
        self._reader, self._route = reader, route
        self.what, self.recipe, self.lanes = what, recipe, lanes
        self.claimed_together = self.packed_together = 256 if route.renders else 4096
        self._slice_rows = max(min(_SLICE_BYTES // max(reader.sample_bytes, 1), 16 if route.renders else 1024), 1)

    def shelf(self, context: Context) -> Shelf:
        def stamped() -> "SampleWork":
            with context.progress(f"Looking at the samples for {self.what}", "samples", len(self._reader)) as advance:
                self.keys = keys_of(self._stamps(advance))
            self._after_stamping()
            remove_misread(self._reader, self._route, self.recipe, self.keys, self.what, context)
            return self

        return context.shelf((digest_of_value([self.recipe, self._reader.fingerprint]),), stamped)

    @abstractmethod
    def write(self, ids: Ids, pack: PackWriter) -> Iterator[None]:
        """Add what each sample comes to, and yield after each."""

    def name(self, index: int) -> str:
        return self._reader.keys(np.array([index]))[0]

    def lane(self, stopped: Callable[[], bool]) -> AbstractContextManager[Compute]:
        return nullcontext(self._compute)

    def read(self, ids: Ids, route: Route | None = None) -> Slice:
        route = route or self._route
        self._reader.read(samples := self._reader.slice(ids), route.fields, retrying)
        samples.kept_by = self.step
        return route.process(samples)

    def _after_stamping(self) -> None:
        pass

    def _compute(self, inputs: Ids, pack: Path, report: Report) -> None:
        with PackWriter(pack) as writer:
            for start in range(0, len(inputs), self._slice_rows):
                ids = inputs[start : start + self._slice_rows]
                for key, _ in zip(self.keys[ids], self.write(ids, writer), strict=True):
                    writer.end_input(key.tobytes())
                    report(writer.samples, writer.size)
            self.ledger.commit(writer)

    def _stamps(self, advance: Callable[[int], None]) -> Iterator[tuple[bytes, bytes]]:
        for start in range(0, len(self._reader), _BLOCK):
            ids = np.arange(start, min(start + _BLOCK, len(self._reader)))
            yield from zip(
                map(str.encode, self._reader.keys(ids)), map(str.encode, self._reader.stamps(ids)), strict=True
            )
            advance(len(ids))


class StepWork(SampleWork):
    """On the samples as they are after a draft's steps so far. It does not follow the draft further."""

    def __init__(self, draft: Draft, what: str) -> None:
        route, self.step = draft.route(draft.schema), what
        recipe = draft.recipe() | {
            "source": source_digest(draft),
            "field options": digest_of_value(describe(sorted(draft.options.items()))),
            "image kernel": "{} {}".format(*draft.kernel.pixel_version) if route.renders else "",
        }
        super().__init__(draft.reader, route, f"{what} of {draft.context.pipeline}", recipe, draft.context.threads)
        self.ledger = draft.context.functions.ledger_of_steps(draft.context.pipeline)

    def _after_stamping(self) -> None:
        """Archives and image builds give files fixed times, so other pictures can come with the same keys."""
        if content := self._reader.fingerprint.get(PICTURES):
            listed = without_pictures(self._reader.fingerprint)
            self.ledger.add({f"pictures {digest_of_value([listed, digest(self.keys.tobytes())])}": content})
