"""`octavo serve`: its flags, and the order in which the server starts."""

import argparse
import gc
import os
import signal
import socket
import sys
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from octavo.errors import StartupError
from octavo.flags.engine import add_engine_flags
from octavo.flags.frontend import add_frontend_flags
from octavo.flags.values import Names, json_object, json_value
from octavo.flags.vllm import add_vllm_flags, review_vllm_flags
from octavo.logs import log_to_stderr
from octavo.options import EngineOptions
from octavo.streams import ignore_stderr_failures
from octavo_server.commands.checks import Check, flag_checks, run_checks
from octavo_server.engine_flags import engine_options
from octavo_server.settings import Settings

_SWITCH = argparse.BooleanOptionalAction
_USUAL_MAX_LORAS = 8


def add_parser(commands: "argparse._SubParsersAction[Any]") -> argparse.ArgumentParser:
    summary = "serve a model over an OpenAI-compatible API"
    parser = commands.add_parser(
        "serve", help=summary, description=summary, usage="octavo serve MODEL [options]"
    )
    parser.set_defaults(run=run)
    return parser


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a folder or a name on the hub")
    parser.add_argument("--model", dest="model_flag", help=argparse.SUPPRESS)
    parser.add_argument(
        "--config", action="append", type=Path, metavar="FILE", help="take flags from a YAML file"
    )
    _add_server_flags(parser)
    _add_access_flags(parser)
    _add_model_flags(parser)
    add_engine_flags(parser)
    add_vllm_flags(parser)


def _add_server_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="0.0.0.0 opens it to the network (default: 127.0.0.1)")
    add("--port", type=int, default=8000, help="0 takes any free port (default: 8000)")
    add("--root-path", metavar="PATH", help="the prefix under which a proxy shows the server")
    add(
        "--max-num-queued-reqs",
        type=int,
        metavar="N",
        help=f"most sequences running and waiting (default: {Settings.max_num_queued_reqs})",
    )
    add(
        "--shutdown-timeout",
        type=float,
        metavar="SECONDS",
        help=f"time for open requests to finish (default: {Settings.shutdown_timeout:g})",
    )
    add(
        "--engine-timeout",
        type=float,
        metavar="SECONDS",
        help=f"exit if the engine is stuck for so long (default: {Settings.engine_timeout:g})",
    )
    add("--disable-log-stats", action=_SWITCH, help="log no status line under load")
    add("--enable-log-requests", action=_SWITCH, help="log each request with its prompt")
    add("--disable-log-requests", action=_SWITCH, help=argparse.SUPPRESS)  # vLLM's older switch
    add(
        "--max-log-len",
        type=int,
        metavar="N",
        help=f"most characters that are logged of a prompt (default: {Settings.max_log_len})",
    )
    add("--enable-request-id-headers", action=_SWITCH, help="send X-Request-Id with each answer")
    add("--enable-force-include-usage", action=_SWITCH, help="put usage in every event of a stream")
    add("--otlp-traces-endpoint", metavar="URL", help="send OpenTelemetry a span for each request")


def _add_access_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("access").add_argument
    add(
        "--api-key",
        nargs="*",
        metavar="KEY",
        help="require one of these keys (default: $OCTAVO_API_KEY or $VLLM_API_KEY)",
    )
    add(
        "--allowed-origins",
        nargs="*",
        action=Names,
        metavar="ORIGIN",
        help="web origins that may call the API, or a JSON list of them (default: none)",
    )
    for name in ("methods", "headers"):
        summary = f"the {name} that those origins may use (default: all)"
        add(f"--allowed-{name}", nargs="*", action=Names, metavar="NAME", help=summary)
    add("--allow-credentials", action=_SWITCH, help="let those origins send cookies")
    add("--ssl-certfile", metavar="FILE", help="serve HTTPS with this certificate chain")
    add("--ssl-keyfile", metavar="FILE", help="its private key, unless that file holds it")
    add("--ssl-ca-certs", metavar="FILE", help="the authorities that sign clients' certificates")
    add(
        "--ssl-cert-reqs",
        type=int,
        choices=(0, 1, 2),
        help="a client's certificate is not asked for, optional, or required (default: 0)",
    )
    add("--ssl-ciphers", metavar="LIST", help="OpenSSL's cipher list, for TLS 1.2")
    add("--max-logprobs", type=int, metavar="N", help="most alternatives for a token (default: 20)")
    add("--disable-fastapi-docs", action=_SWITCH, help="serve neither /docs nor /openapi.json")
    add("--enable-tokenizer-info-endpoint", action=_SWITCH, help="default: on")
    add(
        "--trust-request-mm-kwargs",
        action=_SWITCH,
        help="let a request bring mm_processor_kwargs (default: on)",
    )


def _add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = (group := parser.add_argument_group("model")).add_argument
    add("--served-model-name", nargs="+", metavar="NAME", help="names in the API (default: MODEL)")
    add("--chat-template", metavar="FILE", help="a Jinja file, or the template itself")
    add(
        "--default-chat-template-kwargs",
        type=json_object,
        metavar="JSON",
        help="variables for the chat template, such as enable_thinking",
    )
    add("--tool-call-parser", metavar="NAME", help="default: recognised from the chat template")
    add_frontend_flags(group)
    add(
        "--lora-modules",
        nargs="*",
        type=_adapters,
        metavar="NAME=PATH",
        help="adapters that a request's model may name; needs --enable-lora",
    )
    add(
        "--allow-runtime-lora-updating",
        action=_SWITCH,
        help="let clients load and unload adapters (default: $VLLM_ALLOW_RUNTIME_LORA_UPDATING)",
    )
    add(
        "--enable-training-routes",
        action=_SWITCH,
        help="let clients pause the server and put it to sleep (default: $VLLM_SERVER_DEV_MODE)",
    )


def run(args: argparse.Namespace) -> None:
    """Whatever can fail at once comes first. Then the engine loads while the front end does."""
    ignore_stderr_failures()
    log_to_stderr()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    options, settings = read_args(args)

    from octavo.process.replicas import Replicas

    with listen(args.host, args.port) as listener, Replicas(options) as engines:
        keep_front_end_light()
        from octavo_server.lifecycle import serve

        serve(listener, engines, options, settings)


def read_args(args: argparse.Namespace, *more_checks: Check) -> tuple[EngineOptions, Settings]:
    """Raises `StartupError`, with a line for each bad flag."""
    args.model = args.model or args.model_flag
    if args.max_loras is None and args.lora_modules:
        args.max_loras = max(min(sum(map(len, args.lora_modules)), _USUAL_MAX_LORAS), 1)
    # The review comes first, because it rewrites the flags that the other checks read.
    run_checks(chain([partial(review_vllm_flags, args)], flag_checks(args), more_checks))
    return engine_options(args), Settings.from_args(args)


def listen(host: str, port: int) -> socket.socket:
    """Clients that come before the model has loaded wait in the backlog."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except (OSError, OverflowError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0].rstrip(".")
        raise StartupError(
            f"Cannot listen on {host}:{port} ({reason}): choose another --port or --host."
        ) from None


def keep_front_end_light() -> None:
    gc.set_threshold(20_000)  # Imports and tokens make many objects, and few of them form cycles.
    # transformers imports torch if it can, which costs seconds and 240 MB that text does not need.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # The engine fetches the same files, and one progress bar is enough.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _adapters(text: str) -> list[tuple[str, str]]:
    """NAME=PATH, or JSON: an object with a name and a path, or a list of those."""
    if not text.lstrip().startswith(("{", "[")):
        name, _, path = text.partition("=")
        entries = [{"name": name, "path": path}]
    elif not isinstance(entries := json_value(text), list):
        entries = [entries]
    adapters = []
    for entry in entries:
        match entry:
            case {"name": str(name), "path": str(path)} if path:
                adapters.append((name, path))
            case _:
                raise argparse.ArgumentTypeError(f"{text!r} lacks a name or a path: give NAME=PATH")
    return adapters
