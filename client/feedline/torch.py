"""Feedline in place of PyTorch's DataLoader.

loader = feedline.torch.DataLoader(client, "train", batch_size=64, mean=MEAN, std=STD, device="cuda")
for epoch in range(90):
    for images, labels in loader:
        ...
"""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from numpy.typing import NDArray

import feedline
from feedline._adapters.passes import Pass, Passes
from feedline._adapters.torch_images import ImageForm, PerChannel, image_fields
from feedline._adapters.torch_ranks import find_ranks
from feedline._protocol.batch import flatten, map_nested
from feedline._protocol.errors import InvalidRequestError
from feedline._protocol.schema import leaves, nest

__all__ = ["Batch", "DataLoader"]

_WORKER_ARGUMENTS = (
    "num_workers",
    "persistent_workers",
    "prefetch_factor",
    "worker_init_fn",
    "multiprocessing_context",
    "timeout",
    "pin_memory_device",
    "in_order",
)
_MOVED_ARGUMENTS = {
    "sampler": "ranks share out each epoch by themselves, and weights belong in the pipeline's `sampling`",
    "batch_sampler": "use client.load() to compose batches yourself",
    "collate_fn": "make it a batch step of the pipeline, or call it in your loop",
    "generator": "pass a seed",
}


@dataclass(eq=False, repr=False)
class Batch:
    """A `feedline.Batch` of tensors, with text in lists. Unpacks as `(features, labels)`."""

    features: Any
    labels: Any
    ids: torch.Tensor
    valid: torch.Tensor
    lengths: dict[str, torch.Tensor]
    epoch: int
    step: int
    # Lightning rebuilds every field that `__init__` takes, and refuses the frozen `BadSample`.
    errors: list[feedline.BadSample] = field(init=False, default_factory=list)
    state: dict[str, Any] = field(init=False, default_factory=dict)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """The batch with its tensors on a device."""

        def move(value: Any) -> Any:
            return value.to(device, non_blocking=non_blocking) if isinstance(value, torch.Tensor) else value

        moved = copy.copy(self)
        tensors = self.features, self.labels, self.ids, self.valid, self.lengths
        moved.features, moved.labels, moved.ids, moved.valid, moved.lengths = map_nested(move, tensors)
        return moved

    def __iter__(self) -> Iterator[Any]:
        return iter((self.features, self.labels))

    def __getitem__(self, index: int) -> Any:
        return (self.features, self.labels)[index]

    def __len__(self) -> int:
        return 2

    def __repr__(self) -> str:
        return f"<Batch of {len(self.ids)} rows on {self.ids.device}, epoch {self.epoch}, step {self.step}>"


class DataLoader(Passes):
    """Gives one epoch for each `for`. Rank and world size come from `torch.distributed`.

    Args:
        client: What `feedline.connect` returned.
        name: The pipeline. May be left out if there is only one.
        mean: Subtracted from images, after `uint8` has been scaled to [0, 1]. One number, or one for each channel.
        std: What they are then divided by.
        device: Where the tensors go. Images travel there as they are served, and are converted there.
        dtype: Of images. `torch.uint8` leaves their values as they are.
        memory_format: Of images. `torch.channels_last` saves reordering them in memory.
        images: The names of the fields that are images, if the guess is wrong. With `()` nothing is converted.
        pin_memory: Whether tensors are copied to pinned memory. By default they are, on their way to a CUDA device.
        drop_last: The same as `remainder="drop"`.
        **stream_arguments: As for `Client.stream`. PyTorch's arguments about workers are ignored: there are none.
    """

    # Lightning, among others, looks at these.
    batch_sampler = None
    num_workers = 0

    def __init__(
        self,
        client: feedline.Client,
        name: str | None = None,
        *,
        mean: PerChannel = None,
        std: PerChannel = None,
        device: torch.device | str | int = "cpu",
        dtype: torch.dtype = torch.float32,
        memory_format: torch.memory_format = torch.contiguous_format,
        images: str | Iterable[str] | None = None,
        pin_memory: bool | None = None,
        drop_last: bool = False,
        **stream_arguments: Any,
    ) -> None:
        if not isinstance(client, feedline.Client):
            raise InvalidRequestError(f"client must be what feedline.connect() returned, not a {type(client).__name__}")
        arguments = {key: value for key, value in stream_arguments.items() if key not in _WORKER_ARGUMENTS}
        for key, advice in _MOVED_ARGUMENTS.items():
            if arguments.pop(key, None) is not None:
                raise InvalidRequestError(f"this loader takes no {key}: {advice}")
        if drop_last and arguments.setdefault("remainder", "drop") != "drop":
            raise InvalidRequestError(f"drop_last=True conflicts with remainder={arguments['remainder']!r}")
        super().__init__(client, name, arguments, find_ranks)
        self.drop_last = arguments.get("remainder") == "drop"
        self.device = torch.device(device)
        wants_pinning = self.device.type == "cuda" if pin_memory is None else pin_memory
        self.pin_memory = bool(wants_pinning and torch.cuda.is_available())
        self._images = image_fields(self.info, images)
        self._image_form = ImageForm(self._images, mean, std, dtype, memory_format)

    @property
    def sampler(self) -> "_Sampler":
        """For loops that call `loader.sampler.set_epoch`."""
        return _Sampler(self)

    @property
    def dataset(self) -> "_Dataset":
        """For loops that use `len(loader.dataset)` or `loader.dataset.classes`."""
        return _Dataset(self.info)

    def __iter__(self) -> Iterator[Batch]:
        return Pass(self, self._convert)

    def _convert(self, served: feedline.Batch) -> Batch:
        fields = self.info.features, self.info.labels
        are_images = [spec in self._images for spec in leaves(fields)]
        features, labels = nest(fields, map(self._tensor, flatten(tuple(served)), are_images))
        ids, valid, lengths = map_nested(self._tensor, (served.ids, served.valid, served.lengths))
        batch = Batch(features, labels, ids, valid, lengths, served.epoch, served.step)
        batch.errors, batch.state = served.errors, served.state
        return batch

    def _tensor(self, array: NDArray[Any], is_image: bool = False) -> Any:
        if array.dtype == object:
            return array.tolist()
        # The tensor holds the array, whose memory is therefore not used again. Nor may a copy from it outlast this
        # call, so only one from pinned memory is left to run by itself.
        tensor = torch.from_numpy(array)
        if self.device.type != "cpu":
            tensor = (tensor.pin_memory() if self.pin_memory else tensor).to(self.device, non_blocking=self.pin_memory)
        if is_image:
            tensor = self._image_form(tensor)
        return tensor.pin_memory() if self.pin_memory and self.device.type == "cpu" else tensor


class _Sampler:
    def __init__(self, loader: DataLoader) -> None:
        self.set_epoch = loader.set_epoch
        self._loader = loader

    def __len__(self) -> int:
        """The most samples that a rank gets in an epoch."""
        return -(-len(self._loader.dataset) // self._loader.world_size)


class _Dataset:
    def __init__(self, info: feedline.PipelineInfo) -> None:
        self._info = info
        self.classes = info.classes

    def __len__(self) -> int:
        if self._info.num_samples is None:
            raise TypeError(f"{self._info.name!r} is a live dataset, so the number of its samples is not known")
        return self._info.num_samples
