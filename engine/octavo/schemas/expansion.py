"""Lets a grammar name a schema now, and have it written out later in a trial process."""

import json
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from octavo.schemas.checks import describe_check
from octavo.schemas.grammar import GrammarWriter, Style
from octavo.schemas.schema import read_schema

# JSON and Lark's literals both escape NUL, so no name or text in a grammar looks like this.
_PLACEHOLDER = re.compile("\0(\\{[^\0]*\\})\0")


def placeholder(schema: Mapping[str, Any]) -> str:
    return f"\0{json.dumps(dict(schema), ensure_ascii=False)}\0"


def expand(grammar: str, style: Style) -> str:
    """Raises `ValueError` for a schema that cannot be enforced."""
    comments: list[str] = []

    @cache
    def written(source: str) -> str:
        document = json.loads(source)
        writer = GrammarWriter(style)
        name, definitions = writer.write(read_schema(document)[0])
        if writer.is_exact:
            return f"%lark {{\nstart: {name}\n{definitions}\n}}"
        capture, comment = describe_check(document)
        comments.append(comment)
        return f'%lark {{\nstart: whole\nwhole[capture="{capture}"]: {name}\n{definitions}\n}}'

    expanded = _PLACEHOLDER.sub(lambda found: written(found[1]), grammar)
    return "\n".join([expanded, *comments])
