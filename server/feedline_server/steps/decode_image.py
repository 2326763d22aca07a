from dataclasses import KW_ONLY

from feedline_server.core.definition import definition
from feedline_server.steps.base import Step
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.storage import Location


@definition
class DecodeImage(Step, name="decode_image"):
    """Treat a field as an image, so that it is decoded and later steps act on it.

    The images of `image_folder`, `coco`, `video_folder`, `webdataset` and `on_request` need no such step.

    Attributes:
        field: The field, which holds encoded bytes, file names, or the `uint8` pixels of an image or a clip.
        root: The folder that file names start from. By default it is the folder of the source's files.
        scaled: Decode a large JPEG at a half, a quarter or an eighth of its size where the steps shrink it that much
            anyway. This is much quicker, and changes pixels slightly.
    """

    field: str = "image"
    _: KW_ONLY
    root: Location | None = None
    scaled: bool = False

    def add_to(self, builder: PipelineBuilder) -> None:
        for name in builder.match(self.field, self.name):
            builder.mark_picture(name, "mask" if builder.schema[name].kind == "mask" else "image", self.root)
            if self.scaled:
                builder.images.scaled.add(name)
