"""The ways in which people write a box."""

from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

BoxFormat: TypeAlias = Literal["xyxy", "yxyx", "xywh", "cxcywh"]
_Numbers: TypeAlias = NDArray[np.float64]


def to_corners(boxes: _Numbers, format: BoxFormat) -> _Numbers:
    first, second = boxes[..., :2], boxes[..., 2:]
    match format:
        case "yxyx":
            first, second = first[..., ::-1], second[..., ::-1]
        case "xywh":
            second = first + second
        case "cxcywh":
            first, second = first - second / 2, first + second / 2
    return np.concatenate([first, second], axis=-1)


def from_corners(boxes: _Numbers, format: BoxFormat) -> _Numbers:
    first, second = boxes[..., :2], boxes[..., 2:]
    match format:
        case "yxyx":
            first, second = first[..., ::-1], second[..., ::-1]
        case "xywh":
            second = second - first
        case "cxcywh":
            first, second = (first + second) / 2, second - first
    return np.concatenate([first, second], axis=-1)
