"""Pieces of llguidance's Lark dialect, and the check that every grammar passes before use."""

import re
from collections.abc import Mapping
from typing import Any

from octavo.constraints.config import StructuredOutputsConfig
from octavo.constraints.trial import Trial, outcome_of
from octavo.errors import InvalidRequest
from octavo.schemas import terminals
from octavo.schemas.expansion import placeholder
from octavo.schemas.grammar import Style

MAX_GRAMMAR_CHARS = 1_000_000
_MAX_MESSAGE_CHARS = 500


def json_value(schema: Mapping[str, Any]) -> str:
    """An expression for JSON that fits `schema`. It is a placeholder for `checked` to fill."""
    return placeholder(schema)


def nested(grammar: str) -> str:
    """An expression for a whole `grammar`, whose rules keep their names to themselves."""
    return f"%lark {{\n{grammar}\n}}"


def literal(text: str, added_tokens: Mapping[str, int] | None = None) -> str:
    """An expression for `text`, in which any of `added_tokens` stands as that one token."""
    present = sorted((token for token in added_tokens or () if token in text), key=len)
    if not added_tokens or not present:
        return terminals.literal(text)
    pieces = re.split(f"({'|'.join(map(re.escape, reversed(present)))})", text)
    return " ".join(
        f"<[{added_tokens[piece]}]>" if piece in added_tokens else literal(piece)
        for piece in pieces
        if piece
    )


def check_size(text: str, param: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARS:
        raise InvalidRequest(
            f"{param} is too large: {len(text):,} characters, and the limit is "
            f"{MAX_GRAMMAR_CHARS:,}.",
            param,
        )


def checked(
    source: str,
    param: str,
    config: StructuredOutputsConfig | None = None,
    may_be_gbnf: bool = False,
) -> str:
    """`source` as Lark, unless it is too large, malformed or beyond what llguidance can enforce."""
    check_size(source, param)
    try:
        source.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(f"{param} holds an unpaired surrogate.", param) from None
    config = config or StructuredOutputsConfig()
    style = Style(config.disable_any_whitespace, config.disable_additional_properties)
    grammar, problem = outcome_of(Trial(source, may_be_gbnf, style))
    if problem:
        raise InvalidRequest(f"{param} cannot be enforced: {summarize(problem)}", param)
    return grammar


def summarize(problem: str) -> str:
    """llguidance's message, without listings and positions of text that the user never wrote."""
    head = re.split(r"\n\s*\d+ \| |\n<", problem, maxsplit=1)[0]
    head = re.sub(r"at \d+\(\d+\): (?=failed to compile JSON|invalid regex)", "", head)
    head = head.replace("NoExtensionBias", "no text fits it.")
    # It may quote a surrogate that the user escaped, which could not be sent back as UTF-8.
    return " ".join(head[:_MAX_MESSAGE_CHARS].split()).encode(errors="backslashreplace").decode()
