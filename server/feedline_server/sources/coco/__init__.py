"""COCO annotation files, and the images that they describe."""

from feedline_server.sources.coco.source import Coco

__all__ = ["Coco"]
