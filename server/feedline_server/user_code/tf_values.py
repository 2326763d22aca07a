"""Between TensorFlow's types and those of fields."""

from typing import Any

import numpy as np

from feedline._protocol.schema import DTYPES
from feedline_server.core.nesting import BYTES, Array, MisfitError
from feedline_server.host.tensorflow import import_tensorflow

Shape = tuple[int | None, ...]


def served_dtype(dtype: Any) -> np.dtype[Any]:
    if dtype.name == "string":
        return BYTES
    if dtype.name not in DTYPES:
        raise MisfitError(f"has the dtype {dtype.name}, which cannot be served; convert it, as with tf.cast")
    return DTYPES[dtype.name]


def tensor_dtype(dtype: np.dtype[Any]) -> Any:
    tf = import_tensorflow()
    return tf.string if dtype.kind in "US" else tf.as_dtype(dtype)


def static_shape(value: Any) -> Shape | None:
    """Of a tensor or a spec. None if even the rank is unknown."""
    return None if value.shape.rank is None else tuple(value.shape.as_list())


def dense(value: Any) -> Any:
    """As a plain tensor that can be served. The gaps of a sparse one become zeros or empty text."""
    tf = import_tensorflow()
    if isinstance(value, tf.RaggedTensor):
        raise MisfitError("is a RaggedTensor; pad it with .to_tensor(), or give its values and row lengths as fields")
    if isinstance(value, tf.SparseTensor):
        value = tf.ensure_shape(tf.sparse.to_dense(tf.sparse.reorder(value)), value.shape)
    try:
        tensor = tf.convert_to_tensor(value)
    except (TypeError, ValueError):
        raise MisfitError(f"is a {type(value).__name__.lstrip('_')}, which cannot be made a tensor") from None
    served_dtype(tensor.dtype)
    return tensor


def array_of(tensor: Any) -> Array:
    """Numbers are not copied, and so may be read-only."""
    return np.array(tensor.numpy(), object) if tensor.dtype.name == "string" else np.asarray(memoryview(tensor))


def decoded(name: str, values: Array) -> Array:
    try:
        return np.array([item.decode() for item in values.flat], object).reshape(values.shape)
    except UnicodeDecodeError:
        raise UnicodeError(f'"{name}" was text and is no longer UTF-8; return bytes under another name') from None
