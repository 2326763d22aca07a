"""Which field each member of a WebDataset sample becomes. That depends on what all the samples hold."""

from collections import Counter
from collections.abc import Iterable

# If a sample has several, the earliest here is its image: a PNG beside a JPEG is usually a mask or a depth map.
IMAGE_EXTENSIONS = (
    "jpg",
    "jpeg",
    "jfif",
    "jp2",
    "webp",
    "avif",
    "png",
    "bmp",
    "gif",
    "tif",
    "tiff",
    "ppm",
    "pgm",
    "pbm",
)


def extension(suffix: str) -> str:
    return suffix.rpartition(".")[2]


class MemberNames:
    """Is given how many samples have each set of suffixes."""

    def __init__(self, layouts: Counter[frozenset[str]]) -> None:
        mains = _main_images(layouts)
        self._fields = {layout: _name(layout, mains[layout]) for layout in layouts}
        # A member such as 7.label must not take a name that stands for something else here.
        renamed = {name for fields in self._fields.values() for suffix, name in fields.items() if name != suffix}
        for fields in self._fields.values():
            fields.update({suffix: f".{suffix}" for suffix in {"key", *renamed} & fields.keys()})
        self.extensions = {
            name: extension(suffix) for fields in self._fields.values() for suffix, name in sorted(fields.items())
        }
        """Of each field, which says how it is read."""

    def of(self, suffixes: Iterable[str]) -> dict[str, str]:
        """The field of each of a sample's members."""
        return self._fields[frozenset(suffixes)]


def _name(layout: frozenset[str], main: str | None) -> dict[str, str]:
    return {suffix: "image" if suffix == main else "label" if suffix == "cls" else suffix for suffix in layout}


def _main_images(layouts: Counter[frozenset[str]]) -> dict[frozenset[str], str | None]:
    images = {layout: [suffix for suffix in layout if extension(suffix) in IMAGE_EXTENSIONS] for layout in layouts}
    stems = {suffix.rpartition(".")[0] for found in images.values() for suffix in found}
    # With only left.jpg and right.jpg, neither is the image.
    stem = stems.pop() if len(stems) == 1 else ""
    firsts: dict[frozenset[str], str | None] = {}
    leads: Counter[str] = Counter()
    for layout, found in images.items():
        rivals = [suffix for suffix in found if suffix.rpartition(".")[0] == stem]
        firsts[layout] = min(rivals, key=lambda suffix: IMAGE_EXTENSIONS.index(extension(suffix)), default=None)
        for suffix in rivals:
            leads[suffix] += layouts[layout] if suffix == firsts[layout] else -layouts[layout]
    # What mostly comes second is no stand-in for a missing image: a mask must not be served as its photo.
    return {layout: first if first and leads[first] > 0 else None for layout, first in firsts.items()}
