"""One job in flight: its sequences turn updates into deltas, which wait here for the protocol."""

import asyncio
from collections.abc import Callable

from octavo.messages import EngineRequest, Update
from octavo.text.answer import Answer
from octavo.text.tokenizer import Tokenizer
from octavo_server.errors import ApiError
from octavo_server.generation.choice import Delta, FinishReason
from octavo_server.generation.model import Plan
from octavo_server.metrics import Timeline
from octavo_server.parsing import Event


class Generation:
    """Iterate for lists of deltas: all that came since the last list. A failure is an `ApiError`.

    Whoever starts one must `close` it. The functions in `api.sending` do.
    """

    def __init__(
        self,
        plan: Plan,
        model_name: str,
        tokenizer: Tokenizer | None,
        arrived_at: float,
        on_close: Callable[["Generation"], None],
    ) -> None:
        self.model_name = model_name
        self.params = plan.params
        self.tokenizer = tokenizer
        self.sequences = [
            Sequence(self, index, request, plan, arrived_at)
            for index, request in enumerate(plan.requests)
        ]
        self.num_open = len(self.sequences)
        self._on_close = on_close
        self._ready: list[Delta] = []
        self._error: ApiError | None = None
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    def prompt_of(self, index: int) -> list[int]:
        return self.sequences[index].request.prompt

    @property
    def may_be_impossible(self) -> bool:
        """Whether the engine may yet find that the client's rules allow no token."""
        rules = self.sequences[0].request.rules
        return bool(rules and (rules.grammar or rules.allowed_token_ids))

    @property
    def num_prompt_tokens(self) -> int:
        """Each prompt counts once, however many choices share it."""
        return sum(len(each.request.prompt) for each in self.sequences[:: self.params.n])

    @property
    def num_cached_tokens(self) -> int:
        return sum(each.num_cached_tokens for each in self.sequences[:: self.params.n])

    @property
    def num_output_tokens(self) -> int:
        """So far, deltas that have not been taken yet included."""
        return sum(each.answer.num_tokens for each in self.sequences)

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> list[Delta]:
        await self.wait()
        if not self._ready:
            raise StopAsyncIteration
        ready, self._ready = self._ready, []
        return ready

    async def wait(self) -> None:
        """Until there are deltas to take, or there will be no more."""
        if not self._ready and self.num_open and not self._error:
            self._waiter = self._loop.create_future()
            await self._waiter
        if self._error and not self._ready:
            raise self._error

    async def collect(self) -> list[list[Delta]]:
        """All the deltas of each choice."""
        choices: list[list[Delta]] = [[] for _ in self.sequences]
        async for deltas in self:
            for delta in deltas:
                choices[delta.index].append(delta)
        return choices

    def close(self, error: ApiError | None = None) -> None:
        """Aborts whatever still runs. The reader then gets `error`."""
        if self.num_open and not self._error:
            self._error = error or ApiError(499, "The client closed the connection.")
            self._on_close(self)
            self._wake()

    def deliver(self, delta: Delta) -> None:
        self._ready.append(delta)
        if delta.finish_reason:
            self.num_open -= 1
        self._wake()

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.done():
            waiter.set_result(None)


class Sequence:
    """One choice of a generation."""

    def __init__(
        self,
        generation: Generation,
        index: int,
        request: EngineRequest,
        plan: Plan,
        arrived_at: float,
    ) -> None:
        self.generation = generation
        self.request = request
        self.answer = Answer(request, plan.params, generation.tokenizer)
        self.timeline = Timeline(arrived_at, len(request.prompt))
        self.num_cached_tokens = 0
        self._index = index
        self._parser = plan.make_parser() if plan.make_parser else None

    def push(self, update: Update) -> None:
        answer, parser = self.answer, self._parser
        if update.start:
            self.num_cached_tokens = update.start.num_cached_tokens
        offset = answer.num_chars
        text = answer.push(update)
        events: list[Event] | tuple[()] = ()
        finish_reason: FinishReason | None = None
        if answer.finish_reason:
            finish_reason = "stop" if answer.finish_reason == "stop" else "length"
        if parser:
            events = parser.feed(text)
            if finish_reason:
                events += parser.finish()
                if parser.is_cut_short:
                    finish_reason = "length"
                elif parser.num_calls and finish_reason == "stop":
                    finish_reason = "tool_calls"
        self.generation.deliver(
            Delta(
                self._index,
                update.token,
                text,
                events,
                offset,
                update.logprobs,
                update.start,
                finish_reason,
                answer.stop_reason,
            )
        )
