"""The arithmetic of an epoch, for every small layout and from every position."""

from dataclasses import replace
from itertools import product

import pytest

from feedline._protocol.layout import Cursor, Layout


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
