"""What a server declares about a pipeline (its fields, box formats and caches), and its form in the protocol."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline._protocol.batch import blank_of
from feedline._protocol.errors import FeedlineError
from feedline.v1 import feedline_pb2 as pb

_NUMBERS = ["bool", "float16", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))]
DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(name) for name in [*_NUMBERS, "str", "bytes"]}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
BoxFormat: TypeAlias = Literal["xyxy", "yxyx", "xywh", "cxcywh"]
PACKED_ROWS = "packed rows"
"""The part that the order fingerprint has if a pipeline's samples are rows of several documents."""


@dataclass(frozen=True)
class FieldSpec:
    """The type of one field, and its shape in one sample. `None` stands for a size that varies.

    Text has the dtype `np.dtype(str)` or `np.dtype(bytes)`, and arrives in object arrays.

    Attributes:
        fill: What a field of numbers is padded with.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    fill: float = field(default=0, repr=False)

    @property
    def blank(self) -> object:
        """The value that pads the field, in its own type."""
        return blank_of(self.dtype) if self.is_text else self.dtype.type(self.fill)

    @property
    def is_text(self) -> bool:
        return self.dtype.kind in "US"

    @property
    def typical_bytes(self) -> int:
        """The size of one sample's value: exact for a fixed shape of numbers, and a guess otherwise."""
        return math.prod(256 if size is None else size for size in self.shape) * (self.dtype.itemsize or 256)

    def __str__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return DTYPE_NAMES[self.dtype] + (f"[{sizes}]" if self.shape else "")


Structure: TypeAlias = "FieldSpec | dict[str, Structure] | tuple[Structure, ...] | None"


@dataclass(frozen=True)
class Warming:
    """How far a pipeline's cache has been filled: `done` of `total` inputs, which are called `unit`.

    Attributes:
        what: What is being computed.
        work_done: A counter that grows whenever the work advances, also within an input.
        key: The oldest input that is being worked on.
        readable: How many samples an unshuffled stream can read already.
        error: Why the work has stopped for good, if it has.
        obstacle: Why the work stands still for the moment, if it does. The server goes on trying.
    """

    what: str
    done: int = 0
    total: int | None = None
    unit: str = "inputs"
    samples: int = 0
    stored_bytes: int = 0
    samples_per_second: float = 0.0
    seconds_left: float | None = None
    projected_bytes: int | None = None
    work_done: int = field(default=0, repr=False)
    key: str = ""
    readable: int = 0
    error: str = ""
    obstacle: str = ""


@dataclass(frozen=True)
class PipelineInfo:
    """A pipeline as a server declares it.

    Attributes:
        num_samples: None for a live dataset, and while a cache fills.
        features, labels: A `FieldSpec` for each array, nested as in a batch.
        classes: The name of each class, by label.
        on_request: Whether the pipeline has no samples of its own, and only serves `Client.load`.
        vocabularies: By field, the values that `categorical` numbers. Any other value gets the next number.
        statistics: By field, the `mean` and `std` that `standardize` uses for each element.
        live: Whether the source is a `LiveDataset`, whose streams have no length and no state.
        warming: Set until the pipeline's caches are full. Until then, the fields describe the samples so far.
        kernel: The image kernel's name and pixel version, if it has a part in the output.
        box_formats: By field, the format that `convert_boxes` has given it, such as "cxcywh normalized".
        batch_size, drop_remainder: The defaults of streams, if the pipeline is a tf.data dataset that ends in batches.
        batched: Whether a live dataset makes its own batches, so that streams need no `batch_size`.
        group_size: If like samples come in groups, how many are in one. No step reaches beyond its group.
        always_grouped: Whether unshuffled streams have the groups too, as they do with `aspect_buckets`.
    """

    name: str
    num_samples: int | None
    features: Structure
    labels: Structure
    classes: list[str] | None
    deterministic: bool
    shuffle: bool
    max_bad_fraction: float
    order_fingerprint: Mapping[str, str] = field(repr=False)
    output_fingerprint: str = field(repr=False)
    on_request: bool = False
    vocabularies: Mapping[str, list[str]] = field(default_factory=dict, repr=False)
    statistics: Mapping[str, dict[str, list[float]]] = field(default_factory=dict, repr=False)
    live: bool = False
    warming: Warming | None = None
    early_order_fingerprint: str = field(default="", repr=False)
    early_output_fingerprint: str = field(default="", repr=False)
    kernel: str = field(default="", repr=False)
    box_formats: Mapping[str, str] = field(default_factory=dict, repr=False)
    content_fingerprint: str = field(default="", repr=False)
    batch_size: int | None = None
    drop_remainder: bool = field(default=False, repr=False)
    batched: bool = field(default=False, repr=False)
    unscheduled_output_fingerprint: str = field(default="", repr=False)
    group_size: int = field(default=0, repr=False)
    always_grouped: bool = field(default=False, repr=False)


def group_size_in(info: PipelineInfo, *, shuffle: bool) -> int:
    """The size of the groups that a stream of this pipeline has, or 0 if it has none."""
    return info.group_size if shuffle or info.always_grouped else 0


def leaves(*structures: Structure) -> list[FieldSpec]:
    """List the fields of some structures, in the order in which their arrays are sent."""
    found = []
    for structure in structures:
        if isinstance(structure, FieldSpec):
            found.append(structure)
        elif structure is not None:
            found += leaves(*(structure.values() if isinstance(structure, dict) else structure))
    return found


def nest(structure: Structure, values: Iterator[Any]) -> Any:
    """Build `structure` again, with the next of `values` in place of each leaf."""
    if isinstance(structure, dict):
        return {key: nest(item, values) for key, item in structure.items()}
    if isinstance(structure, tuple):
        return tuple(nest(item, values) for item in structure)
    return None if structure is None else next(values)


def info_to_message(info: PipelineInfo) -> pb.Pipeline:
    translated: dict[str, Any] = {
        "features": structure_to_message(info.features),
        "labels": structure_to_message(info.labels),
        "vocabularies": {name: pb.Vocabulary(values=values) for name, values in info.vocabularies.items()},
        "statistics": {name: pb.Statistics(**moments) for name, moments in info.statistics.items()},
        "warming": info.warming and pb.Warming(**vars(info.warming)),
    }
    return pb.Pipeline(**(vars(info) | translated))


def info_from_message(message: pb.Pipeline) -> PipelineInfo:
    translated: dict[str, Any] = {
        "num_samples": message.num_samples if message.HasField("num_samples") else None,
        "batch_size": message.batch_size if message.HasField("batch_size") else None,
        "features": structure_from_message(message.features),
        "labels": structure_from_message(message.labels),
        "classes": list(message.classes) or None,
        "order_fingerprint": dict(sorted(message.order_fingerprint.items())),
        "vocabularies": {name: list(known.values) for name, known in sorted(message.vocabularies.items())},
        "statistics": {k: {"mean": list(s.mean), "std": list(s.std)} for k, s in sorted(message.statistics.items())},
        "warming": warming_from_message(message.warming) if message.HasField("warming") else None,
        "box_formats": dict(sorted(message.box_formats.items())),
    }
    return PipelineInfo(**{each.name: getattr(message, each.name) for each in fields(PipelineInfo)} | translated)


def warming_from_message(message: pb.Warming) -> Warming:
    return Warming(**{"what": "", **{entry.name: value for entry, value in message.ListFields()}})


def structure_to_message(structure: Structure) -> pb.Structure | None:
    if isinstance(structure, FieldSpec):
        shape = [pb.Field.Dimension(size=size) for size in structure.shape]
        dtype = DTYPE_NAMES[structure.dtype]
        return pb.Structure(field=pb.Field(name=structure.name, dtype=dtype, shape=shape, fill=structure.fill))
    if isinstance(structure, dict):
        entries = [pb.Structure.Entry(key=key, value=structure_to_message(item)) for key, item in structure.items()]
        return pb.Structure(dict=pb.Structure.Dict(entries=entries))
    if isinstance(structure, tuple):
        items = [structure_to_message(item) or pb.Structure() for item in structure]
        return pb.Structure(tuple=pb.Structure.Tuple(items=items))
    return None


def structure_from_message(message: pb.Structure) -> Structure:
    match message.WhichOneof("kind"):
        case "field":
            name, dtype = message.field.name, message.field.dtype
            if dtype not in DTYPES:
                raise FeedlineError(f"the field {name!r} has the dtype {dtype!r}, which needs a newer client")
            shape = tuple(size.size if size.HasField("size") else None for size in message.field.shape)
            return FieldSpec(name, DTYPES[dtype], shape, message.field.fill)
        case "dict":
            return {entry.key: structure_from_message(entry.value) for entry in message.dict.entries}
        case "tuple":
            return tuple(structure_from_message(item) for item in message.tuple.items)
    return None


def to_corners(boxes: NDArray[np.float64], format: BoxFormat) -> NDArray[np.float64]:
    """Convert boxes from a format to xyxy."""
    first, second = boxes[..., :2], boxes[..., 2:]
    match format:
        case "yxyx":
            first, second = first[..., ::-1], second[..., ::-1]
        case "xywh":
            second = first + second
        case "cxcywh":
            first, second = first - second / 2, first + second / 2
    return np.concatenate([first, second], axis=-1)


def from_corners(boxes: NDArray[np.float64], format: BoxFormat) -> NDArray[np.float64]:
    """Convert boxes from xyxy to a format."""
    first, second = boxes[..., :2], boxes[..., 2:]
    match format:
        case "yxyx":
            first, second = first[..., ::-1], second[..., ::-1]
        case "xywh":
            second = second - first
        case "cxcywh":
            first, second = (first + second) / 2, second - first
    return np.concatenate([first, second], axis=-1)
