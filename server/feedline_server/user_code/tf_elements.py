"""The elements of a user's dataset, as flat fields."""

import logging
from collections.abc import Callable
from typing import Any

from feedline_server.core.errors import PipelineError
from feedline_server.core.nesting import MisfitError, Nesting, flatten
from feedline_server.host.machine import usable_cores
from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.user_code.tf_errors import short_summary, users_line

_AUTOTUNE_BYTES = 1 << 30
_log = logging.getLogger("feedline")


def make_dataset(what: str, function: Callable[..., Any], *arguments: int) -> Any:
    tf = import_tensorflow()
    try:
        with tf.device("/CPU:0"):
            dataset = function(*arguments)
    except (Exception, SystemExit) as error:
        _log.error("%s could not make its dataset.", what, exc_info=error)
        raise PipelineError(f"{what} failed{users_line(error)}: {short_summary(error)}") from None
    if not isinstance(dataset, tf.data.Dataset):
        raise PipelineError(f"{what} must return a tf.data.Dataset, and it returned a {type(dataset).__name__}")
    return dataset


def flattened(
    what: str, dataset: Any, convert: Callable[[Any], Any], finish: Callable[[dict[str, Any]], Any] = dict
) -> tuple[Nesting, Any]:
    """How its elements are nested, and the dataset of `finish(fields)`. Keras's `(x, y, sample_weight)` has the labels
    `(y, sample_weight)`."""
    tf = import_tensorflow()
    nestings: list[Nesting] = []

    def flat(element: Any) -> Any:
        if isinstance(element, tuple) and len(element) == 3:
            element = element[0], element[1] if element[2] is None else element[1:]
        nesting, fields = flatten(element, convert)
        nestings.append(nesting)
        return finish(fields)

    try:
        with tf.device("/CPU:0"):
            # In a tuple of one, since `map` would spread an element that is a tuple over the arguments.
            dataset = tf.data.Dataset.zip((dataset,)).map(tf.autograph.experimental.do_not_convert(flat))
    except MisfitError as error:
        raise PipelineError(f"the elements of {what} cannot be served: {error}") from None
    return nestings[0], dataset


def iterate(dataset: Any) -> Any:
    """Left alone, tf.data would add a buffer of its own, let autotuning take half the machine's memory, and block in
    the pool of threads that all other datasets and every `Map` need."""
    tf = import_tensorflow()
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    options.threading.private_threadpool_size = dataset.options().threading.private_threadpool_size or usable_cores()
    options.autotune.ram_budget = dataset.options().autotune.ram_budget or _AUTOTUNE_BYTES
    with tf.device("/CPU:0"):
        return iter(dataset.with_options(options))
