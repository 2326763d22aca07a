"""Writes small datasets in Hugging Face's layouts without its package. `test_like_datasets.py` uses the real one."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

IMAGE = {"_type": "Image"}


def class_label(*names):
    return {"names": list(names), "_type": "ClassLabel"}


def picture(level, side=8):
    Image.fromarray(np.full((side, side, 3), level, np.uint8)).save(file := io.BytesIO(), "png")
    return {"bytes": file.getvalue(), "path": f"{level}.png"}


def write_shard(path, columns, features=None):
    """A Parquet or Arrow file, with the features in its metadata."""
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features or {}}})})
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    else:
        with pa.ipc.new_stream(path, table.schema) as stream:
            stream.write_table(table)
    return path
