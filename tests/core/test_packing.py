"""Plans place each token once, and whole documents leave little room."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline_server.core import packing
from feedline_server.core.fingerprint import digest
from feedline_server.core.packing import plan_rows


def plan_of(lengths, width, *, split, shuffle=True):
    return plan_rows(np.asarray(lengths), np.array([0, len(lengths)]), width, split=split, shuffle=shuffle)


def rows_of(plan):
    pieces = list(zip(*(column.tolist() for column in plan[:3]), strict=True))
    return [pieces[start:stop] for start, stop in pairwise(plan.row_bounds)]


@settings(max_examples=25)
@given(
    st.lists(st.lists(st.integers(0, 40), max_size=30), min_size=1, max_size=3).filter(any),
    st.integers(2, 300),
    st.booleans(),
    st.booleans(),
    st.sampled_from([1, 7, 1000]),
)
def test_each_token_is_in_one_row_of_its_own_source(sources, width, split, shuffle, window):
    lengths, bounds = np.concatenate(sources).astype(np.int64), np.cumsum([0, *map(len, sources)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "_WINDOW", window)
        plan = plan_rows(lengths, bounds, width, split=split, shuffle=shuffle)
    rows = rows_of(plan)
    assert plan.source_bounds[-1] == len(rows)
    for documents, numbers in zip(pairwise(bounds), pairwise(plan.source_bounds), strict=True):
        own = rows[slice(*numbers)]
        tokens = [(number, offset + at) for row in own for number, offset, count in row for at in range(count)]
        expected = [(number, at) for number in range(*documents) for at in range(lengths[number])]
        assert (tokens if split and not shuffle else sorted(tokens)) == expected
        filled = [sum(count for *_, count in row) for row in own]
        assert all(0 < count <= width for count in filled)
        if split:
            assert set(filled[:-1]) <= {width}
        else:
            assert all(count == lengths[n] for row in own for n, _, count in row if lengths[n] <= width)


@pytest.mark.parametrize("width", [512, 8192])
@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, count: rng.lognormal(0, 0.35, count),
        lambda rng, count: rng.lognormal(0, 0.9, count),
        lambda rng, count: rng.exponential(1, count),
        lambda rng, count: rng.uniform(0, 2, count),
        lambda rng, count: rng.normal(1, 0.1, count),
        lambda rng, count: rng.normal(rng.choice([0.5, 1.5], count), 0.2),
    ],
    ids=["narrow tail", "wide tail", "exponential", "uniform", "alike", "two kinds"],
)
def test_whole_documents_of_a_quarter_row_fill_99_percent(draw, width):
    sizes = draw(np.random.default_rng(0), 1500)
    lengths = (sizes / sizes.mean() * width / 4).astype(np.int64).clip(1, width)
    assert lengths.sum() / width / len(rows_of(plan_of(lengths, width, split=False))) >= 0.99


@pytest.mark.parametrize("split", [True, False])
def test_neighbours_in_the_source_seldom_share_a_row(split):
    rows = rows_of(plan_of(np.full(2000, 10), 100, split=split))
    assert sum(abs(one[0] - other[0]) == 1 for row in rows for one, other in pairwise(row)) < 20


def test_rows_of_whole_documents_do_not_come_sorted_by_length():
    lengths = np.random.default_rng(0).integers(1, 256, 4000)
    longest = [max(count for *_, count in row) for row in rows_of(plan_of(lengths, 512, split=False))]
    assert abs(np.corrcoef(longest, range(len(longest)))[0, 1]) < 0.15


@pytest.mark.parametrize(
    ("split", "expected"), [(True, "341666310d007e14036d08e2"), (False, "d39bd3fa6a2431633b69e2bf")]
)
def test_plans_never_change_since_saved_states_rely_on_them(split, expected):
    assert digest(*plan_of(np.arange(3000) ** 2 % 131, 512, split=split)) == expected
