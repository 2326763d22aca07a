"""The rules for the ops of a tf.data dataset that order, choose and batch its samples."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Ids
from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.pipelines.loading.tf_parts import AS_IT_IS, Batching, Parts, WholeError
from feedline_server.steps.dataset_ops import Padding
from feedline_server.user_code.tf_dataset_graph import DatasetGraph, has_one_order, kind_of, name_of_op
from feedline_server.user_code.tf_values import array_of

SHUFFLED = "shuffle: each epoch has a new order of all samples, by the stream's seed"
REPEATED = "repeat: an epoch has each sample once, and trainers choose their epochs"


@dataclass(frozen=True)
class OrderRules:
    """Each rule extends the parts of a node's input by that node."""

    graph: DatasetGraph
    unseeded: dict[bytes, int] = field(default_factory=dict)
    """The seeds that have been given to shuffles with one order and no seed."""

    def _shuffle(self, node: Any, before: Parts) -> Parts:
        if (buffer := self.graph.number(node.input[1])) == 1:
            return before
        held = self._held_by(node) * (before.batching.size if before.batching else 1)
        before = before.reaching(lambda count: count + held)
        if not has_one_order(node) or before.shuffled or before.passes != 1 or before.limit:
            return replace(before, shuffled=True).noting(SHUFFLED)
        if before.batching:
            raise WholeError("keeps one order of whole batches")
        seeds = [*map(self.graph.number, node.input[2:4])]
        note = "shuffle: has reshuffle_each_iteration=False, so every epoch has its one order"
        if not any(seeds):  # TensorFlow would draw one, which no other server could know.
            generator = self.graph.input(node.input[-1]).attr["value"].SerializeToString()
            seeds = [0, self.unseeded.setdefault(generator, len(self.unseeded) + 1)]
        return before.selecting(partial(_permutation, buffer, seeds)).noting(note)

    def _held_by(self, shuffle: Any) -> int:
        """Returns how many elements a shuffle holds back. With a negative buffer size, it reads all there are."""
        return buffer - 1 if (buffer := self.graph.number(shuffle.input[1])) > 0 else sys.maxsize

    def _repeat(self, node: Any, before: Parts) -> Parts:
        if (count := self.graph.number(node.input[1])) == 0:
            raise PipelineError("the dataset has no elements")
        if count > 1 and before.passes == 1 and (copies := before.copying(count)):
            return copies.noting(f"repeat: makes {count:,} samples of one element")
        passes = None if count < 0 or before.passes is None else before.passes * count
        return replace(before, passes=passes).noting(REPEATED)

    def _subset(self, node: Any, before: Parts) -> Parts:
        kind, (count, *index) = kind_of(node), map(self.graph.number, node.input[1:])
        if (kind, max(count, -1)) in (("Take", -1), ("Skip", 0), ("Shard", 1)):
            return before
        if before.shuffled and kind != "Take":
            raise PipelineError(
                f"{name_of_op(node)} comes after a shuffle, so it keeps other samples in each epoch, and the parts of "
                "a split leak into each other. Split before the shuffle, or give that reshuffle_each_iteration=False, "
                "and give list_files shuffle=False"
            )
        if count < 0 or (kind != "Take" and (before.limit or before.passes != 1)):
            raise WholeError("comes after a repeat, or after a take that limits the epoch")
        rows = before.batching.size if before.batching else 1
        if kind == "Shard":
            sharded = before.selecting(partial(_shard, count, index[0], rows))
            return sharded.reaching(lambda wanted: (wanted + rows) * count).noting("shard: keeps its samples")
        if kind == "Skip":
            rest = before.selecting(lambda total: range(total)[count * rows :])
            return rest.reaching(lambda wanted: wanted + count * rows).noting("skip: leaves its samples out")
        return self._take(node, before, count, rows)

    def _take(self, node: Any, before: Parts, count: int, rows: int) -> Parts:
        if before.limit and before.passes != 1 and not before.shuffled:
            raise WholeError("comes after a take between two repeats")
        if before.listing.may_be_endless:
            if before.reach is None:
                raise PipelineError(
                    f"{name_of_op(node)} does not tell how much of a generator to read, since a shuffle comes before "
                    f"a flat_map, an interleave or an unbatch. End the generator itself with take, or {AS_IT_IS}"
                )
            before = replace(before, listing=before.listing.cut(before.reach(count * rows)))
        if not before.shuffled:
            before = before.taking(count * rows)
            if before.passes == 1 and not before.limit:
                return before.noting("take: keeps its samples")
            if before.batching and before.batching.drops and not before.limit:
                before = before.selecting(lambda total: range(total - total % rows))
        limited = replace(before, limit=partial(_taken, before, count, rows), passes=1)
        return limited.noting(f"take: limits an epoch to {count * rows:,} samples")

    def _batch(self, node: Any, before: Parts) -> Parts:
        graph, size, paddings = self.graph, self.graph.number(node.input[1]), list[Padding]()
        drops = node.op not in ("BatchDataset", "PaddedBatchDataset") and bool(graph.array(node.input[-1]))
        if before.passes is None:  # An epoch of one sample would never fill a batch.
            before = before.copying(size) or before
        if kind_of(node) == "PaddedBatch":
            shapes, values = node.input[2:][: (count := len(before.specs))], node.input[2 + count :][:count]
            for shape, value in zip(map(graph.array, shapes), map(graph.array, values), strict=True):
                paddings.append(Padding(tuple(None if each < 0 else each for each in shape.tolist()), value))
        is_full = drops or before.passes is None
        # After `repeat`, TensorFlow serves a pass's last samples with the next. In one order, they would never come.
        drops = drops and (before.shuffled or before.passes == 1)
        note = f"{name_of_op(node).split()[0]}: streams have batch_size={size}" + ' and remainder="drop"' * drops
        batching = Batching(size, drops, is_full, paddings, spans_passes=before.passes != 1)
        return replace(before, batching=batching).noting(f"{note}, unless they say otherwise")

    def _unbatch(self, node: Any, before: Parts) -> Parts:
        if not (batching := before.batching) or batching.drops or batching.paddings or before.batch_maps:
            raise WholeError("does more than to undo a batch")
        return replace(before, batching=None, notes=tuple(n for n in before.notes if not n.startswith("batch:")))


def _taken(before: Parts, count: int, rows: int, total: int) -> int:
    """Returns how many samples TensorFlow gives for `take(count)`, where an element has up to `rows` of them."""
    total, wanted = before.limit(total) if before.limit else total, count * rows
    if total and before.batching and not before.batching.drops and not before.batching.spans_passes:
        passes, batches = divmod(count, math.ceil(total / rows))
        wanted = passes * total + batches * rows
    return wanted if total and before.passes is None else min(wanted, total * (before.passes or 0))


def _shard(count: int, index: int, rows: int, total: int) -> range | Ids:
    return range(total)[index::count] if rows == 1 else np.flatnonzero(np.arange(total) // rows % count == index)


def _permutation(buffer: int, seeds: Sequence[int], total: int) -> Ids:
    """Has TensorFlow shuffle the samples' numbers as it would shuffle the samples."""
    tf = import_tensorflow()
    with tf.device("/CPU:0"):
        shuffled = tf.raw_ops.ShuffleDataset(
            input_dataset=tf.data.experimental.to_variant(tf.data.Dataset.range(total)),
            buffer_size=buffer,
            seed=seeds[0],
            seed2=seeds[1],
            output_types=[tf.int64],
            output_shapes=[[]],
            reshuffle_each_iteration=False,
        )
        batches = tf.data.experimental.from_variant(shuffled, tf.TensorSpec([], tf.int64)).batch(1 << 16)
        return np.concatenate([np.arange(0), *map(array_of, batches)])
