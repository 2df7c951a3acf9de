"""The `octavo` command. Each subcommand imports its libraries only when it runs."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence

import octavo
from octavo.errors import StartupError
from octavo.streams import reopen_closed_streams
from octavo_server.batch import command as batch
from octavo_server.cluster import command as cluster
from octavo_server.cluster import flags as cluster_flags
from octavo_server.commands import bench, chat, serve
from octavo_server.commands.config_file import ReadArgs, parse_with_config
from octavo_server.commands.parsing import Parser, parse

_AddFlags = Callable[[argparse.ArgumentParser], None]


def main(argv: Sequence[str] | None = None) -> None:
    reopen_closed_streams()
    try:
        args = parse_args(sys.argv[1:] if argv is None else argv)
        args.run(args)
    except argparse.ArgumentError as error:
        print(f"{_as_report(error)} (see --help)", file=sys.stderr)
        raise SystemExit(2) from None
    except StartupError as error:
        raise SystemExit(_as_report(error)) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except BrokenPipeError:  # the reader has left, as `head` does; the last flush must not fail
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None


def _as_report(error: Exception) -> str:
    return "\n".join(f"octavo: {line}" for line in str(error).split("\n"))


def parse_args(words: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog="octavo", description="A small, fast LLM inference server.")
    parser.add_argument("--version", action="store_true", help="print the version")
    parser.set_defaults(
        run=lambda args: print(octavo.__version__) if args.version else parser.print_help()
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    configurable: dict[str, tuple[argparse.ArgumentParser, _AddFlags, ReadArgs]] = {
        "serve": (serve.add_parser(commands), serve.add_flags, serve.read_args),
        "run-batch": (batch.add_parser(commands), batch.add_flags, batch.read_args),
        "cluster": (cluster.add_parser(commands), cluster_flags.add_flags, cluster_flags.read_args),
    }
    chat.add_parser(commands)
    bench.add_parser(commands)
    if words and words[0] in configurable:
        command, add_flags, read_args = configurable[words[0]]
        add_flags(command)  # There are hundreds, so only the chosen command gets them.
        return parse_with_config(words[1:], command, read_args)
    return parse(parser, words)
