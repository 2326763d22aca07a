"""Reads the rows of an annotation file's table, and checks their annotations against the images themselves."""

import math
import posixpath
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline_server.core.allowance import reserve
from feedline_server.core.columns import value_at
from feedline_server.core.errors import BadSampleError
from feedline_server.core.nesting import STR
from feedline_server.core.samples import Column, Field, Ids, Slice
from feedline_server.kernels.exif import MIRRORED_AXES, set_upright
from feedline_server.kernels.header import header_or_error
from feedline_server.kernels.interface import EncodedImage
from feedline_server.sources.classes import mask_of
from feedline_server.sources.coco import segments
from feedline_server.sources.reader import Reader, ReaderWrapper
from feedline_server.storage.watch import Watch

# This maps each field to its column.
_LISTS = {"boxes": "box", "labels": "category", "area": "area", "iscrowd": "iscrowd"}
_NEED_THE_FILE = frozenset({"image", "boxes", "mask", "size"})


class AnnotationReader(Reader):
    """Reads what the annotation file says. The field `image` holds each file's name."""

    main_field = "image"

    def __init__(self, table: pa.Table, classes: Sequence[str], labels: Ids, objects: str) -> None:
        """`labels` has the class of each category, and `objects` becomes the `Field.objects` of the fields per box."""
        self.table, self.labels = table, labels
        longest = pc.max(pc.list_value_length(table["box"])).as_py()
        per_box = Field(np.dtype(np.float32), (None,), longest=longest, objects=objects)
        self.schema = {
            "image": Field(STR),
            "boxes": replace(per_box, shape=(None, 4), kind="boxes"),
            "labels": replace(per_box, dtype=np.dtype(np.int64), classes=tuple(classes)),
            "area": per_box,
            "iscrowd": replace(per_box, dtype=np.dtype(np.uint8)),
            "image_id": Field(np.dtype(np.int64) if table["id"].type == pa.int64() else STR),
            "size": Field(np.dtype(np.int64), (2,)),
        }
        self.sample_bytes = table.nbytes // len(table) + 1

    def __len__(self) -> int:
        return len(self.table)

    def keys(self, ids: Ids) -> list[str]:
        keys: list[str] = self.column("file", ids).to_pylist()
        return keys

    def stems(self) -> list[str]:
        return [posixpath.splitext(key)[0] for key in self.keys(np.arange(len(self)))]

    def column(self, name: str, ids: Ids) -> pa.Array:
        return self.table[name].chunk(0).take(ids)

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        for name in _LISTS.keys() & set(fields):
            lists, field = self.column(_LISTS[name], samples.ids), self.schema[name]
            values = (lists.flatten().flatten() if name == "boxes" else lists.flatten()).to_numpy()
            values = self.labels[values] if name == "labels" else values.reshape(-1, *(4,) * (name == "boxes"))
            lengths = samples.lengths[name] = lists.value_lengths().to_numpy().astype(np.int64)
            shape = (len(samples), int(lengths.max()), *values.shape[1:])
            reserve(math.prod(shape) * field.dtype.itemsize)
            column = samples.fields[name] = np.zeros(shape, field.dtype)
            column[np.arange(column.shape[1]) < lengths[:, None]] = values
        for name, stored in {"image": "file", "image_id": "id"}.items():
            if name in fields:
                samples.fields[name] = self.column(stored, samples.ids).to_numpy(zero_copy_only=False, writable=True)
        if "size" in fields:
            samples.fields["size"] = self.column("size", samples.ids).flatten().to_numpy().reshape(-1, 2).copy()


class CocoReader(ReaderWrapper):
    """Turns the annotations upright with their image, draws the mask, and finds the rows that are bad."""

    def __init__(self, with_files: Reader, listed: AnnotationReader, masks: bool, on_stored: bool) -> None:
        super().__init__(with_files)
        self._listed, self._on_stored = listed, on_stored
        if masks:
            self.schema = self.schema | {"mask": (mask := mask_of(listed.schema["labels"].classes or ()))}
            sizes = listed.table["size"].chunk(0).flatten().to_numpy().reshape(-1, 2)
            self.sample_bytes += int(np.median(sizes.prod(axis=1, dtype=np.float64))) * mask.dtype.itemsize

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        for row, fault in enumerate(self._listed.column("fault", samples.ids).to_pylist()):
            if fault is not None:
                samples.mark_bad(row, "corrupt", fault)
        if _NEED_THE_FILE.isdisjoint(fields):
            self.inner.read(samples, fields, watch)
            return
        self.inner.read(samples, {*fields, "image", "size"} - {"mask"}, watch)
        if "mask" in fields:
            samples.fields["mask"] = np.empty(len(samples), object)
        for row in np.flatnonzero(samples.good()).tolist():
            image = header_or_error(samples.fields["image"][row], None)
            if isinstance(image, BadSampleError):
                samples.bad[row] = image
                continue
            try:
                self._fit(samples, row, image)
            except ValueError as error:
                samples.mark_bad(row, "corrupt", str(error))
        for name in {"image", "size"}.difference(fields):
            del samples.fields[name]

    def _fit(self, samples: Slice, row: int, image: EncodedImage) -> None:
        turn = self._turn(image, tuple(samples.fields["size"][row].tolist()))
        samples.fields["size"][row] = image.height, image.width
        if turn != 1 and "boxes" in samples.fields:
            boxes = value_at(samples, "boxes", row)
            boxes[:] = _upright(boxes, turn, image)
        if "mask" in samples.fields:
            size = (image.width, image.height) if turn >= 5 else (image.height, image.width)
            samples.fields["mask"][row] = set_upright(self._mask(samples.ids[[row]], *size), turn)

    def _turn(self, image: EncodedImage, listed: tuple[int, ...]) -> int:
        """Returns the EXIF orientation that is still to be applied to the annotations.

        Where the upright and the stored pixels differ in size, the listed size shows which were annotated.
        """
        upright = image.height, image.width
        stored = upright[::-1] if image.orientation >= 5 else upright
        if 0 in listed or listed == upright == stored:
            return image.orientation if self._on_stored else 1
        if listed not in (upright, stored):
            sizes = f"{listed[0]} × {listed[1]}, and the file is {image.height} × {image.width}"
            raise ValueError(f"the annotations are for an image of {sizes}")
        return 1 if listed == upright else image.orientation

    def _mask(self, id: Ids, height: int, width: int) -> Column:
        """Draws an image's mask. Small objects come last, since they mostly lie in front of those that they overlap."""
        packed, categories, areas = (self._listed.column(n, id)[0].as_py() for n in ("segment", "category", "area"))
        order = sorted(range(len(areas)), key=lambda place: -areas[place])
        objects = ((packed[place], int(self._listed.labels[categories[place]])) for place in order)
        reserve(height * width * self.schema["mask"].dtype.itemsize)
        return segments.draw(objects, height, width, self.schema["mask"].dtype)


def _upright(boxes: NDArray[np.float32], orientation: int, image: EncodedImage) -> NDArray[np.float32]:
    corners = boxes.reshape(-1, 2, 2)[:, :, :: -1 if orientation >= 5 else 1]
    mirrored = np.array([image.width, image.height], np.float32) - corners[:, ::-1]
    return np.where(MIRRORED_AXES[orientation][::-1], mirrored, corners).reshape(-1, 4)
