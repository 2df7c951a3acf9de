"""A Ray for this machine alone, which listens on loopback and contacts no other address."""

import logging
import os
from unittest import mock

from octavo.errors import StartupError

_PRIVATE = {
    # Despite its name this works on Linux: the node's address is loopback, and is not found by
    # opening a socket towards a public name server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_SERVE_ENABLE_HA_PROXY": "0",  # it would listen on every interface
}
# Or Ray would starve the engines, kill a slow proxy with all its streams, and warn of delays.
_FOR_A_BUSY_MACHINE = {
    "RAY_worker_niceness": "0",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
}
_PROXY = {
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": (
        "octavo_server.cluster.proxy.use_octavo_connections"
    )
}


def start_local_ray(num_cpus: int) -> str:
    """Returns its address. Call this before importing Ray, which reads its settings then."""
    os.environ.update(_FOR_A_BUSY_MACHINE | _PROXY | os.environ | _PRIVATE)
    import ray
    from ray._private.node import Node

    # Even without dashboard and statistics, Ray starts the dashboard's process, which asks three
    # clouds' metadata services where it runs. No setting prevents that, and nothing here needs it.
    with mock.patch.object(Node, "start_api_server"):
        try:
            context = ray.init(
                address="local",
                num_cpus=num_cpus,
                resources={"TPU": 0},  # looking for one asks a metadata service too
                include_dashboard=False,
                object_store_memory=2**30,  # holds only large bodies on their way
                logging_level=logging.WARNING,
            )
        except Exception as error:  # Ray raises that very class
            raise StartupError(f"Ray did not start (its logs are in /tmp/ray): {error}") from None
    return str(context.address_info["gcs_address"])


def keep_actor_on_loopback() -> None:
    """For a deployment's constructor, after which Serve would open a port on every interface."""
    import ray
    from ray.serve._private import replica

    if (address := ray.util.get_node_ip_address()) in ("127.0.0.1", "::1"):
        add_port = replica.add_port_to_grpc_server
        place = f"[{address}]:0" if ":" in address else f"{address}:0"
        replica.add_port_to_grpc_server = lambda server, address: add_port(server, place)
