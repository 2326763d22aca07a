"""Reads an annotation file into a table with a row for each image."""

import json
import math
import os
import re
from collections import Counter
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline_server.cache.entries import load
from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest, digest_of_value
from feedline_server.host.progress import Advance
from feedline_server.sources.coco import segments
from feedline_server.sources.context import Context
from feedline_server.storage import Place
from feedline_server.storage.paths import canonical, state_of

PARSER_VERSION = 2
"""Indexes are rebuilt when this changes."""
_LARGEST = 1e30
_TABLE = "images.arrow"
_NUMERAL = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")


class _Object(NamedTuple):
    """One annotation, in much less memory than its JSON takes in Python."""

    image: str
    category: str
    fault: str | None = None
    box: tuple[float, ...] = ()
    area: float = 0
    iscrowd: bool = False
    segment: bytes = b""
    rotated: bool = False


def indexed(path: Place, shown: str, parser: "AnnotationParser", context: Context) -> tuple[pa.Table, dict[str, Any]]:
    """Returns from the cache what `AnnotationParser.parse` gives for a file, with two digests among the facts."""

    def build(folder: Path) -> dict[str, Any]:
        try:
            with path.open("rb") as file:
                _check_size(path, file.seek(0, os.SEEK_END), context.settings.memory)
                file.seek(0)
                data = file.read()
        except OSError as error:
            raise PipelineError(f"{path}: cannot read the file: {error.strerror}") from None
        with context.progress(f"Reading {shown}", "annotations") as advance:
            table, facts = parser.parse(data, advance)
        with (folder / _TABLE).open("wb") as stream, pa.ipc.new_file(stream, table.schema) as writer:
            writer.write_table(table)
        return facts | {"names": digest_of_value(table["file"].to_pylist()), "content": digest(data)}

    what = f"the index of {shown}"
    key = ["coco", PARSER_VERSION, (parser.masks, parser.crowds, parser.skip_empty), canonical(path)]
    folder, stamp = context.settings.cache_dir / "tables" / digest_of_value(key), digest_of_value(list(state_of(path)))
    entry, files = load(folder, stamp, build, context.progress, what)
    if entry.built_because:
        context.note_built(what, entry.built_because)
    return pa.ipc.open_file(pa.py_buffer(files[_TABLE])).read_all(), entry.contents


def _check_size(path: Place, size: int, memory: int | None) -> None:
    """Refuses a file that cannot fit, since the parser holds it both as bytes and as text."""
    if memory is not None and 2 * size > memory:
        raise PipelineError(
            f"{path}: parsing it takes over {2 * size >> 20:,} MiB, and there are {memory >> 20:,}. Raise --memory, or "
            "divide the file and `mix` the parts"
        )


@dataclass
class AnnotationParser:
    name: str
    """The file's name, for messages."""
    masks: bool
    crowds: bool
    skip_empty: bool
    _counts: Counter[str] = field(default_factory=Counter)

    def parse(self, data: bytes, advance: Advance) -> tuple[pa.Table, dict[str, Any]]:
        """Returns a file's table, and some facts about the file. An image with a faulty annotation has a `fault`.

        In the table, `category` indexes the facts' `categories`, and `segment` is packed by `segments.pack`.
        """
        document = self._load(data, advance)
        names, places = self._categories(document.get("categories"))
        images = self._images(document["images"])
        objects: dict[str, list[_Object]] = {key: [] for key in images}
        faults: dict[str, str] = {}
        for each in self._annotations(document.get("annotations") or []):
            if each.image not in images:
                self._counts["annotations of images that are not listed"] += 1
            elif each.fault is not None or each.category not in places:
                faults.setdefault(each.image, each.fault or f"an annotation has the unknown category {each.category}")
            elif self.crowds or not each.iscrowd:
                objects[each.image].append(each)
                self._counts["objects without a segmentation, which are in no mask"] += self.masks and not each.segment
        if self.masks and any(objects.values()) and not any(o.segment for row in objects.values() for o in row):
            raise self._error("no annotation has a segmentation, so there are no masks. Leave out `masks`")

        empty = {key for key in images if not objects[key] and key not in faults}
        self._counts["images without annotations" + ", left out" * self.skip_empty] = len(empty)
        self._counts["images with a faulty annotation, which are bad samples"] = len(faults)
        if not (keys := [key for key in images if not (self.skip_empty and key in empty)]):
            raise self._error("it has no images" + " with annotations" * self.skip_empty)
        rows = [[] if key in faults else objects[key] for key in keys]
        used = {names[places[each.category]] for row in rows for each in row}
        table = _table([images[key] for key in keys], rows, [faults.get(key) for key in keys], places)
        rotated = sum(each.rotated for row in rows for each in row)
        self._counts["rotated boxes, which are served as the upright box round them"] = rotated
        notes = [f"{what}: {n:,}" for what, n in self._counts.items() if n]
        return table, {"categories": names, "used": sorted(used), "notes": notes, "has_rotated_boxes": rotated > 0}

    def _load(self, data: bytes, advance: Advance) -> dict[str, Any]:
        def compact(entry: dict[str, Any]) -> object:
            if "image_id" not in entry or "category_id" not in entry:
                return entry
            advance(1)
            return _object(entry, self.masks)

        try:
            document = json.loads(data, object_hook=compact)
        except json.JSONDecodeError as error:
            raise self._error(f"line {error.lineno}, column {error.colno}: it is not JSON: {error.msg}") from None
        except UnicodeDecodeError as error:
            raise self._error(f"byte {error.start}: it is not {error.encoding.upper()}. Save it as UTF-8") from None
        except (ValueError, RecursionError) as error:
            raise self._error(f"it cannot be read as JSON: {error}") from None
        if not isinstance(document, dict) or not isinstance(document.get("images"), list):
            raise self._error('it is not a COCO annotation file, which has lists of "images" and "annotations"')
        return document

    def _annotations(self, entries: object) -> list[_Object]:
        if not isinstance(entries, list):
            raise self._error('"annotations" is not a list')
        for number, entry in enumerate(entries):
            if not isinstance(entry, _Object):
                raise self._error(
                    f"annotations[{number}] has no image_id or no category_id. Only files of objects can be read, such "
                    "as COCO's instances_*.json, and not its captions or panoptic files"
                )
        return entries

    def _categories(self, entries: object) -> tuple[list[str], dict[str, int]]:
        """Returns the categories' distinct names, and each id's index among those."""
        names: dict[str, str] = {}
        for number, entry in enumerate(entries if isinstance(entries, list) else ()):
            if not isinstance(entry, dict) or entry.get("id") is None or _key(entry["id"]) in names:
                raise self._error(f"categories[{number}] has no id of its own")
            names[_key(entry["id"])] = _text(entry.get("name", entry["id"]))
        if not names:
            raise self._error('it has no "categories"')
        by_value = all(map(_NUMERAL.fullmatch, names))
        in_order = sorted(names, key=lambda key: (Decimal(key) if by_value else len(key), key))
        distinct = list(dict.fromkeys(names[key] for key in in_order))
        self._counts["categories that are merged with another of the same name"] = len(names) - len(distinct)
        numbers = {name: number for number, name in enumerate(distinct)}
        return distinct, {key: numbers[name] for key, name in names.items()}

    def _images(self, entries: list[Any]) -> dict[str, dict[str, Any]]:
        images: dict[str, dict[str, Any]] = {}
        for number, entry in enumerate(entries):
            if not isinstance(entry, dict) or entry.get("id") is None:
                raise self._error(f"images[{number}] has no id")
            if (key := _key(entry["id"])) in images:
                raise self._error(f"images[{number}] has the id {key}, like an image before it")
            # LVIS names its images only by their address, which ends in their folder and file.
            file = entry.get("file_name") or "/".join(str(entry.get("coco_url") or "").split("/")[-2:])
            if not file or not isinstance(file, str):
                raise self._error(f"images[{number}] has no file_name")
            try:
                size = [round(float(entry.get(side) or 0)) for side in ("height", "width")]
            except (TypeError, ValueError, OverflowError):
                raise self._error(f"images[{number}] has a height or a width that is not a number") from None
            images[key] = {"id": key, "file": _text(file), "size": [min(max(side, 0), 2**31) for side in size]}
        return images

    def _error(self, cause: str) -> PipelineError:
        return PipelineError(f"{self.name}: {cause}")


def _object(entry: dict[str, Any], masks: bool) -> _Object:
    image, category, segmentation = _key(entry["image_id"]), _key(entry["category_id"]), entry.get("segmentation")
    try:
        left, top, width, height = _bbox(entry.get("bbox"), segmentation)
        area = width * height if entry.get("area") is None else _number(entry["area"], "area")
        crowd = bool(_number(entry.get("iscrowd") or 0, "iscrowd"))
        box = unrotated = (left, top, left + width, top + height)
        if degrees := _rotation(entry.get("attributes")):
            box, segmentation = segments.rotate(box, segmentation, degrees)
        segment = segments.pack(segmentation) if masks else b""
    except ValueError as error:
        return _Object(image, category, _text(f"the annotation {entry.get('id', 'without an id')}: {error}"))
    return _Object(image, category, None, box, area, crowd, segment, box != unrotated)


def _rotation(attributes: object) -> float:
    """Returns CVAT's rotation in degrees. Users may have an attribute of that name whose values are not numbers."""
    value = attributes.get("rotation") if isinstance(attributes, dict) else None
    is_number = type(value) in (int, float) or (isinstance(value, str) and _NUMERAL.fullmatch(value))
    return _number(value, "rotation") % 180 if is_number else 0


def _bbox(bbox: object, segmentation: object) -> list[float]:
    if not bbox and (polygons := segments.polygons_of(segmentation)):
        points = np.concatenate(polygons)
        bbox = [*points.min(axis=0).tolist(), *np.ptp(points, axis=0).tolist()]
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise ValueError("its bbox is not [x, y, width, height]")
    numbers = [_number(value, "bbox") for value in bbox]
    if min(numbers[2:]) < 0:
        raise ValueError(f"its bbox {bbox} has a negative width or height")
    return numbers


def _number(value: Any, what: str) -> float:
    """Converts a value to a float, since some tools write numbers in quotes."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) < _LARGEST:
        raise ValueError(f"its {what} has {value!r:.40}, which is not a finite number")
    return number


def _key(id: object) -> str:
    """Returns an id as text, so that 7, 7.0 and "7" are one id."""
    return _text(int(id) if isinstance(id, float) and id.is_integer() else id)


def _text(value: object) -> str:
    """Escapes half a surrogate pair, which JSON can spell and UTF-8 cannot."""
    return str(value).encode(errors="backslashreplace").decode()


def _table(
    images: list[dict[str, Any]], rows: list[list[_Object]], faults: list[str | None], places: dict[str, int]
) -> pa.Table:
    objects, ends = [each for row in rows for each in row], np.cumsum([0, *map(len, rows)])
    lists = {
        "category": pa.array([places[each.category] for each in objects], pa.int32()),
        "area": pa.array([each.area for each in objects], pa.float32()),
        "iscrowd": pa.array([int(each.iscrowd) for each in objects], pa.uint8()),
        "segment": pa.array([each.segment for each in objects], pa.large_binary()),
        "box": pa.FixedSizeListArray.from_arrays(np.array([each.box for each in objects], np.float32).ravel(), 4),
    }
    ids = [image["id"] for image in images]
    numbered = all(key.isascii() and key.isdigit() and len(key) < 19 and key == str(int(key)) for key in ids)
    return pa.table(
        {
            "id": pa.array([*map(int, ids)], pa.int64()) if numbered else pa.array(ids, pa.large_string()),
            "file": pa.array([image["file"] for image in images], pa.large_string()),
            "size": pa.array([image["size"] for image in images], pa.list_(pa.int64(), 2)),
            "fault": pa.array(faults, pa.large_string()),
            **{name: pa.LargeListArray.from_arrays(ends, column) for name, column in lists.items()},
        }
    )
