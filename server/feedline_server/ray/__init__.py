"""Warms and fleets on a Ray cluster. Ray itself is imported only by `cluster.connect`."""
