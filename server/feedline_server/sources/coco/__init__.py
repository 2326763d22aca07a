"""COCO annotation files, and the images that they describe."""

from feedline_server.sources.coco.source import Coco, looks_like_coco

__all__ = ["Coco", "looks_like_coco"]
