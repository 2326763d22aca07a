"""The usual steps for photos, which small images of one size, such as digits, are better left without."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from feedline_server.cache.entries import UnwritableError, obtain
from feedline_server.core.definition import definition, describe
from feedline_server.core.errors import BadSampleError, PipelineError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.samples import Slice
from feedline_server.kernels import read_header
from feedline_server.sources import AnySource, Context, ImageFolder, Reader
from feedline_server.sources.opening import open_source
from feedline_server.sources.scanning import probes, scan
from feedline_server.steps import Step
from feedline_server.steps.draft import Draft
from feedline_server.steps.step_lists import AnyStep

PHOTO_SIZE = 224
_Size = tuple[int, int]


@definition
class ForPhotos(Step):
    """Some steps, if the samples have an image, and unless all images of all `splits` are small and of one size."""

    steps: Sequence[AnyStep]
    splits: Sequence[AnySource]

    def recipe(self, context: Context) -> dict[str, Any]:
        """The other splits are no part of it."""
        return {"steps": {"_ForPhotos": {"steps": describe(self.steps)}}}

    def add_to(self, draft: Draft) -> None:
        names = [name for name, field in draft.schema.items() if field.kind == "image"]
        if not names or self._are_small_and_alike(draft):
            return
        if len(names) > 1:
            raise PipelineError(
                f"each sample has several images ({', '.join(names)}), and a mask must not be resized like a photo. "
                f"Write a pipeline file, with `fields: {{{names[-1]}: {{kind: mask}}}}` if that is one"
            )
        if isinstance(draft.source, ImageFolder):  # Its fingerprint is that of a pipeline file with these steps.
            draft.history[-1:] = [step.recipe(draft.context) for step in self.steps]
        for step in self.steps:
            step.add_to(draft)

    def _are_small_and_alike(self, draft: Draft) -> bool:
        # The others' classes are left out, since they may come from the pipeline that is being opened.
        others = (replace(source, classes=[], classes_from=None) for source in self.splits if source != draft.source)
        sizes: set[_Size] = set()
        for source in (draft.source, *others):
            sizes.update(_sizes_of_all(open_source(source, draft.context), draft.context))
            if not _is_one_small(sizes):
                return False
        return bool(sizes)


def _sizes_of_all(reader: Reader, context: Context) -> list[_Size]:
    """A few samples can show that the images are photos. Only all can show that they are not, so that is kept."""
    names = [name for name, field in reader.schema.items() if field.kind == "image"]
    if not names or not _is_one_small(sizes := _first_sizes(probes(reader, names), names)):
        return sizes if names else []

    def measure(_: object = None) -> list[_Size]:
        return _first_sizes(scan(reader, names, context.progress, "Measuring the images"), names)

    folder = context.cache_dir / "tables" / digest_of_value(["image sizes", str(reader.root), reader.files])
    try:
        entry = obtain(
            folder, digest_of_value(reader.fingerprint), measure, context.progress, f"the image sizes of {reader.root}"
        )
    except UnwritableError:
        return measure()
    return [(height, width) for height, width in entry.contents]


def _first_sizes(slices: Iterable[Slice], names: Sequence[str]) -> list[_Size]:
    """Up to the first that is large, or unlike the others."""
    sizes: set[_Size] = set()
    for size in _sizes(slices, names):
        sizes.add(size)
        if not _is_one_small(sizes):
            break
    return sorted(sizes)


def _sizes(slices: Iterable[Slice], names: Sequence[str]) -> Iterator[_Size]:
    for samples in slices:
        for file in (file for name in names for file in samples.fields[name][samples.good()]):
            try:
                image = read_header(file)
            except BadSampleError:
                continue
            yield image.height, image.width


def _is_one_small(sizes: Iterable[_Size]) -> bool:
    sides = [max(size) for size in sizes]
    return len(sides) <= 1 and max(sides, default=0) < PHOTO_SIZE
