"""Warms caches and runs fleets of servers on a Ray cluster. Ray itself is imported only by `cluster.connect`."""
