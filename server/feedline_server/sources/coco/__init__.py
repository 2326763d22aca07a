"""COCO annotation files, and the images that they describe."""
