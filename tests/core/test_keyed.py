import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline_server.core.keyed import RandomKeys


def order(size, seed=0, epoch=0):
    return RandomKeys(seed, epoch, np.arange(size)).shuffled(size)


def test_the_values_that_saved_states_rely_on_never_change():
    keys = RandomKeys(7, 3, np.array([0, 1, 2, 9]))
    assert keys.shuffled(10).tolist() == [8, 5, 0, 9]
    assert keys.shuffled(1_281_167).tolist() == [228315, 654884, 524944, 451930]
    assert keys.shuffled(10**12).tolist() == [554724904161, 959294405929, 764165541978, 970778329881]
    assert keys.filler(1000, 1).tolist() == [621, 766, 381, 535]
    assert keys.uniform("random_flip 0", 2)[3].tolist() == [0.05843800764327134, 0.21170577363380838]


@given(st.integers(1, 5000) | st.sampled_from([1024, 1025, 4096, 4097]), st.integers(0, 2**64 - 1))
def test_an_order_has_every_sample_once(size, seed):
    assert np.array_equal(np.sort(ids := order(size, seed)), np.arange(size))
    assert (
        RandomKeys(seed, 0, np.array([size // 2])).shuffled(size) == ids[size // 2]
    )  # However many are asked for at once.


@pytest.mark.parametrize("size", [5, 1025])
def test_any_sample_is_as_likely_to_come_first_and_says_nothing_of_the_second(size):
    firsts = np.array([RandomKeys(0, epoch, np.arange(2)).shuffled(size) for epoch in range(4000)])
    for values in (firsts[:, 0], (firsts[:, 1] - firsts[:, 0]) % size):
        counts = np.bincount(values * 5 // size, minlength=5)
        counts = counts[counts > 0]  # Among five samples, the second never equals the first.
        assert len(counts) >= 4
        assert np.abs(counts / counts.mean() - 1).max() < 0.12


def test_batches_from_data_sorted_by_class_mix_as_under_a_true_shuffle():
    def classes_per_batch(ids):
        return np.mean([len(set(batch)) for batch in (ids // 1000).reshape(-1, 100)])

    expected = classes_per_batch(np.random.default_rng(0).permutation(100_000))
    assert classes_per_batch(order(100_000)) == pytest.approx(expected, rel=0.01)


def test_draws_are_uniform_and_independent():
    keys = RandomKeys(0, 0, np.arange(20_000))
    draws = np.hstack([keys.uniform("a", 2), keys.uniform("b", 1), RandomKeys(0, 1, keys.positions).uniform("a", 1)])
    draws = np.hstack([draws, np.roll(draws[:, :1], 1, axis=0)])
    assert np.abs(np.sort(draws, axis=0) - np.linspace(0, 1, len(draws))[:, None]).max() < 0.015
    assert np.abs(np.corrcoef(draws.T) - np.eye(5)).max() < 0.03


def test_a_row_is_offered_each_sample_once_as_a_filler():
    keys = RandomKeys(0, 0, np.array([4]))
    assert sorted(keys.filler(9, probe)[0] for probe in range(9)) == list(range(9))
