"""Builds the graphs that map a TensorFlow function over the rows of a slice."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from feedline_server.host.tensorflow import import_tensorflow

_ROWS_AHEAD = 3


def map_rows(
    function: Callable[..., list[Any]], columns: Sequence[Any], how: Literal["ahead", "apart", "inline", "loop"]
) -> list[Any]:
    """Adds ops to the graph being traced that map `function` over the rows of `columns`.

    A result of a fixed shape comes back stacked. Any other must have one axis, and its rows come back joined.

    Args:
        how: With "apart", tf.data hands each row to TensorFlow's thread pool, which costs several times as much as a
            small row's work. With "inline", it runs each row on its own thread, where a branch, a loop or a call fails
            or hangs. "loop" is a loop in the graph, for small rows and functions that cannot run inline.
            "ahead" is like "apart", but the pool has the next row before it has finished one, and so does not spin.
    """
    tf, given = import_tensorflow(), list[Any]()

    def batchable(*row: Any) -> list[Any]:
        given[:] = function(*row)
        wrap = tf.raw_ops.OptionalFromValue
        return [each if each.shape.is_fully_defined() else wrap(components=[each]) for each in given]

    rows = tf.data.Dataset.from_tensor_slices(tuple(columns))
    traced = tf.function(batchable, autograph=False).get_concrete_function(*rows.element_spec)
    specs = [tf.TensorSpec(result.shape, result.dtype) for result in traced.structured_outputs]
    if how == "loop":
        mapped = tf.map_fn(lambda row: traced(*row), list(columns), fn_output_signature=specs, parallel_iterations=1)
    else:
        ahead = partial(tf.raw_ops.ParallelMapDatasetV2, num_parallel_calls=_ROWS_AHEAD, deterministic="true")
        # These are the ops of `Dataset.map`, which has no argument for "inline".
        dataset = (ahead if how == "ahead" else tf.raw_ops.MapDataset)(
            input_dataset=tf.data.experimental.to_variant(rows),
            other_arguments=traced.captured_inputs,
            f=traced,
            output_types=[spec.dtype for spec in specs],
            output_shapes=[spec.shape for spec in specs],
            use_inter_op_parallelism=how != "inline",
            preserve_cardinality=True,
        )
        if how == "ahead":  # Rows keep all cores busy, so dividing one op among threads only costs.
            dataset = tf.raw_ops.MaxIntraOpParallelismDataset(
                input_dataset=dataset,
                max_intra_op_parallelism=1,
                output_types=[spec.dtype for spec in specs],
                output_shapes=[spec.shape for spec in specs],
            )
        batches = tf.data.experimental.from_variant(dataset, tuple(specs)).batch(tf.shape(columns[0], tf.int64)[0])
        mapped = batches.get_single_element()
    results = zip(mapped, given, strict=True)
    return [_joined(column, each.dtype) if column.dtype == tf.variant else column for column, each in results]


def _joined(optionals: Any, dtype: Any) -> Any:
    """Joins the tensors in a batch of optionals. `ragged_batch` takes many times as long, as it copies item by item."""
    tf = import_tensorflow()

    def add(row: Any, parts: Any) -> tuple[Any, Any]:
        (part,) = tf.raw_ops.OptionalGetValue(optional=optionals[row], output_types=[dtype], output_shapes=[[None]])
        return row + 1, parts.write(row, part)

    empty = tf.TensorArray(dtype, count := tf.size(optionals), infer_shape=False, element_shape=[None])
    return tf.while_loop(lambda row, _: row < count, add, (0, empty), parallel_iterations=1)[1].concat()
