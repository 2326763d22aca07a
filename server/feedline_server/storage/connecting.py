"""From a URL and the environment to the file system that serves it. Its libraries are imported only here."""

import functools
import os
from typing import TYPE_CHECKING

from feedline_server.core.errors import PipelineError

if TYPE_CHECKING:
    from feedline_server.storage.file_system import ObjectFileSystem

_VARIABLES = {"s3": "AWS_", "gs": "GOOGLE_"}
_STARTS = tuple(f"{scheme}://" for scheme in _VARIABLES)
_ENCODED_STARTS = tuple(start.encode() for start in _STARTS)


def is_url(path: str | bytes) -> bool:
    return path.startswith(_STARTS) if isinstance(path, str) else path.startswith(_ENCODED_STARTS)


def file_system(url: str) -> "ObjectFileSystem":
    """It is shared, with its connections, for as long as the environment's settings stay the same."""
    scheme = url.partition(":")[0]
    settings = sorted((name, os.environ[name]) for name in list(os.environ) if name.startswith(_VARIABLES[scheme]))
    return _connect(scheme, tuple(settings))


@functools.lru_cache(8)
def _connect(scheme: str, settings: tuple[tuple[str, str], ...]) -> "ObjectFileSystem":
    try:
        from feedline_server.storage.file_system import ObjectFileSystem
    except ModuleNotFoundError as error:
        raise PipelineError(
            f"{scheme}:// paths need the package {error.name}. In a checkout of Feedline: pip install '.[storage]'"
        ) from None
    return ObjectFileSystem(scheme, dict(settings))
