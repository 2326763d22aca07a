"""Recognizes the small text file that a clone without Git LFS has in place of each large file."""

_POINTER_START = b"version https://git-lfs"
IS_A_POINTER = "this is a Git LFS pointer, not the data. Run `git lfs pull`"


def is_pointer(first_bytes: bytes) -> bool:
    return first_bytes.startswith(_POINTER_START)
