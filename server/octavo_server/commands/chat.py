"""`octavo chat`: a streaming terminal client for a running server."""

import argparse
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

# A model's text must not be able to steer the terminal.
_CONTROL_CHARS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _ServerError(Exception):
    pass


def add_parser(commands: "argparse._SubParsersAction[Any]") -> None:
    summary = "chat with a running server"
    parser = commands.add_parser("chat", help=summary, description=summary)
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000/v1", help="default: %(default)s")
    add("--model-name", metavar="NAME", help="default: the server's first model")
    add("--api-key", metavar="KEY", help="default: $OCTAVO_API_KEY")
    add("--system-prompt", metavar="TEXT", help="opens the conversation")
    add("-q", "--quick", metavar="MESSAGE", help="send one message, print the answer and exit")


def run(args: argparse.Namespace) -> None:
    messages = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    try:
        model = args.model_name or json.loads(b"".join(_call(args, "models")))["data"][0]["id"]
        if args.quick is not None:
            _answer(args, model, [*messages, {"role": "user", "content": args.quick}])
            return
    except _ServerError as error:
        raise SystemExit(f"octavo chat: {_printable(str(error))}") from None

    print(f"Chatting with {_printable(model)}. Ctrl-C cuts an answer short; Ctrl-D leaves.")
    for line in _typed_lines():
        asked = [*messages, {"role": "user", "content": line}]
        try:
            messages = [*asked, {"role": "assistant", "content": _answer(args, model, asked)}]
        except _ServerError as error:
            print(_printable(str(error)), file=sys.stderr)
        except KeyboardInterrupt:
            print()


def _typed_lines() -> Iterator[str]:
    import readline  # noqa: F401  (gives `input` editing and history)

    while True:
        try:
            line = input("> ")
        except EOFError:
            print()
            return
        if line.strip():
            yield line


def _answer(args: argparse.Namespace, model: str, messages: list[dict[str, str]]) -> str:
    """Prints the answer as it arrives, and returns it."""
    pieces = []
    is_thinking = False
    body = {"model": model, "messages": messages, "stream": True}
    for line in _call(args, "chat/completions", body):
        if not line.startswith(b"data: {"):
            continue
        event = json.loads(line.removeprefix(b"data: "))
        if "error" in event:
            raise _ServerError(event["error"]["message"])
        delta = event["choices"][0]["delta"]
        if thought := delta.get("reasoning"):
            is_thinking = True
            shown = _printable(thought)
            dimmed = f"\x1b[2m{shown}\x1b[0m" if sys.stderr.isatty() else shown
            print(dimmed, end="", file=sys.stderr, flush=True)
        if text := delta.get("content"):
            if is_thinking:
                is_thinking = False
                print("\n", file=sys.stderr)
            pieces.append(text)
            print(_printable(text), end="", flush=True)
    print()
    return "".join(pieces)


def _call(args: argparse.Namespace, path: str, body: Any = None) -> Iterator[bytes]:
    """The lines of the server's response."""
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.request import Request, urlopen

    headers = {"Content-Type": "application/json"}
    if key := (args.api_key or os.environ.get("OCTAVO_API_KEY", "")).strip():
        headers["Authorization"] = f"Bearer {key}"
    url = f"{args.url.rstrip('/')}/{path}"
    try:
        with urlopen(Request(url, body and json.dumps(body).encode(), headers)) as response:
            yield from response
    except HTTPError as error:
        try:
            message = json.load(error)["error"]["message"]
        except (ValueError, KeyError, TypeError):
            message = f"{url} answered {error.code} {error.reason}."
        raise _ServerError(message) from None
    except (OSError, ValueError, HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise _ServerError(
            f"No answer from {url} ({reason}): start `octavo serve`, or pass --url."
        ) from None


def _printable(text: str) -> str:
    return _CONTROL_CHARS.sub("", text)
