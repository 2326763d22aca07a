from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from feedline._transport.pool import choose
from feedline._transport.server import ServerLoad

loads = st.builds(ServerLoad, st.booleans(), st.integers(0, 5000), st.none() | st.floats(1e-6, 1))


@given(st.lists(loads, min_size=1, max_size=8), st.integers(0, 1000))
def test_a_usable_server_is_chosen_whenever_there_is_one(servers, place):
    chosen = choose(servers, place, 64)
    assert servers[chosen].usable if any(server.usable for server in servers) else chosen is None


def test_a_lost_servers_places_are_spread_evenly_and_no_other_moves():
    all_up = [ServerLoad(True, 0, None)] * 4
    one_down = [*all_up[:3], ServerLoad(False, 0, None)]
    moves = Counter((choose(all_up, place, 64), choose(one_down, place, 64)) for place in range(120))
    assert moves == {(0, 0): 30, (1, 1): 30, (2, 2): 30, (3, 0): 10, (3, 1): 10, (3, 2): 10}


def test_a_place_leaves_its_server_only_for_a_much_quicker_one():
    assert choose([ServerLoad(True, 256, 0.001), ServerLoad(True, 128, 0.0008)], 0, 128) == 0
    assert choose([ServerLoad(True, 256, 0.01), ServerLoad(True, 128, 0.0008)], 0, 128) == 1
    assert choose([ServerLoad(True, 2000, 0.001), ServerLoad(True, 0, None)], 0, 128) == 1
