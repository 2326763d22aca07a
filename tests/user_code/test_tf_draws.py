import numpy as np
import pytest

from feedline_server.core.errors import PipelineError
from feedline_server.user_code.tf_draws import captured_in, key_draws
from feedline_server.user_code.tf_draws_state import state_in
from feedline_server.user_code.tf_draws_twins import GENERATOR_OPS, SEEDED_OPS, op_definition
from feedline_server.user_code.tf_graphs import is_random
from tests.user_code.keyed import direct, distance, equals, graph_of, groups, keyed, mapped, tf

BOX = {"image_size": [90, 120, 3], "bounding_boxes": [[[0.1, 0.2, 0.6, 0.9]]], "area_range": [0.1, 0.8]}
traced = tf.function(autograph=False)


def uniform(seed=None, shape=()):
    return tf.random.uniform(shape, seed=seed)


def turns(function, count=2):
    turn = tf.autograph.experimental.do_not_convert(lambda _: function())
    return tf.map_fn(turn, tf.zeros(count), parallel_iterations=1)


def rewritten(function):
    dataset = mapped(function)
    graph, (node,) = graph_of(dataset)
    name = node.attr["f"].func.name
    return graph.library, name, key_draws(graph.library, name, captured_in(dataset)[name])


def plain_draws(_):
    normal = tf.raw_ops.ParameterizedTruncatedNormal
    return (
        tf.random.uniform([2], -1, 3, seed=1),
        tf.random.uniform(tf.constant([2], tf.int64), 2, 9, tf.int64, seed=2),
        tf.random.normal([], 3, 2, tf.float64, seed=3),
        tf.random.truncated_normal([2], seed=4),
        normal(shape=[2, 3], means=[0.0, 9.0], stdevs=[1.0, 3.0], minvals=[-1.0, 8.0], maxvals=[2.0, 20.0], seed=5),
        normal(shape=[3], means=1.0, stdevs=2.0, minvals=0.0, maxvals=4.0, seed=6),
        tf.random.gamma([3], [0.5, 7.0], seed=7),
        tf.random.poisson([3], [0.5, 30.0], tf.int32, seed=8),
        tf.random.categorical([[0.0, 1.0, 2.0], [3.0, 0.0, 0.0]], 2, tf.int32, seed=9),
        tf.random.shuffle(tf.reshape(tf.range(8), [4, 2]), seed=10),
        tf.strings.to_number(tf.random.shuffle(["1", "2", "3"], seed=11)),
        tf.image.random_crop(tf.reshape(tf.range(36), [6, 6]), [2, 1], seed=12),
        tf.image.random_flip_left_right([[[0], [1]]], seed=13),
        tf.image.random_brightness([[[0.5]]], 0.3, seed=14),
        tf.nn.dropout([1.0, 2.0], 0.3, seed=15),
        *tf.image.sample_distorted_bounding_box(**BOX, min_object_covered=0.7, seed=16),
        *tf.raw_ops.SampleDistortedBoundingBox(**BOX, min_object_covered=0.7, seed=17),
    )


def assert_equal_distributions(dataset, count=1000):
    for index, (ours, theirs) in enumerate(zip(keyed(dataset, count), direct(dataset, count), strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        pairs = zip(ours.reshape(count, -1).T, theirs.reshape(count, -1).T, strict=True)
        assert max(distance(*pair) for pair in pairs) < 2.7, index


def test_every_op_keeps_its_distribution():
    assert_equal_distributions(mapped(plain_draws))


@pytest.mark.heavy
def test_a_generator_keeps_its_distributions():
    generator = tf.random.Generator.from_seed(1)

    def draws(_):
        raw, state = tf.raw_ops, {"resource": generator.state.handle, "algorithm": 1, "shape": [2]}
        raw.RngSkip(resource=generator.state.handle, algorithm=1, delta=3)
        return (
            generator.normal([2], 1.0, 3.0),
            generator.truncated_normal([]),
            generator.uniform([], 3, 8, tf.int32),
            generator.binomial([3, 2], [5.0, 40.0], [0.2, 0.7]),
            tf.random.stateless_uniform([], generator.make_seeds()[:, 0]),
            raw.StatefulUniform(**state),
            raw.StatefulUniformInt(**state, minval=2, maxval=6),
            raw.StatefulUniformFullInt(**state),
            raw.StatefulStandardNormalV2(**state),
            raw.StatefulTruncatedNormal(**state),
        )

    assert_equal_distributions(mapped(draws))


def test_every_stateful_op_with_a_seed_has_a_twin_or_is_refused():
    definitions = filter(None, map(op_definition, dir(tf.raw_ops)))
    seeded = {op.name for op in definitions if op.is_stateful and any(each.name == "seed2" for each in op.attr)}
    others = {op for op in seeded - SEEDED_OPS.keys() if not is_random(op) and not op.startswith("Cudnn")}
    assert others == {"AllCandidateSampler", "RandomShuffleQueue", "RandomShuffleQueueV2"}  # `state_in` finds these.
    generators = {op for op in dir(tf.raw_ops) if op.startswith(("Stateful", "Rng"))}
    assert generators - GENERATOR_OPS.keys() == {"StatefulPartitionedCall", "RngSkip"}


def test_draws_depend_only_on_the_seed():
    dataset = mapped(lambda _: (uniform(), tf.raw_ops.NonDeterministicInts(shape=[], dtype=tf.int64)))
    whole, part = keyed(dataset, 40), keyed(dataset, 10, first=30)
    assert all(len(set(column)) == 40 for column in whole)
    np.testing.assert_equal([column[30:] for column in whole], part)


def test_ops_calls_branches_turns_and_maps_draw_independently():
    shared = traced(uniform)

    def draws(number):
        def until_small():
            return tf.while_loop(lambda count: uniform() < 0.7, lambda count: (count + 1,), [0.0])[0]

        chosen = tf.switch_case(tf.cast(number % 2, tf.int32), [shared, uniform])
        loops = turns(shared), turns(lambda: turns(shared, 3), 3), until_small(), until_small()
        return uniform(), uniform(), shared(), shared(), tf.cond(number > 5, shared, shared), chosen, *loops

    labels = groups(keyed(mapped(draws, lambda *before: (*before, uniform(), shared())), 300))
    assert labels == list(range(21))


def test_ops_with_one_seed_are_in_step_where_tensorflow_keeps_them_so():
    shared = traced(lambda: uniform(1))

    def sometimes(seed):
        return tf.cond(uniform(seed) < 0.5, lambda: uniform(1), lambda: 0.5)

    def draws(number):
        straight = uniform(1), uniform(1), shared(), tf.cond(number >= 0, shared, shared), uniform(2), uniform(1, [3])
        return *straight, turns(shared), turns(shared), sometimes(3), sometimes(3), sometimes(4)

    dataset = mapped(draws, lambda *before: (*before, uniform(2)))
    expected = [0, 0, 0, 0, 4, 5, 6, 7, 8, 9, 8, 9, 12, 12, 14, 4]
    assert groups(keyed(dataset, 300)) == expected
    assert equals(direct(dataset, 20)) == expected


def test_an_image_and_its_mask_are_flipped_and_cropped_alike():
    def augment(pixels):
        flipped = tf.image.random_flip_left_right(pixels, seed=1)
        return tf.image.random_crop(flipped, [2, 2, pixels.shape[2]], seed=1)[..., 0]

    mask = np.arange(25).reshape(5, 5, 1)
    images, masks = keyed(mapped(lambda _: (augment(tf.tile(mask, [1, 1, 3])), augment(tf.constant(mask)))), 200)
    np.testing.assert_equal(images, masks)
    assert len(np.unique(images, axis=0)) > 16


def test_a_global_seed_relates_ops_as_in_tensorflow():
    tf.random.set_seed(5)
    try:
        dataset = mapped(lambda _: (uniform(), uniform(), uniform(9), uniform(9)), lambda *old: (*old, uniform()))
    finally:
        tf.random.set_seed(None)
    assert groups(keyed(dataset, 200)) == equals(direct(dataset, 20)) == [0, 1, 2, 2, 0]


def test_generators_are_in_step_if_their_states_are_equal():
    first, same, other = map(tf.random.Generator.from_seed, (1, 1, 2))

    def draws(_):
        return [(each.uniform([]), turns(lambda each=each: each.uniform([]))) for each in (first, same, other)]

    dataset = mapped(lambda number: tuple(draws(number)))
    assert groups(keyed(dataset, 200)) == equals(direct(dataset, 20)) == [0, 1, 2, 0, 1, 2, 6, 7, 8]


def test_names_seeds_and_the_order_of_unrelated_ops_do_not_change_the_draws():
    def make(names, seed):
        def draws(_):
            drawn = {}
            for name in names:
                with tf.name_scope(f"{name}{seed}"):
                    drawn[name] = traced(uniform)() + uniform(seed)
            return drawn

        return mapped(draws)

    np.testing.assert_equal(keyed(make("ab", 1), 5), keyed(make("ba", 2), 5))


@pytest.mark.heavy
def test_draws_compile_with_xla():
    compiled = tf.function(lambda: (uniform(), turns(uniform)), jit_compile=True, autograph=False)
    assert groups(keyed(mapped(lambda _: compiled()), 300)) == [0, 1, 2]


def test_a_function_without_draws_is_left_alone():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [1]), 0)
    weights = tf.Variable([1, 2], dtype=tf.int64)
    library, name, result = rewritten(
        lambda number: (table[tf.as_string(number)], tf.random.stateless_uniform([], weights), weights[number])
    )
    assert (result, state_in(library, name), len(library.function)) == (None, None, 1)


@pytest.mark.parametrize(
    ("change", "op"),
    [
        (lambda count: count.assign_add([1, 1]), "AssignAddVariableOp"),
        (lambda count: count.assign(count + 1), "AssignVariableOp"),
        (lambda count: (tf.random.stateless_uniform([], count), count.assign(count + 1)), "AssignVariableOp"),
        (lambda count: tf.random.stateless_uniform([], count.assign([1, 2])), "AssignVariableOp"),
        (lambda _: traced(lambda: tf.py_function(float, [], tf.float32))(), "EagerPyFunc"),
        (lambda _: tf.numpy_function(float, [], tf.float64, stateful=False), "PyFuncStateless"),
        (lambda _: turns(lambda: tf.cast(tf.timestamp(), tf.float32)), "Timestamp"),
    ],
)
def test_other_state_is_found_by_the_name_of_its_op(change, op):
    count = tf.Variable([0, 0], dtype=tf.int64)
    library, _, result = rewritten(lambda _: (uniform(), change(count)))
    assert (state_in(library, result.name), result.dropped, result.draws) == (op, (), ("RandomUniform",))


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda _: tf.random.uniform_candidate_sampler([[1]], 1, 1, True, 5)[0], "UniformCandidateSampler is random"),
        (lambda _: tf.nn.fractional_max_pool(tf.ones([1, 4, 4, 1]), 1.5)[0], "FractionalMaxPool is random"),
        (lambda _: tf.data.Dataset.range(3).shuffle(3).take(1).get_single_element(), "ShuffleDatasetV3 is random"),
        (lambda _: tf.data.Dataset.range(3).reduce(0.0, lambda *_: uniform()), "inside the op ReduceDataset"),
        (lambda rng: (rng.reset_from_seed(3), rng.normal([]))[1], "RngReadAndSkip draws from a tf.random.Generator"),
    ],
)
def test_a_draw_that_cannot_be_keyed_is_refused(draw, message):
    generator = tf.random.Generator.from_seed(1)
    with pytest.raises(PipelineError, match=message):
        rewritten(lambda _: draw(generator))
