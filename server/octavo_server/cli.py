"""The `octavo` command. Each subcommand imports its libraries only when it runs."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import octavo
from octavo.errors import StartupError
from octavo_server.bench import cli as bench
from octavo_server.cluster import command as cluster
from octavo_server.commands import chat, config_file, serve
from octavo_server.commands.spelling import respell


class _Parser(argparse.ArgumentParser):
    """Takes no abbreviations, which a new flag could break, and reports a mistake in one line."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{**options, "allow_abbrev": False})

    def error(self, message: str) -> NoReturn:
        raise argparse.ArgumentError(None, message)


def main(argv: Sequence[str] | None = None) -> None:
    _reopen_closed_streams()
    try:
        args = parse_args(sys.argv[1:] if argv is None else argv)
        args.run(args)
    except argparse.ArgumentError as error:
        print(f"octavo: {error} (see --help)", file=sys.stderr)
        raise SystemExit(2) from None
    except StartupError as error:
        raise SystemExit(f"octavo: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except BrokenPipeError:  # the reader has left, as `head` does; the last flush must not fail
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None


def _reopen_closed_streams() -> None:
    """Libraries expect all three, and a socket that got one's number would be sent the log."""
    for number, (name, mode) in enumerate([("stdin", "r"), ("stdout", "w"), ("stderr", "w")]):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
            os.set_inheritable(number, True)
            setattr(sys, name, os.fdopen(number, mode, errors="backslashreplace", closefd=False))


def parse_args(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="octavo", description="A small, fast LLM inference server.")
    parser.add_argument("--version", action="store_true", help="print the version")
    parser.set_defaults(
        run=lambda args: print(octavo.__version__) if args.version else parser.print_help()
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    configurable = {
        serve.run: serve.add_parser(commands),
        cluster.run: cluster.add_parser(commands),
    }
    chat.add_parser(commands)
    bench.add_parser(commands)

    args = _parse(parser, words)
    if (command := configurable.get(args.run)) and args.config:
        try:
            from_file = _parse(command, config_file.read_flags(args.config))
        except argparse.ArgumentError as error:
            raise StartupError(f"{args.config}: {error}.") from None
        command.set_defaults(**vars(from_file))
        args = _parse(parser, words)
    return args


def _parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    args, unknown = parser.parse_known_args(respell(words))
    if unknown:
        # Only the flag is shown: its value might be a key.
        first = next((word for word in unknown if word.startswith("-")), unknown[0])
        parser.error(f"{first.partition('=')[0]} is not a known option")
    return args
