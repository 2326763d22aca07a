import numpy as np

from feedline_server.core.definition import definition
from feedline_server.steps.image_steps import GeometricStep
from feedline_server.steps.options import Size
from feedline_server.steps.stages.geometry import Draw, Geometry


@definition
class CenterCrop(GeometricStep, name="center_crop"):
    """Keep the middle of the image. An image that is smaller than `size` is padded with black."""

    size: Size

    def apply(self, geometry: Geometry, draw: Draw) -> None:
        # An odd pixel falls as in torchvision, so that its models see the crops they were evaluated on.
        margins = (geometry.sizes - np.asarray(self.size)) / 2
        geometry.crop(np.where(margins < 0, np.trunc(margins), np.rint(margins)).astype(np.int64), self.size)
