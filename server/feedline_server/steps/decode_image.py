from dataclasses import KW_ONLY

from feedline_server.core.definition import Location, definition
from feedline_server.steps.base import Step
from feedline_server.steps.draft import Draft


@definition
class DecodeImage(Step, name="decode_image"):
    """Make a field an image. It may hold encoded bytes, file names, or `uint8` pixels.

    Attributes:
        root: The folder that file names start from. By default that of the source's files.
        scaled: Decode a JPEG at a half, a quarter or an eighth of its size where the first crop is that much larger
            than what it is resized to. Quicker for large photos, with slightly other pixels.
    """

    field: str = "image"
    _: KW_ONLY
    root: Location | None = None
    scaled: bool = False

    def add_to(self, draft: Draft) -> None:
        for name in draft.match(self.field, self.name):
            draft.mark_picture(name, "mask" if draft.schema[name].kind == "mask" else "image", self.root)
            if self.scaled:
                draft.scaled.add(name)
