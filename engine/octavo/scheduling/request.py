"""A request's progress, and the record of one step's work."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple

from octavo.messages import EngineRequest, token_array

NO_BLOCK = -1  # stands for a block behind a window, or for the state of a fresh sequence


@dataclass(eq=False, slots=True)
class Group:
    """The sequences of one client's request, if it has several."""

    order: tuple[int, int]  # of its first sequence
    num_open: int = 0
    num_running: int = 0
    num_tokens: int = 0  # for which its other sequences have taken blocks
    is_large: bool = False  # see `octavo.scheduling.waiting`
    waiting: list[Request] = field(default_factory=list)  # its lane, once it is large

    @property
    def priority(self) -> int:
        return self.order[0]


@dataclass(eq=False, slots=True)
class Request:
    """It has tokens, and some are not computed yet. That is all there is to prefill and decode."""

    spec: EngineRequest
    order: tuple[int, int]  # priority, then arrival
    # A prompt's choices share these two, or a large `n` would multiply them.
    prompt: array[int]
    prompt_hashes: list[bytes]  # of the blocks that the prompt fills
    num_tokens: int  # the prompt and every committed output
    outputs: array[int] = field(default_factory=lambda: token_array(()))
    output_hashes: list[bytes] = field(default_factory=list)  # of the blocks after those
    group: Group | None = None
    compute_limit: int = 0  # the last output is never fed back
    position_shift: int = 0  # see `CacheLayout.recompute_past`
    scores_prompt: bool = False  # then it takes nothing from the cache, which holds no logits
    num_computed: int = 0  # counting steps in flight
    num_pending: int = 0  # tokens drawn in steps in flight, which the host has not seen
    num_cached: int | None = None  # found in the prefix cache at first admission
    row: int | None = None  # its place on the device while it runs
    blocks: list[list[int]] = field(default_factory=list)  # for each table
    num_published: int = 0  # blocks offered to the prefix cache

    def __lt__(self, other: Request) -> bool:
        return self.order < other.order

    @property
    def num_outputs(self) -> int:
        return len(self.outputs)

    @property
    def num_due(self) -> int:
        """The tokens that it could compute now."""
        return min(self.num_tokens + self.num_pending, self.compute_limit) - self.num_computed

    @property
    def block_hashes(self) -> list[bytes]:
        """Those that are known so far."""
        return self.prompt_hashes + self.output_hashes

    def tokens_between(self, start: int, end: int) -> array[int]:
        num_prompt = len(self.prompt)
        if start >= num_prompt:
            return self.outputs[start - num_prompt : end - num_prompt]
        return self.prompt[start:end] + self.outputs[: max(end - num_prompt, 0)]

    def block_hash(self, index: int, block_size: int) -> bytes:
        """A digest of all that decides the contents of block `index`."""
        of_prompt, of_outputs = self.prompt_hashes, self.output_hashes
        if index < len(of_prompt):
            return of_prompt[index]
        while (known := len(of_prompt) + len(of_outputs)) <= index:
            parent = (of_outputs or of_prompt)[-1] if known else self._root_hash()
            end = (known + 1) * block_size
            digest = sha256(parent + self.tokens_between(end - block_size, end).tobytes()).digest()
            (of_prompt if end <= len(self.prompt) else of_outputs).append(digest)
        return of_prompt[index] if index < len(of_prompt) else of_outputs[index - len(of_prompt)]

    def _root_hash(self) -> bytes:
        """A digest too, so that no salt can pose as a parent followed by tokens."""
        return sha256(ascii((self.spec.cache_salt, self.position_shift)).encode()).digest()


class Piece(NamedTuple):
    """The tokens that one request computes in one step."""

    spec: EngineRequest
    row: int
    start: int  # position of the first
    num_tokens: int
    tokens: Sequence[int] | None  # None is the token that the row drew last, still on the device
    samples: bool  # whether they reach the request's end, so that a token is drawn
    scores_prompt: bool = False


class Admission(NamedTuple):
    """A request takes over a row."""

    spec: EngineRequest
    row: int
    outputs: list[int]  # made before it was preempted
    position_shift: int = 0


class TableWrite(NamedTuple):
    table: int
    row: int
    first_index: int
    blocks: list[int]


class StateMove(NamedTuple):
    """The slots from which a sequence's state is read, and to which the next one is written."""

    source: int
    target: int


@dataclass(slots=True)
class Step:
    """All that the runner needs to know. It stays true whatever becomes of the requests."""

    pieces: list[Piece] = field(default_factory=list)
    admissions: list[Admission] = field(default_factory=list)
    table_writes: list[TableWrite] = field(default_factory=list)
    state_moves: dict[int, StateMove] = field(default_factory=dict)  # by row
