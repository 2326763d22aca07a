"""Videos and sounds, which PyAV decodes once into the cache."""

from feedline_server.sources.media.audio import AudioFolder
from feedline_server.sources.media.video import VideoFolder

__all__ = ["AudioFolder", "VideoFolder"]
