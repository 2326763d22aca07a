from dataclasses import KW_ONLY, dataclass, replace

import numpy as np

from feedline._protocol.schema import BoxFormat, from_corners
from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Field, Slice
from feedline_server.steps.base import Step
from feedline_server.steps.builder import PipelineBuilder


@definition
class ConvertBoxes(Step, name="convert_boxes"):
    """Serve the boxes in another format than `xyxy` in pixels. Put it after the steps that move the image.

    Attributes:
        format: Two corners (`xyxy`, `yxyx`), or the width and the height after the top left corner (`xywh`) or the
            centre (`cxcywh`).
        normalized: Give fractions of the image's width and height, not pixels.
    """

    format: BoxFormat = "xyxy"
    _: KW_ONLY
    normalized: bool = False

    def add_to(self, builder: PipelineBuilder) -> None:
        if builder.images.has_views and builder.boxes.frozen_because is not None:
            raise PipelineError(f"{self.name}: each view has boxes of its own, so put this step within each view")
        if any(builder.schema[name].box_format for name in builder.boxes.per_box):
            raise PipelineError(f"{self.name}: a step before it has converted the boxes already")
        builder.decode()
        if not (names := [field.name for field in builder.box_mover(drawn=False).fields]):
            raise PipelineError(f"{self.name}: no field holds boxes. Give one `kind: boxes` under `fields`")
        images = builder.fields_of_kind("image") or builder.converted_images()
        if (image := next(iter(images), None)) is None:
            raise PipelineError(f"{self.name}: no field is an image. Put it before the steps that make floats of it")
        builder.stages.append(_ConversionStage(self, names, image, len(builder.schema[image].shape) - 3))
        converted = Field(np.dtype(np.float32), (None, 4), box_format=self.format + " normalized" * self.normalized)
        for name in names:
            builder.schema[name] = replace(converted, longest=builder.schema[name].longest)
        builder.boxes.frozen_because = f"Put the steps that move the image before {self.name}"


@dataclass(frozen=True)
class _ConversionStage:
    step: ConvertBoxes
    names: list[str]
    image: str
    height_axis: int

    def needs(self, wanted: set[str]) -> set[str]:
        return wanted if wanted.isdisjoint(self.names) else wanted | {self.image}

    def __call__(self, samples: Slice) -> None:
        for name in samples.fields.keys() & self.names:
            boxes = samples.fields[name].astype(np.float64)
            for row in np.flatnonzero(samples.good()).tolist() if self.step.normalized else ():
                height, width = samples.fields[self.image][row].shape[self.height_axis :][:2]
                boxes[row] /= width, height, width, height
            samples.fields[name] = from_corners(boxes, self.step.format).astype(np.float32)
            samples.lengths.setdefault(name, np.full(len(boxes), boxes.shape[1]))
