"""The flags of `octavo bench serve` and `plot`, named as in `vllm bench serve` where it has one."""

import argparse
import ast
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from octavo.bench.workloads import WORKLOADS

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8000
DEFAULT_INPUT_LEN = 1024
DEFAULT_OUTPUT_LEN = 128
_MAX_IMAGE_SIDE = 16_384

Value = TypeVar("Value")


@dataclass(frozen=True)
class ImageBucket:
    """A size of image, and how often it is drawn compared with the other sizes."""

    height: int
    width: int
    weight: float


DEFAULT_IMAGE_BUCKETS = (ImageBucket(256, 256, 0.5), ImageBucket(720, 1280, 0.5))


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    _add_server_flags(parser.add_argument_group("server", "A key is read from OPENAI_API_KEY."))
    _add_load_flags(
        parser.add_argument_group(
            "load", "Several values make a sweep. With no rate or cap, everything is sent at once."
        )
    )
    _add_prompt_flags(parser.add_argument_group("prompts", "Random, unless a source is named."))
    _add_image_flags(parser.add_argument_group("images", "Any of these adds random images."))
    _add_sampling_flags(parser.add_argument_group("sampling"))
    _add_result_flags(parser.add_argument_group("results"))


def add_plot_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN.json", help="saved runs")
    parser.add_argument(
        "--output",
        "-o",
        type=Path,
        default=Path("bench.png"),
        metavar="FILE",
        help="a .png, .svg or .pdf file (default: %(default)s)",
    )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _add_server_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--base-url", metavar="URL", help=f"default: http://{DEFAULT_HOST}:{DEFAULT_PORT}")
    add(
        "--endpoint",
        choices=(COMPLETIONS, CHAT),
        help="default: chat for a dataset, images or several turns, otherwise completions",
    )
    add("--model", metavar="NAME", help="default: the first that the server lists")
    add(
        "--header",
        type=_header,
        nargs="+",
        action="extend",
        metavar="NAME=VALUE",
        help="sent with every request",
    )
    add(
        "--request-timeout",
        type=_seconds,
        default=600.0,
        metavar="SECONDS",
        help="a request that takes longer fails (default: 600)",
    )


def _add_load_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--max-concurrency", type=positive, nargs="+", metavar="N", help="requests in flight")
    add("--request-rate", type=_rate, nargs="+", metavar="R", help="Poisson arrivals a second")
    add(
        "--burstiness",
        type=_rate,
        metavar="SHAPE",
        help="of the gamma distribution of gaps: below 1 is burstier, inf is even (default: 1)",
    )
    add(
        "--num-prompts",
        type=positive,
        metavar="N",
        help="conversations at each load (default: 30 s of arrivals, 10 for each client, or 100)",
    )
    add(
        "--think-time",
        type=_seconds,
        metavar="SECONDS",
        help="pause before a conversation's next turn, give or take half (default: none)",
    )
    add(
        "--num-warmups",
        type=count,
        metavar="N",
        help="short untimed requests that go first (default: 1, or a workload's size)",
    )
    add("--seed", type=int, default=0, help="fixes lengths, order and arrival times (default: 0)")


def _add_prompt_flags(group: argparse._ArgumentGroup) -> None:
    source = group.add_mutually_exclusive_group()
    source.add_argument("--workload", choices=WORKLOADS, help="a fixed set of requests")
    source.add_argument("--dataset-path", type=Path, metavar="FILE", help="JSONL or ShareGPT")
    add = group.add_argument
    add(
        "--input-len",
        "--random-input-len",
        type=positive,
        metavar="N",
        help=f"new prompt tokens in each turn (default: {DEFAULT_INPUT_LEN})",
    )
    add(
        "--output-len",
        "--random-output-len",
        type=positive,
        metavar="N",
        help=f"tokens in each reply (default: the dataset's, or {DEFAULT_OUTPUT_LEN})",
    )
    add("--random-range-ratio", type=_share, metavar="R", help="vary both by up to this share")
    add("--random-prefix-len", type=count, metavar="N", help="shared tokens before each prompt")
    add("--num-prefixes", type=positive, metavar="N", help="distinct prefixes (default: 1)")
    add(
        "--num-turns",
        type=positive,
        metavar="N",
        help="turns in each conversation (default: the dataset's, or 1)",
    )
    add(
        "--vocab-size",
        type=positive,
        default=32_000,
        metavar="N",
        help="random token ids stay below this (default: %(default)s)",
    )


def _add_image_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add(
        "--random-mm-base-items-per-request",
        type=count,
        metavar="N",
        help="new images in each request (default: 1)",
    )
    add(
        "--random-mm-num-mm-items-range-ratio",
        type=_share_or_all,
        metavar="R",
        help="vary their number by up to this share, rounded up",
    )
    add(
        "--random-mm-bucket-config",
        type=_image_buckets,
        metavar="SIZES",
        help="{(HEIGHT, WIDTH, 1): WEIGHT, ...} (default: {(256, 256, 1): 1, (720, 1280, 1): 1})",
    )


def _add_sampling_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--top-p", type=float, metavar="P", help="default: the server's")
    add("--top-k", type=int, metavar="K", help="default: the server's")
    add(
        "--ignore-eos",
        action=argparse.BooleanOptionalAction,
        help="make every reply run to its full length (default: on, except for a dataset)",
    )
    add("--extra-body", type=json_object, metavar="JSON", help="more fields for every request")


def _add_result_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add(
        "--goodput",
        type=_limit,
        nargs="+",
        action="extend",
        metavar="NAME:MS",
        help="limits that a good request meets, on ttft, tpot or e2el",
    )
    add("--result-filename", type=Path, metavar="FILE", help="save the run as JSON")
    add("--label", help="the run's name in plots (default: the file's name)")


def _flag_type(
    parse: Callable[[str], Value], is_valid: Callable[[Value], bool], expected: str
) -> Callable[[str], Value]:
    def convert(text: str) -> Value:
        problem = argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")
        try:
            value = parse(text)
        except ValueError:
            raise problem from None
        if not is_valid(value):
            raise problem
        return value

    return convert


def _parse_limit(text: str) -> tuple[str, float]:
    name, limit_ms = text.split(":")
    return name, float(limit_ms)


def _header(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"\s*([A-Za-z0-9_-]+)\s*=([^\r\n]*)", text)):
        raise argparse.ArgumentTypeError("expected NAME=VALUE")  # the text may hold a key
    return match[1], match[2].strip()


def _parse_image_buckets(text: str) -> list[ImageBucket]:
    """Reads a Python dict as vLLM does. Keys may be quoted. Their third number counts frames."""
    try:
        weights = {
            ast.literal_eval(size) if isinstance(size, str) else size: weight
            for size, weight in ast.literal_eval(text).items()
        }
    except (SyntaxError, TypeError, AttributeError):
        raise ValueError(text) from None
    buckets = []
    for entry in weights.items():
        match entry:
            case _, 0:  # vLLM's examples list a video size that is never drawn
                continue
            case (int(height), int(width), 1), int(weight) | float(weight):
                buckets.append(ImageBucket(height, width, weight))
            case _:
                raise ValueError(text)
    return buckets


def _is_drawable(bucket: ImageBucket) -> bool:
    sides_fit = all(0 < side <= _MAX_IMAGE_SIDE for side in (bucket.height, bucket.width))
    return sides_fit and 0 < bucket.weight < math.inf


count = _flag_type(int, lambda value: value >= 0, "a whole number, 0 or more")
positive = _flag_type(int, lambda value: value > 0, "a whole number, 1 or more")
_rate = _flag_type(float, lambda value: value > 0, "a number above 0, or inf")
_seconds = _flag_type(float, lambda value: 0 < value < math.inf, "a number above 0")
_share = _flag_type(float, lambda value: 0 <= value < 1, "a number from 0 to below 1")
_share_or_all = _flag_type(float, lambda value: 0 <= value <= 1, "a number from 0 to 1")
_image_buckets = _flag_type(
    _parse_image_buckets,
    lambda buckets: bool(buckets) and all(map(_is_drawable, buckets)),
    f"{{(HEIGHT, WIDTH, 1): WEIGHT, ...}} with sides up to {_MAX_IMAGE_SIDE} and no video",
)
json_object: Callable[[str], dict[str, Any]] = _flag_type(
    json.loads, lambda value: isinstance(value, dict), "a JSON object"
)
_limit = _flag_type(
    _parse_limit,
    lambda limit: limit[0] in ("ttft", "tpot", "e2el") and 0 < limit[1] < math.inf,
    "ttft, tpot or e2el with milliseconds, as in ttft:500",
)
