"""Makes files that have no name and lie in memory. They need no folder, and a kill leaves nothing behind."""

import ctypes
import os
import tempfile

# Python lacks these and `os.memfd_create` if it was built for an old glibc, as conda's is.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_memfd_create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)


def create_memory_file(purpose: str) -> int:
    """Returns the descriptor of a new memfd, which can be sealed. A system without those gives a temporary file."""
    if _memfd_create is None:
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
    descriptor: int = _memfd_create(f"feedline-{purpose}".encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
