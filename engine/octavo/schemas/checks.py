"""The validation of a finished answer, where its grammar allows more than its schema does.

Such a grammar captures the JSON, and ends with a comment that has the capture's name and the
schema. So the check goes wherever the grammar goes, and knows nothing of tool formats.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any

from octavo.schemas.schema import read_schema
from octavo.schemas.validation import Validator, compile_pattern, pattern_of

_COMMENT = re.compile(r"^// check (\w+) (\{.*)$", re.MULTILINE)


def describe_check(document: dict[str, Any]) -> tuple[str, str]:
    """The name to capture under, and the comment."""
    source = json.dumps(document, separators=(",", ":"))
    name = hashlib.sha256(source.encode()).hexdigest()[:16]
    return name, f"// check {name} {source}"


class Checks:
    def __init__(self, grammar: str) -> None:
        self._roots = {}
        for name, source in dict(_COMMENT.findall(grammar)).items():
            schemas = read_schema(json.loads(source))
            self._roots[name] = schemas[0]
            for schema in schemas:  # now, so that a trial's limits apply to it
                for pattern in filter(None, [pattern_of(schema), *schema.pattern_properties]):
                    compile_pattern(pattern)

    def __bool__(self) -> bool:
        return bool(self._roots)

    def problem(self, captures: Iterable[tuple[str, bytes]], deadline: float) -> str | None:
        """`deadline` is on the thread's CPU clock."""
        validator = Validator(deadline)
        try:
            for name, text in captures:
                root = self._roots.get(name)
                if root and (problem := validator.problem(root, json.loads(text))):
                    return f"The answer breaks its schema: {problem}."
        except (TimeoutError, RecursionError, ValueError):
            return "The answer is too large or complex to be checked against its schema."
        return None
