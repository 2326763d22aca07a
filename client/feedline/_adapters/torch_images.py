"""Which fields are images, and how they become what torchvision's `ToTensor` and `Normalize` would give."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from feedline._protocol.arguments import unknown
from feedline._protocol.errors import InvalidRequestError
from feedline._protocol.schema import FieldSpec, PipelineInfo, leaves

PerChannel = float | Sequence[float] | None


def image_fields(info: PipelineInfo, named: str | Iterable[str] | None) -> list[FieldSpec]:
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
    """Floats of this shape may as well be points in space, so they count only where the pipeline handles images."""
    has_pixels = spec.dtype == np.uint8 or (spec.dtype.kind == "f" and bool(info.kernel))
    return has_pixels and len(spec.shape) in (3, 4) and spec.shape[-1] in channels


class ImageForm:
    def __init__(
        self,
        specs: Sequence[FieldSpec],
        mean: PerChannel,
        std: PerChannel,
        dtype: torch.dtype,
        memory_format: torch.memory_format,
    ) -> None:
        if not isinstance(dtype, torch.dtype) or not (dtype.is_floating_point or dtype == torch.uint8):
            raise InvalidRequestError(f"dtype must be one of torch's floating types or torch.uint8, not {dtype!r}")
        if memory_format not in (torch.contiguous_format, torch.channels_last):
            raise InvalidRequestError("memory_format must be torch.contiguous_format or torch.channels_last")
        if dtype == torch.uint8 and (odd := [spec for spec in specs if spec.dtype != np.uint8]):
            raise InvalidRequestError(f'dtype=torch.uint8 needs uint8 images, but "{odd[0].name}" is {odd[0]}')
        if dtype == torch.uint8 and (mean is not None or std is not None):
            raise InvalidRequestError("mean and std need a floating dtype")
        self._mean, self._std = _per_channel("mean", mean, specs), _per_channel("std", std, specs)
        if self._std is not None and not self._std.all():
            raise InvalidRequestError(f"std must not be 0, as in {std!r}")
        self._dtype = dtype
        # Channels are last in memory as they arrive.
        self._memory_format = torch.preserve_format if memory_format == torch.channels_last else memory_format

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        """On the device that the pixels are on. They may be changed in place."""
        images = pixels.movedim(-1, -3)
        # Halves would round at each step.
        working_dtype = self._dtype if self._dtype in (torch.uint8, torch.float64) else torch.float32
        images = images.to(working_dtype, memory_format=self._memory_format)
        if self._memory_format == torch.contiguous_format:
            images = images.contiguous()  # `to` does nothing if the dtype is right.
        if pixels.dtype == torch.uint8 and working_dtype != torch.uint8:
            images.div_(255)
        if self._mean is not None:
            self._mean = self._mean.to(images)
            images.sub_(self._mean)
        if self._std is not None:
            self._std = self._std.to(images)
            images.div_(self._std)
        return images.to(self._dtype)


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
