from feedline_server.ray.cluster import Node
from feedline_server.ray.placement import Placement, ReplicaNeeds, choose_placement
from feedline_server.server.settings import ServerSettings

LARGE, SMALL = Node("a", "10.0.0.1", 16, 16, 4), Node("b", "10.0.0.2", 8, 8, 0)
settings = ServerSettings().changed


def test_replicas_get_the_most_cpus_with_which_all_fit_unless_threads_are_set():
    assert [ReplicaNeeds.of(settings(), replicas, [LARGE, SMALL]).cpus for replicas in (1, 2, 3, 4, 24, 25)] == [
        16,
        8,
        8,
        5,
        1,
        1,
    ]
    assert ReplicaNeeds.of(settings(threads=3), 1, [LARGE, SMALL]).cpus == 3


def test_gpus_limit_the_room():
    rooms = [ReplicaNeeds(1, settings(device="gpu", gpus=gpus)).room_on(LARGE) for gpus in (None, [0, 1], "all")]
    assert rooms == [4, 2, 1]
    assert choose_placement(ReplicaNeeds(1, settings(device="gpu")), [SMALL], [], None) is None


def test_replicas_spread_over_nodes_and_count_up_their_ports_on_each():
    needs, placed = ReplicaNeeds(2, settings(port=5000, http_port=5001)), []
    for _ in range(3):
        placed.append(choose_placement(needs, [SMALL, LARGE], placed, None))
    assert placed == [Placement(LARGE, 5000, 5001), Placement(SMALL, 5000, 5001), Placement(LARGE, 5002, 5003)]


def test_a_replica_keeps_its_ports_on_its_node_or_machine_and_only_there():
    needs, former, neighbour = (
        ReplicaNeeds(2, settings(port=0)),
        Placement(SMALL, 41000, 42000),
        Placement(SMALL, 41001, 42001),
    )
    assert choose_placement(needs, [LARGE, SMALL], [neighbour], former) == former
    rebooted = Node("c", SMALL.ip, 8, 8, 0)
    assert choose_placement(needs, [LARGE, rebooted], [], former) == Placement(rebooted, 41000, 42000)
    assert choose_placement(needs, [LARGE], [], former) == Placement(LARGE, 0, 0)
