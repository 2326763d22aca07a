"""The arithmetic of an epoch, for every small layout and from every position."""

from dataclasses import replace
from itertools import pairwise, product

import hypothesis
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from feedline import InvalidRequestError
from feedline._protocol.layout import Cursor, Layout

REMAINDERS = ["keep", "pad", "drop"]


@pytest.mark.parametrize(("batch_size", "world_size"), list(product(range(1, 6), range(1, 5))))
def test_steps_deal_each_position_once_and_leave_a_rank_empty_only_if_they_must(batch_size, world_size):
    for count in range(1, 2 * batch_size * world_size + world_size + 2):
        layout = Layout(count, batch_size, 0, world_size)
        ranks = [replace(layout, rank=rank) for rank in range(world_size)]
        for start in range(count):
            cursors = [layout.advance(Cursor(0, start), steps) for steps in range(layout.steps_from(start) + 1)]
            assert [layout.advance(cursor, 1) for cursor in cursors[:-1]] == cursors[1:]
            assert cursors.pop() == (1, 0)

            steps = [[rank.share(cursor.position) for rank in ranks] for cursor in cursors]
            assert [position for step in steps for share in step for position in share] == [*range(start, count)]
            sizes = [[len(share) for share in step] for step in steps]
            assert all(min(step) == max(step) for step in sizes[:-1])
            assert all(step[0] == batch_size for step in sizes[: layout.regular_steps_from(start) - 1])
            assert max(map(max, sizes)) <= batch_size
            has_too_few = count - start < len(steps) * world_size
            assert (0 in sizes[-1]) == layout.needs_filler(start) == has_too_few

            numbers = [layout.step_number(cursor.position) for cursor in cursors]
            assert numbers == [*range(numbers[0], numbers[0] + len(steps))]
            if not start:
                assert (numbers[0], [rank.epoch_share() for rank in ranks]) == (
                    0,
                    [*map(sum, zip(*sizes, strict=True))],
                )


@hypothesis.settings(max_examples=100)
@given(
    st.integers(1, 6), st.integers(1, 4), st.integers(0, 9), st.integers(1, 90), st.sampled_from(REMAINDERS), st.data()
)
def test_steps_stay_within_their_groups_from_any_position(batch_size, world_size, more, count, remainder, data):
    step = batch_size * world_size
    group = step * (more % 3 + 1) if remainder == "drop" else step + more
    assume(remainder != "drop" or count >= step)
    layout = Layout(count, batch_size, 0, world_size, remainder, group_size=group)
    ranks = [replace(layout, rank=rank) for rank in range(world_size)]
    group_of = [min(position // group, max(count // group - 1, 0)) for position in range(count)]
    for start in (0, data.draw(st.integers(0, count - 1))):
        cursors = [layout.advance(Cursor(0, start), steps) for steps in range(layout.steps_from(start) + 1)]
        assert [layout.advance(cursor, 1) for cursor in cursors[:-1]] == cursors[1:]
        assert cursors.pop() == (1, 0)

        shares = [[rank.share(cursor.position) for rank in ranks] for cursor in cursors]
        steps = [[position for share in each for position in share] for each in shares]
        assert all(len({group_of[position] for position in each}) == 1 for each in steps)
        dealt = [position for each in steps for position in each]
        if remainder == "drop":
            assert {len(each) for each in steps} <= {step}
            assert dealt == sorted({*dealt} & {*range(start, count)})
            assert len(dealt) > count - start - (2 if start else 1) * step
        else:
            assert dealt == [*range(start, count)]
        assert all(len(share) <= batch_size for each in shares for share in each)
        assert layout.needs_filler(start) == any(not share for each in shares for share in each)
        for number, cursor in enumerate(cursors):
            regular = [each.position for each in cursors[number : number + layout.regular_steps_from(cursor.position)]]
            assert regular == [*range(cursor.position, regular[-1] + 1, step)]
        numbers = [layout.step_number(cursor.position) for cursor in cursors]
        assert all(later == earlier + 1 for earlier, later in pairwise(numbers))
        if not start:
            assert numbers[0] == 0
            assert [rank.epoch_share() for rank in ranks] == [sum(map(len, own)) for own in zip(*shares, strict=True)]


@pytest.mark.parametrize(
    ("batch_size", "sizes"), [(64, [64] * 4), (96, [96, 96, 64]), (50, [50, 50, 50, 50, 25, 31]), (255, [128, 128])]
)
def test_a_group_ends_in_no_tiny_batch(batch_size, sizes):
    layout = Layout(1000, batch_size, group_size=256)
    assert [layout.step_samples(layout.advance(Cursor(0, 0), n).position) for n in range(len(sizes))] == sizes


@pytest.mark.parametrize(
    ("batch_size", "world_size", "remainder", "advice"),
    [
        (64, 8, "keep", r"up to 32 \(these give full batches: 1, 2, 4, 8, 16, 32\), or set `group_size: 512`"),
        (128, 3, "pad", "up to 85, or set `group_size: 384`"),
        (24, 4, "drop", "lose 64 samples of each. Use one of the batch sizes 1, 2, 4, 8, 16, 32, 64, or set .* 288"),
        (32, 3, "drop", 'Use remainder="keep" with a batch_size of up to 85, or set `group_size: 288`'),
        (1, 300, "keep", "does not fit in one. Set `group_size: 300`"),
    ],
)
def test_a_batch_size_that_cannot_suit_the_groups_is_told_which_can(batch_size, world_size, remainder, advice):
    with pytest.raises(InvalidRequestError, match=advice):
        Layout(1000, batch_size, 0, world_size, remainder, group_size=256)
