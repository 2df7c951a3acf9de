"""The `octavo bench` command line. A subcommand imports its libraries only when it runs."""

from __future__ import annotations

import argparse
import importlib

from octavo_server.bench.errors import BenchError
from octavo_server.bench.load import flags


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    bench = subparsers.add_parser("bench", help="measure speed", description="Measure speed.")
    commands = bench.add_subparsers(title="commands", metavar="COMMAND", required=True)
    flags.add_serve_flags(
        _add_command(commands, "serve", "load.command", "load-test an OpenAI-compatible server")
    )
    flags.add_plot_flags(
        _add_command(commands, "plot", "load.plot", "plot saved runs: latency against throughput")
    )


def _add_command(
    commands: argparse._SubParsersAction, name: str, module: str, summary: str
) -> argparse.ArgumentParser:
    """Add a subcommand that calls `main(args)` in a module of this package."""

    def run(args: argparse.Namespace) -> None:
        try:
            importlib.import_module(f"{__package__}.{module}").main(args)
        except BenchError as error:
            raise SystemExit(f"octavo bench {name}: {error}") from None
        except KeyboardInterrupt:
            raise SystemExit(130) from None

    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(run=run)
    return parser
