"""Rotated boxes, which CVAT exports as they were before their rotation."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from feedline_server.sources.coco.segments import polygons_of

Box: TypeAlias = tuple[float, float, float, float]
"""Left, top, right and bottom."""
_ROUNDING = 1  # In pixels.


def rotate(box: Box, segmentation: object, degrees: float) -> tuple[Box, object]:
    """The upright box round one that is turned clockwise about its centre, and the segmentation to go with it.

    An object with an outline of its own, such as an ellipse, is exported with a box that fits it already.
    """
    if segmentation and isinstance(segmentation, Mapping):
        return box, segmentation
    corners = np.array(box)[[[0, 1], [2, 1], [2, 3], [0, 3]]]
    centre, cos, sin = corners.mean(axis=0), np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    turned = ((corners - centre) @ [[cos, sin], [-sin, cos]] + centre).round(9)
    if polygons := polygons_of(segmentation):
        points = np.concatenate(polygons)
        near_corner = np.abs(points[:, None] - corners).max(axis=2) <= _ROUNDING
        if near_corner.any(axis=0).all() and near_corner.any(axis=1).all():
            segmentation = [turned.ravel().tolist()]  # It is only the box once more.
        elif np.abs(np.concatenate([points.min(axis=0), points.max(axis=0)]) - box).max() <= _ROUNDING:
            return box, segmentation
    (left, top), (right, bottom) = turned.min(axis=0).tolist(), turned.max(axis=0).tolist()
    return (left, top, right, bottom), segmentation
