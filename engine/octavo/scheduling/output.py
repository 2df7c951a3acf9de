"""The scheduler output: a plain record of one step's work, and all that the model runner knows."""

from collections.abc import Sequence
from typing import NamedTuple

from octavo.kv_cache.layout import Copies, StateMove, TableWrite
from octavo.lora.adapter import Adapter
from octavo.messages import EngineRequest


class ScheduledRequest(NamedTuple):
    """The tokens that one request computes in this step: a chunk of its prompt, or a decode.

    A decode has no `tokens`. The device holds its last token and its drafts, and also its true
    position, of which `start` is a lower bound.
    """

    spec: EngineRequest
    req_index: int
    start: int  # the position of the first token
    num_tokens: int
    tokens: Sequence[int] | None
    samples: bool  # whether the tokens reach the request's end, so that the next one is sampled
    scores_prompt: bool = False
    # These two are for a drafter.
    next_token: int = 0  # after a chunk that does not sample
    num_slots: int = 0  # that its blocks hold

    @property
    def num_drafts(self) -> int:
        return self.num_tokens - 1 if self.tokens is None else 0


class NewRequest(NamedTuple):
    """A request that takes over a request index, for the first time or after a preemption."""

    spec: EngineRequest
    req_index: int
    outputs: list[int]  # made before it was preempted
    position_shift: int = 0
    lora_slot: int | None = None


class SchedulerOutput(NamedTuple):
    """It stays true whatever becomes of the requests, so it can be sent to other processes."""

    requests: list[ScheduledRequest]
    new_requests: list[NewRequest]
    table_writes: list[TableWrite]
    state_moves: dict[int, StateMove]  # by request index
    copies: Copies | None = None  # to and from the host tier
    num_drafts: int = 0  # that each decode verifies after its last token
    num_proposed: int = 0  # drafts to make after this step, for each request that samples
    adapter_loads: Sequence[tuple[int, Adapter]] = ()  # each into its slot, before the step
