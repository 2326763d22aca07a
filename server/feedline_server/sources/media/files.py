"""Which files are videos or sounds."""

import os

_VIDEOS = frozenset(b"mp4 m4v mov mkv webm avi mpg mpeg mts m2ts wmv flv ogv 3gp 3g2 mxf y4m".split())
_SOUNDS = frozenset(b"wav wave w64 flac mp3 ogg oga opus m4a aac aif aiff aifc au caf wma amr sph wv mka".split())
_TRANSPORT_PACKET = 188


def is_video_file(folder: bytes, name: bytes) -> bool:
    extension = _extension(name)
    return extension in _VIDEOS or (extension == b"ts" and _is_transport_stream(folder + name))


def is_sound_file(folder: bytes, name: bytes) -> bool:
    return _extension(name) in _SOUNDS


def _extension(name: bytes) -> bytes:
    _, dot, extension = name.lower().rpartition(b".")
    return extension if dot else b""


def _is_transport_stream(path: bytes) -> bool:
    """TypeScript and time series have the same extension."""
    try:
        if not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            return file.read(3 * _TRANSPORT_PACKET)[::_TRANSPORT_PACKET] == b"GGG"
    except OSError:
        return False
