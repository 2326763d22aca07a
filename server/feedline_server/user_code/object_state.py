"""Digests the state of a library's object, such as a tokenizer or a model, by what pickling it would save."""

import concurrent.futures
import contextvars
import copyreg
import io
import logging
import multiprocessing.synchronize
import os
import struct
import threading
import weakref
from typing import Any

from feedline_server.user_code.identity import Named, Walk

# Nothing in these decides a sample. What is read from the environment is watched.
_WITHOUT_STATE = (
    *(type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Semaphore, threading.local),
    *(multiprocessing.synchronize.SemLock, concurrent.futures.Executor, contextvars.ContextVar),
    *(logging.Logger, logging.LoggerAdapter, logging.Handler, os._Environ),
)


def has_state(value: object) -> bool:
    is_output = isinstance(value, io.IOBase) and (value.closed or not value.readable())
    return not (is_output or isinstance(value, _WITHOUT_STATE))


def digest_of_state(value: object) -> str | None:
    """None if a part of it cannot be pickled. A pickle itself will not do, since it differs between processes."""
    try:
        walk = _StateWalk().over("", value)
    except Exception:
        return None
    return walk.text.hexdigest() + walk.values.hexdigest()


class _StateWalk(Walk):
    def _object(self, name: str, value: Any) -> Named:
        if not has_state(value):
            return []
        return super()._object(name, value) if (parts := _parts_of(value)) is None else [(name, parts)]

    def _unknown(self, name: str, value: Any) -> None:
        reduce = copyreg.dispatch_table.get(type(value))
        if isinstance(reduced := reduce(value) if reduce else value.__reduce_ex__(4), tuple):
            reduced = (*reduced[:3], *(list(items or ()) for items in reduced[3:5]))
        self.over(name, reduced)


def _parts_of(value: Any) -> list[object] | None:
    """For what pickles with an address or a date in it, or not at all."""
    classes = {(str(cls.__module__).partition(".")[0], cls.__name__) for cls in type(value).__mro__}
    if ("torch", "Tensor") in classes:
        tensor = value.detach().cpu()
        return [str(tensor.dtype), (tensor.float() if "bfloat" in str(tensor.dtype) else tensor).numpy()]
    if ("keras", "Layer") in classes:
        return [value.get_config(), value.get_weights(), getattr(value, "get_vocabulary", list)()]
    if ("tensorflow", "LookupInterface") in classes and hasattr(value, "export"):
        keys, values = (tensor.numpy().tolist() for tensor in value.export())
        return [sorted(zip(keys, values, strict=True)), value.default_value]
    if isinstance(value, struct.Struct):
        return [value.format]
    return [value()] if isinstance(value, weakref.ref) else None
