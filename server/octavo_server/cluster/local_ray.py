"""A Ray for this machine alone, which listens on loopback and contacts no other address."""

import logging
import os

from octavo.errors import StartupError
from octavo_server.cluster.ray_patches import check_ray, leave_out_dashboard

PRIVATE = {
    # Despite its name this works on Linux: the node's address is loopback, and is not found by
    # opening a socket towards a public name server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_SERVE_ENABLE_HA_PROXY": "0",  # it would listen on every interface
}
# Without these, Ray would starve the engines, kill a slow proxy with all its streams, and warn
# of delays.
_FOR_A_BUSY_MACHINE = {
    "RAY_worker_niceness": "0",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
}
# Ray's upkeep takes cores from the requests, and nothing here reads its metrics or task events.
_LESS_UPKEEP = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",  # 0 would export at every request
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
}
# By default a request and each message of its answer cross between three threads of an actor.
# Octavo's code never blocks the loop, so it needs none of them.
ONE_LOOP = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
}
_PROXY = {
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": (
        "octavo_server.cluster.proxy.use_octavo_connections"
    )
}


def start_local_ray(num_cpus: int) -> str:
    """Returns its address. Call this before importing Ray, which reads its settings then."""
    os.environ.update(_FOR_A_BUSY_MACHINE | _LESS_UPKEEP | _PROXY | os.environ | PRIVATE)
    import ray

    check_ray()
    leave_out_dashboard()
    # The proxy inherits these. This process has no event loop and must not use them, so they are
    # set after `check_ray` has imported Serve.
    os.environ.update(ONE_LOOP | os.environ)
    try:
        context = ray.init(
            address="local",
            num_cpus=num_cpus,
            resources={"TPU": 0},  # Ray would ask a cloud's metadata service whether there is one
            include_dashboard=False,
            object_store_memory=2**30,  # it holds only large request bodies on their way
            logging_level=logging.WARNING,
        )
    except Exception as error:  # Ray raises plain `Exception`s
        raise StartupError(f"Ray did not start (its logs are in /tmp/ray): {error}") from None
    return str(context.address_info["gcs_address"])
