"""What Hugging Face's Accelerate needs from a loader that shares out its epochs by itself.

Accelerate is imported only by the user's program, never by this module.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import compress
from typing import Any

import torch

from feedline._adapters.torch_batches import TensorBatch
from feedline._protocol.errors import InvalidRequestError

_NO_ROW, _FILLER, _SAMPLE = range(3)


def has_accelerator() -> bool:
    """Whether this process has made an `Accelerator`, as Hugging Face's `Trainer` also does."""
    state = sys.modules.get("accelerate.state")
    return state is not None and bool(state.is_initialized())


def join_accelerator(accelerator: Any, ranks_are_given: bool) -> None:
    """Refuse settings under which the batches would be wrong, and make `gather_for_metrics` leave out fillers."""
    if accelerator.split_batches and accelerator.num_processes > 1:
        raise InvalidRequestError(
            "a Feedline loader's batch_size counts the rows of one process, so it cannot follow split_batches=True. "
            "Turn that off, and divide the batch size by the number of processes"
        )
    parallelism, deepspeed = accelerator.parallelism_config, accelerator.state.deepspeed_plugin
    if not ranks_are_given and (
        (parallelism is not None and parallelism.non_data_parallel_size > 1)
        or (deepspeed is not None and deepspeed.deepspeed_config.get("tensor_parallel", {}).get("autotp_size", 0) > 1)
    ):
        raise model_is_split()
    # Accelerate's own method can only cut rows off the end of an epoch's last step. A bad sample can be anywhere.
    accelerator.gather_for_metrics = partial(_gather_for_metrics, accelerator)


def model_is_split() -> InvalidRequestError:
    return InvalidRequestError(
        "under tensor, context or sequence parallelism several processes need the same batches. Give the loader the "
        "rank and world_size of this process within the data-parallel group"
    )


class ActivePass:
    """A running pass, in the place where Accelerate's `GradientState` expects the loader that is being read."""

    batch: TensorBatch
    """The batch that the caller has now, before its transform."""

    def __init__(self, accelerator: Any, batch_size: int) -> None:
        self._accelerator, self.batch_size = accelerator, batch_size
        self._row_kinds: torch.Tensor | None = None
        # Accelerate reads these two. `accumulate` syncs the gradients at the end, and the remainder is the number of
        # samples in the last step, or -1 if that does not say which gathered rows are samples.
        self.end_of_dataloader, self.remainder = False, -1

    @contextmanager
    def registered(self) -> Iterator[None]:
        state = self._accelerator.gradient_state
        state._add_dataloader(self)
        try:
            yield
        finally:
            state._remove_dataloader(self)

    def advance_to(self, batch: TensorBatch, is_last: bool) -> None:
        self.batch, self.end_of_dataloader, self._row_kinds = batch, is_last, None

    def gather_samples(self, tensor: torch.Tensor) -> torch.Tensor:
        """Gather a tensor from all ranks, whose batches may differ in length, without the rows of fillers."""
        gather, size = self._accelerator.gather, self.batch_size
        if self._row_kinds is None:
            kinds = torch.full((1, size), _NO_ROW, device=self._accelerator.device)
            kinds[0, : len(self.batch.valid)] = torch.where(self.batch.valid, _SAMPLE, _FILLER)
            self._row_kinds = gather(kinds).cpu()
        is_sample = self._row_kinds == _SAMPLE
        if is_sample.all():
            return gather(tensor)
        if tensor.ndim == 0:  # A rank's mean or sum counts if it comes from any sample.
            return gather(tensor) if is_sample.any(1).all() else gather(tensor).reshape(-1)[is_sample.any(1)]
        # All ranks must take the same branch. `loss.repeat(batch_size)` has a full batch's length on each of them.
        lengths = gather(torch.tensor([len(tensor)], device=self._accelerator.device)).cpu()
        if not ((lengths == (self._row_kinds != _NO_ROW).sum(1)).all() or (lengths == size).all()):
            size = int(lengths.max())  # The entries are not rows, but may be tokens, of which a short batch has fewer.
            is_kept = torch.arange(size) < lengths[:, None]
        else:
            is_kept = is_sample
        return gather(torch.cat([tensor, tensor.new_zeros(size - len(tensor), *tensor.shape[1:])]))[is_kept.flatten()]


def _gather_for_metrics(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    if not isinstance(active := accelerator.gradient_state.active_dataloader, ActivePass):
        return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    utils = sys.modules["accelerate.utils"]
    try:
        utils.recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    if not use_gather_object:
        return utils.recursively_apply(active.gather_samples, input_data)
    valid = active.batch.valid.tolist()
    if isinstance(input_data, list) and len(input_data) == len(valid):
        input_data = list(compress(input_data, valid))
    elif getattr(input_data, "shape", ())[:1] in ((len(valid),), (active.batch_size,)):
        input_data = input_data[: len(valid)][valid]
    return utils.gather_object(input_data)
