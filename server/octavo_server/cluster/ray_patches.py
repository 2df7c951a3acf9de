"""Everything that Octavo changes inside Ray. It has no setting for either of these.

Both keep a local Ray private. So if Ray no longer has what is patched, they raise `StartupError`:
the cluster then does not start, rather than starting open to the network.
"""

import ipaddress
from importlib import import_module
from operator import attrgetter
from typing import Any

from octavo.errors import StartupError

TESTED_VERSION = "2.61"


def check_ray() -> None:
    """Call this before starting a local Ray. Another version may open ports in other places."""
    import ray

    if not ray.__version__.startswith(f"{TESTED_VERSION}."):
        raise _unknown_ray()
    _node_class()
    _replica_module()


def leave_out_dashboard() -> None:
    """Even with the dashboard and usage statistics off, `ray.init` starts the dashboard's process,
    which asks three clouds' metadata services where it runs. Nothing here needs that process."""
    _node_class().start_api_server = lambda self, **_: None


def keep_actor_on_loopback() -> None:
    """Call this in a deployment's constructor. Serve then opens a gRPC port on every interface,
    even if the node itself is on loopback. A node with another address is left as it is."""
    import ray

    address = ipaddress.ip_address(ray.util.get_node_ip_address())
    if address.is_loopback:
        module = _replica_module()
        add_port = module.add_port_to_grpc_server
        place = f"[{address}]:0" if address.version == 6 else f"{address}:0"
        module.add_port_to_grpc_server = lambda server, address: add_port(server, place)


def _node_class() -> Any:
    return _require("ray._private.node", "Node.start_api_server").Node


def _replica_module() -> Any:
    return _require("ray.serve._private.replica", "add_port_to_grpc_server")


def _require(module_name: str, attribute: str) -> Any:
    """The module, if it has the attribute. Assigning to a missing one would silently do nothing."""
    try:
        attrgetter(attribute)(module := import_module(module_name))
    except (ImportError, AttributeError) as error:
        raise _unknown_ray() from error
    return module


def _unknown_ray() -> StartupError:
    return StartupError(
        "This Ray cannot be kept off the network: "
        f"pip install 'ray[serve]~={TESTED_VERSION}.0', or give --ray-address."
    )
