from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.errors import Reason
from feedline_server.kernels.interface import Outputs, Passes, Pixels
from feedline_server.kernels.operations import Operations

# A bad sample's reason and cause. A caller's mistake raises TypeError or ValueError, before anything is written.
_Fault: TypeAlias = tuple[Reason, str] | None

INSTRUCTIONS: Literal["avx512", "avx2", "neon", "portable"]
SEEK_INDEX_VERSION: int

# Fills in the `headers` of `EncodedImages` for the orderly, plain JPEGs, and returns the indexes of the other files.
def read_jpeg_headers(files: Sequence[bytes], headers: NDArray[np.int32]) -> list[int]: ...
def index_jpegs(files: Sequence[bytes]) -> list[bytes | None]: ...

# Also returns how many of the seek indexes served.
# The keyword arguments turn a fast path off, so that tests can compare it with its plain twin.
def render_jpegs(
    files: Sequence[bytes],
    orientations: Sequence[int],
    reductions: Sequence[int],
    seek_indexes: Sequence[bytes | None],
    passes: Passes,
    out: Outputs,
    *,
    simd: bool = True,
    own_huffman: bool = True,
) -> tuple[list[_Fault], int]: ...
def render_pixels(pixels: Sequence[Pixels], passes: Passes, out: Outputs, *, simd: bool = True) -> list[_Fault]: ...

# Renders one frame of a video from the bytes of its three planes: see server/native/yuv.h. Each pair is (vertical,
# horizontal), except that `shares` are those of red and blue in the luma.
def render_yuv(
    planes: Sequence[NDArray[np.uint8]],
    strides: Sequence[int],
    *,
    size: tuple[int, int],
    depth: int,
    halved: tuple[bool, bool],
    site: tuple[int, int],
    shares: tuple[float, float],
    full_range: bool,
    orientation: int,
    passes: Passes,
    out: Outputs,
    simd: bool = True,
) -> _Fault: ...

# Takes the fields of `DeferredPixels`. Returns None, with some outputs written, if any pixels fail their checksum.
def render_deferred(
    checked_bytes: object, places: NDArray[np.int64], passes: Passes, out: Outputs
) -> list[_Fault] | None: ...
def verify_jpeg(data: bytes) -> _Fault: ...

# What a GPU has to do for some JPEGs: see server/native/gpu_plan.h. A copy is (host address, device address, size).
class GpuPlan:
    def __init__(self, staging: Pixels, device: int, device_size: int) -> None: ...

    # Whether each was taken or is left to the CPU, for as many as there is room for. `out` must outlive the plan's run.
    def add_jpegs(
        self,
        files: Sequence[bytes],
        orientations: Sequence[int],
        reductions: Sequence[int],
        seek_indexes: Sequence[bytes | None],
        passes: Passes,
        out: Outputs,
    ) -> list[bool]: ...
    @property
    def photos(self) -> int: ...
    @property
    def upload(self) -> tuple[int, int, int]: ...
    @property
    def launches(self) -> list[tuple[str, int, int]]: ...  # The entry point, its step, and the threads for each photo.
    @property
    def downloads(self) -> list[tuple[int, int, int]]: ...
    @property
    def declined(self) -> list[int]: ...  # After the run: those of the photos that are left to the CPU after all.
    def run_as_loops(self) -> None: ...

# The painter. These may have written some pictures when they raise. A pixel of a mask or of an output of `look_up`,
# and an item of its table, are given as their bytes.
def paint(images: Sequence[Pixels], operations: Operations, out: Sequence[Pixels], *, simd: bool = True) -> None: ...
def move_masks(masks: Sequence[Pixels], operations: Operations, out: Sequence[Pixels], fill: bytes) -> None: ...
def look_up(images: Sequence[Pixels], table: Pixels, out: Sequence[Pixels]) -> None: ...
