"""The passes of the PyTorch loader: in a plain loop, and once Accelerate has prepared the loader."""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch

from feedline._adapters.passes import _AFTER_LAST, Pass, Passes
from feedline._adapters.ranks import ranks_in_torch
from feedline._adapters.torch_accelerate import ActivePass, has_accelerator, join_accelerator
from feedline._adapters.torch_batches import TensorBatch, TensorConverter, TensorOptions
from feedline._protocol.batch import Batch
from feedline._protocol.errors import InvalidRequestError
from feedline._protocol.layout import Cursor
from feedline._stream.client import Client
from feedline._stream.stream import Stream

Transform = Callable[[TensorBatch], Any]


class TensorPasses(Passes):
    """Does the reading for a `feedline.torch.DataLoader`. `given` holds the stream arguments as the user gave them."""

    _caller_knows_epoch = False  # Whether the caller has read or set the loader's place since a state was loaded.

    def __init__(
        self,
        client: Client,
        name: str | None,
        options: TensorOptions,
        transform: Transform | None,
        given: Mapping[str, Any],
    ) -> None:
        worker = torch.utils.data.get_worker_info()
        if worker is not None and (given.get("world_size") or 1) < worker.num_workers:
            raise InvalidRequestError(
                f"each of a DataLoader's {worker.num_workers} workers would read the same samples. The server does "
                "their work, so read the Feedline loader directly, or set num_workers=0"
            )
        super().__init__(client, name, {**given, "_usual_batch_size": 1, "_masked": True}, ranks_in_torch)
        self.client, self.given, self.transform, self._options = client, given, transform, options
        self.convert = TensorConverter(self.info, options)
        self._accelerator: Any = None
        self._has_told_own_length = False
        if "accelerate" not in sys.modules:  # Otherwise the loader may yet be prepared, so its first pass decides.
            self._refuse_filler()

    def copy(self, transform: Transform | None, **changes: Any) -> "TensorPasses":
        """Make fresh passes over the same pipeline, with some other stream arguments."""
        given = {**self.given, "state": None, **changes}
        return TensorPasses(self.client, self.info.name, self._options, transform, given)

    def prepare(self, accelerator: Any) -> None:
        """Serve an `Accelerator` from now on, as its own loaders do."""
        join_accelerator(accelerator, ranks_are_given=self.given.get("world_size") is not None)
        self._accelerator = accelerator
        if accelerator.device_placement:
            self.convert = TensorConverter(self.info, self._options, accelerator.device)
        self._follow_ranks()
        if self._is_evaluation and self.world_size > 1 and accelerator.even_batches and "remainder" not in self.given:
            self._reopen(remainder="pad")  # `accelerator.gather` needs one shape on all ranks.

    @property
    def epoch(self) -> int:
        self._caller_knows_epoch = True
        return super().epoch

    def set_epoch(self, epoch: int) -> None:
        self._caller_knows_epoch = True
        super().set_epoch(epoch)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._caller_knows_epoch = False
        super().load_state_dict(state_dict)

    def _skip(self, steps: int) -> None:
        self._caller_knows_epoch = True
        super()._skip(steps)

    def __len__(self) -> int:
        steps = super().__len__()
        if self._accelerator is not None or self._layout is None or self.world_size == 1:
            return steps
        # Accelerate steps a schedule once for each process, since a loader's length before `prepare` is that of the
        # whole epoch in one process.
        if has_accelerator():
            if self._layout.group_size % self._layout.step_size:  # Each group then ends in a short step.
                return steps * self.world_size
            return replace(self._layout, rank=0, world_size=1).steps_from(0)
        self._has_told_own_length = True
        return steps

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[TensorBatch]
        if self._accelerator is not None:
            batches = self._prepared_pass()
        else:
            batches = self._unprepared_pass() if has_accelerator() else Pass(self, self.convert)
        return batches if self.transform is None else map(self.transform, batches)

    @property
    def _is_evaluation(self) -> bool:
        return self._ordering.get("shuffle") is False

    def _standing(self) -> Cursor:
        """Accelerate saves every loader's state. An evaluation that was cut short must not be resumed half way."""
        if self._is_evaluation and self._accelerator is not None and self._latest() is None:
            prepared = [loader._passes for loader in self._accelerator._dataloaders if hasattr(loader, "_passes")]
            if not all(passes._is_evaluation for passes in prepared):  # Otherwise this may be the training loader.
                return self._start
        return super()._standing()

    def _begin(self) -> tuple[Cursor, int | None, Stream | None]:
        self._follow_ranks()
        if not has_accelerator():
            self._refuse_filler()
        return super()._begin()

    def _refuse_filler(self) -> None:
        if self._is_evaluation and self._layout is not None:
            self._layout.refuse_filler(self._start.position)

    def _unprepared_pass(self) -> Iterator[TensorBatch]:
        """Accelerate takes an unprepared loader for all of the data, so one rank's share may only be peeked at."""
        batches = Pass(self, self.convert)
        yield from islice(batches, 1)
        if self.world_size > 1:
            raise InvalidRequestError(
                f"this loader gives one share of {self.world_size}, and Accelerate does not know that, so part of the "
                "data could be lost. Pass the loader to accelerator.prepare(), or to feedline.transformers.Trainer, "
                "with no dataset round it. To read all samples in this process, pass rank=0, world_size=1"
            )
        yield from batches

    def _prepared_pass(self) -> Iterator[TensorBatch]:
        if self._has_told_own_length and self._accelerator._schedulers:
            raise InvalidRequestError(
                "len(loader) was taken before the Accelerator was made, when it counted one process's batches, so a "
                "schedule of that length would end early. Make the Accelerator first"
            )
        if not self._caller_knows_epoch and self._start.position == _AFTER_LAST:
            # A state from an epoch's last batch leads into the next epoch, as with Accelerate's own loaders. A loop
            # that works out its epoch from its steps would otherwise lose a whole epoch to an empty pass.
            self._stand_at(Cursor(self._start.epoch + 1, 0))
        batches = Pass(self, lambda served: served, ahead=int(self.info.live))
        active = ActivePass(self._accelerator, self.batch_size)
        with active.registered():
            for served in batches:
                layout = self._layout
                if batches.has_given_last and self._is_evaluation and layout and layout.remainder == "pad":
                    left = layout.num_samples - max(batches.start.position, layout.last_group)
                    active.remainder = left % layout.step_size
                    served = self._with_fillers_last(served, layout.num_samples, active.remainder)
                active.advance_to(self.convert(served), batches.has_given_last)
                yield active.batch

    def _with_fillers_last(self, served: Batch, num_samples: int, last_samples: int) -> Batch:
        """Deal an epoch's last samples as Accelerate does, so that a loop may cut the fillers off what it gathers.

        A stream gives each rank equally many of them, whereas Accelerate fills one rank's batch after the other.
        """
        if self.world_size == 1 or not last_samples:
            return served
        if (offset := self.rank * self.batch_size) >= last_samples:
            return replace(served, valid=np.zeros_like(served.valid), errors=[])
        state = self._state_at(Cursor(served.epoch, num_samples - last_samples + offset))
        with self._open(rank=0, world_size=1, first_epoch=served.epoch, state=state) as stream:
            return replace(next(stream), step=served.step, state=served.state)
