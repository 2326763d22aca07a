"""Which files go through the graph. That depends on a file's bytes alone. The CPU kernel takes all others."""

import hashlib

from feedline_server.kernels.interface import EncodedImage
from feedline_server.kernels.jpeg_markers import START_OF_SCAN, segments

MOST_PIXELS = 4096 * 4096  # Such a picture fits the least memory that a lane gets.
_LONGEST_SIDE = 16_384
_SEQUENTIAL_HUFFMAN = (0xC0, 0xC1)
_ADOBE = 0xEE
_LUMA_SAMPLINGS = (0x11, 0x12, 0x21, 0x22)


class Routing:
    def __init__(self) -> None:
        self._declined: dict[int, set[bytes]] = {}  # By length, so that other files need not be hashed.

    def takes(self, image: EncodedImage) -> bool:
        if not image.plain_jpeg or image.multi_scan:
            return False
        if image.height * image.width > MOST_PIXELS or max(image.height, image.width) > _LONGEST_SIDE:
            return False
        declined = self._declined.get(len(image.file))
        return _is_common(image.file) and not (declined and _digest(image.file) in declined)

    def decline(self, image: EncodedImage) -> None:
        """The decoder cannot read this file. Remembering that only saves finding it out again."""
        self._declined.setdefault(len(image.file), set()).add(_digest(image.file))


def _is_common(jpeg: bytes) -> bool:
    """Grey or YCbCr in a usual subsampling. Decoders differ in how they guess the colours of other files."""
    common = False
    for marker, start, end in segments(jpeg):
        if marker == START_OF_SCAN:
            break
        if marker == _ADOBE and jpeg.startswith(b"Adobe", start) and jpeg[start + 11 : start + 12] != b"\1":
            return False
        if marker in _SEQUENTIAL_HUFFMAN:
            names, samplings = jpeg[start + 6 : end : 3], jpeg[start + 7 : end : 3]
            is_colour = names == b"\1\2\3" and samplings[1:] == b"\x11\x11" and samplings[0] in _LUMA_SAMPLINGS
            common = is_colour or samplings == b"\x11"
    return common


def _digest(file: bytes) -> bytes:
    return hashlib.blake2b(file, digest_size=16).digest()
