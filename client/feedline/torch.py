"""Feedline in place of PyTorch's DataLoader, also under Accelerate, Lightning and Fabric.

loader = feedline.torch.DataLoader(client, "train", batch_size=64, mean=MEAN, std=STD, device="cuda")
for epoch in range(90):
    for images, labels in loader:
        ...
"""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import Any, NoReturn, Self

import torch
from torch.utils import data

import feedline
from feedline._adapters.torch_batches import Device, PerChannel, TensorBatch, TensorOptions
from feedline._adapters.torch_passes import TensorPasses, Transform
from feedline._protocol.errors import InvalidRequestError

__all__ = ["DataLoader", "TensorBatch"]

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
    "collate_fn": "pass a transform, which gets each whole batch, or make it a batch step of the pipeline",
    "generator": "pass a seed",
}


class DataLoader(data.DataLoader):  # type: ignore[misc]
    """A PyTorch loader that gives one epoch for each `for` loop. Rank and world size come from `torch.distributed`.

    Args:
        client: What `feedline.connect` returned.
        name: The pipeline. May be left out if there is only one.
        mean, std: Normalize images, after `uint8` has been scaled to [0, 1]. One number, or one for each channel.
        device: Where the tensors go, and where images are converted. Defaults to Accelerate's device, or the CPU.
        dtype: The type of images. `torch.uint8` leaves their values as they are.
        memory_format: The layout of images. `torch.channels_last` saves reordering them in memory.
        images: The fields that are images, if the guess by shape is wrong. With `()` nothing is converted.
        pin_memory: Whether tensors are copied to pinned memory. By default they are, on their way to a CUDA device.
        drop_last: The same as `remainder="drop"`.
        transform: A function that gets each `TensorBatch`. The loader yields what it returns.
        **stream_arguments: As for `Client.stream`. `batch_size` defaults to `Trainer`'s, the dataset's or 1.
            PyTorch's arguments about workers are ignored.
    """

    use_stateful_dataloader = True  # Accelerate's `save_state` then saves this loader's state.

    def __init__(
        self,
        client: feedline.Client,
        name: str | None = None,
        *,
        mean: PerChannel = None,
        std: PerChannel = None,
        device: Device | None = None,
        dtype: torch.dtype = torch.float32,
        memory_format: torch.memory_format = torch.contiguous_format,
        images: str | Iterable[str] | None = None,
        pin_memory: bool | None = None,
        drop_last: bool = False,
        transform: Transform | None = None,
        **stream_arguments: Any,
    ) -> None:
        if not isinstance(client, feedline.Client):
            raise InvalidRequestError(f"client must be what feedline.connect() returned, not a {type(client).__name__}")
        if not (transform is None or callable(transform)):
            raise InvalidRequestError(f"transform must be a function that takes a batch, not {transform!r}")
        if (passes := _rebuilt_by_lightning(stream_arguments.get("batch_sampler"))) is None:
            options = TensorOptions(mean, std, device, dtype, memory_format, images, pin_memory)
            passes = TensorPasses(client, name, options, transform, _for_streams(stream_arguments, drop_last))
        self._read_from(passes)

    @classmethod
    def _over(cls, passes: TensorPasses) -> Self:
        loader = object.__new__(cls)
        loader._read_from(passes)
        return loader

    def _read_from(self, passes: TensorPasses) -> None:
        # No part refers back to the loader, so dropping the loader ends its reading ahead at once.
        sampler, drop_last = _Sampler(passes), passes.remainder == "drop"
        super().__init__(
            _DatasetView(passes),
            batch_sampler=_StepSampler(sampler, passes.batch_size, drop_last),
            # Accelerate's `skip_first_batches` builds a plain DataLoader from these attributes. That one must leave the
            # batches as they are, and must not draw from the global generator, or a resumed run would differ.
            collate_fn=lambda batch: batch,
            generator=torch.Generator(),
            pin_memory=passes.convert.pins_memory and passes.convert.device.type == "cpu",
        )
        self.__dict__.update(
            batch_size=passes.batch_size, sampler=sampler, drop_last=drop_last, num_workers=_NoWorkers()
        )
        self._passes, self.client = passes, passes.client  # Lightning looks for `client` when it rebuilds a loader.
        # Fabric's wrapper copies a loader's attributes, and none of its methods.
        self.__dict__.update({name: getattr(passes, name) for name in ("state_dict", "load_state_dict", "set_epoch")})

    @property
    def info(self) -> feedline.PipelineInfo:
        """The pipeline, with its `classes` and `num_samples`."""
        return self._passes.info

    @property
    def epoch(self) -> int:
        """The epoch that the loader stands in. After `load_state_dict`, training goes on in this epoch."""
        return self._passes.epoch

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in a whole epoch, which is the same for every rank."""
        return self._passes.steps_per_epoch

    @property
    def rank(self) -> int:
        """This process's number among those that share an epoch."""
        return self._passes.rank

    @property
    def world_size(self) -> int:
        """The number of processes that share an epoch."""
        return self._passes.world_size

    @property
    def device(self) -> torch.device:
        """Where the tensors go."""
        return self._passes.convert.device

    def set_epoch(self, epoch: int) -> None:
        """Make the next `for` loop give this epoch, or what a loaded state has left of it."""
        self._passes.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that your loop received. A live dataset has an empty state."""
        return self._passes.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `for` loop go on from a state, which may come from any batch size and world size."""
        self._passes.load_state_dict(state_dict)

    def stats(self) -> feedline.StreamStats:
        """Return the rate, the time spent waiting and its cause. A jump or a `break` starts the count again."""
        return self._passes.stats()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._passes)

    def __len__(self) -> int:
        return len(self._passes)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> NoReturn:
        _refuse_indexing()

    def __reduce__(self) -> Any:
        return self._passes.__reduce__()

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`Accelerator.prepare` asks this, and then keeps the loader as it is. It calls nothing else on the loader."""
        if (accelerator := _calling("Accelerator")) is not None:
            self._passes.prepare(accelerator)
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        pass


def _for_streams(given: Mapping[str, Any], drop_last: bool) -> dict[str, Any]:
    arguments = {key: value for key, value in given.items() if key not in _WORKER_ARGUMENTS}
    for key, advice in _MOVED_ARGUMENTS.items():
        if arguments.pop(key, None) is not None:
            raise InvalidRequestError(f"this loader takes no {key}: {advice}")
    if drop_last and arguments.setdefault("remainder", "drop") != "drop":
        raise InvalidRequestError(f"drop_last=True conflicts with remainder={arguments['remainder']!r}")
    return arguments


def _rebuilt_by_lightning(batch_sampler: Any) -> TensorPasses | None:
    """Lightning builds a loader anew to predict or to overfit. Only the batch sampler leads back to the original."""
    sampler = getattr(batch_sampler, "sampler", None)
    if isinstance(sampler, _Sampler):  # Predictions are wanted for every sample.
        passes = sampler.passes
        return passes.copy(passes.transform, **({"remainder": "keep"} if passes.remainder == "drop" else {}))
    if isinstance(sampler, data.SequentialSampler) and isinstance(sampler.data_source, _DatasetView):
        passes = sampler.data_source.passes
        return passes.copy(passes.transform, shuffle=False)
    return None


def _calling(class_name: str) -> Any:
    """The object of this class whose method is calling, through at most one helper function. None if there is none."""
    frame = inspect.currentframe()
    for _ in range(3):  # The first is the method that asks.
        if frame is None or (frame := frame.f_back) is None:
            return None
        owner = frame.f_locals.get("self")
        if any(base.__name__ == class_name for base in type(owner).__mro__):
            return owner
    return None


def _refuse_indexing() -> NoReturn:
    raise InvalidRequestError(
        "a Feedline loader gives whole batches in its own order, so it cannot be used as a dataset. Loop over it, or "
        "give it to feedline.transformers.Trainer in place of Hugging Face's Trainer"
    )


class _NoWorkers(int):
    """Zero, in a form that does not make Lightning advise more workers."""

    def __lt__(self, other: int) -> bool:
        return False


class _Sampler(data.DistributedSampler):  # type: ignore[misc]
    """Serves loops that call `loader.sampler.set_epoch`. Its base class tells Lightning not to shard again."""

    def __init__(self, passes: TensorPasses) -> None:
        self.passes = passes

    @property
    def epoch(self) -> int:
        return self.passes.epoch

    def set_epoch(self, epoch: int) -> None:
        # Fabric sets the number of its own passes, which would undo a loaded state and count peeks.
        if _calling("_FabricDataLoader") is None:
            self.passes.set_epoch(epoch)

    def __len__(self) -> int:
        """The most samples that a rank gets in an epoch."""
        return -(-len(_DatasetView(self.passes)) // self.passes.world_size)

    def __iter__(self) -> NoReturn:
        _refuse_indexing()


class _StepSampler:
    """The batch sampler, through which Accelerate's `skip_first_batches` becomes a seek.

    It yields a `_StepMarker` in place of each batch's indices. Accelerate drops the first few, and PyTorch hands the
    others to `_DatasetView.__getitems__`. The number of the first step that is read thus says how many were skipped.
    """

    def __init__(self, sampler: _Sampler, batch_size: int, drop_last: bool) -> None:
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.sampler.passes)

    def __iter__(self) -> Iterator["_StepMarker"]:
        step, steps = _StepMarker(), self.sampler.passes.steps_per_epoch
        for step.number in count():
            if step.number > steps and step.batches is None:  # Otherwise the end of the batches stops the reader.
                return
            yield step


class _StepMarker:
    """How far a `_StepSampler` has come, and the pass that serves it once a step has been read."""

    number = 0
    batches: Iterator[Any] | None = None


class _DatasetView:
    """Serves loops that use `len(loader.dataset)` or `loader.dataset.classes`."""

    def __init__(self, passes: TensorPasses) -> None:
        self.passes, self.classes = passes, passes.info.classes

    def __len__(self) -> int:
        if (info := self.passes.info).num_samples is None:
            raise TypeError(f"{info.name!r} is a live dataset, so the number of its samples is not known")
        return info.num_samples

    def __getitem__(self, index: Any) -> NoReturn:
        _refuse_indexing()

    def __getitems__(self, step: Any) -> Any:
        if not isinstance(step, _StepMarker):
            _refuse_indexing()
        if step.batches is None:
            self.passes._skip(step.number)
            step.batches = iter(self.passes)
        return next(step.batches)
