"""The Ray Serve application: an ingress in front of the replicas."""

import dataclasses
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig

from octavo.options import EngineOptions
from octavo_server.cluster.flags import read_mapping
from octavo_server.cluster.ingress import Ingress
from octavo_server.cluster.local_ray import ONE_LOOP
from octavo_server.cluster.replica import Replica
from octavo_server.cluster.router import PrefixRouter
from octavo_server.cluster.serve_check import check_serve
from octavo_server.settings import Settings

_ROOM_FOR_REFUSALS = 64  # so that a full replica still gets the requests that it answers with 503
_MOST_AT_AN_INGRESS = 2**20  # the replicas' queues are the limit


def build(args: dict[str, Any]) -> serve.Application:
    """For `import_path` in a Serve config, whose `args` are the lines of a `--config` file."""
    check_serve()
    return bind(*read_mapping(args))


def bind(options: EngineOptions, settings: Settings, num_replicas: int) -> serve.Application:
    shared: dict[str, Any] = {
        "graceful_shutdown_timeout_s": settings.shutdown_timeout,
        "graceful_shutdown_wait_loop_s": 0.5,
        "health_check_period_s": 1,  # also how soon a dead actor is replaced
        "health_check_timeout_s": settings.engine_timeout,
        "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
    }
    actor = {"runtime_env": {"env_vars": ONE_LOOP}}
    replicas = serve.deployment(
        Replica,
        num_replicas=num_replicas,
        ray_actor_options=actor | resources_of_replica(options),
        # Ray's default of 5 would starve the batch.
        max_ongoing_requests=settings.max_num_queued_reqs + _ROOM_FOR_REFUSALS,
        max_queued_requests=settings.max_num_queued_reqs,  # wait here while no replica runs
        max_constructor_retry_count=1,  # of the first start: a lost replica is retried for ever
        request_router_config=RequestRouterConfig(request_router_class=PrefixRouter),
        **shared,
    )
    ingress = serve.deployment(
        Ingress,
        ray_actor_options=actor | {"num_cpus": 0},
        max_ongoing_requests=_MOST_AT_AN_INGRESS,
        **shared,
    )
    unguarded = dataclasses.replace(settings, api_key=(), allowed_origins=(), root_path="")
    return ingress.bind(replicas.bind(options, unguarded), settings)


def resources_of_replica(options: EngineOptions) -> dict[str, int]:
    has_gpus = bool(ray.cluster_resources().get("GPU"))
    uses_gpus = options.device == "cuda" or (options.device == "auto" and has_gpus)
    num_ranks = options.tensor_parallel_size
    return {"num_cpus": num_ranks, "num_gpus": num_ranks if uses_gpus else 0}
