"""Where samples come from. Importing a source here registers it under its `type`."""

from feedline_server.sources.base import AnySource, Context, Reader, Source, Watch
from feedline_server.sources.image_folder import ImageFolder

__all__ = ["AnySource", "Context", "ImageFolder", "Reader", "Source", "Watch"]
