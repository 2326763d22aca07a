"""Takes a tf.data dataset apart, op by op, into what lists its samples, the steps on them, and their order.

Each rule extends the `Parts` of the op's input. An op without a rule, or in a place where its rule does not hold,
goes into the cache with all that comes before it.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import Any

from feedline_server.core.errors import PipelineError
from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.pipelines.loading.tf_order import REPEATED, SHUFFLED, OrderRules
from feedline_server.pipelines.loading.tf_parts import AS_IT_IS, Parts, Stop, WholeError, are_plain
from feedline_server.sources.tf_listings import Cached, RecordFormat, Records, Slices, Zipped
from feedline_server.steps.dataset_ops import MapCall
from feedline_server.user_code.tf_calls import GraphFunction
from feedline_server.user_code.tf_dataset_graph import (
    DatasetGraph,
    has_one_order,
    kind_of,
    name_of_op,
    python_functions,
    specs_of,
)
from feedline_server.user_code.tf_datasets import endlessness, may_be_endless, randomness
from feedline_server.user_code.tf_draws import Streams
from feedline_server.user_code.tf_draws_state import state_in
from feedline_server.user_code.tf_graphs import Graph, inputs_of, is_random
from feedline_server.user_code.tf_values import short_summary

_READERS = ("TFRecord", "TextLine")
_WITHOUT_EFFECT = {
    "Prefetch": "prefetch: the client reads ahead by itself",
    "IgnoreErrors": "ignore_errors: a sample that fails is reported, and left out of its batch",
    **dict.fromkeys(("Options", "AssertCardinality", "MaxIntraOpParallelism", "PrivateThreadPool"), ""),
}
_EXPANDING = {"FlatMap", "Interleave", "LegacyParallelInterleave", "Unbatch"}
# The elements of these ops do not depend on the order of their input, or on how often it repeats.
_ELEMENTWISE = {"Map", "Filter", "Cache", *_EXPANDING, *_WITHOUT_EFFECT}
_LISTS = "lists the samples or their files"
_ADVICE = {
    "DirectedInterleave": "Mix sources with fs.Mix, or weight classes with a pipeline's `sampling`",
    "GroupByWindow": "Use padded_batch, or an fs.TFDataset in a pipeline whose shuffle groups by length",
    "MapAndBatch": "Use map and batch",
    "ParseExample": "Use a map with tf.io.parse_example",
    "Rebatch": "Give the stream that batch_size",
    "ShuffleAndRepeat": "Use shuffle and repeat",
}
_ADVICE_AFTER_BATCH = {
    "Filter": "Filter before batch, and use drop_remainder=True for short batches",
    "Map": "Map before batch",
    "Unbatch": "Map before batch, and leave out its padding and drop_remainder",
}


@dataclass(frozen=True)
class OpReader(OrderRules):
    """Applies the rules to the nodes of one graph."""

    # The graphs of all files of an interleave have the same functions, so their readers share these.
    openers: dict[str, Any] = field(default_factory=dict)
    """Traced calls of the functions that make a dataset of a file's name."""
    keyed: dict[str, tuple[GraphFunction, str | None]] = field(default_factory=dict)
    """Each function with its draws keyed, and an op by which it keeps other state."""
    is_taken: bool = False
    """Whether a `take` follows the nodes that this reader is given."""
    ignores_errors: bool = False
    """Whether an `ignore_errors` follows them."""

    def parts(self, node: Any, *, may_batch: bool = True) -> Parts:
        """Takes apart the dataset that ends in a node. Only its last `batch` can be the stream's."""
        advice = _ADVICE.get(kind := kind_of(node), "")
        try:
            if kind == "Zip":
                return replace(self, ignores_errors=False)._zip(node, may_batch)  # A gap would shift the pairs.
            if kind in ("TensorSlice", "Range", *_READERS):
                return self._listing(kind, node)
            if kind not in (*_RULES, *_WITHOUT_EFFECT) or (kind in ("Batch", "PaddedBatch") and not may_batch):
                raise WholeError("cannot be taken apart")
            may_batch = kind == "Unbatch" or (may_batch and kind not in ("Batch", "PaddedBatch"))
            reader = replace(self, is_taken=True) if kind == "Take" else self
            reader = replace(self, ignores_errors=True) if kind == "IgnoreErrors" else reader
            before = reader.parts(self.graph.input(node.input[0]), may_batch=may_batch)
            advice = _ADVICE_AFTER_BATCH.get(kind, "") if before.batching else ""
            if kind in ("Batch", "PaddedBatch") and not are_plain(before.specs):
                advice = "Make them plain tensors in a map before the batch"
                raise WholeError("gets ragged or sparse tensors, or a type that cannot be served")
            if before.problem:  # This op may yet mend it, as `take` does for an endless input.
                cached = replace(self._cached(node, before.cached_because), advice=before.advice)
                return before if cached.problem and are_plain(before.specs) else cached
            return before.noting(_WITHOUT_EFFECT[kind]) if kind in _WITHOUT_EFFECT else _RULES[kind](self, node, before)
        except WholeError as error:
            return replace(self._cached(node, f"{name_of_op(node)} {error}"), advice=advice)

    # What lists the samples

    def _listing(self, kind: str, node: Any) -> Parts:
        graph, specs = self.graph, specs_of(node)
        if kind == "Range":
            if specs[0].dtype.name != "int64":
                raise WholeError("has another output_type than int64")
            return Parts(Slices([range(*map(graph.number, node.input))]), specs).noting(f"range: {_LISTS}")
        if kind == "TensorSlice":
            if not are_plain(specs):
                raise WholeError("has values that are not plain tensors")
            is_files = "is_files" in node.attr and node.attr["is_files"].b
            listed = "list_files, or a list of files" if is_files else "from_tensor_slices"
            return Parts(Slices([*map(graph.array, node.input)]), specs).noting(f"{listed}: {_LISTS}")
        compression = graph.array(node.input[1]).item().decode().lower() or None
        if compression not in (None, "gzip", "zlib") or (len(node.input) > 3 and graph.array(node.input[3]).any()):
            raise WholeError("has a compression or byte offsets that Feedline does not read")
        paths = [os.fsdecode(path.removeprefix(b"file://")) for path in graph.array(node.input[0]).flat]
        how = "are unpacked once, into an index" if compression else "are indexed, and read where they lie"
        records = Records.of_files(RecordFormat(kind == "TextLine", compression), paths)
        return Parts(records, specs).noting(f"{kind}Dataset: the records {how}")

    def _zip(self, node: Any, may_batch: bool) -> Parts:
        branches = [self.parts(self.graph.input(each), may_batch=may_batch) for each in inputs_of(node)]
        if any(branch.shuffled for branch in branches):
            raise PipelineError(
                f"{name_of_op(node)} joins a dataset that is shuffled, so its pairs depend on TensorFlow's order. "
                f"Shuffle after the zip or the enumerate, and give list_files shuffle=False. For MixUp, pair the "
                f"rows of one batch in a map; or {AS_IT_IS}"
            )
        if len({each.batching and (each.batching.size, bool(each.batching.paddings)) for each in branches}) > 1:
            return self._zip(node, may_batch=False)
        if any(branch.passes != 1 or branch.limit for branch in branches):
            raise WholeError("joins a dataset that is repeated")
        if any(branch.stops for branch in branches):
            raise WholeError("joins a dataset that is filtered or cached")
        if any(branch.problem for branch in branches):
            raise WholeError("joins a dataset that cannot be taken apart")
        if any(branch.listing.may_be_endless for branch in branches):
            raise WholeError("joins a generator")
        listings, specs = [branch.listing for branch in branches], list[Any]()
        maps, batch_maps, batched = list[MapCall](), list[MapCall](), 0
        for branch, tensor in zip(branches, inputs_of(node), strict=True):
            maps += [replace(call, first=len(specs) + call.first) for call in branch.maps]
            batch_maps += [replace(call, first=batched + call.first) for call in branch.batch_maps]
            specs += branch.specs
            batched += len(specs_of(self.graph.input(tensor)))
        slices = [listing for listing in listings if isinstance(listing, Slices)]
        merged = Slices([column for listing in slices for column in listing.columns])
        widths = [branch.listed for branch in branches]
        notes = [note for branch in branches for note in branch.notes]
        zipped = Parts(merged if slices == listings else Zipped(listings, widths), specs, sum(widths))
        if batchings := [branch.batching for branch in branches if branch.batching]:
            paddings = [padding for each in batchings for padding in each.paddings]
            zipped = replace(zipped, batching=replace(max(batchings, key=attrgetter("drops")), paddings=paddings))
        zipped = replace(zipped, maps=(*maps,), batch_maps=(*batch_maps,), draws=any(each.draws for each in branches))
        return zipped.noting(*notes, "zip: joins the samples that have the same number")

    def _files(self, node: Any, before: Parts) -> Parts:
        """Takes apart the dataset of each file, for `interleave` and `flat_map`."""
        graph, tf, files = self.graph, import_tensorflow(), before.listing
        kinds = {kind_of(inner) for inner in graph.graph.within(node)}
        if "Generator" in kinds:
            return self._cached(node, "from_generator (the op GeneratorDataset) runs Python")
        if kinds.isdisjoint(_READERS):
            raise WholeError("cannot be taken apart, since it reads no TFRecords or lines of text")
        function = graph.function(node)
        if not isinstance(files, Slices) or files.is_endless or not len(files) or before.stops or before.batching:
            raise WholeError("does not get a plain list of files")
        own = (each for each in graph.graph.functions[function.name].nodes.values() if "Dataset" not in each.op)
        may_differ = any(_is_changeable(inner.op) for each in own for inner in graph.graph.within(each))
        if before.limit or before.draws or may_differ:
            raise WholeError("chooses or reads its files in a way that may differ from pass to pass")
        if function.name not in self.openers:
            self.openers[function.name] = tf.function(
                lambda row, captured: replace(function, captured=captured)(row)[0], autograph=False
            )
        name_file, parts = tf.function(partial(_through, before.maps), autograph=False), list[Parts]()
        for number in range(len(files)):
            row = [tf.constant(*value) for value in files.row(number)]
            try:
                made = self.openers[function.name](name_file(row) if before.maps else row, function.captured)
            except tf.errors.OpError as error:
                raise PipelineError(f"{name_of_op(node)} failed on input {number}: {short_summary(error)}") from None
            if (inner := Graph.of_variant(made)) is None:
                raise WholeError("makes a dataset that cannot be examined")
            reader = replace(self, graph=DatasetGraph(inner))
            parts.append(part := reader.parts(reader.graph.last, may_batch=False))
            if not isinstance(part.listing, Records) or part.stops or part.limit or part.passes != 1:
                raise WholeError("does more with each file than to skip, take, shuffle and map its records")
        listings = [part.listing for part in parts if isinstance(part.listing, Records)]
        maps = {tuple((call.function.name, *call.captured) for call in part.maps) for part in parts}
        if len(maps) > 1 or len({listing.format for listing in listings}) > 1:
            raise WholeError("treats the records of each file differently")
        cycle, block, notes = 1, 1, parts[0].notes
        if kind_of(node) == "Interleave":
            cycle, block = map(graph.number, node.input[1 + len(graph.captures(node)) :][:2])
            if cycle < 1:
                raise WholeError("does not say how many files it reads at once")
            notes = (f"interleave: gives the unshuffled order, with cycle_length={cycle}", *notes)
        shuffled = before.shuffled or any(part.shuffled for part in parts)
        listing = Records.interleaved(listings, cycle, block)
        joined = replace(parts[0], listing=listing, shuffled=shuffled, passes=before.passes, notes=())
        return joined.noting(*before.notes, *(note for note in notes if not note.endswith(_LISTS)))

    def _cached(self, node: Any, because: str) -> Parts:
        """Has the cache read the dataset that ends in a node. Shuffling and repeating are left to the order."""
        lifted, at, is_reshuffled = dict[str, str](), node, False
        held, expands, is_bounded = 0, False, True
        while (kind := kind_of(at)) in (*_ELEMENTWISE, "Shuffle", "Repeat"):
            if kind == "Shuffle" or (kind == "Repeat" and self.graph.number(at.input[1]) < 0):
                lifted[at.name] = kind
            if kind == "Shuffle":
                is_reshuffled |= not has_one_order(at)
                held, is_bounded = held + self._held_by(at), not expands
            expands |= kind in _EXPANDING
            at = self.graph.input(at.input[0])
        if not is_reshuffled:  # A later `take` may be one part of a split, which needs that one order.
            lifted = {name: kind for name, kind in lifted.items() if kind != "Shuffle"}
        dataset, specs = self.graph.dataset(node, lifted), specs_of(node)
        dataset = dataset.ignore_errors(log_warning=True) if self.ignores_errors else dataset
        graph = Graph.of_dataset(dataset)
        assert graph is not None
        python, problem = python_functions(graph), None
        if cause := randomness(graph):
            problem = f"it is random, because of {cause}"
        elif cause := endlessness(graph):
            problem = f"it never ends, because of {cause}"
        elif not are_plain(specs):
            problem = "its elements are not plain tensors"
        elif python is None:
            problem = "its Python code cannot be found, as fs.TFDataset(function) would find it"
        cached = Cached(f"the dataset up to {because.split(' (')[0]}", dataset, python or (), may_be_endless(graph))
        shuffled, repeated = "Shuffle" in lifted.values(), "Repeat" in lifted.values()
        parts = Parts(cached, specs, shuffled=shuffled, passes=None if repeated else 1, cached_because=because)
        if shuffled:
            parts = parts.reaching(lambda count: count + held) if is_bounded else replace(parts, reach=None)
        note = f"{because}, so the dataset up to there is read once, into the cache"
        note += ", without the elements that fail" * self.ignores_errors
        return replace(parts, problem=problem).noting(note, SHUFFLED * shuffled, REPEATED * repeated)

    # Functions

    def _call(self, node: Any, specs: Sequence[Any]) -> tuple[MapCall, GraphFunction]:
        """Returns a node's function, and that function with its draws keyed."""
        function = self.graph.function(node)
        if function.name not in self.keyed:
            try:
                keyed = function.keyed(Streams())
            except PipelineError as error:
                raise PipelineError(f"{name_of_op(node)}: {error}; or {AS_IT_IS}") from None
            self.keyed[function.name] = keyed, state_in(keyed.library(), keyed.name)
        keyed, op = self.keyed[function.name]
        if op:
            raise WholeError(f"{'runs Python' if 'PyFunc' in op else 'keeps state'} in the op {op}")
        return MapCall(function, [*map(self.graph.digest_of, self.graph.captures(node))], specs), keyed

    def _map(self, node: Any, before: Parts) -> Parts:
        if self.graph.is_identity(node):
            return before
        call, keyed = self._call(node, specs := specs_of(node))
        reads_variables = "ReadVariableOp" in keyed.ops()
        draws = keyed.draws
        note = f"map: runs on each {'batch' if before.batching else 'sample'}"
        note += f", with the draws of {', '.join(draws)} keyed by seed, epoch and position" * bool(draws)
        note += ", with its variables as they were at the start" * reads_variables
        before = replace(before, draws=before.draws or bool(draws)).noting(note)
        if before.batching:
            if any(spec.shape.rank and spec.shape[0] not in (None, before.batching.size) for spec in specs):
                raise WholeError("changes the number of a batch's rows")
            return replace(before, batch_maps=(*before.batch_maps, call))
        return replace(before, maps=(*before.maps, call), specs=specs)

    def _filter(self, node: Any, before: Parts) -> Parts:
        if before.batching or before.limit:
            raise WholeError(f"comes after {'batch' if before.batching else 'a take that limits the epoch'}")
        if self.is_taken and before.listing.may_be_endless:  # Only the filter can tell how much of it is needed.
            raise WholeError("comes between a generator and a take")
        tf = import_tensorflow()
        predicate, _ = self._call(node, [tf.TensorSpec([], tf.bool)])
        stop = Stop("filter", (*before.maps, predicate))
        return replace(before, stops=(*before.stops, stop)).noting("filter: is decided once for each sample")

    def _cache(self, node: Any, before: Parts) -> Parts:
        if before.draws or (before.limit and before.shuffled):
            raise PipelineError(
                f"{name_of_op(node)} comes after a random {'map' if before.draws else 'take'}, so every epoch would "
                f"get the same draws. Put it before that, or {AS_IT_IS}"
            )
        if not before.maps:
            return before.noting("cache: is not needed, since no map of single samples comes before it")
        if not are_plain(before.specs):
            return before.noting("cache: is left out, since the samples are not plain tensors there")
        stop = Stop("cache", before.maps, before.specs)
        return replace(before, stops=(*before.stops, stop), maps=()).noting("cache: keeps the samples on disk")


_RULES: dict[str, Callable[[OpReader, Any, Parts], Parts]] = {
    **dict.fromkeys(("FlatMap", "Interleave"), OpReader._files),
    **dict.fromkeys(("Take", "Skip", "Shard"), OpReader._subset),
    **dict.fromkeys(("Batch", "PaddedBatch"), OpReader._batch),
    "Unbatch": OpReader._unbatch,
    "Map": OpReader._map,
    "Filter": OpReader._filter,
    "Cache": OpReader._cache,
    "Shuffle": OpReader._shuffle,
    "Repeat": OpReader._repeat,
}


def _is_changeable(op: str) -> bool:
    return "Dataset" not in op and (is_random(op) or "PyFunc" in op)


def _through(maps: Sequence[MapCall], row: list[Any]) -> list[Any]:
    for call in maps:
        row = call(row, None)
    return row
