from feedline_server.ray.berths import Berth, Needs, choose
from feedline_server.ray.cluster import Node

LARGE, SMALL = Node("a", "10.0.0.1", 16, 16, 4), Node("b", "10.0.0.2", 8, 8, 0)


def test_replicas_get_the_most_cpus_with_which_all_fit_unless_threads_are_set():
    assert [Needs.of({}, replicas, [LARGE, SMALL]).cpus for replicas in (1, 2, 3, 4, 24, 25)] == [16, 8, 8, 5, 1, 1]
    assert Needs.of({"threads": 3}, 1, [LARGE, SMALL]).cpus == 3


def test_gpus_limit_the_room():
    rooms = [Needs(1, {"device": "gpu", "gpus": gpus}).room_on(LARGE) for gpus in (None, [0, 1], "all")]
    assert rooms == [4, 2, 1]
    assert choose(Needs(1, {"device": "gpu"}), [SMALL], [], None) is None


def test_replicas_spread_over_nodes_and_count_up_their_ports_on_each():
    needs, berths = Needs(2, {"port": 5000, "http_port": 5001}), []
    for _ in range(3):
        berths.append(choose(needs, [SMALL, LARGE], berths, None))
    assert berths == [Berth(LARGE, 5000, 5001), Berth(SMALL, 5000, 5001), Berth(LARGE, 5002, 5003)]


def test_a_replica_keeps_its_ports_on_its_node_or_machine_and_only_there():
    needs, former, neighbour = Needs(2, {"port": 0}), Berth(SMALL, 41000, 42000), Berth(SMALL, 41001, 42001)
    assert choose(needs, [LARGE, SMALL], [neighbour], former) == former
    rebooted = Node("c", SMALL.ip, 8, 8, 0)
    assert choose(needs, [LARGE, rebooted], [], former) == Berth(rebooted, 41000, 42000)
    assert choose(needs, [LARGE], [], former) == Berth(LARGE, 0, 0)
