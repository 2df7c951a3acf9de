"""Limits on which token may come next: grammars, banned tokens and a budget for thinking.

The front end turns a user's `StructuredOutputsParams` into `TokenRules.grammar` with
`build_grammar`. That waits for a trial compilation in a child process, unless the caller
defers it, as the server does. `octavo.constraints.lark` has the pieces for writing other grammars,
and `octavo.schemas` writes those of JSON Schemas.

The engine owns one `ConstraintManager`. It prepares a `Constraint` for each request that has rules,
asks for the masks of the active ones once a step, and advances each by the token that was drawn.

Nothing here imports torch, and llguidance is imported only when a grammar is met.
"""

from octavo.constraints.config import StructuredOutputsConfig
from octavo.constraints.constraint import Constraint
from octavo.constraints.manager import ConstraintManager
from octavo.constraints.structured_outputs import StructuredOutputsParams, build_grammar

__all__ = [
    "Constraint",
    "ConstraintManager",
    "StructuredOutputsConfig",
    "StructuredOutputsParams",
    "build_grammar",
]
