"""Refuses a Ray whose Serve lacks the private parts that `links.py` uses."""

import inspect
import re
from importlib import import_module

from octavo.errors import StartupError
from octavo_server.cluster.ray_patches import TESTED_VERSION

# By module and class. Many are keywords or are set in a constructor, so only the source shows them.
PRIVATE_PARTS = {
    ("ray.serve.handle", "DeploymentHandle"): "choose_replica",
    ("ray.serve.handle", "_DeploymentHandleBase"): "_router",
    ("ray.serve._private.common", "RequestMetadata"): (
        "call_method is_streaming internal_request_id _by_reference"
    ),
    ("ray.serve._private.router", "CurrentLoopRouter"): "_asyncio_router",
    ("ray.serve._private.router", "AsyncioRouter"): "_metrics_manager _reserve",
    ("ray.serve._private.router", "RouterMetricsManager"): (
        "inc_num_running_requests_for_replica dec_num_running_requests_for_replica"
    ),
    ("ray.serve._private.request_router.replica_wrapper", "ReplicaSelection"): (
        "_replica _request_metadata"
    ),
    ("ray.serve._private.request_router.replica_wrapper", "RunningReplica"): (
        "try_send_request with_rejection"
    ),
    ("ray.serve._private.replica_result", "ReplicaResult"): "get_async __anext__ cancel",
}


def check_serve() -> None:
    """Without this, such a Ray would deploy and then fail every request."""
    for (module, class_name), names in PRIVATE_PARTS.items():
        try:
            source = inspect.getsource(getattr(import_module(module), class_name))
        except (ImportError, AttributeError):
            source = ""
        if missing := set(names.split()) - set(re.findall(r"\w+", source)):
            raise StartupError(
                f"This Ray lacks {class_name}.{min(missing)}, which a cluster needs: "
                f"pip install 'ray[serve]~={TESTED_VERSION}.0' on every node."
            )
