"""Samples from a Python generator, which runs once for each input, in worker processes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import closing, contextmanager
from dataclasses import KW_ONLY, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import PlainValidator

from feedline_server.cache.dependencies import Ledger
from feedline_server.cache.work import Compute, InputFailedError, Report
from feedline_server.core.definition import Function, definition
from feedline_server.core.errors import StorageError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.samples import Field, Ids
from feedline_server.sources.base import Context, Source
from feedline_server.sources.generator_inputs import Inputs
from feedline_server.sources.made import MadeReader, Making
from feedline_server.storage.watch import retrying
from feedline_server.user_code.identity import name_of
from feedline_server.user_code.known import dependencies_of, is_same
from feedline_server.user_code.survey import Survey
from feedline_server.user_code.workers import Worker, ways_to


def _inputs(inputs: object) -> Sequence[Any]:
    if isinstance(inputs, str | bytes | Mapping | Set) or not isinstance(inputs, Iterable):
        raise ValueError(f"expected a list of inputs, in a fixed order, not a {type(inputs).__name__}")
    listed = inputs if isinstance(inputs, Sequence) else list(inputs)
    if not listed:
        raise ValueError("the list of inputs is empty")
    return listed


@definition
class Generated(Source):
    """The samples that `function(*input)` yields for each input, served from a cache.

    A sample is a dict of fields, or `(features, labels)` nested in tuples and dicts. A list is an array. An input that
    is no tuple or list is passed as the one argument.

    Attributes:
        version: Any new value computes the cache anew. For what cannot be watched, such as a database's content.
    """

    inputs: Annotated[Iterable[Any], PlainValidator(_inputs)] = field(repr=False)
    function: Function
    _: KW_ONLY
    version: str | None = None

    def __eq__(self, other: object) -> bool:
        """By the inputs' identity, since comparing them is slow and fails on arrays."""
        if not isinstance(other, Generated) or self.inputs is not other.inputs:
            return False
        return is_same(self.function, other.function) and vars(self) | {"function": 0} == vars(other) | {"function": 0}

    def open(self, context: Context) -> MadeReader:
        inputs = [
            tuple(given) if type(given) in (tuple, list) or hasattr(given, "_fields") else (given,)
            for given in self.inputs
        ]
        return open_generated(context, self.function, inputs, version=self.version, key=id(self.inputs))


def open_generated(
    context: Context,
    function: Callable[..., Any],
    inputs: Sequence[tuple[Any, ...]],
    *,
    names: Sequence[str] | None = None,
    root: Path | None = None,
    version: str | None = None,
    declared: Mapping[str, Field] | None = None,
    key: int | None = None,
) -> MadeReader:
    """`names` are the inputs' paths relative to `root`. `key` stands for the inputs, if they are not plain values."""
    recipe = context.functions.recipe(function, version, context.pipeline)
    shelf = context.shelf(
        (digest_of_value(recipe), key or repr(inputs)),
        lambda: _Generating(context, function, recipe, version, Inputs(inputs, names, context.folder), root),
    )
    reader = MadeReader(shelf, declared)
    reader.root = root
    return reader


class _Generating(Making):
    def __init__(
        self,
        context: Context,
        function: Callable[..., Any],
        recipe: dict[str, str],
        version: str | None,
        inputs: Inputs,
        root: Path | None,
    ) -> None:
        self.what, self.recipe = name_of(function) if root is None else f"decoding {root}", recipe
        self.lanes, self.max_failed_fraction = context.threads, context.max_bad_fraction
        self._inputs = inputs
        self._identity = context.functions.identity(function, context.pipeline)
        self._ways = ways_to(function, context.home_of(function))
        with context.progress(f"Looking at the inputs of {self.what}", "inputs", len(inputs.values)) as advance:
            inputs.stamp(advance)
        self.keys = inputs.keys
        self._dependencies = dependencies_of(Survey.of(function), self.what, version, inputs.names)
        self.ledger = Ledger([self._dependencies])
        if 2 * np.count_nonzero(inputs.sizes) > len(inputs.sizes):
            self.unit, self.weights = "files", inputs.sizes + 1

    def name(self, index: int) -> str:
        return self._inputs.name(index)

    def key(self, index: int, row: int) -> str:
        return f"{self.name(index)}:{row}"

    def family(self, index: int, row: int) -> str:
        return self._inputs.family(index)

    @contextmanager
    def lane(self, stopped: Callable[[], bool]) -> Iterator[Compute]:
        def compute(inputs: Ids, pack: Path, report: Report) -> None:
            (index,) = inputs.tolist()
            given = self._inputs.values[index]
            run = partial(worker.run, given, self._inputs.covered(index), self.keys[index].tobytes(), pack, report)
            try:
                retrying(self.name(index), run, StorageError)
            except InputFailedError:
                if self._inputs.has_changed(index):
                    raise StorageError(f"{self.name(index)!r} has vanished or changed since the start") from None
                raise

        with closing(Worker(self.what, self._ways, self._identity, self._dependencies, stopped)) as worker:
            yield compute
