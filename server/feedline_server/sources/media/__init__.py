"""Videos and sounds, which PyAV decodes once into the cache."""

from feedline_server.sources.media.audio_folder import AudioFolder
from feedline_server.sources.media.video_folder import VideoFolder

__all__ = ["AudioFolder", "VideoFolder"]
