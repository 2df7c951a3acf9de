"""`octavo run-batch`: its flags. A config file of `octavo serve` works here too."""

import argparse
import signal
import sys
from dataclasses import replace
from functools import partial
from typing import Any

from octavo.errors import StartupError
from octavo.logs import log_to_stderr
from octavo.options import EngineOptions
from octavo.streams import ignore_stderr_failures
from octavo_server.commands import serve
from octavo_server.settings import Settings

# The beginnings of the server's flags that concern only HTTP. They are taken, and do nothing.
_FOR_HTTP = (
    "host", "port", "root_path", "shutdown_timeout", "disable_log_stats", "enable_request_id",
    "enable_force_include_usage", "api_key", "allowed_origins", "allowed_methods",
    "allowed_headers", "allow_", "ssl_", "disable_fastapi_docs", "enable_tokenizer_info",
)  # fmt: skip


def add_parser(commands: "argparse._SubParsersAction[Any]") -> argparse.ArgumentParser:
    summary = "answer a file of requests in OpenAI's batch format"
    usage = "octavo run-batch -i FILE -o FILE --model MODEL [options]"
    parser = commands.add_parser("run-batch", help=summary, description=summary, usage=usage)
    parser.set_defaults(run=run)
    return parser


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("batch").add_argument
    add(
        "-i", "--input-file", metavar="FILE", help="a request a line: a file, a URL, or - for stdin"
    )
    add(
        "-o",
        "--output-file",
        metavar="FILE",
        help="a result a line: a file, which is resumed if it exists, or - for stdout",
    )
    add("--output-tmp-dir", help=argparse.SUPPRESS)  # vLLM's, for an upload
    add("--enable-metrics", action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)
    serve.add_flags(parser)
    for action in parser._actions:
        if action.dest.startswith(_FOR_HTTP):
            action.help = argparse.SUPPRESS


def read_args(args: argparse.Namespace) -> tuple[EngineOptions, Settings]:
    has_model = bool(args.model or args.model_flag)
    if not has_model:
        args.model = "MODEL"  # or the server's check would ask for one in its own words
    options, settings = serve.read_args(args, partial(_check_flags, args, has_model))
    return options, replace(settings, api_key=(), root_path="")


def _check_flags(args: argparse.Namespace, has_model: bool) -> None:
    problems = []
    if not has_model:
        problems.append("Name a model: --model HuggingFaceTB/SmolLM2-135M-Instruct")
    if not args.input_file:
        problems.append("Name the file of requests: -i requests.jsonl")
    elif "://" in args.input_file and not args.input_file.startswith(("http://", "https://")):
        problems.append("-i takes only URLs of http and https: pipe the file in, with -i -.")
    if not args.output_file:
        problems.append("Name the file for the results: -o results.jsonl")
    elif "://" in args.output_file:
        problems.append(
            "-o cannot be a URL, from which a job could not resume: "
            "give a file, and upload it afterwards, as with curl -T FILE URL."
        )
    if args.enable_metrics:
        problems.append("--enable-metrics is not supported: a job reports its progress in its log.")
    if problems:
        raise StartupError("\n".join(problems))


def run(args: argparse.Namespace) -> None:
    ignore_stderr_failures()
    log_to_stderr()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    options, settings = read_args(args)
    serve.keep_front_end_light()
    from octavo_server.batch.job import run_job

    run_job(args.input_file, args.output_file, options, settings)
