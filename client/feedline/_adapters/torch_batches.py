"""Turns served batches into tensors. Images become what torchvision's `ToTensor` and `Normalize` would give."""

import copy
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from feedline._protocol.arguments import unknown
from feedline._protocol.batch import NO_DICT, BadSample, Batch, flatten, map_nested
from feedline._protocol.errors import InvalidRequestError
from feedline._protocol.schema import FieldSpec, PipelineInfo, leaves, nest

PerChannel = float | Sequence[float] | None
Device: TypeAlias = torch.device | str | int


@dataclass(eq=False, repr=False)
class TensorBatch:
    """A `feedline.Batch` that holds tensors, and text in lists. It unpacks as `(features, labels)`."""

    features: Any
    labels: Any
    ids: torch.Tensor
    valid: torch.Tensor
    lengths: dict[str, torch.Tensor]
    epoch: int
    step: int
    # Lightning rebuilds every field that `__init__` takes, and refuses the frozen `BadSample`.
    errors: list[BadSample] = field(init=False, default_factory=list)
    state: dict[str, Any] = field(init=False, default_factory=dict)
    # The sum of `valid`, which can be read without waiting for a GPU. A batch that a transform has made lacks it.
    _samples: int | None = field(init=False, default=None)

    def to(self, device: Device, non_blocking: bool = False) -> Self:
        """Return the batch with its tensors on a device."""

        def move(value: Any) -> Any:
            return value.to(device, non_blocking=non_blocking) if isinstance(value, torch.Tensor) else value

        moved = copy.copy(self)
        tensors = self.features, self.labels, self.ids, self.valid, self.lengths
        moved.features, moved.labels, moved.ids, moved.valid, moved.lengths = map_nested(move, tensors)
        return moved

    def __iter__(self) -> Iterator[Any]:
        if sys._getframe(1).f_code.co_name == "_extract_batch_size":
            samples = int(self.valid.sum()) if self._samples is None else self._samples
            return iter([torch.tensor([samples]).as_subclass(_LightningWeight)])
        return iter((self.features, self.labels))

    def __getitem__(self, index: int) -> Any:
        if isinstance(index, str):
            raise TypeError(NO_DICT)
        return (self.features, self.labels)[index]

    @property
    def items(self) -> NoReturn:
        # Loops that are written for the collators of Hugging Face call this.
        raise AttributeError(NO_DICT)

    def __len__(self) -> int:
        return 2

    def __repr__(self) -> str:
        return f"<Batch of {len(self.ids)} rows on {self.ids.device}, epoch {self.epoch}, step {self.step}>"


class _LightningWeight(torch.Tensor):  # type: ignore[misc]
    """Tells Lightning how much a batch weighs in a logged mean. Lightning takes the size of the first tensor in it.

    The weight leaves out fillers. It is a float because Lightning averages the ranks' weights in their own type, which
    would round 341 samples on two ranks down to 340.
    """

    def size(self, dim: int) -> float:
        return float(self.item())


@dataclass(frozen=True)
class TensorOptions:
    """The arguments of `feedline.torch.DataLoader` that decide the form of its tensors."""

    mean: PerChannel
    std: PerChannel
    device: Device | None
    dtype: torch.dtype
    memory_format: torch.memory_format
    images: str | Iterable[str] | None
    pin_memory: bool | None

    def __post_init__(self) -> None:
        dtype = self.dtype
        if not isinstance(dtype, torch.dtype) or not (dtype.is_floating_point or dtype == torch.uint8):
            raise InvalidRequestError(f"dtype must be one of torch's floating types or torch.uint8, not {dtype!r}")
        if self.memory_format not in (torch.contiguous_format, torch.channels_last):
            raise InvalidRequestError("memory_format must be torch.contiguous_format or torch.channels_last")
        if dtype == torch.uint8 and (self.mean is not None or self.std is not None):
            raise InvalidRequestError("mean and std need a floating dtype")


class TensorConverter:
    """Converts the batches of one pipeline. They go to `default_device` unless the options name a device."""

    def __init__(self, info: PipelineInfo, options: TensorOptions, default_device: Device = "cpu") -> None:
        self._fields, self._options = (info.features, info.labels), options
        self.device = torch.device(default_device if options.device is None else options.device)
        wants_pinning = self.device.type == "cuda" if options.pin_memory is None else options.pin_memory
        self.pins_memory = bool(wants_pinning and torch.cuda.is_available())
        images = _image_fields(info, options.images)
        self._are_images = [spec in images for spec in leaves(self._fields)]
        if options.dtype == torch.uint8 and (odd := [spec for spec in images if spec.dtype != np.uint8]):
            raise InvalidRequestError(f'dtype=torch.uint8 needs uint8 images, but "{odd[0].name}" is {odd[0]}')
        self._mean, self._std = _per_channel("mean", options.mean, images), _per_channel("std", options.std, images)
        if self._std is not None and not self._std.all():
            raise InvalidRequestError(f"std must not be 0, as in {options.std!r}")

    def __call__(self, served: Batch) -> TensorBatch:
        features, labels = nest(self._fields, map(self._tensor, flatten(tuple(served)), self._are_images))
        ids, valid, lengths = map_nested(self._tensor, (served.ids, served.valid, served.lengths))
        batch = TensorBatch(features, labels, ids, valid, lengths, served.epoch, served.step)
        batch.errors, batch.state, batch._samples = served.errors, served.state, int(served.valid.sum())
        return batch

    def _tensor(self, array: NDArray[Any], is_image: bool = False) -> Any:
        if array.dtype == object:
            return array.tolist()
        # The stream reuses an array's memory once nothing refers to it. A copy to the device may therefore outlast
        # this call only if it reads from a pinned copy.
        tensor, pins = torch.from_numpy(array), self.pins_memory
        if self.device.type != "cpu":
            tensor = (tensor.pin_memory() if pins else tensor).to(self.device, non_blocking=pins)
        if is_image:
            tensor = self._images(tensor)
        return tensor.pin_memory() if pins and self.device.type == "cpu" else tensor

    def _images(self, pixels: torch.Tensor) -> torch.Tensor:
        """Convert pixels on the device that they are on, and in place where that is possible."""
        dtype, memory_format = self._options.dtype, self._options.memory_format
        images = pixels.movedim(-1, -3)
        working_dtype = dtype if dtype in (torch.uint8, torch.float64) else torch.float32  # Halves would round often.
        if memory_format == torch.channels_last:  # The channels are last in memory as they arrive.
            images = images.to(working_dtype)
        else:  # `to` ignores the memory format if the dtype is right already.
            images = images.to(working_dtype, memory_format=memory_format).contiguous()
        if pixels.dtype == torch.uint8 and working_dtype != torch.uint8:
            images.div_(255)
        if self._mean is not None:
            self._mean = self._mean.to(images)
            images.sub_(self._mean)
        if self._std is not None:
            self._std = self._std.to(images)
            images.div_(self._std)
        return images.to(dtype)


def _image_fields(info: PipelineInfo, named: str | Iterable[str] | None) -> list[FieldSpec]:
    if named is None:
        return [
            *(spec for spec in leaves(info.features) if _looks_like_image(spec, info, (1, 3))),
            # A label of one channel is more often a mask.
            *(spec for spec in leaves(info.labels) if _looks_like_image(spec, info, (3,))),
        ]
    specs = {spec.name: spec for spec in leaves(info.features, info.labels)}
    names = [named] if isinstance(named, str) else list(named)
    for name in names:
        if name not in specs:
            raise InvalidRequestError(f"images: {unknown('field', name, specs)}")
        if len(specs[name].shape) < 3 or specs[name].is_text:
            raise InvalidRequestError(f'images: "{name}" is {specs[name]}, not numbers of height × width × channels')
    return [specs[name] for name in names]


def _looks_like_image(spec: FieldSpec, info: PipelineInfo, channels: tuple[int, ...]) -> bool:
    """Floats of an image's shape could be points in space, so they count only if the pipeline handles images."""
    has_pixels = spec.dtype == np.uint8 or (spec.dtype.kind == "f" and bool(info.kernel))
    return has_pixels and len(spec.shape) in (3, 4) and spec.shape[-1] in channels


def _per_channel(name: str, given: PerChannel, specs: Sequence[FieldSpec]) -> torch.Tensor | None:
    if given is None:
        return None
    if not specs:
        raise InvalidRequestError(f"{name} is for images, and no field was taken for one; name them with images=[...]")
    try:
        values = torch.as_tensor(given, dtype=torch.float64, device="cpu").reshape(-1, 1, 1)
    except (TypeError, ValueError, RuntimeError):
        raise InvalidRequestError(f"{name} must be a number, or one for each channel, not {given!r}") from None
    for spec in specs:
        if len(values) not in (1, spec.shape[-1]):
            raise InvalidRequestError(f'{name} has {len(values)} values, but "{spec.name}" is {spec}')
    return values
