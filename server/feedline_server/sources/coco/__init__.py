"""COCO annotation files, and the images that they describe."""

from feedline_server.sources.coco.annotations import looks_like_coco
from feedline_server.sources.coco.source import Coco

__all__ = ["Coco", "looks_like_coco"]
