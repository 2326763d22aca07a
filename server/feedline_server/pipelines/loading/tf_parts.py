"""The parts of a tf.data dataset, and the pipeline that they make."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from feedline._protocol.schema import DTYPES
from feedline_server.core.nesting import names_in
from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.pipelines.pipeline import DatasetPipeline
from feedline_server.sources.tf_listings import Cached, DatasetSource, Listing, Selection
from feedline_server.steps.base import Step
from feedline_server.steps.batch.base import BatchStep
from feedline_server.steps.cache import Cache
from feedline_server.steps.dataset_ops import (
    DatasetBatchMaps,
    DatasetFilter,
    DatasetMaps,
    DatasetPadding,
    DatasetSubset,
    MapCall,
    MapChain,
    Padding,
)
from feedline_server.user_code.tf_datasets import Components
from feedline_server.user_code.tf_graphs import Graph

AS_IT_IS = "serve the dataset as it is with fs.LiveDataset, which has no length, resuming or failover"


class WholeError(Exception):
    """An op cannot be taken apart. The message completes a sentence about the op."""


def are_plain(specs: Sequence[Any]) -> bool:
    """Tells whether fields can hold some components. A graph has ragged and sparse tensors as variants."""
    return all(spec.dtype.name in (*DTYPES, "string") for spec in specs)


@dataclass(frozen=True)
class Batching:
    size: int
    drops: bool
    is_full: bool
    """Whether all of the dataset's own batches are full, which the maps after them may rely on."""
    paddings: Sequence[Padding]
    spans_passes: bool
    """Whether a `repeat` comes before the batch, so that a pass need not end with a batch of its own."""


@dataclass(frozen=True)
class Stop:
    """An op that needs a pass over all samples, or that chooses among those that such a pass has left."""

    kind: Literal["filter", "cache", "subset"]
    calls: Sequence[MapCall] = ()
    specs: Sequence[Any] = ()
    selection: Selection = range


@dataclass(frozen=True)
class Parts:
    """A dataset up to some op, in Feedline's terms."""

    listing: Listing
    specs: Sequence[Any]
    """The components of a sample after `maps`."""
    listed: int = 0
    """The number of components that the listing has."""
    stops: tuple[Stop, ...] = ()
    maps: tuple[MapCall, ...] = ()
    """The maps of single samples since the last cache."""
    batching: Batching | None = None
    batch_maps: tuple[MapCall, ...] = ()
    draws: bool = False
    shuffled: bool = False
    passes: int | None = 1
    """How often the samples repeat after any `limit`, or None if they do for ever."""
    limit: Callable[[int], int] | None = None
    """Gives the length of an epoch for a number of samples, after a `take` that sets it."""
    reach: Callable[[int], int] | None = int
    """Gives how many of a cache's first elements TensorFlow reads for so many samples, if there is a bound to that."""
    cached_because: str = ""
    advice: str = ""
    """What to write in place of the op that is cached, should the dataset be refused for it."""
    problem: str | None = None
    """Why the listing cannot be cached, though it would have to be."""
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "listed", self.listed or len(self.specs))

    def noting(self, *notes: str) -> "Parts":
        return replace(self, notes=tuple(dict.fromkeys(filter(None, [*self.notes, *notes]))))

    def selecting(self, selection: Selection) -> "Parts":
        """Keeps some samples. A map gives one sample for each, so this can come before the maps."""
        if self.stops:
            return replace(self, stops=(*self.stops, Stop("subset", selection=selection)))
        return replace(self, listing=self.listing.selected(selection))

    def reaching(self, needed: Callable[[int], int]) -> "Parts":
        """Notes an op that reads `needed(count)` samples to give its first `count`."""
        before = self.reach
        return self if before is None else replace(self, reach=lambda count: before(needed(count)))

    def taking(self, count: int) -> "Parts":
        if isinstance(self.listing, Cached) and not self.stops:
            return replace(self, listing=self.listing.cut(count))
        return self.selecting(lambda total: range(total)[:count])

    def copying(self, count: int) -> "Parts | None":
        """Makes several samples of a dataset's only element, as of `from_tensors`. Returns None for other datasets."""
        if self.batching or self.limit or not isinstance(self.listing, Cached) or self.stops:
            return None
        return self.selecting(lambda _: np.zeros(count, np.int64)) if self.listing.dataset.cardinality() == 1 else None

    def _has_labels_of(self, served: Components, dataset: Any) -> bool:
        """Tells whether a sample has the labels' types in their places before the batch maps, too."""
        after = import_tensorflow().nest.flatten(dataset.element_spec)
        labels = map(served.names.index, names_in(served.nesting.get("labels", ())))
        return len(after) == len(self.specs) and all(after[n].dtype == self.specs[n].dtype for n in labels)

    def pipeline(self, served: Components, graph: Graph, dataset: Any) -> DatasetPipeline:
        """Puts the parts together. `served` names the components of the dataset's own elements."""
        paddings = self.batching.paddings if self.batching else ()
        flattened = sum(padding.flattens for padding in paddings)
        has_last_map = bool(self.maps or flattened) or any(size is not None for each in paddings for size in each.shape)
        padded = served if self._has_labels_of(served, dataset) else Components.flat(len(self.specs))
        sample = Components.flat(len(self.specs) + flattened) if flattened else padded
        # Samples that share a batch have one shape, which a few of them show. Batches of one need not be alike.
        is_alone = self.batching is not None and self.batching.size == 1 and not paddings
        # Whatever makes the sample's fields last gives them their names.
        makers = sum(stop.kind == "cache" for stop in self.stops) + has_last_map
        listed = current = Components.flat(self.listed) if makers else sample
        steps: list[Step] = []
        for stop in self.stops:
            if stop.kind == "subset":
                steps.append(DatasetSubset(stop.selection))
            elif stop.kind == "filter":
                steps.append(DatasetFilter(MapChain.keyed(stop.calls, current, Components.flat(1))))
            else:
                made = Components.flat(len(stop.specs)) if (makers := makers - 1) else sample
                steps += [
                    DatasetMaps(MapChain.keyed(stop.calls, current, made), stop.specs if makers or is_alone else None),
                    Cache(),
                ]
                current = made
        if has_last_map:
            chain = MapChain.keyed(self.maps, current, sample)
            steps.append(DatasetMaps(chain, self.specs if is_alone else None, paddings))

        batch_steps: list[BatchStep] = [DatasetPadding(sample, padded, paddings)] if paddings else []
        if self.batching and self.batch_maps:
            rows = self.batching.size if self.batching.is_full else None
            batch_steps.append(DatasetBatchMaps(MapChain.keyed(self.batch_maps, padded, served), rows))
        is_any_order = self.shuffled and all(stop.kind != "subset" for stop in self.stops)
        listing = self.listing.in_any_order() if is_any_order else self.listing
        return DatasetPipeline(
            # Without `classes`, labels that are text would become numbers.
            DatasetSource(listing, listed, graph, dataset, self.notes, classes=()),
            steps,
            batch_steps=batch_steps,
            shuffle=self.shuffled,
            batch_size=self.batching.size if self.batching else None,
            drop_remainder=bool(self.batching and self.batching.drops),
            take=self.limit,
        )
