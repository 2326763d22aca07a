"""Runs a dataset's maps with keyed draws, and as TensorFlow runs them."""

import numpy as np

from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.user_code.tf_draws import Streams, captured_in, key_draws
from feedline_server.user_code.tf_draws_state import functions_of, state_in

tf = import_tensorflow()


def mapped(*functions):
    """Returns a dataset whose first map takes a number, and each other map the result of the one before."""
    dataset = tf.data.Dataset.range(10**6)
    for function in functions:
        dataset = dataset.map(tf.autograph.experimental.do_not_convert(function))
    return dataset


def graph_of(dataset):
    variant = tf.data.experimental.to_variant(dataset)
    serialized = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=1)
    graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
    return graph, [node for node in graph.node if node.op == "MapDataset"]


def direct(dataset, count):
    return tf.nest.flatten(next(dataset.batch(count).as_numpy_iterator()))


def keyed(dataset, count, first=0):
    """Returns the fields of `count` elements. The seeds are consecutive, which is the hardest case for independence."""
    numbers = np.arange(first, first + count)
    seeded = tf.data.Dataset.from_tensor_slices((numbers, np.column_stack([numbers, np.full(count, 7)])))
    graph, (runner,) = graph_of(seeded.map(tf.autograph.experimental.do_not_convert(lambda number, _: number)))
    (original, maps), captured, streams = graph_of(dataset), captured_in(dataset), Streams()
    (chain,) = graph.library.function
    tensors, seed = [chain.signature.input_arg[0].name], chain.signature.input_arg[1].name
    for index, node in enumerate(maps):
        name = node.attr["f"].func.name
        name = key_draws(original.library, name, captured[name], streams).name
        assert state_in(original.library, name) is None
        signature = functions_of(original.library)[name].signature
        call = chain.node_def.add(name=f"map{index}", op="PartitionedCall", input=[*tensors, seed])
        call.attr["f"].func.name = name
        call.attr["Tin"].list.type[:] = [each.type for each in signature.input_arg]
        call.attr["Tout"].list.type[:] = [each.type for each in signature.output_arg]
        tensors = [f"{call.name}:output:{output}" for output in range(len(signature.output_arg))]
    del chain.signature.output_arg[:]
    chain.ret.clear()
    for index, (tensor, result) in enumerate(zip(tensors, signature.output_arg, strict=True)):
        chain.ret[chain.signature.output_arg.add(name=f"result{index}", type=result.type).name] = tensor
    for key in ("output_types", "output_shapes"):
        runner.attr[key].CopyFrom(maps[-1].attr[key])
    runner.ClearField("experimental_type")
    graph.library.function.extend(original.library.function)
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return direct(tf.data.experimental.from_variant(variant, dataset.element_spec), count)


def distance(first, second):
    """Returns the Kolmogorov-Smirnov statistic of two samples of one size, scaled so that equal distributions exceed
    2.7 once in a million."""
    first, second = np.sort(first), np.sort(second)
    points = np.concatenate([first, second])
    gaps = np.searchsorted(first, points, "right") - np.searchsorted(second, points, "right")
    return np.abs(gaps).max() / np.sqrt(2 * len(first))


def equals(fields):
    """Labels each column of the fields with the index of the first column that equals it."""
    columns = _columns(fields).tolist()
    return [columns.index(column) for column in columns]


def groups(fields):
    """Returns `equals(fields)`, and checks that all columns that differ are uncorrelated."""
    columns, labels = _columns(fields), equals(fields)
    correlations = np.atleast_2d(np.corrcoef(columns[sorted(set(labels))]))
    assert np.abs(correlations - np.eye(len(correlations))).max() < 5.5 / np.sqrt(columns.shape[1])
    return labels


def _columns(fields):
    return np.concatenate([field.reshape(len(field), -1) for field in fields], 1).T
