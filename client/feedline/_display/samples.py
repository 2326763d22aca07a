"""Turns a batch into pictures and short texts, for `feedline peek` and the status page.

A batch does not say which of its arrays are pictures, masks or boxes, and users' code may have made any of them, so
this module recognizes them by their shapes.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from feedline._display.drawing import Pixels, as_pixels, colour_of, draw_boxes, draw_mask
from feedline._protocol.schema import BoxFormat, to_corners

_VALUES_SHOWN = 8
_NO_LOSS, _RUNS_SHOWN = -100, 4
_MOST_PICTURES = 4  # The most views or video frames that are shown of one sample.
_MOST_IN_LEGEND = 6
_MOST_SOFT_LABELS = 3
_LEAST_SIDE = 5  # Anything narrower is taken for a table of numbers.
_CLASS_FIELD = re.compile("label|class|categor", re.IGNORECASE)


@dataclass(frozen=True)
class DisplayedSample:
    pictures: list[Pixels]  # With the masks and boxes drawn in.
    label: str  # The sample's class, or its classes with their weights. Empty if it has none.
    legend: dict[str, str]  # The colour of each class among the masks and boxes, as `#rrggbb`.
    values: dict[str, Any]  # The fields that are not drawn.


def display_samples(
    features: Mapping[str, NDArray[Any]],
    labels: Mapping[str, NDArray[Any]],
    lengths: Mapping[str, NDArray[np.int64]],
    classes: Sequence[str] | None,
    box_formats: Mapping[str, str],
) -> list[DisplayedSample]:
    fields = {**features, **labels}
    stacks = _pictures_among(fields, features)
    pictures = [picture for stack in stacks.values() for picture in stack]
    sizes = {picture.shape[1:3] for picture in pictures}
    masks = [name for name, array in fields.items() if name not in stacks and _is_mask(array, sizes)]
    boxes = [name for name, array in fields.items() if pictures and _is_boxes(name, array, {*lengths, *box_formats})]
    box_labels = _labels_of_boxes(boxes, fields, lengths)
    drawn = {*stacks, *masks, *boxes, *box_labels.values()}
    others = [name for name in labels if name not in drawn and name not in lengths]
    label_name = others[0] if len(others) == 1 and not boxes else None
    drawn_classes = None if label_name else classes  # A label's class names do not apply to masks or boxes.

    def value(name: str, row: int) -> Any:
        return fields[name][row, : lengths[name][row]] if name in lengths else fields[name][row]

    def one(row: int) -> DisplayedSample:
        canvases = [picture[row].copy() for picture in pictures[:_MOST_PICTURES]]
        found: set[int] = set()
        for name, targets in _paired(masks, canvases, len(pictures)):
            mask = fields[name][row].reshape(fields[name].shape[1:3])
            for canvas in (canvas for canvas in targets if canvas.shape[:2] == mask.shape):
                found.update(draw_mask(canvas, mask))
        for name, targets in _paired(boxes, canvases, len(pictures)):
            own = value(name, row)
            numbers = value(given, row).tolist() if (given := box_labels.get(name)) else [0] * len(own)
            for canvas in targets:
                draw_boxes(canvas, _corners(own, box_formats.get(name, "xyxy"), canvas), numbers)
            found.update(numbers if given else ())
        legend = {_class_name(n, drawn_classes): "#{:02x}{:02x}{:02x}".format(*colour_of(n)) for n in sorted(found)}
        label = _label(value(label_name, row), classes) if label_name else ""
        values = {name: brief_field(name, value(name, row)) for name in fields if name not in drawn}
        if label and label_name:
            del values[label_name]
        return DisplayedSample(canvases, label, dict(list(legend.items())[:_MOST_IN_LEGEND]), values)

    return [one(row) for row in range(len(next(iter(fields.values()))))]


def brief_field(name: str, value: Any) -> Any:
    """Like `brief_value`, but a row of tokens shows its beginning, and its labels where they have loss."""
    is_long_row = isinstance(value, np.ndarray) and value.ndim == 1 and value.size > _VALUES_SHOWN
    if not is_long_row or value.dtype.kind != "i":
        return brief_value(value)
    if name == "input_ids":
        return f"{value.dtype}[{value.size}]: {' '.join(map(str, value[:_VALUES_SHOWN]))} ..."
    if name != "labels" or (has_loss := value != _NO_LOSS).all():
        return brief_value(value)
    edges = np.flatnonzero(np.diff(has_loss, prepend=False, append=False)).reshape(-1, 2)
    runs = "".join(f" [{start}:{stop}]" for start, stop in edges[:_RUNS_SHOWN]) + " ..." * (len(edges) > _RUNS_SHOWN)
    return f"{value.dtype}[{value.size}], {has_loss.sum()} with loss{runs}"


def brief_value(value: Any) -> Any:
    """One sample's value as plain data, or a description if it is large."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace") if len(value) <= 40 else f"{len(value):,} bytes"
    if isinstance(value, np.floating):
        return float(str(value)) if np.isfinite(value) else str(value)
    if isinstance(value, np.ndarray):
        if value.size <= _VALUES_SHOWN:
            return [brief_value(item) for item in value]
        with np.errstate(all="ignore"):
            mean = "" if value.dtype == object else f", mean {value.mean(dtype=np.float64):.4g}"
        return f"{value.dtype}{list(value.shape)}{mean}"
    return value.item() if isinstance(value, np.generic) else value


def _pictures_among(fields: Mapping[str, NDArray[Any]], features: Mapping[str, Any]) -> dict[str, list[Pixels]]:
    """For each field, a batch of pictures for each view or frame. Grey labels are taken for masks."""
    found = {name: views for name, array in fields.items() if (views := _views_in(array, 3))}
    for name in () if found else features:
        array = fields[name]
        if views := _views_in(array[..., None] if array.ndim == 3 and array.dtype == np.uint8 else array, 1):
            return {name: views}
    return found


def _views_in(array: NDArray[Any], channels: int) -> list[Pixels]:
    if array.ndim not in (4, 5) or not array.size or not (array.dtype == np.uint8 or array.dtype.kind == "f"):
        return []
    if array.shape[-1] != channels and array.shape[-3] == channels:
        array = np.moveaxis(array, -3, -1)
    if array.shape[-1] != channels or (array.dtype != np.uint8 and min(array.shape[-3:-1]) < _LEAST_SIDE):
        return []
    if array.ndim == 4:
        return [as_pixels(array)]
    chosen = np.linspace(0, array.shape[1] - 1, min(array.shape[1], _MOST_PICTURES)).round().astype(int)
    return list(as_pixels(array[:, chosen]).swapaxes(0, 1))


def _is_mask(array: NDArray[Any], sizes: set[tuple[int, ...]]) -> bool:
    return array.dtype.kind in "biu" and array.shape[1:3] in sizes and array.shape[3:] in ((), (1,))


def _is_boxes(name: str, array: NDArray[Any], lists: set[str]) -> bool:
    fits = array.dtype.kind == "f" and array.ndim == 3 and array.shape[2] == 4
    return fits and (name in lists or "box" in name.lower())


def _corners(boxes: NDArray[Any], box_format: str, canvas: Pixels) -> NDArray[np.float64]:
    order, *normalized = box_format.split()
    height, width, _ = canvas.shape
    with np.errstate(all="ignore"):
        corners = to_corners(boxes.astype(np.float64), cast(BoxFormat, order))
        return corners * (width, height, width, height) if normalized else corners


def _labels_of_boxes(
    boxes: list[str], fields: Mapping[str, NDArray[Any]], lengths: Mapping[str, NDArray[np.int64]]
) -> dict[str, str]:
    """For each field of boxes, the next field that has a whole number for each box and a name that suits."""
    unused = [name for name in fields if fields[name].dtype.kind in "iu" and _CLASS_FIELD.search(name)]
    found = {}
    for each in boxes:
        for name in unused:
            as_long = np.array_equal(lengths.get(name, ()), lengths.get(each, ()))
            if as_long and fields[name].shape == fields[each].shape[:2]:
                found[each] = unused.pop(unused.index(name))
                break
    return found


def _paired(names: list[str], canvases: list[Pixels], views: int) -> list[tuple[str, list[Pixels]]]:
    """Pair fields of masks or boxes with pictures: one each if their numbers match, and else each field with all."""
    if len(names) == views:
        return [(name, [canvas]) for name, canvas in zip(names, canvases, strict=False)]
    return [(name, canvases) for name in names]


def _class_name(number: int, classes: Sequence[str] | None) -> str:
    return classes[number] if classes and 0 <= number < len(classes) else str(number)


def _label(value: Any, classes: Sequence[str] | None) -> str:
    """Name the class of a class number, or the heaviest classes of a one-hot, smoothed or mixed label."""
    if isinstance(value, np.integer):
        return _class_name(int(value), classes) if classes else ""
    if not isinstance(value, np.ndarray) or value.ndim != 1 or value.dtype.kind not in "biuf" or len(value) < 2:
        return ""
    weights = value.astype(np.float64)
    if not ((weights >= 0) & (weights <= 1)).all():
        return ""
    if len(weights) != len(classes) if classes else abs(weights.sum() - 1) > 0.01:
        return ""
    heaviest = np.argsort(-weights, kind="stable")[:_MOST_SOFT_LABELS].tolist()
    floor = weights.min() if len(weights) > 2 else 0.0  # What smoothing gives to every class.
    return ", ".join(
        _class_name(number, classes) + (f" {weights[number]:.0%}" if weights[number] < 0.995 else "")
        for number in heaviest
        if weights[number] >= floor + 0.005
    )
