"""Turns what a user asks of the output into a checked grammar."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from octavo.constraints import lark
from octavo.constraints.config import StructuredOutputsConfig
from octavo.constraints.structural_tag import structural_tag_grammar
from octavo.errors import InvalidRequest

_KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The form that the output must take. Exactly one kind is set. The names are vLLM's."""

    json: dict[str, Any] | str | None = None  # a JSON Schema
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # GBNF or Lark
    json_object: bool | None = None
    structural_tag: dict[str, Any] | str | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False

    def __post_init__(self) -> None:
        given = [kind for kind in _KINDS if getattr(self, kind) not in (None, False)]
        if len(given) != 1:
            raise InvalidRequest(
                f"structured_outputs takes exactly one of {', '.join(_KINDS)}; "
                f"it got {' and '.join(given) or 'none'}.",
                "structured_outputs",
            )

    @property
    def is_json(self) -> bool:
        return self.json is not None or bool(self.json_object)


def build_grammar(
    params: StructuredOutputsParams,
    added_tokens: Mapping[str, int] | None = None,
    param: str = "structured_outputs",
    config: StructuredOutputsConfig | None = None,
) -> str:
    """The grammar for `TokenRules.grammar`, or `InvalidRequest` naming `param`.

    `added_tokens` is the tokenizer's `get_added_vocab()`, which structural tags may mention.
    """
    try:
        grammar = _translate(params, added_tokens or {}, param)
    except InvalidRequest:
        raise
    except RecursionError:
        raise InvalidRequest(f"{param} is nested too deeply.", param) from None
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"{param} is malformed: {lark.summarize(str(error))}", param) from None
    config = config or StructuredOutputsConfig()
    config = StructuredOutputsConfig(
        config.disable_any_whitespace or params.disable_any_whitespace,
        config.disable_additional_properties or params.disable_additional_properties,
    )
    return lark.checked(grammar, param, config, may_be_gbnf=params.grammar is not None)


def _translate(params: StructuredOutputsParams, added_tokens: Mapping[str, int], param: str) -> str:
    from llguidance import regex_to_lark

    if params.json is not None:
        return f"start: {lark.json_value(_as_object(params.json, param))}"
    if params.regex is not None:
        lark.check_size(params.regex, param)
        if (len(params.regex) - len(params.regex.rstrip("\\"))) % 2:  # llguidance would drop it
            raise ValueError("the expression ends in a backslash that escapes nothing.")
        return f"start: /{regex_to_lark(params.regex, 'dws')}/" if params.regex else 'start: ""'
    if params.choice is not None:
        choices = params.choice
        if isinstance(choices, str) or {type(choice) for choice in choices} != {str}:
            raise ValueError("choice must be a list of one or more strings.")
        # One terminal, because a parser row holds only 2,000 alternatives.
        return f"start: CHOICE\nCHOICE: {' | '.join(map(lark.literal, choices))}"
    if params.grammar is not None:
        return params.grammar
    if params.structural_tag is not None:
        return structural_tag_grammar(_as_object(params.structural_tag, param), added_tokens)
    return f"start: {lark.json_value({'type': 'object'})}"


def _as_object(value: dict[str, Any] | str, param: str) -> dict[str, Any]:
    if isinstance(value, str):
        lark.check_size(value, param)
        value = json.loads(value)
    if not isinstance(value, dict):
        raise ValueError("a JSON object was expected.")
    return value
