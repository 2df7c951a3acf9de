"""The cluster's flags, from the command line or from the `args` of a Serve config."""

import argparse
from dataclasses import replace
from functools import partial
from typing import Any

from octavo.errors import StartupError
from octavo.kv_events_config import KVEventsConfig
from octavo.options import EngineOptions
from octavo_server.commands import serve
from octavo_server.commands.config_file import as_flags, parse_with_config
from octavo_server.commands.parsing import Parser
from octavo_server.settings import Settings


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("cluster").add_argument
    add("--num-replicas", type=int, default=2, metavar="N", help="default: 2")
    add(
        "--ray-address",
        metavar="HOST:PORT",
        help="deploy to this running Ray and exit (default: start one on this machine, and stay)",
    )
    serve.add_flags(parser)


def read_args(args: argparse.Namespace) -> tuple[EngineOptions, Settings, int]:
    """The last result is the number of replicas."""
    options, settings = serve.read_args(args, partial(_check_replicas, args.num_replicas))
    if options.data_parallel_size > 1:
        raise StartupError(
            "A cluster's replicas have one engine each: give --num-replicas in place of "
            "--data-parallel-size, or use octavo serve on one machine."
        )
    if settings.allow_runtime_lora_updating:
        raise StartupError(
            "Adapters cannot be loaded at run time in a cluster, as only one replica would get "
            "each: give them in --lora-modules."
        )
    if settings.enable_training_routes:
        raise StartupError(
            "A cluster has no routes for trainers, as only one replica would get each call: drop "
            "--enable-training-routes and VLLM_SERVER_DEV_MODE, or use octavo serve -dp."
        )
    if KVEventsConfig.read(options.kv_events_config or {}).is_enabled:
        raise StartupError(
            "A cluster places requests by their prefixes itself, and publishes no KV events: drop "
            "--kv-events-config, or give an outside router servers of octavo serve."
        )
    if settings.asks_for_tls:
        raise StartupError(
            "A cluster cannot take the --ssl flags, as Ray's proxy holds its connections: "
            "put a proxy that ends TLS in front of it."
        )
    # Ray's proxy always sends x-request-id, and a second one would be joined to it.
    return options, replace(settings, enable_request_id_headers=False), args.num_replicas


def read_mapping(values: dict[str, Any]) -> tuple[EngineOptions, Settings, int]:
    """`read_args` for the lines of a `--config` file that has been parsed already."""
    add_flags(parser := Parser())
    return read_args(parse_with_config(as_flags(values, values), parser, read_args))


def _check_replicas(num_replicas: int) -> None:
    if num_replicas < 1:
        raise StartupError("--num-replicas must be at least 1.")
