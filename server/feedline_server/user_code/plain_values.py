"""Takes the values of the standard library, NumPy, pandas and TensorFlow apart into simpler ones."""

import argparse
import array
import collections
import datetime
import decimal
import fractions
import functools
import hashlib
import operator
import re
import sys
import types
import uuid
from pathlib import PurePath
from typing import Any

import numpy as np

SCALARS = frozenset({str, int, float, bool, bytes, complex, type(None)})
"""The types whose `ascii()` spells out both their value and their type."""
_SPELLED_OUT = (
    *(range, decimal.Decimal, fractions.Fraction, uuid.UUID, datetime.timedelta, datetime.timezone),
    *(types.EllipsisType, types.NotImplementedType, types.GenericAlias, types.UnionType),
)
_BLOCK_ITEMS = 1 << 20


def parts_of(value: Any) -> list[object] | None:
    """Returns the simpler values that, together with its type, decide a value. Returns None for an unknown type."""
    match value:
        case np.ma.MaskedArray():
            return [value.data, np.ma.getmaskarray(value), value.fill_value]
        case np.ndarray() | np.generic():
            return _of_array(np.asarray(value))
        case np.dtype():
            return [str(value)]
        case PurePath():
            return [str(value)]
        case str():
            return [str.__str__(value)]
        case int() | float() | complex():
            return [*value.__getnewargs__()]  # type: ignore[union-attr]
        case bytes() | bytearray():
            return [hashlib.blake2b(value).digest()]
        case array.array() | memoryview():
            return [np.asarray(value)]
        case collections.defaultdict():
            return [value.default_factory, dict(value)]
        case dict() | types.MappingProxyType():
            return [[*value], [*value.values()]]  # The order counts, since code can see it.
        case collections.deque():
            return [value.maxlen, [*value]]
        case list() | tuple():
            return [*value]
        case slice():
            return [value.start, value.stop, value.step]
        case re.Pattern():
            return [value.pattern, value.flags]
        case datetime.date() | datetime.time():
            return [value.isoformat(), str(getattr(value, "tzinfo", None))]
        case types.SimpleNamespace() | argparse.Namespace():
            return [dict(sorted(vars(value).items()))]
        case operator.itemgetter() | operator.attrgetter() | operator.methodcaller():
            return [*value.__reduce__()]
        case functools.partial() | functools.partialmethod():
            return [value.func, value.args, value.keywords]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget, value.fset, value.fdel]
        case functools.cached_property():
            return [value.func]
        case np.vectorize():
            return [value.pyfunc, value.otypes, value.excluded, value.signature]
    if isinstance(value, _SPELLED_OUT) or type(value).__module__ == "typing":
        return [repr(value)]
    return _of_pandas(value) or _of_tensorflow(value)


def _of_array(values: np.ndarray[Any, Any]) -> list[object]:
    if values.dtype.names:
        # The padding between fields is left out, since it holds arbitrary bytes.
        return [values.dtype.names, *(values[name] for name in values.dtype.names)]
    if values.dtype.hasobject:
        return [values.shape, values.ravel().tolist()]
    hasher = hashlib.blake2b()
    flat = values.reshape(-1) if values.flags.c_contiguous else values.flat
    for start in range(0, values.size, _BLOCK_ITEMS):
        hasher.update(flat[start : start + _BLOCK_ITEMS].tobytes())
    return [values.shape, str(values.dtype), hasher.digest()]


def _of_pandas(value: Any) -> list[object] | None:
    if (pandas := sys.modules.get("pandas")) is None:
        return None
    if isinstance(value, pandas.DataFrame):
        return [value.index, value.columns, *(column.array for _, column in value.items())]
    if isinstance(value, pandas.Series):
        return [value.name, value.index, value.array]
    if isinstance(value, pandas.Index):
        return [[*value.names], str(value.dtype), value.to_numpy()]
    if isinstance(value, pandas.Categorical):
        return [value.categories, value.codes, value.ordered]
    if isinstance(value, pandas.api.extensions.ExtensionArray):
        # Missing values would turn the column into floats, in which large integers lose digits.
        return [str(value.dtype), np.asarray(value, object if value.dtype.na_value is pandas.NA else None)]
    return ["NA"] if value is pandas.NA else None


def _of_tensorflow(value: Any) -> list[object] | None:
    if not type(value).__module__.startswith("tensorflow."):
        return None
    names = {cls.__name__ for cls in type(value).__mro__}
    if "EagerTensor" in names and value.dtype.is_numpy_compatible:
        return [value.numpy()]
    if names & {"DType", "TensorShape", "TensorSpec", "RaggedTensorSpec"}:
        return [repr(value)]
    if "TfMethodTarget" in names:
        return [value.target]  # This is the `self` of a method under `tf.function`.
    if hasattr(type(value), "python_function"):
        function = value.python_function
        wrapped = getattr(function, "__wrapped__", None)
        return [wrapped if isinstance(wrapped, types.MethodType) else function, value.input_signature]
    return None
