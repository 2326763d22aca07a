"""Leaves DALI with one library for JPEGs.

nvImageCodec, which DALI decodes with, hands a file to its next library whenever one fails, even for lack of memory. The
pixels would then depend on the load, and a server without a working nvJPEG would decode on the CPU without a word.
"""

import contextlib
import ctypes
import os
import tempfile
import threading
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from feedline_server.errors import DeviceError

_VARIABLE = "NVIMGCODEC_EXTENSIONS_PATH"
_one_at_a_time = threading.Lock()


@contextlib.contextmanager
def only_jpeg_library(*, on_gpu: bool) -> Iterator[None]:
    """For the graphs that are built meanwhile. Each decoder looks for its libraries once, as it is made."""
    library = _find("libnvjpeg_ext.so" if on_gpu else "libjpeg_turbo_ext.so")
    ctypes.CDLL(str(library))  # By its real path first, from which it finds the libraries that it needs in turn.
    with _one_at_a_time, tempfile.TemporaryDirectory(prefix="feedline-") as folder:
        Path(folder, library.name).symlink_to(library)
        before, os.environ[_VARIABLE] = os.environ.get(_VARIABLE), folder
        try:
            yield
        finally:
            if before is None:
                del os.environ[_VARIABLE]
            else:
                os.environ[_VARIABLE] = before


def _find(name: str) -> Path:
    spec = find_spec("nvidia.nvimgcodec")
    for folder in (spec and spec.submodule_search_locations) or ():
        for library in sorted(Path(folder, "extensions").glob(f"{name}*")):
            return library
    raise DeviceError(f"nvImageCodec's {name} is missing; install Feedline's `gpu` extra again")
