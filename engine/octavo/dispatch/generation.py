"""One plan in flight: its choices turn updates into deltas, which wait here for their reader."""

import asyncio
from collections.abc import Callable

from msgspec import msgpack

from octavo.dispatch.stats import Timeline
from octavo.frontend.frontend import Plan
from octavo.frontend.output.choice import Choice
from octavo.frontend.output.delta import Delta
from octavo.frontend.tokenizer import Tokenizer
from octavo.messages import TokenLogprobs

MAX_BACKLOG = 32_768  # deltas that wait for a reader, at up to 700 bytes each


class Generation:
    """Gives out its deltas in lists: all that came since the last."""

    def __init__(
        self, plan: Plan, tokenizer: Tokenizer | None, arrived_at: float, rank: int = 0
    ) -> None:
        self.rank = rank  # of the engine that has all its choices
        self.model_name, self.params, self.tokenizer = plan.model, plan.params, tokenizer
        self.choices = [
            Choice(index, request, plan.params, tokenizer, plan.make_parser)
            for index, request in enumerate(plan.requests)
        ]
        self.timelines = [Timeline(arrived_at, len(each.prompt)) for each in plan.requests]
        self.num_open = len(self.choices)
        # In both of these each prompt counts once, however many choices share it.
        self.num_prompt_tokens = sum(len(each.prompt) for each in plan.requests[:: plan.params.n])
        self.num_cached_tokens = 0
        self.num_pixel_bytes = sum(len(each.pixels) for each in plan.requests[0].images or ())
        self.resume: Callable[[], None] | None = None  # is set while the engine has it paused
        self._prompt_logprobs: dict[int, bytes] = {}  # packed, by the prompt's first choice
        self._early: dict[int, list[Delta]] = {}  # of choices that started before that one
        if plan.params.prompt_logprobs is not None:
            self._early = {first: [] for first in range(0, self.num_open, plan.params.n)}
        self._ready: list[Delta] = []
        self._failure: Callable[[], Exception] | None = None  # a kept exception would form a cycle
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    def prompt_of(self, index: int) -> list[int]:
        return list(self.choices[index].request.prompt)

    def prompt_logprobs_of(self, index: int) -> list[TokenLogprobs]:
        """Known by the time that any of the choice's deltas is given out."""
        packed = self._prompt_logprobs.get(index - index % self.params.n)
        return msgpack.decode(packed, type=list[TokenLogprobs]) if packed else []

    @property
    def is_backed_up(self) -> bool:
        """Whether its reader is so far behind that the engine should wait."""
        return len(self._ready) > MAX_BACKLOG

    @property
    def may_be_impossible(self) -> bool:
        """Whether the engine may yet find that the client's rules allow no token."""
        rules = self.choices[0].request.rules
        return bool(rules and (rules.grammar or rules.allowed_token_ids))

    @property
    def num_output_tokens(self) -> int:
        """So far, deltas that have not been taken yet included."""
        return sum(each.answer.num_tokens for each in self.choices)

    async def take(self) -> list[Delta]:
        """Waits for deltas. The list is empty only when there will be no more."""
        if resume := self.resume:
            self.resume = None
            resume()
        if not self._ready and self.num_open:
            self._waiter = self._loop.create_future()
            await self._waiter
        if self._failure and not self._ready:
            raise self._failure()
        ready, self._ready = self._ready, []
        return ready

    async def take_pooled(self) -> list[bytes]:
        """Waits for all of a pooling model's vectors. An abort leaves some out."""
        found: dict[int, bytes] = {}
        while deltas := await self.take():
            found |= {d.index: d.start.pooled for d in deltas if d.start and d.start.pooled}
        return [found[index] for index in sorted(found)]

    def end(self, failure: Callable[[], Exception] | None) -> None:
        """No more deltas will come."""
        self.num_open, self._failure = 0, self._failure or failure
        self._wake()

    def deliver(self, delta: Delta) -> None:
        if delta.finish_reason:
            self.num_open -= 1
        if delta.start and delta.index % self.params.n == 0:
            self.num_cached_tokens += delta.start.num_cached_tokens
            if scored := delta.start.prompt_logprobs:
                self._prompt_logprobs[delta.index] = msgpack.encode(scored)
                delta.start.prompt_logprobs = None
            self._ready += self._early.pop(delta.index, ())
        elif self._early and (first := delta.index - delta.index % self.params.n) in self._early:
            self._early[first].append(delta)
            return
        self._ready.append(delta)
        self._wake()

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.done() and not self._loop.is_closed():
            waiter.set_result(None)
