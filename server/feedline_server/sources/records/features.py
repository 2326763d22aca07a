"""Parses batches of `tf.Example` or `tf.SequenceExample` records into a column for each feature.

On the wire, an Example is a SequenceExample that has only a context. TensorFlow's batched parser is fast, but must be
told the features and fails as a whole. A batch with a new feature or a fault is therefore read record by record.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pydantic
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from numpy.typing import NDArray

from feedline_server.core.definition import Count, build, definition
from feedline_server.core.errors import PipelineError
from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.sources.tabular.chunks import CHUNK_BYTES, MAX_COLUMNS, MAX_NESTING
from feedline_server.sources.tabular.layout import sum_runs

Dtype = Literal[
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "float32", "float64", "bytes", "str",
]  # fmt: skip
_DTYPES: dict[str | None, Any] = {"int64_list": np.int64, "float_list": np.float32, "bytes_list": object, None: object}
_MANY_VALUES = 1 << 12
_MAX_CELLS = 1 << 25  # Limits features times records. A batch reaches it only if nearly all values are missing.


@definition
class Feature:
    """Declares the type and shape of one feature under a TFRecord source's `schema`. What is left out is inferred.

    Attributes:
        dtype: The type that numbers are converted to. `str` decodes bytes as UTF-8.
        shape: The shape of one sample, or `[]` for a scalar. The first size may be `None` if it varies.
        raw: Whether the bytes are little-endian numbers of `dtype`, as `array.tobytes()` gives them.
    """

    dtype: Dtype | None = None
    shape: Sequence[Count | None] | None = None
    raw: bool = False

    def __post_init__(self) -> None:
        if self.shape and (None in self.shape[1:] or 0 in self.shape or len(self.shape) > MAX_NESTING):
            raise ValueError(f"a shape has up to {MAX_NESTING} sizes above 0, of which only the first may be null")
        if self.raw and self.dtype in (None, "bytes", "str"):
            raise ValueError("`raw` needs the dtype of the numbers, as in {dtype: uint8, raw: true}")


AnyFeature = Annotated[Feature, pydantic.BeforeValidator(lambda options: build(Feature, options or {}))]


class FeatureKey(NamedTuple):
    """Identifies a feature. A context feature and a feature list may have the same name."""

    name: str
    is_list: bool
    """Whether the feature is a feature list, which has steps."""


@dataclass
class FeatureValues:
    """The values of one feature in a batch of records."""

    kind: str | None
    """The name of the list in `tf.train.Feature`, or None while no record has had one."""
    flat: NDArray[Any]
    counts: NDArray[np.int64]
    """The number of values in each record or, for a feature list, in each step."""
    steps: NDArray[np.int64] | None
    missing: NDArray[np.bool_]
    """Marks the records that lack the feature, or in which it has no kind."""

    def totals(self) -> NDArray[np.int64]:
        """Returns how many values each record has."""
        return self.counts if self.steps is None else sum_runs(self.counts, self.steps)

    def rows(self) -> NDArray[np.int64]:
        """Returns the record that each value belongs to."""
        return np.repeat(np.arange(len(self.missing)), self.totals())


class FeatureParser:
    """Parses one batch after another, and remembers the features that it has met."""

    def __init__(self, wanted: Callable[[FeatureKey], bool]) -> None:
        self._tf = import_tensorflow()
        self._parse_message = self._tf.train.SequenceExample.FromString
        self._wanted = wanted
        self.kinds: dict[FeatureKey, str | None] = {}
        """The kind of every feature met so far, wanted or not, in order of first appearance."""
        self._places: dict[FeatureKey, str] = {}

    def parse(
        self, records: Sequence[bytes], place: Callable[[int], str]
    ) -> tuple[dict[FeatureKey, FeatureValues], list[int]]:
        """Returns the values of each feature, and the rows that are not Examples and so lack every feature."""
        try:
            # TensorFlow would make three more copies of a huge record.
            if sum(map(len, records)) <= CHUNK_BYTES and (columns := self._together(records)) is not None:
                return columns, []
        except (DecodeError, self._tf.errors.InvalidArgumentError):
            pass
        return self._one_by_one(records, place)

    def _together(self, records: Sequence[bytes]) -> dict[FeatureKey, FeatureValues] | None:
        """Parses a batch with TensorFlow. Returns None if the batch needs to be read record by record."""
        # Messages that are joined parse as their union, which names every feature of the batch in one call.
        union = self._parse_message(b"".join(records))
        context = [FeatureKey(name, False) for name in union.context.feature]
        lists = [FeatureKey(name, True) for name in union.feature_lists.feature_list]
        if len(UnknownFieldSet(union)) or any(key not in self.kinds for key in context + lists):
            return None
        context, lists = list(filter(self._wanted, context)), list(filter(self._wanted, lists))
        if len(context + lists) * len(records) > _MAX_CELLS:
            return None
        columns = {}
        for key, ragged in self._run_tensorflow(records, context, lists).items():
            flat = ragged.flat_values.numpy()
            lengths = [np.diff(splits.numpy()) for splits in ragged.nested_row_splits]
            steps = lengths[0] if key.is_list else None
            columns[key] = FeatureValues(self.kinds[key], flat, lengths[-1], steps, missing=lengths[0] == 0)
        self._tell_empty_from_missing(records, columns)
        for key, values in columns.items():
            if values.kind is None and (len(values.flat) if key.is_list else not values.missing.all()):
                return None  # The feature had no kind and was read as bytes, but now has one.
        return columns

    def _run_tensorflow(
        self, records: Sequence[bytes], context: list[FeatureKey], lists: list[FeatureKey]
    ) -> dict[FeatureKey, Any]:
        tf = self._tf
        if not context and not lists:
            return {}
        specs = [{key.name: self._ragged(key) for key in keys} for keys in (context, lists)]
        with tf.device("CPU"):
            serialized = tf.constant(np.array(records, object), tf.string)
            if lists:
                plain, nested, _ = tf.io.parse_sequence_example(serialized, *specs)
            else:
                plain, nested = tf.io.parse_example(serialized, specs[0]), {}
        return {key: (nested if key.is_list else plain)[key.name] for key in context + lists}

    def _ragged(self, key: FeatureKey) -> Any:
        kind = self.kinds[key]
        dtype = self._tf.string if _DTYPES[kind] is object else _DTYPES[kind]
        return self._tf.io.RaggedFeature(dtype, row_splits_dtype=self._tf.int64)

    def _tell_empty_from_missing(self, records: Sequence[bytes], columns: dict[FeatureKey, FeatureValues]) -> None:
        """Corrects `missing`, since TensorFlow gives no values for an empty feature and for an absent one alike."""
        gaps = {key: values.missing for key, values in columns.items() if values.missing.any()}
        context = {key.name: missing for key, missing in gaps.items() if not key.is_list}
        lists = {key.name: missing for key, missing in gaps.items() if key.is_list}
        for row in np.flatnonzero(np.any([*gaps.values()], axis=0)).tolist():
            message = self._parse_message(records[row])
            features = message.context.feature
            for name in features:
                if name in context and context[name][row] and features[name].WhichOneof("kind"):
                    context[name][row] = False
            for name in lists.keys() & message.feature_lists.feature_list if lists else ():
                lists[name][row] = False

    def _one_by_one(
        self, records: Sequence[bytes], place: Callable[[int], str]
    ) -> tuple[dict[FeatureKey, FeatureValues], list[int]]:
        found: dict[FeatureKey, _GatheredFeature] = {}
        bad = []
        for row, record in enumerate(records):
            try:
                message = self._parse_message(record)
            except DecodeError:
                message = None
            if message is None or (record and not message.ListFields()):
                bad.append(row)
                continue
            entries = [(FeatureKey(name, False), [feature]) for name, feature in message.context.feature.items()]
            entries += [
                (FeatureKey(name, True), steps.feature) for name, steps in message.feature_lists.feature_list.items()
            ]
            for key, features in entries:
                self.kinds.setdefault(key, None)
                if not self._wanted(key):
                    continue
                gathered = found.get(key) or found.setdefault(key, _GatheredFeature())
                for feature in features:
                    kind = feature.WhichOneof("kind")
                    if kind and kind != self.kinds[key]:
                        self._learn(key, kind, place(row))
                    gathered.add(getattr(feature, kind).value if kind else [], _DTYPES[kind])
                gathered.records.append((row, len(features), key.is_list or kind is not None))
            if len(found) > MAX_COLUMNS or len(found) * len(records) > _MAX_CELLS:
                raise PipelineError(
                    f"{place(row)}: the records so far have {len(self.kinds):,} different features, too many to give "
                    "each a field. List those to serve under `schema:`"
                )
        return {key: gathered.finish(key, self.kinds[key], len(records)) for key, gathered in found.items()}, bad

    def _learn(self, key: FeatureKey, kind: str, place: str) -> None:
        if self.kinds[key] is not None:
            raise PipelineError(
                f'the feature "{key.name}" is {self.kinds[key]} in {self._places[key]}, but {kind} in {place}. '
                "Write it with one kind, or leave it out by listing the other features under `schema:`"
            )
        self.kinds[key], self._places[key] = kind, place


@dataclass
class _GatheredFeature:
    """Collects one feature's values, record by record."""

    arrays: list[NDArray[Any]] = field(default_factory=list)
    flat: list[Any] = field(default_factory=list)
    """The values that follow those in `arrays`."""
    counts: list[int] = field(default_factory=list)
    records: list[tuple[int, int, bool]] = field(default_factory=list)
    """The row and the number of steps of each record that names the feature, and whether it counts as present."""

    def add(self, values: Sequence[Any], dtype: Any) -> None:
        self.counts.append(len(values))
        if len(values) < _MANY_VALUES:
            self.flat += values[:]
        else:  # As Python objects, numbers would take up to eight times the memory.
            self.arrays += [np.array(self.flat, dtype)] if self.flat else []
            self.arrays.append(np.fromiter(values, dtype, len(values)))
            self.flat = []

    def finish(self, key: FeatureKey, kind: str | None, size: int) -> FeatureValues:
        rows, steps, present = np.array(self.records, np.int64).T
        arrays = self.arrays + ([np.array(self.flat, _DTYPES[kind])] if self.flat or not self.arrays else [])
        flat, counts = arrays[0] if len(arrays) == 1 else np.concatenate(arrays), np.array(self.counts, np.int64)
        lengths, missing = np.zeros(size, np.int64), np.ones(size, bool)
        lengths[rows], missing[rows] = steps if key.is_list else counts, present == 0
        if key.is_list:
            return FeatureValues(kind, flat, counts, lengths, missing)
        return FeatureValues(kind, flat, lengths, None, missing)
