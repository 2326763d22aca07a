"""Keras callbacks that track which batches `fit` has trained on, and back a run up within an epoch."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any

import keras
import numpy as np

from feedline._adapters.keras_dataset import Dataset
from feedline._protocol.arguments import whole_number
from feedline._protocol.errors import InvalidRequestError, StateMismatchError
from feedline._protocol.layout import Cursor

_BACKUP_VERSION = 1


class Progress(keras.callbacks.Callback):  # type: ignore[misc]
    """Tells a dataset how far `fit` has come, so that the dataset's state is exact and follows `initial_epoch`.

    List this callback before any callback that saves the state.
    """

    def __init__(self, dataset: Dataset) -> None:
        super().__init__()
        if not isinstance(dataset, Dataset):
            raise InvalidRequestError(f"dataset must be what feedline.keras.dataset() returned, not {dataset!r}")
        self.dataset = dataset
        self._steps_in_epoch = 0

    @property
    def _has_whole_epochs(self) -> bool:
        """Whether each of Keras's epochs is one epoch of the data, which `steps_per_epoch` can prevent."""
        return bool(self.params["steps"] == len(self.dataset))

    def on_train_begin(self, logs: Any = None) -> None:
        # If the last `fit` raised, the dataset is still followed, and the batches that Keras read ahead do not count.
        self.dataset._stand_at(self.dataset._trained if self.dataset._is_followed else self.dataset._passes._start)
        self.dataset._is_followed = True

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._steps_in_epoch, self.dataset._is_training = 0, True
        if self._has_whole_epochs:
            self.dataset._stand_at(max(self.dataset._trained, Cursor(epoch, 0)))

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        passes, trained = self.dataset._passes, self.dataset._trained
        # With steps_per_execution, Keras counts several steps at a time, even past the end of a pass.
        steps = min(batch + 1 - self._steps_in_epoch, passes._steps_from(trained.position))
        self.dataset._trained, self._steps_in_epoch = passes._after(trained, steps), batch + 1

    def on_test_begin(self, logs: Any = None) -> None:
        self.dataset._is_training = False

    def on_train_end(self, logs: Any = None) -> None:
        self.dataset._is_followed = self.dataset._is_training = self.dataset._is_in_epoch = False
        self.dataset._stand_at(self.dataset._trained)


class BackupAndRestore(Progress):
    """Backs a run up like Keras's callback of this name, but resumes at the next sample and not at the epoch's start.

    One file holds the dataset's state and the variables of the model and its optimizer, random seeds included. The
    file is replaced in one step, so a run may be killed at any time.

    Args:
        dataset: The dataset that `fit` trains on.
        backup_dir: A folder that every process can read. The first process writes to it.
        save_freq: "epoch", or a number of batches. A backup is made at the end of each epoch in any case.
        delete_checkpoint: Whether to remove the backup when `fit` has finished.
    """

    def __init__(
        self,
        dataset: Dataset,
        backup_dir: str | os.PathLike[str],
        save_freq: int | str = "epoch",
        delete_checkpoint: bool = True,
    ) -> None:
        super().__init__(dataset)
        self._path = Path(backup_dir) / "backup.npz"
        self._every = None if save_freq == "epoch" else whole_number("save_freq", save_freq, 1)
        self._deletes = delete_checkpoint
        self._epoch = self._data_epoch = self._unsaved_steps = 0

    def on_train_begin(self, logs: Any = None) -> None:
        if not self.model.built:
            raise InvalidRequestError("BackupAndRestore needs a model that is built; begin it with a keras.Input")
        if not self._has_whole_epochs:
            raise InvalidRequestError(
                "BackupAndRestore needs each of Keras's epochs to be one of the data's. Leave steps_per_epoch out, "
                "and use save_freq for backups within an epoch"
            )
        if not self.model.optimizer.built:
            self.model.optimizer.build(self.model.trainable_variables)
        if self._path.exists():
            self._restore()
        super().on_train_begin(logs)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_begin(epoch, logs)
        self._epoch, self._data_epoch = epoch, self.dataset.epoch
        self.model._initial_epoch = None  # This `fit` has read the restored epoch, and a later `fit` must not.

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._unsaved_steps += batch + 1 - self._steps_in_epoch
        super().on_train_batch_end(batch, logs)
        if self._every is not None and self._unsaved_steps >= self._every:
            self._save()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._save()

    def on_train_end(self, logs: Any = None) -> None:
        super().on_train_end(logs)
        self.model._initial_epoch = None
        if self._deletes and self.dataset._passes.rank == 0:
            self._path.unlink(missing_ok=True)

    def _variables(self) -> list[Any]:
        return [*self.model.variables, *self.model.optimizer.variables]

    def _save(self) -> None:
        self._unsaved_steps = 0
        is_epoch_over = self.dataset.epoch > self._data_epoch
        values = list(map(keras.ops.convert_to_numpy, self._variables()))  # Sharded variables need all processes.
        if self.dataset._passes.rank != 0:
            return
        about = {"version": _BACKUP_VERSION, "epoch": self._epoch + is_epoch_over, "data": self.dataset.state_dict()}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with (partial := self._path.with_suffix(".partial")).open("wb") as file:
            # NumPy cannot store bfloat16 and its like, which float32 holds exactly.
            storable = (value if value.dtype.isbuiltin == 1 else value.astype(np.float32) for value in values)
            np.savez(file, *storable, about=json.dumps(about))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self._path)

    def _restore(self) -> None:
        advice = "Remove it to start afresh"
        try:
            with self._path.open("rb") as file, np.load(file) as backup:
                about = json.loads(str(backup["about"]))
                if about["version"] != _BACKUP_VERSION:
                    raise StateMismatchError(f"{self._path} has format version {about['version']!r}; upgrade Feedline")
                epoch, state = int(about["epoch"]), about["data"]
                values = [backup[f"arr_{number}"] for number in range(len(backup.files) - 1)]
        except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise InvalidRequestError(f"{self._path} is damaged, or is no backup ({error}). {advice}") from None
        variables = self._variables()
        if [value.shape for value in values] != [tuple(variable.shape) for variable in variables]:
            raise StateMismatchError(f"{self._path} is a backup of another model or optimizer. {advice}")
        self.dataset.load_state_dict(state)
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
        self.model._initial_epoch = epoch  # Keras's own callback does the same: there is no public way.
