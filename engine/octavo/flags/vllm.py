"""The command-line form of the options of vLLM that Octavo lacks."""

import argparse
from collections.abc import Mapping
from typing import Any

from octavo.options import flag_of
from octavo.vllm_options import SHORT_FLAGS, VLLM_OPTIONS, VllmOption
from octavo.vllm_review import is_shown, review_options

_FORMS: dict[str, dict[str, Any]] = {
    "switch": {"action": argparse.BooleanOptionalAction},
    "value": {},
    "list": {"action": "extend", "nargs": "*"},
}
# Their short flags are one letter. As text, an API key such as -rabbit would pass for a value.
_NUMBERS = ("nnodes", "node_rank")


def add_vllm_flags(
    parser: argparse.ArgumentParser, table: Mapping[str, VllmOption] = VLLM_OPTIONS
) -> None:
    add = parser.add_argument_group().add_argument  # A group's is several times faster.
    for name, option in table.items():
        flags = [flag_of(name), SHORT_FLAGS[name]] if name in SHORT_FLAGS else [flag_of(name)]
        form = {"type": int} if name in _NUMBERS else _FORMS[option.form]
        add(*flags, help=argparse.SUPPRESS, **form)


def review_vllm_flags(args: argparse.Namespace) -> None:
    """Rewrites `args` in Octavo's terms. Raises `StartupError` with a line for each refusal."""
    review_options(vars(args), _as_typed)


def _as_typed(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag_of(name if value else f"no_{name}")
    words = value if isinstance(value, list) else [value]
    return " ".join(
        [flag_of(name), *(" ".join(map(str, words)).split() if is_shown(value) else ())]
    )
