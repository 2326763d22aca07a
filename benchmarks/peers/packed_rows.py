"""Other loaders, on rows that were packed beforehand, each from its own format on a local disk.

They store tokens alone, so the trainer's side finds the positions and the labels from the documents' last tokens. Run
as a module, this writes one format's files: it takes the format's name, an array of rows and a folder.
"""

import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.timing import Batches

BATCH_SIZE, LENGTH, EOS = 32, 2048, 50256
_SHARD_ROWS = 8192


@dataclass(frozen=True)
class Inputs:
    """Makes what a model takes of a batch of rows."""

    ids_only: bool

    def __call__(self, rows: Any) -> tuple[NDArray[np.int64], ...]:
        tokens = np.asarray(rows)
        input_ids = tokens.astype(np.int64)
        if self.ids_only:
            return (input_ids,)
        begins = np.ones(tokens.shape, np.bool_)
        np.equal(tokens[:, :-1], EOS, out=begins[:, 1:])
        starts = np.flatnonzero(begins)
        positions = np.repeat(starts % LENGTH, np.diff(starts, append=tokens.size)).reshape(tokens.shape)
        labels = input_ids.copy()
        labels.reshape(-1)[starts] = -100
        return input_ids, np.subtract(np.arange(LENGTH), positions, out=positions), labels


def write_datasets(rows: NDArray[np.uint16], folder: Path) -> None:
    import datasets
    import pyarrow as pa

    datasets.Dataset(pa.table({"input_ids": pa.FixedSizeListArray.from_arrays(rows.ravel(), LENGTH)})).save_to_disk(
        str(folder)
    )


def _rows_of_datasets(folder: Path, first_seed: int = 0) -> Iterator[NDArray[np.uint16]]:
    """Arrow's format spares the conversion of each row."""
    import datasets

    rows = datasets.load_from_disk(str(folder)).with_format("arrow")
    for seed in itertools.count(first_seed):
        for batch in rows.shuffle(seed=seed, keep_in_memory=True).iter(BATCH_SIZE):
            yield batch["input_ids"].combine_chunks().flatten().to_numpy().reshape(-1, LENGTH)


def datasets_batches(folder: Path, inputs: Inputs) -> Batches:
    for rows in _rows_of_datasets(folder):
        yield len(inputs(rows)[0])


def datasets_batches_from_workers(folder: Path, inputs: Inputs, workers: int) -> Batches:
    """The workers send the tokens as they are stored, which is a twelfth of what the trainer makes of them."""
    from torch.utils import data

    class Rows(data.IterableDataset):  # type: ignore[misc]
        def __iter__(self) -> Iterator[NDArray[np.uint16]]:
            return _rows_of_datasets(folder, data.get_worker_info().id << 20)

    for rows in data.DataLoader(Rows(), batch_size=None, num_workers=workers, collate_fn=np.asarray):
        yield len(inputs(rows)[0])


def write_grain(rows: NDArray[np.uint16], folder: Path) -> None:
    np.save(folder / "rows.npy", rows)


def grain_batches(folder: Path, inputs: Inputs) -> Batches:
    """A mapped array is Grain's quickest source, and its manual advises no threads for data in memory."""
    import grain

    rows = grain.MapDataset.source(np.asarray(np.load(folder / "rows.npy", mmap_mode="r")))
    batches = rows.shuffle(0).repeat().batch(BATCH_SIZE, batch_fn=np.stack).map(inputs)
    for batch in batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)):
        yield len(batch[0])


def _rows_from(path: Path) -> Iterator[NDArray[np.uint16]]:
    yield from np.load(path)


def write_litdata(rows: NDArray[np.uint16], folder: Path) -> None:
    import litdata

    np.save(source := folder.with_suffix(".npy"), rows)
    options = {"chunk_size": _SHARD_ROWS * LENGTH, "item_loader": litdata.TokensLoader(), "num_workers": 1}
    litdata.optimize(_rows_from, [source], str(folder), **options)


def litdata_batches(folder: Path, inputs: Inputs) -> Batches:
    import litdata

    rows = litdata.StreamingDataset(str(folder), item_loader=litdata.TokensLoader(block_size=LENGTH), shuffle=True)
    loader = litdata.StreamingDataLoader(rows, batch_size=BATCH_SIZE, collate_fn=np.stack)
    while True:
        for batch in loader:
            yield len(inputs(batch)[0])


def zephon_batches(folder: Path, inputs: Inputs) -> Batches:
    """Zephon has no format of its own, and reads LitData's."""
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    rows = [Dataset.from_path("rows", str(folder))]
    order = {"chunk_size": 1024, "shuffle_within_shard": True, "exhausted_policy": "repeat"}
    work = StaticMixtureWorkSource(rows, MixtureSpec({"rows": 1.0}), **order)
    for batch in Pipeline(work).batch(microbatch_size=BATCH_SIZE):
        yield len(inputs(np.stack([record.payload for record in batch.records]))[0])


if __name__ == "__main__":
    globals()[f"write_{sys.argv[1]}"](np.load(sys.argv[2]), Path(sys.argv[3]))
