"""The arithmetic of the weighted orders."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline_server.core.keyed import RandomKeys
from feedline_server.pipelines.sampling.orders import GroupTurnsOrder, SampleWeightsOrder

SEEDS = st.integers(0, 2**64 - 1)


def in_turns(shares, sizes):
    return GroupTurnsOrder(np.divide(shares, sum(shares)), np.cumsum(sizes) - sizes, np.array(sizes))


def by_weight(weights, groups=None):
    ids = np.arange(len(weights))
    return SampleWeightsOrder(ids, np.array(weights, float), 0 * ids if groups is None else groups)


def epochs(order, size, count, seed=0):
    return np.array([order.ids(RandomKeys(seed, epoch, np.arange(size)), size) for epoch in range(count)])


def test_the_values_that_saved_states_rely_on_never_change():
    keys = RandomKeys(7, 3, np.array([0, 1, 2, 9]))
    assert in_turns([1, 1, 1], [1, 3, 6]).ids(keys, 10).tolist() == [8, 3, 0, 1]
    assert in_turns([7, 2, 1], [10**6, 300, 5]).ids(keys, 1_000_305).tolist() == [979509, 1000105, 639625, 1000141]
    assert in_turns([1, 2], [10**12, 10**9]).ids(keys, 10**12 + 10**9).tolist() == [
        325770831187,
        1000043504148,
        1000182574614,
        1000948802953,
    ]
    assert by_weight(range(1, 11)).ids(keys, 10).tolist() == [2, 9, 7, 4]
    assert by_weight(range(1, 5001)).ids(keys, 5000).tolist() == [4545, 3492, 3788, 1237]
    assert (in_turns([7, 3], [5, 5]).fingerprint, by_weight([1, 2, 3]).fingerprint) == (
        "f257f6beaa81ac4e13a43999",
        "9b5c51a6bfbe0e0c9c42c557",
    )
    assert keys.beta("mixup 0 share", 0.2).tolist() == pytest.approx(
        [0.00108232457043, 0.22364925467, 0.503904631605, 0.00500444582353], rel=1e-9
    )


@given(st.lists(st.tuples(st.sampled_from([1, 1, 1, 2, 7, 0.01]), st.integers(1, 60)), min_size=1, max_size=9), SEEDS)
def test_groups_have_their_shares_all_along_and_repeat_no_sample_early(groups, seed):
    shares, sizes = zip(*groups, strict=True)
    ids = epochs(in_turns(shares, sizes), sum(sizes), 4, seed).ravel()
    for share, size, end in zip(shares, sizes, np.cumsum(sizes), strict=True):
        inside = (end - size <= ids) & (ids < end)
        assert np.abs(np.cumsum(inside) - np.arange(1, len(ids) + 1) * share / sum(shares)).max() < 4
        own = ids[inside].tolist()
        assert all(len(set(part := own[start : start + size])) == len(part) for start in range(0, len(own), size))


@pytest.mark.parametrize(
    "order", [in_turns([5, 2, 2], [900, 90, 10]), by_weight(range(1, 1001))], ids=["turns", "weight"]
)
@pytest.mark.parametrize("epoch", [0, 10**9, 2**64 - 1])
def test_a_position_needs_none_of_those_before_it(order, epoch):
    keys, some = RandomKeys(1, epoch, np.arange(1000)), np.array([999, 3, 500])
    ids = order.ids(keys, 1000)
    assert np.array_equal(order.ids(keys[some], 1000), ids[some])
    assert not len(order.ids(keys[:0], 1000))
    for other in (RandomKeys(2, epoch, keys.positions), RandomKeys(1, epoch ^ 1, keys.positions)):
        assert (order.ids(other, 1000) == ids).mean() < 0.05


@pytest.mark.parametrize("size", [2, 3, 4])
def test_even_a_few_classes_or_samples_come_in_all_orders_alike(size):
    keys = RandomKeys(0, 0, np.arange(size * 24_000))
    for order in (in_turns([1] * size, [1] * size), in_turns([1], [size])):
        counts = np.array(list(Counter(map(tuple, order.ids(keys, 10**6).reshape(-1, size).tolist())).values()))
        assert len(counts) == np.prod(range(1, size + 1))
        assert np.abs(counts / counts.mean() - 1).max() < 0.15


def test_unequal_shares_follow_no_pattern_that_a_rank_could_fall_into():
    rare = in_turns([3, 1], [1, 1]).ids(RandomKeys(0, 0, np.arange(16_000)), 16_000).reshape(-1, 8)
    assert rare.mean() == 0.25
    assert np.abs(rare.mean(axis=0) - 0.25).max() < 0.04


@given(st.lists(st.floats(1e-9, 1e3), min_size=1, max_size=200), SEEDS)
def test_a_sample_and_a_group_come_as_often_as_is_due_rounded_up_or_down(weights, seed):
    due, groups = np.divide(weights, sum(weights)) * len(weights), np.arange(len(weights)) % 3
    for ids in epochs(by_weight(weights, groups), len(weights), 3, seed):
        counts = np.bincount(ids, minlength=len(weights))
        assert np.abs(counts - due).max() < 1 + 1e-9
        assert np.abs(np.bincount(groups, counts - due)).max() < 1 + 1e-9


def test_light_samples_are_not_left_out_for_long_nor_by_their_place():
    weights = np.array([0.1, 0.5, 0.5, 2.9] * 100)
    counts = np.array([np.bincount(ids, minlength=400) for ids in epochs(by_weight(weights), 400, 100)])
    assert np.abs(counts.mean(axis=0) - weights).max() < 0.04
    assert counts.reshape(5, 20, 400).any(axis=1).all()
    assert np.abs(counts[:, 1::4].sum(axis=1) - 50).max() < 25


@pytest.mark.parametrize("alpha", [0.05, 0.2, 1.0, 8.0])
def test_beta_draws_have_numpys_distribution(alpha):
    mine, theirs = (
        RandomKeys(0, 0, np.arange(40_000)).beta("a", alpha),
        np.random.default_rng(0).beta(alpha, alpha, 40_000),
    )
    cuts = [1e-6, 0.001, *np.linspace(0.02, 0.98, 25), 0.999]
    assert np.abs(np.sort(mine).searchsorted(cuts) - np.sort(theirs).searchsorted(cuts)).max() < 0.015 * 40_000
    assert 0 <= mine.min() <= mine.max() <= 1
