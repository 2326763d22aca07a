"""Turns decoded frames into upright RGB pixels.

Colours are converted as they are tagged. Untagged video is taken as limited-range BT.601, as FFmpeg takes it, and
deeper samples are scaled to 8 bits. The native kernel converts only what a crop reads. FFmpeg converts whole frames
where that is not built, and those of rare formats.
"""

import re
import threading
from typing import Any

import numpy as np

from feedline_server.core.errors import BadSampleError
from feedline_server.kernels.interface import Passes, Pixels
from feedline_server.sources.media.video_index import VideoStream

CHROMA_SITES = {
    (0, 0): "topleft",
    (0, 1): "top",
    (1, 0): "left",
    (1, 1): "center",
    (2, 0): "bottomleft",
    (2, 1): "bottom",
}
"""FFmpeg's name for each `VideoStream.chroma_site`."""
_PLANAR = re.compile(r"yuv(j?)(420|422|440|444)p(?:(9|10|12)le)?")
# The shares of red and blue in the luma, by FFmpeg's AVColorSpace. The value 2 stands for an untagged frame.
_BT601 = 0.299, 0.114
_MATRICES = {1: (0.2126, 0.0722), 2: _BT601, 4: (0.3, 0.11), 5: _BT601, 6: _BT601, 7: (0.212, 0.087)}
_MATRICES[9] = 0.2627, 0.0593
_FULL_RANGE = 2
# By EXIF's numbers: whether the stored rows and columns are reversed, and whether they are then transposed.
_TURNS = [(0, 0, 0), (0, 1, 0), (1, 1, 0), (1, 0, 0), (0, 0, 1), (1, 0, 1), (1, 1, 1), (0, 1, 1)]
_of_thread = threading.local()


def render_frame(frame: Any, stream: VideoStream, passes: Passes, out: Pixels) -> None:
    """Puts a frame through the native kernel's passes, which are those of one image."""
    from feedline_server.kernels import _native

    planar, planes = _PLANAR.fullmatch(frame.format.name), frame.planes
    is_usual = (frame.height, frame.width) == (stream.height, stream.width) and not frame.interlaced_frame
    if planar and is_usual and frame.colorspace in _MATRICES and planes[0].line_size > 0:
        fault = _native.render_yuv(
            [np.frombuffer(plane, np.uint8) for plane in planes],
            [plane.line_size for plane in planes],
            size=(frame.height, frame.width),
            depth=int(planar[3] or 8),
            halved=(planar[2] in ("420", "440"), planar[2] in ("420", "422")),
            site=stream.chroma_site,
            shares=_MATRICES[frame.colorspace],
            full_range=bool(planar[1]) or frame.color_range == _FULL_RANGE,
            orientation=stream.orientation,
            passes=passes,
            out=[out],
        )
    else:
        (fault,) = _native.render_pixels([whole_frame(frame, stream)], passes, [out])
    if fault:
        raise BadSampleError(*fault)


def whole_frame(frame: Any, stream: VideoStream) -> Pixels:
    """Converts a frame with FFmpeg. It gets the size of the first, even if the stream changes midway."""
    pixels = _reformat(frame, stream.width, stream.height, "rgb24").to_ndarray()
    rows_reversed, columns_reversed, transposed = _TURNS[stream.orientation - 1]
    pixels = pixels[:: 1 - 2 * rows_reversed, :: 1 - 2 * columns_reversed]
    return np.ascontiguousarray(pixels.swapaxes(0, 1) if transposed else pixels, np.uint8)


def orientation_of(frame: Any) -> int:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
    return _TURNS.index((c < 0, b < 0, True) if abs(b) > abs(a) else (d < 0, a < 0, False)) + 1


def chroma_site_of(frame: Any) -> tuple[int, int]:
    """PyAV does not tell where chroma lies, but its scaler heeds it. So two ramps are scaled under the frame's tags."""
    side = 32 if frame.width == 16 else 16  # A frame that needs no change would not be copied.
    ramps = _reformat(frame, side, side, "yuv420p")
    ramp = np.arange(side // 2, dtype=np.uint8) * 16
    for plane, values in zip(ramps.planes[1:], (ramp[:, None], ramp), strict=True):
        np.frombuffer(plane, np.uint8).reshape(side // 2, -1)[:, : side // 2] = values
    down, across = _reformat(ramps, side, side, "yuv444p").to_ndarray()[1:, 8, 8].tolist()
    return round((64 - down) / 4), round((64 - across) / 4)


def _reformat(frame: Any, width: int, height: int, format: str) -> Any:
    from av.video.reformatter import Interpolation, VideoReformatter

    if not hasattr(_of_thread, "reformatter"):
        _of_thread.reformatter = VideoReformatter()
    # Without these flags the pixels depend on the processor, and servers must agree on them.
    method = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.BITEXACT | Interpolation.FULL_CHR_H_INT
    return _of_thread.reformatter.reformat(
        frame, width, height, format, interpolation=method, src_color_range=frame.color_range, threads=1
    )
