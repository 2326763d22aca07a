"""Runs a Ray node on loopback until its standard input ends. The one named "head" starts the cluster."""

import sys

from ray._private.node import Node
from ray._private.parameter import RayParams


class NodeWithoutApiServer(Node):
    def start_api_server(self, **options):
        """Even without a dashboard or usage statistics, that process asks the clouds' metadata addresses where it
        runs, and reports to Ray's makers that statistics are off."""


def main(name, address):
    is_head = name == "head"
    where = {"gcs_server_port": int(address.rpartition(":")[2])} if is_head else {"gcs_address": address}
    parameters = RayParams(
        node_ip_address="127.0.0.1",
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},  # A node that finds one asks Google's metadata address about it.
        object_store_memory=80 << 20,
        include_dashboard=False,
        no_monitor=True,
        **where,
    )
    NodeWithoutApiServer(parameters, head=is_head)
    print("ready", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
