"""Imports TensorFlow, late and quietly. It takes seconds, and a mistake in a pipeline file should show at once."""

import functools
import os
from typing import Any


@functools.cache
def import_tensorflow() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow

    return tensorflow
