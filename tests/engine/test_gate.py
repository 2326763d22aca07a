from hypothesis import given
from hypothesis import strategies as st

from feedline_server.engine.gate import FairGate
from feedline_server.host.ceiling import MemoryCeiling


def granted(claims):
    return [claim.granted.is_set() for claim in claims]


def test_owners_take_turns_however_much_one_asks_for():
    gate = FairGate(1)
    waiting = [gate.claim(owner, 1) for owner in "aaaaabbc"]
    order = ""
    while waiting:
        (claim,) = [claim for claim in waiting if claim.granted.is_set()]
        order += claim.owner
        waiting.remove(claim)
        claim.release()
    assert order == "aabcabaa"


def test_an_owners_earliest_claim_goes_first_whenever_it_came():
    gate = FairGate(1)
    blocker = gate.claim("other", 1)
    claims = [gate.claim("a", 1, due) for due in [(1, 0), (0, 64), (0, 32), (0, 32)]]
    blocker.release()
    for expected in (2, 3, 1, 0):
        assert claims[expected].granted.is_set()
        claims[expected].release()


def test_what_is_seized_beyond_the_capacity_holds_up_the_line():
    gate = FairGate(10)
    job, waiting = gate.claim("a", 10), gate.claim("b", 10)
    chunk = gate.seize("a", 2)
    job.release()
    assert not waiting.granted.is_set()
    chunk.release()
    assert waiting.granted.is_set()


def test_moving_up_the_line_is_progress_but_being_passed_for_ever_is_not():
    gate = FairGate(2)
    _, holder, first, mine = gate.claim("me", 1), gate.claim("a", 1), gate.claim("b", 1), gate.claim("me", 1)
    assert mine.moved_up() == 0
    holder.release()
    assert mine.moved_up() == 1
    later = gate.claim("c", 1)
    first.release()
    assert (later.granted.is_set(), mine.moved_up()) == (True, 1)


def test_the_reserve_goes_to_those_who_hold_nothing():
    gate = FairGate(10, reserve=5)
    assert granted([gate.claim("greedy", 2) for _ in range(4)]) == [True, True, False, False]
    assert granted([gate.claim("other", 2), gate.claim("third", 4), gate.claim("late", 1)]) == [True, True, False]


def test_a_claim_above_the_capacity_goes_alone_and_is_not_overtaken():
    gate = FairGate(10)
    claims = [gate.claim("a", 1), gate.claim("b", 99), gate.claim("c", 1)]
    assert granted(claims) == [True, False, False]
    claims[0].release()
    assert granted(claims[1:]) == [True, False]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 12)) | st.integers(0, 20), max_size=60))
def test_no_more_than_the_capacity_is_held_and_all_of_it_comes_back(actions):
    gate, live = FairGate(10, reserve=3), []
    for action in actions:
        if isinstance(action, tuple):
            live.append(gate.claim(*action))
        elif live:
            claim = live.pop(action % len(live))
            claim.release()
            claim.release()
        assert gate.used == sum(claim.amount for claim in live if claim.granted.is_set()) <= 10
        assert not live or any(granted(live))


def test_a_claim_that_shrinks_lets_the_next_in():
    gate = FairGate(10)
    first, second = gate.claim("a", 8), gate.claim("b", 8)
    first.shrink(2)
    assert (second.granted.is_set(), gate.used) == (True, 10)
    first.release()
    assert gate.used == 8


def test_a_claim_grows_into_the_headroom_and_then_holds_up_the_line():
    gate = FairGate(10, headroom=4)
    first, second = gate.claim("a", 5), gate.claim("b", 5)
    assert [first.grow(8), second.grow(7), second.grow(6)] == [True, False, True]
    waiting = gate.claim("c", 3)
    second.release()
    assert (waiting.granted.is_set(), second.grow(7), gate.used) == (False, False, 8)


def test_only_a_claim_that_goes_alone_may_grow_without_limit():
    gate = FairGate(10, headroom=4)
    alone = gate.claim("a", 10)
    assert alone.grow(99)
    alone.release()
    grown = gate.claim("a", 1)
    assert [grown.grow(12), grown.grow(99)] == [True, False]


def test_gates_grant_half_or_one_claim_while_their_common_memory_is_short():
    unit, ceiling = 1 << 40, MemoryCeiling(32 << 40, lambda: 10 << 40)  # This process's own memory is next to nothing.
    one, other = FairGate(8 * unit, ceiling=ceiling), FairGate(8 * unit, ceiling=ceiling)
    whole = one.claim("a", 20 * unit)
    first, second, third = (other.claim("b", 2 * unit) for _ in range(3))
    assert [claim.granted.is_set() for claim in (whole, first, second, third)] == [True, True, True, False]
    assert not second.grow(3 * unit)
    whole.release()
    first.release()
    assert second.grow(6 * unit)
    assert third.granted.is_set()
