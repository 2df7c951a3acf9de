"""`octavo cluster`: replicas on a Ray of its own, or on one that is running."""

import argparse
import contextlib
import importlib.util
import logging
import os
import re
import signal
import time
from typing import TYPE_CHECKING, Any

from octavo.cgroups import usable_cpus
from octavo.errors import StartupError
from octavo.logs import log_to_stderr, logger
from octavo.options import EngineOptions
from octavo_server.cluster.flags import read_args
from octavo_server.cluster.local_ray import start_local_ray
from octavo_server.cluster.ray_patches import TESTED_VERSION
from octavo_server.cluster.serve_check import check_serve
from octavo_server.commands.serve import listen
from octavo_server.settings import Settings

if TYPE_CHECKING:
    from ray.serve.handle import DeploymentHandle

_APPLICATION = "octavo"
_FAILING_S = 5  # for the replicas to fail the requests that outlast the drain
_FLUSH_S = 0.5  # for the last events to pass Ray's proxy


def add_parser(commands: "argparse._SubParsersAction[Any]") -> argparse.ArgumentParser:
    summary = "serve replicas of a model on Ray, behind one API"
    parser = commands.add_parser(
        "cluster", help=summary, description=summary, usage="octavo cluster MODEL [options]"
    )
    parser.set_defaults(run=run)
    return parser


def run(args: argparse.Namespace) -> None:
    log_to_stderr()
    options, settings, num_replicas = read_args(args)
    if importlib.util.find_spec("ray") is None:
        raise StartupError(
            f"octavo cluster needs Ray: pip install 'ray[serve]~={TESTED_VERSION}.0'"
        )
    if args.ray_address:
        _connect(args.ray_address)
        _deploy(options, settings, num_replicas, args.host, args.port)
        logger.info("Deployed %d replicas as the application %r.", num_replicas, _APPLICATION)
    else:
        _run_locally(options, settings, num_replicas, args.host, args.port)


def _connect(address: str) -> None:
    import ray

    try:
        ray.init(address=address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise StartupError(f"Cannot reach Ray at {address}: {error}") from None


def _run_locally(
    options: EngineOptions, settings: Settings, num_replicas: int, host: str, port: int
) -> None:
    # Ray's proxy would share a busy port with another Ray's, and does not say which one 0 became.
    with listen(host, port) as listener:
        port = listener.getsockname()[1]
    num_ranks = num_replicas * options.tensor_parallel_size
    # Ray would give each engine one thread.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cpus() // num_ranks)))
    address = start_local_ray(num_cpus=num_ranks)

    import ray

    from octavo_server.cluster.application import resources_of_replica

    for number in (signal.SIGTERM, signal.SIGINT):  # a shell's background job ignores SIGINT
        signal.signal(number, signal.default_int_handler)
    try:
        needed = num_replicas * resources_of_replica(options)["num_gpus"]
        if needed > (present := int(ray.cluster_resources().get("GPU", 0))):
            raise StartupError(
                f"--num-replicas {num_replicas} needs {needed} GPUs, and there are {present}."
            )
        ingress = _deploy(options, settings, num_replicas, host, port)
        logger.info("Ray is at %s", address)
        name = [*settings.served_model_name, options.model][0]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        try:
            logger.info("Serving %d replicas of %s at %s", num_replicas, name, url)
            while True:
                signal.pause()
        except KeyboardInterrupt:
            logger.info("Shutting down when open requests finish. Signal again to stop now.")
            # Neither a silent ingress nor a dead one may keep the command from ending.
            with contextlib.suppress(TimeoutError, ray.exceptions.RayActorError):
                ingress.drain.remote().result(timeout_s=settings.shutdown_timeout + _FAILING_S)
            time.sleep(_FLUSH_S)
    except KeyboardInterrupt:
        pass
    finally:
        ray.shutdown()


def _deploy(
    options: EngineOptions, settings: Settings, num_replicas: int, host: str, port: int
) -> "DeploymentHandle":
    """Returns when every replica has loaded."""
    check_serve()  # first, since the imports below also fail on an old Ray

    from ray import serve

    from octavo_server.cluster.application import bind

    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    serve.start(
        http_options={"host": host, "port": port},
        logging_config={"enable_access_log": False, "log_level": "WARNING"},
    )
    try:
        return serve.run(bind(options, settings, num_replicas), name=_APPLICATION)
    except RuntimeError as error:
        cause = re.search(r"StartupError: (.*)", str(error))
        raise StartupError(cause[1] if cause else str(error)) from None
