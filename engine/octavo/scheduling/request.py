"""A request's progress, and the record of one step's work."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from octavo.messages import EngineRequest


@dataclass(eq=False, slots=True)
class Request:
    """It has tokens, and some are not computed yet. That is all there is to prefill and decode."""

    spec: EngineRequest
    order: tuple[int, int]  # priority, then arrival
    tokens: list[int]  # the prompt and every committed output
    compute_limit: int  # the last output is never fed back
    reads_cache: bool = True
    num_computed: int = 0  # counting steps in flight
    num_pending: int = 0  # tokens drawn in steps in flight, which the host has not seen
    num_cached: int | None = None  # found in the prefix cache at first admission
    row: int | None = None  # its place on the device while it runs
    blocks: list[int] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)
    num_published: int = 0  # blocks offered to the prefix cache

    def __lt__(self, other: Request) -> bool:
        return self.order < other.order

    @property
    def num_outputs(self) -> int:
        return len(self.tokens) - len(self.spec.prompt)


class Piece(NamedTuple):
    """The tokens that one request computes in one step."""

    spec: EngineRequest
    row: int
    start: int  # position of the first
    tokens: list[int] | None  # None is the one token that the row drew last, still on the device
    samples: bool  # whether they reach the request's end, so that a token is drawn

    @property
    def num_tokens(self) -> int:
        return 1 if self.tokens is None else len(self.tokens)


class Admission(NamedTuple):
    """A request takes over a row."""

    spec: EngineRequest
    row: int
    outputs: list[int]  # made before it was preempted


class TableWrite(NamedTuple):
    row: int
    first_index: int
    blocks: list[int]


@dataclass(slots=True)
class Step:
    """All that the runner needs to know. It stays true whatever becomes of the requests."""

    pieces: list[Piece] = field(default_factory=list)
    admissions: list[Admission] = field(default_factory=list)
    table_writes: list[TableWrite] = field(default_factory=list)
