import numpy as np
import pytest

from tests.user_code.keyed import direct, distance, equals, groups, keyed, mapped, tf

pytestmark = pytest.mark.heavy
keras = pytest.importorskip("keras")
layers = keras.layers
IMAGE = np.random.default_rng(0).uniform(0, 255, (2, 8, 8, 3)).astype(np.float32)


def all_layers():
    """Returns the random image layers, but for AugMix and RandAugment, which combine the others and trace slowly."""
    return [
        layers.CutMix(),
        layers.MixUp(),
        layers.RandomBrightness(0.3),
        layers.RandomColorDegeneration(0.5),
        layers.RandomColorJitter(brightness_factor=0.2, hue_factor=0.2),
        layers.RandomContrast(0.3),
        layers.RandomCrop(5, 5),
        layers.RandomElasticTransform(),
        layers.RandomErasing(),
        layers.RandomFlip(),
        layers.RandomGaussianBlur(),
        layers.RandomGrayscale(),
        layers.RandomHue(0.3),
        layers.RandomInvert(),
        layers.RandomPerspective(),
        layers.RandomPosterization((2, 6)),
        layers.RandomRotation(0.2),
        layers.RandomSaturation(0.3),
        layers.RandomSharpness(0.5),
        layers.RandomShear(0.2, 0.2),
        layers.RandomTranslation(0.2, 0.2),
        layers.RandomZoom(0.3),
        layers.Solarization(threshold_factor=0.5),
    ]


def test_layers_are_in_step_where_they_are_in_tensorflow():
    first, same, other, unseeded = (layers.RandomBrightness(0.2, seed=seed) for seed in (1, 1, 2, None))
    late, again = layers.RandomBrightness(0.2, seed=2), layers.RandomBrightness(0.2, seed=3)

    def draw(layer):
        return layer(tf.fill([1, 1, 1], 128.0))[0, 0, 0]

    def often(layer):
        def in_branch(_):
            return tf.cond(tf.constant(True), lambda: draw(layer), lambda: 0.0)

        called = tf.function(lambda: draw(layer), autograph=False)
        return draw(layer), called(), tf.map_fn(tf.autograph.experimental.do_not_convert(in_branch), tf.zeros(2))

    dataset = mapped(
        lambda _: (*often(first), *often(same), draw(other), draw(unseeded), draw(again)),
        lambda *before: (*before, draw(late), draw(again)),
    )
    assert groups(keyed(dataset, 500)) == equals(direct(dataset, 20)) == [0, 1, 2, 3, 0, 1, 2, 3, 8, 9, 10, 8, 12]


def test_the_global_generator_leaves_no_state():
    keras.random.uniform([])
    dataset = mapped(lambda _: (keras.random.uniform([]), keras.random.normal([]), keras.random.beta([], 2.0, 3.0)))
    before = keyed(dataset, 500)
    direct(dataset, 3)
    np.testing.assert_equal(keyed(dataset, 500), before)
    assert groups(before) == [0, 1, 2]


def test_every_random_image_layer_keeps_its_distribution():
    keras.utils.set_random_seed(0)
    tf.random.set_seed(None)
    chosen = all_layers()
    dataset = mapped(lambda _: tuple(layer(tf.constant(IMAGE))[0, 1, 3, 0] for layer in chosen))
    for layer, ours, theirs in zip(chosen, keyed(dataset, 300), direct(dataset, 300), strict=True):
        assert distance(ours, theirs) < 2.7, layer
        assert (np.ptp(ours) > 0) == (np.ptp(theirs) > 0), layer
