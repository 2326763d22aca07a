from collections.abc import Sequence
from typing import Literal, TypeAlias

from feedline_server.errors import Reason
from feedline_server.kernels.interface import Passes, Pixels

# A bad sample's reason and cause. A caller's mistake raises TypeError or ValueError, before anything is written.
_Fault: TypeAlias = tuple[Reason, str] | None

RESAMPLER: Literal["avx2", "portable"]

# The keyword arguments turn a fast path off, so that tests can compare it with its plain twin.
def render_jpegs(
    files: Sequence[bytes],
    orientations: Sequence[int],
    passes: Passes,
    out: Sequence[Pixels],
    *,
    vector_resize: bool = True,
    own_huffman: bool = True,
) -> list[_Fault]: ...
def render_pixels(pixels: Pixels, passes: Passes, out: Pixels, *, vector_resize: bool = True) -> _Fault: ...
def verify_jpeg(data: bytes) -> _Fault: ...
