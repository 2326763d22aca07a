"""Turns a `tf.data.Dataset` into a pipeline, or says why that cannot be done."""

from typing import Any

from feedline_server.core.errors import PipelineError
from feedline_server.core.nesting import MisfitError
from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.pipelines.loading.tf_ops import OpReader
from feedline_server.pipelines.loading.tf_parts import AS_IT_IS
from feedline_server.pipelines.pipeline import Pipeline
from feedline_server.sources.tf_listings import Slices
from feedline_server.user_code.tf_dataset_graph import DatasetGraph
from feedline_server.user_code.tf_datasets import Components, is_batched
from feedline_server.user_code.tf_draws import captured_in
from feedline_server.user_code.tf_graphs import Graph
from feedline_server.user_code.tf_values import dense, served_dtype, short_summary


def pipeline_of(dataset: Any) -> Pipeline:
    tf = import_tensorflow()
    try:
        with tf.device("/CPU:0"):
            return _taken_apart(_with_plain_tensors(dataset))
    except MisfitError as error:
        raise PipelineError(f"an element of the dataset cannot be served: {error}") from None
    except tf.errors.OpError as error:
        raise PipelineError(f"the dataset cannot be examined: {short_summary(error)}; {AS_IT_IS}") from None


def _with_plain_tensors(dataset: Any) -> Any:
    tf = import_tensorflow()
    specs = tf.nest.flatten(dataset.element_spec)
    is_spread, plain = type(dataset.element_spec) is tuple, tf.autograph.experimental.do_not_convert
    try:
        if not all(isinstance(spec, tf.TensorSpec) for spec in specs):
            return dataset.map(plain(lambda *parts: tf.nest.map_structure(dense, parts if is_spread else parts[0])))
        for spec in specs:
            served_dtype(spec.dtype)
    except MisfitError as error:
        raise MisfitError(f"a part of it {error}") from None
    return dataset


def _taken_apart(dataset: Any) -> Pipeline:
    tf = import_tensorflow()
    if (graph := Graph.of_dataset(dataset)) is None:
        raise PipelineError(
            "TensorFlow cannot write down the dataset's graph, as after prefetch_to_device or copy_to_device, or when "
            f"it holds more than 2 GiB of arrays. Leave those ops out, read such data from files, or {AS_IT_IS}"
        )
    reader = OpReader(DatasetGraph(graph, captured_in(dataset)))
    parts = reader.parts(reader.graph.last)
    if parts.problem:
        raise PipelineError(
            f"{parts.cached_because}, and the cache cannot hold the dataset up to there: {parts.problem}. "
            f"{parts.advice or 'Move what is random or endless after that op'}, or {AS_IT_IS}"
        )
    if isinstance(parts.listing, Slices) and parts.listing.is_endless:
        raise PipelineError(f"the dataset never ends, because of range (the op RangeDataset). End it, or {AS_IT_IS}")
    if not parts.batching and is_batched(graph):
        cause = parts.cached_because or "zip (the op ZipDataset) joins batches that differ in size or padding"
        raise PipelineError(
            f"{cause}, so the dataset's batches cannot become the stream's. "
            f"{parts.advice or 'End it with batch or padded_batch and maps'}, or {AS_IT_IS}"
        )
    spec = dataset.element_spec
    served = Components.of(tf.nest.pack_sequence_as(spec, range(len(tf.nest.flatten(spec)))))
    return parts.pipeline(served, graph, dataset)
