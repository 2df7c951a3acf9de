"""From parsed flags to `EngineOptions`, for every command that starts an engine."""

import argparse
import dataclasses
from typing import Any

from octavo.options import EngineOptions
from octavo.vllm_review import merge_speculation


def engine_options(args: argparse.Namespace) -> EngineOptions:
    """Raises `StartupError` for a value that is out of range."""
    return EngineOptions(**given_options(args))


def given_options(args: argparse.Namespace) -> dict[str, Any]:
    merge_speculation(values := dict(vars(args)))
    names = [each.name for each in dataclasses.fields(EngineOptions)]
    names.remove("data_parallel_rank")  # vLLM's flag of that name means something else
    return {name: values[name] for name in names if values[name] is not None}
