"""What Parquet and Arrow files share, and how each is read.

Arrow parses every value. Each large one is then replaced by an extent, so that the index points to it and holds no
copy. `pages` finds where such a value lies in a Parquet file, and `record_batches` where it lies in an Arrow file.
"""
