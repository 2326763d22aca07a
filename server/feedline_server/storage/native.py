"""Loads the native data path as `data`. Use it only if `built`: an install without a compiler has none."""

try:
    from feedline_server.storage import _data as data

    built = True
except ImportError:
    built = False

__all__ = ["built", "data"]
