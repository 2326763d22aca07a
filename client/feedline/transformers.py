"""Hugging Face's Trainer, reading from Feedline.

train = feedline.torch.DataLoader(client, "train", mean=0.5, std=0.5)
feedline.transformers.Trainer(model, args, train_dataset=train).train()
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from transformers import DataCollatorWithPadding
from transformers.modeling_flash_attention_utils import prepare_fa_kwargs_from_position_ids
from transformers.trainer_callback import ExportableState
from transformers.utils.generic import is_flash_attention_requested

from feedline._adapters.torch_accelerate import ActivePass, model_is_split
from feedline._adapters.torch_passes import TensorPasses
from feedline._protocol.batch import flatten
from feedline._protocol.errors import InvalidRequestError, StateMismatchError
from feedline._protocol.schema import PACKED_ROWS, FieldSpec, Structure, leaves
from feedline.torch import DataLoader, TensorBatch

__all__ = ["Trainer"]

_IGNORED_LABEL = -100


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Hugging Face's `Trainer`, which also takes a `feedline.torch.DataLoader` wherever it takes a dataset.

    The batch size and the seed come from the `TrainingArguments`, and checkpoints hold the position in the data.
    Batches reach the model as keyword arguments: a lone feature as its main input, and a lone label as `labels`.

    Attributes:
        sample_ids: The sample behind each row of the latest `predict` or `evaluate`. A bad sample has no row.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.add_callback(FeedlinePosition())
        self._gathered_ids: list[NDArray[np.int64]] = []

    @property
    def sample_ids(self) -> NDArray[np.int64]:
        return np.concatenate([np.empty(0, np.int64), *self._gathered_ids])

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **keywords: Any) -> Any:
        self._gathered_ids = []
        if not isinstance(dataloader, DataLoader):
            return super().evaluation_loop(dataloader, *arguments, **keywords)
        gather = self.accelerator.gather_for_metrics
        self.gather_function = partial(gather, use_gather_object=self.args.eval_use_gather_object)
        # Trainer weighs each rank's loss by its rows, which is right only if that loss is the mean of these rows.
        averages, self.args.average_tokens_across_devices = self.args.average_tokens_across_devices, False
        try:
            return super().evaluation_loop(dataloader, *arguments, **keywords)
        finally:
            self.args.average_tokens_across_devices = averages

    def prediction_step(self, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(active := self.accelerator.gradient_state.active_dataloader, ActivePass):
            self._gathered_ids.append(active.gather_samples(active.batch.ids.to(self.args.device)).cpu().numpy())
        return super().prediction_step(*arguments, **keywords)

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        *arguments: Any,
        is_training: bool = False,
        **keywords: Any,
    ) -> Any:
        """Trainer makes its loaders for training, evaluation and prediction here."""
        if not isinstance(dataset, DataLoader):
            return super()._get_dataloader(
                dataset, description, batch_size, *arguments, is_training=is_training, **keywords
            )
        original, args = dataset._passes, self.args
        if original.given.get("batch_size", batch_size) != batch_size:
            raise InvalidRequestError(
                f"the loader of {original.info.name!r} has batch_size={original.batch_size}, but the TrainingArguments "
                f"ask for {batch_size}. Leave it out of the loader, and set "
                f"per_device_{'train' if is_training else 'eval'}_batch_size"
            )
        if self.get_tp_size() > 1 and original.given.get("world_size") is None:
            raise model_is_split()
        changes: dict[str, Any] = {"batch_size": batch_size}
        if original.given.get("seed") is None:
            changes["seed"] = args.seed if args.data_seed is None else args.data_seed
        if not is_training:
            changes |= {"shuffle": False, "remainder": "keep"}
        else:
            changes["remainder"] = original.given.get("remainder", "drop" if args.dataloader_drop_last else "keep")
            if args.train_sampling_strategy == "sequential":
                changes["shuffle"] = False
            elif args.train_sampling_strategy != "random":
                raise InvalidRequestError(
                    f"the pipeline decides the order, so train_sampling_strategy={args.train_sampling_strategy!r} "
                    "cannot be followed; leave it out"
                )
        passes = original.copy(partial(self._model_inputs, original), **changes)
        passes.prepare(self.accelerator)
        return DataLoader._over(passes)

    def _model_inputs(self, original: TensorPasses, batch: Any) -> Mapping[str, Any]:
        """Turn a batch into the model's keyword arguments, unless the loader's own transform has done that."""
        if original.transform is not None and isinstance(batch := original.transform(batch), Mapping):
            return batch
        if not isinstance(batch, TensorBatch):
            raise InvalidRequestError(
                "under Trainer, a transform must return the batch or a dict of the model's arguments, not a "
                f"{type(batch).__name__}"
            )
        self._set_signature_columns_if_needed()
        accepted = self._signature_columns
        main_input = getattr(self.model, "main_input_name", accepted[0])
        label = self.label_names[0] if len(self.label_names) == 1 else "labels"
        fields = _by_name(original.info.features, batch.features, main_input, accepted)
        fields |= _by_name(original.info.labels, batch.labels, label, self.label_names)
        served = list(fields)
        if "label" in fields and label not in fields:
            fields[label] = fields.pop("label")
        if self.args.remove_unused_columns:
            fields = {name: field for name, field in fields.items() if name in accepted}
        if set(fields) <= {label, *self.label_names}:
            raise InvalidRequestError(
                f"the model takes none of the fields {', '.join(served)} as an input. Rename them in the pipeline, as "
                f"in `features: {{{main_input}: {served[0]}}}`"
            )

        inputs = {name: value for name, (value, _) in fields.items()}
        lengths = {name: batch.lengths[field] for name, (_, field) in fields.items() if field in batch.lengths}
        for name in {label, *self.label_names} & set(inputs):
            if isinstance(inputs[name], torch.Tensor) and inputs[name].dtype in (torch.int32, torch.int16, torch.uint8):
                inputs[name] = inputs[name].long()  # PyTorch's losses take no other integers for classes.
        if PACKED_ROWS in original.info.order_fingerprint and "position_ids" in served:
            return inputs | self._keeping_documents_apart(inputs, accepted)
        # Trainer makes a padding collator if it is given a tokenizer, and that one fails on labels of varying length.
        cannot_pad = type(self.data_collator) is DataCollatorWithPadding and label in lengths
        if self.data_collator is not transformers.default_data_collator and not cannot_pad:
            return self.data_collator(_as_samples(inputs, lengths, len(batch.ids)))  # type: ignore[no-any-return]
        if main_input in lengths and "attention_mask" in accepted and "attention_mask" not in inputs:
            inputs["attention_mask"] = _is_within(inputs[main_input], lengths[main_input]).long()
        if label in lengths and inputs[label].dtype == torch.int64 and inputs[label].ndim == 2:
            inputs[label] = inputs[label].where(_is_within(inputs[label], lengths[label]), _IGNORED_LABEL)
        return inputs

    def _keeping_documents_apart(self, inputs: Mapping[str, Any], accepted: list[str]) -> dict[str, Any]:
        """The further arguments that a model needs so that no document of a packed row attends to another.

        Models find the documents by `position_ids`, but only if they get neither a cache nor an `attention_mask`.
        """
        if "position_ids" not in accepted:
            raise InvalidRequestError(
                "the model takes no position_ids, so the documents of a packed row would attend to each other. Leave "
                "`pack` out, or allow that with `features: input_ids` in the pipeline"
            )
        # Trainer makes a padding collator if it is given a tokenizer. Packed rows need none.
        collator = self.data_collator
        if collator is not transformers.default_data_collator and type(collator) is not DataCollatorWithPadding:
            raise InvalidRequestError(
                "packed rows come with their padding and labels, and a collator's attention_mask would let their "
                "documents attend to each other. Leave data_collator out, or give the loader a transform"
            )
        more: dict[str, Any] = {"use_cache": False} if "use_cache" in accepted else {}
        if isinstance(config := getattr(self.model, "config", None), transformers.PreTrainedConfig) and (
            is_flash_attention_requested(config)
        ):
            # FlashAttention looks at `position_ids` only in a batch of one row.
            (bounds, _), (longest, _) = prepare_fa_kwargs_from_position_ids(inputs["position_ids"])
            more |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
            more |= dict.fromkeys(("max_length_q", "max_length_k"), int(longest))
        return more


def _by_name(structure: Structure, values: Any, lone_name: str, accepted: list[str]) -> dict[str, tuple[Any, str]]:
    """For each name under which the model may take a value: that value, and the name of its field in the pipeline."""
    if isinstance(values, dict):
        return {name: (value, name) for name, value in values.items()}
    if isinstance(structure, FieldSpec):
        return {structure.name if structure.name in accepted else lone_name: (values, structure.name)}
    return {spec.name: (value, spec.name) for spec, value in zip(leaves(structure), flatten(values), strict=True)}


def _as_samples(inputs: Mapping[str, Any], lengths: Mapping[str, torch.Tensor], rows: int) -> list[dict[str, Any]]:
    """Split a batch into the samples that a data collator expects: on the CPU, and without padding."""
    columns = {name: list(value.cpu() if isinstance(value, torch.Tensor) else value) for name, value in inputs.items()}
    for name, sizes in lengths.items():
        columns[name] = [value[:size] for value, size in zip(columns[name], sizes.tolist(), strict=True)]
    return [{name: column[row] for name, column in columns.items()} for row in range(rows)]


def _is_within(padded: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    return torch.arange(padded.shape[1], device=padded.device) < lengths[:, None]


class FeedlinePosition(transformers.TrainerCallback, ExportableState):  # type: ignore[misc]
    """Keeps the training loader's state in a checkpoint's trainer_state.json, under the name of this class."""

    def __init__(self) -> None:
        self._loader: DataLoader | None = None

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {}, "data": {} if self._loader is None else self._loader.state_dict()}

    def on_train_begin(self, args: Any, state: Any, control: Any, *, train_dataloader: Any, **_: Any) -> None:
        self._loader = loader = train_dataloader if isinstance(train_dataloader, DataLoader) else None
        saved = state.stateful_callbacks.setdefault(type(self).__name__, {}).get("data")
        if loader is None or not state.global_step or args.ignore_data_skip:
            return
        if loader.info.live:
            raise InvalidRequestError(
                f"{loader.info.name!r} is a live dataset, so it has no position to resume at. Set "
                "ignore_data_skip=True to go on from its start"
            )
        if not saved:
            return
        loader.load_state_dict(saved)
        # Trainer works out the epoch, and the batches that are left of it, from the number of its steps.
        epoch, steps = divmod(state.global_step, -(-len(loader) // args.gradient_accumulation_steps))
        batches_left = len(loader) - steps * args.gradient_accumulation_steps
        if (saved["epoch"], loader._passes._steps_from(saved["position"])) != (epoch, batches_left):
            raise StateMismatchError(
                f"the checkpoint stands at sample {saved['position']} of epoch {saved['epoch']}, but Trainer would "
                f"take its step {state.global_step} for another place. Keep the product of batch size, processes and "
                "gradient_accumulation_steps as it was, or set ignore_data_skip=True to start an epoch afresh"
            )
