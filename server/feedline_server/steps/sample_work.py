"""The work of filling a cache from a source's samples, as the `cache` step, filters and JPEG indexes do."""

import contextlib
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._protocol.schema import DTYPE_NAMES
from feedline_server.cache.packs import PACK, DamagedError, PackWriter, PartFile, load_pack
from feedline_server.cache.reading import CacheReader
from feedline_server.cache.stores import PackStore
from feedline_server.cache.work import CachedWork, Compute, OnSamples, keys_of
from feedline_server.core.allowance import Allowance, NoRoomError, in_parts
from feedline_server.core.definition import describe
from feedline_server.core.errors import PipelineError, unwritable
from feedline_server.core.fingerprint import PICTURES, digest, digest_of_value, without_pictures
from feedline_server.core.samples import Ids, Slice
from feedline_server.host.spare_memory import TooLargeError
from feedline_server.kernels.budget import MemoryBudget
from feedline_server.sources.base import open_source
from feedline_server.sources.context import Context
from feedline_server.sources.reader import Reader
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.stages import StagePlan
from feedline_server.steps.stages.decoding import DecodeStage
from feedline_server.storage.paths import canonical
from feedline_server.storage.watch import retrying

_BLOCK = 1 << 16
_SLICE_BYTES = 16 << 20
_ALLOWED_BYTES = 32 << 20  # A slice that turns out larger is cut, and a single sample waits for a budget.


def source_digest(builder: PipelineBuilder) -> str:
    """Digest where the samples lie and how they are read. Their keys and stamps tell them apart only within that."""
    parts = [open_source(part, builder.context) for part in builder.source.parts()]
    roots = [part.lineage if part.root is None else canonical(part.root) for part in parts]
    fields = {name: [DTYPE_NAMES[f.dtype], f.shape, f.kind] for name, f in builder.reader.schema.items()}
    return digest_of_value([roots, [part.options for part in parts], fields])


class SampleWork(CachedWork):
    """Work that reads each sample through a plan of stages, and stores something for it."""

    unit = "samples"
    step: str | None = None
    """The step that stores the results. No stage before it may draw."""

    def __init__(self, builder: PipelineBuilder, plan: StagePlan, what: str, recipe: Mapping[str, str]) -> None:
        reader, context = builder.reader, builder.context
        reader.require_whole()
        self._reader, self._plan = reader, plan
        self.what, self.recipe, self.lanes = f"{what} of {context.pipeline.name}", recipe, context.settings.threads
        self.claimed_together = self.packed_together = 256 if plan.decodes_any else 4096
        self._slice_rows = max(min(_SLICE_BYTES // max(reader.sample_bytes, 1), 16 if plan.decodes_any else 1024), 1)
        # The kernel's own budget cannot be used, since decoding claims from it while a sample's memory is held.
        self._large_samples = MemoryBudget(builder.kernel.budget.limit, _ALLOWED_BYTES, builder.kernel.budget.spare)

    def open_cache(self, context: Context) -> CacheReader:
        key = digest_of_value([self.recipe, self._reader.fingerprint])
        return context.open_cache((key,), partial(self._prepare, context))

    def write(self, ids: Ids, pack: PackWriter) -> Iterator[None]:
        """Add each sample's result to the pack, and yield after each. It reads before it adds any.

        Only work whose inputs are not single samples does without it, and has its own `lane` and `_find_keys`.
        """
        raise NotImplementedError

    def name(self, index: int) -> str:
        return self._reader.keys(np.array([index]))[0]

    def lane(self, stopped: Callable[[], bool]) -> AbstractContextManager[Compute]:
        return nullcontext(self._compute)

    def read(self, ids: Ids, plan: StagePlan | None = None) -> Slice:
        plan = plan or self._plan
        self._reader.read(samples := self._reader.slice(ids), plan.fields, retrying)
        samples.kept_by = self.step
        return plan.process(samples)

    def _prepare(self, context: Context) -> "SampleWork":
        """This runs only if no other pipeline has opened the same work."""
        self._find_keys(context)
        return self

    def _find_keys(self, context: Context) -> None:
        with context.progress(f"Looking at the samples for {self.what}", "samples", len(self._reader)) as advance:
            self.keys = keys_of(self._stamps(advance))
        _remove_misread(self._reader, self._plan, self.recipe, self.keys, self.what, context)

    def _compute(self, inputs: Ids, pack: Path, report: OnSamples) -> None:
        with PackWriter(pack) as writer:
            done, rows, size = 0, self._slice_rows, _ALLOWED_BYTES
            while done < len(inputs):
                ids, allowance = inputs[done : done + rows], Allowance(size)
                try:
                    with self._large_samples.claim(size), allowance:
                        for key, _ in zip(self.keys[ids], self.write(ids, writer), strict=True):
                            writer.end_input(key.tobytes())
                            report(writer.samples, writer.size)
                            done += 1
                except NoRoomError as error:
                    rows = max(len(ids) * size // error.needed * 3 // 4, 1)
                    size = error.needed + min(size, _ALLOWED_BYTES) if len(ids) == 1 else size
                except TooLargeError as error:
                    if len(ids) == 1:
                        raise PipelineError(str(error.of(self.name(ids[0])))) from None
                    rows = 1
                else:
                    rows = min(max(len(ids) * _ALLOWED_BYTES * 3 // 4 // max(allowance.used, 1), 1), self._slice_rows)
                    size = max(allowance.used, _ALLOWED_BYTES)
            self.dependencies.commit(writer)

    def _stamps(self, advance: Callable[[int], None]) -> Iterator[tuple[bytes, bytes]]:
        for start in range(0, len(self._reader), _BLOCK):
            ids = np.arange(start, min(start + _BLOCK, len(self._reader)))
            keys, stamps = self._reader.keys(ids), self._reader.stamps(ids)
            yield from zip(map(str.encode, keys), map(str.encode, stamps), strict=True)
            advance(len(ids))


class StepWork(SampleWork):
    """Work on the samples as they are after a builder's steps so far. Steps that are added later do not affect it."""

    def __init__(self, builder: PipelineBuilder, what: str, fields: Collection[str] | None = None) -> None:
        """`fields` are those that the work needs, if it does not need all."""
        plan = builder.plan(builder.schema) if fields is None else builder.plan(fields, shortest=True)
        self.step, options = what, builder.options if fields is None or plan.runs_code else {}
        parts = dict.fromkeys(part for step in builder.history for part in step)
        recipe = {part: digest_of_value([step.get(part) for step in builder.history]) for part in parts} | {
            "fitted steps": digest_of_value(builder.fitted),
            "source": source_digest(builder),
            "field options": digest_of_value(describe(sorted(options.items()))),
            "image kernel": "{} {}".format(*builder.kernel.pixel_version) if plan.decodes else "",
        }
        super().__init__(builder, plan, what, recipe)
        self.dependencies = builder.context.shared.functions.dependencies_of_steps(builder.context.pipeline.name)

    def _prepare(self, context: Context) -> SampleWork:
        super()._prepare(context)
        # Archives and container builds give files fixed times, so other pictures can come with the same keys.
        if content := self._reader.fingerprint.get(PICTURES):
            listed = without_pictures(self._reader.fingerprint)
            self.dependencies.add({f"pictures {digest_of_value([listed, digest(self.keys.tobytes())])}": content})
        return self


_UNCHECKED = "unchecked.json"
_READ_TOGETHER = 16
# These files are TIFF, HEIC, and BMP with a palette.
_MISREAD_IMAGES = re.compile(rb"II[*+]\0|MM\0[*+]|....ftyp(?!avi)|BM.{12}(?:\x0c|.{14}[\1\4\x08])", re.S)
# These are all files but JPEG, and PNG in grey, with a palette or in 8-bit colour.
_MISREAD_MASKS = re.compile(rb"(?!\xff\xd8|\x89PNG.{20}(?:.[\0\3]|\x08\x02))", re.S)
_ORDINARY_NAMES = (".jpg", ".jpeg", ".png", ".webp")


def _remove_misread(
    reader: Reader, plan: StagePlan, recipe: Mapping[str, str], keys: NDArray[Any], what: str, context: Context
) -> None:
    """Remove the packs that may hold pictures which the first release decoded wrongly.

    A cache's keys do not say what kind of file a picture was, and the keys of ordinary photos must stay valid. So
    the packs that a store has when it is first met are listed as unchecked, and each is compared with its files
    once. `keys` are those of the reader's samples in the store of that `recipe`.
    """
    if not plan.decodes:
        return
    folder = PackStore.of(context.settings.cache_dir, recipe).folder
    try:
        names, is_listed = json.loads((folder / _UNCHECKED).read_bytes()), True
    except (OSError, ValueError):
        names, is_listed = sorted(path.name for path in folder.glob(f"*{PACK}")), False
    unchecked = []
    if names:
        wanted = keys.view("S16")
        order = wanted.argsort()
        with context.progress(f"Checking the pictures in {what}", "packs", len(names)) as advance:
            for name in names:
                advance(1)
                try:
                    pack = load_pack(folder / name)
                except (FileNotFoundError, DamagedError):
                    continue
                theirs = pack.keys.view("S16")
                ids = order[wanted.searchsorted(theirs, sorter=order).clip(max=len(order) - 1)]
                ours = wanted[ids] == theirs
                if _may_be_misread(reader, plan, ids[ours], pack.bad[ours] > 0):
                    try:
                        pack.path.unlink(missing_ok=True)
                    except OSError as error:
                        raise unwritable(f"{what}, whose pictures are now read differently", folder, error) from None
                elif not ours.all():  # The rest may be another pipeline's.
                    unchecked.append(name)
    if not is_listed or unchecked != names:
        with contextlib.suppress(OSError):  # A read-only store is checked at each start.
            folder.mkdir(parents=True, exist_ok=True)
            with PartFile(folder / _UNCHECKED) as file:
                file.write(json.dumps(unchecked).encode())
                file.commit()


def _may_be_misread(reader: Reader, plan: StagePlan, ids: Ids, were_bad: NDArray[np.bool_]) -> bool:
    pictures = [picture for stage in plan.stages if isinstance(stage, DecodeStage) for picture in stage.pictures]
    masks = {picture.name for picture in pictures if picture.kind == "mask"}
    files = {name for name in plan.fields if reader.schema[name].dtype.kind == "S" and not reader.schema[name].shape}
    if masks - plan.fields:  # Users' code has renamed them, so any file may be one.
        masks = files
    if len(files) == 1 and masks.isdisjoint(files):  # This spares a large folder of photos from being read through.
        ids = ids[were_bad | ~np.array([key.lower().endswith(_ORDINARY_NAMES) for key in reader.keys(ids)], bool)]
    for start in range(0, len(ids) if files else 0, _READ_TOGETHER):
        for samples in in_parts(ids[start : start + _READ_TOGETHER], partial(reader.fetch, fields=files)):
            for name in files:
                misread = _MISREAD_MASKS if name in masks else _MISREAD_IMAGES
                if any(map(misread.match, samples.fields[name][samples.good()])):
                    return True
    return False
