"""The command-line form of the options of vLLM that Octavo lacks."""

import argparse
from functools import partial

from octavo.vllm_options import VLLM_OPTIONS, review_vllm_option
from octavo_server.commands.checks import run_checks

_SHORT_FLAGS = {
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
    "compilation_config": ["-cc"],
    "optimization_level": ["-O"],
}


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    for name, option in VLLM_OPTIONS.items():
        flags = [_flag(name), *_SHORT_FLAGS.get(name, ())]
        action = argparse.BooleanOptionalAction if option.is_switch else "store"
        parser.add_argument(*flags, action=action, help=argparse.SUPPRESS)


def review_vllm_flags(args: argparse.Namespace) -> None:
    reviews = []
    for name, option in VLLM_OPTIONS.items():
        if (value := getattr(args, name)) is None:
            continue
        as_typed = _flag(f"no_{name}" if value is False else name)
        if not option.is_switch:
            as_typed += " " + " ".join(value.split())  # JSON may span lines
        reviews.append(partial(review_vllm_option, name, value, as_typed))
    run_checks(reviews)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
