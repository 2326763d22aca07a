from collections.abc import Sequence
from typing import Literal, TypeAlias

from feedline_server.core.errors import Reason
from feedline_server.kernels.interface import Passes, Pixels
from feedline_server.kernels.operations import Operations

# A bad sample's reason and cause. A caller's mistake raises TypeError or ValueError, before anything is written.
_Fault: TypeAlias = tuple[Reason, str] | None

RESAMPLER: Literal["avx2", "portable"]
SEEK_INDEX_VERSION: int

# Upright height and width, orientation, and whether there are several scans. None for all but orderly, plain JPEGs.
def read_jpeg_headers(files: Sequence[bytes]) -> list[tuple[int, int, int, bool] | None]: ...
def index_jpegs(files: Sequence[bytes]) -> list[bytes | None]: ...

# Also returns how many of the seek indexes served.
# The keyword arguments turn a fast path off, so that tests can compare it with its plain twin.
def render_jpegs(
    files: Sequence[bytes],
    orientations: Sequence[int],
    reductions: Sequence[int],
    seek_indexes: Sequence[bytes | None],
    passes: Passes,
    out: Sequence[Pixels],
    *,
    avx2: bool = True,
    own_huffman: bool = True,
) -> tuple[list[_Fault], int]: ...
def render_pixels(
    pixels: Sequence[Pixels], passes: Passes, out: Sequence[Pixels], *, avx2: bool = True
) -> list[_Fault]: ...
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
        out: Sequence[Pixels],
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
def paint(images: Sequence[Pixels], operations: Operations, out: Sequence[Pixels], *, avx2: bool = True) -> None: ...
def move_masks(masks: Sequence[Pixels], operations: Operations, out: Sequence[Pixels], fill: bytes) -> None: ...
def look_up(images: Sequence[Pixels], table: Pixels, out: Sequence[Pixels]) -> None: ...
