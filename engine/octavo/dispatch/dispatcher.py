"""Sends plans to the engines, and routes each step's updates back to their generations."""

import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from octavo.dispatch.generation import Generation
from octavo.dispatch.placement import Placement
from octavo.dispatch.prefixes import request_keys
from octavo.dispatch.stats import StatLogger
from octavo.errors import EngineDeadError, EngineGenerateError, InvalidRequest, OverloadedError
from octavo.frontend.frontend import Plan
from octavo.frontend.output.choice import Choice
from octavo.frontend.tokenizer import Tokenizer
from octavo.logs import logger
from octavo.lora.adapter import Adapter
from octavo.messages import Start, Update
from octavo.process.wire import Abort, Add, Command, DropAdapter, Pause, Resume, Step

MAX_OPEN_PIXEL_BYTES = 4 << 30  # A small file can hold many pixels, so bodies do not bound this.


@dataclass(slots=True)
class _Engine:
    send: Callable[[Command], None]
    stats: StatLogger
    num_choices: int = 0  # of those in `Dispatcher._running`
    has_vocabulary: bool = False


class Dispatcher:
    """A choice is in `_running` for as long as its engine may run it."""

    def __init__(
        self,
        senders: Sequence[Callable[[Command], None]],
        tokenizer: Tokenizer | None,
        stats: Sequence[StatLogger] = (),
        caches_prefixes: bool = True,
    ) -> None:
        """`senders` has an entry for each engine, and so has `stats` unless it is empty."""
        stats = stats or [StatLogger()] * len(senders)
        self._engines = [_Engine(*each) for each in zip(senders, stats, strict=True)]
        self._tokenizer, self._caches_prefixes = tokenizer, caches_prefixes
        self._placement: Placement[int] = Placement()
        self._running: dict[int, tuple[Generation, Choice]] = {}
        self._dropped_adapters: list[int] = []  # Any thread may add one.

    def start(self, plan: Plan, arrived_at: float, rank: int | None = None) -> Generation:
        """`rank` is that of the engine, if the caller has chosen one."""
        generation = Generation(plan, self._tokenizer, arrived_at, self._place(plan, rank))
        if generation.num_pixel_bytes:
            running = {each for each, _ in self._running.values()} | {generation}
            if sum(each.num_pixel_bytes for each in running) > MAX_OPEN_PIXEL_BYTES:
                raise OverloadedError("Too many images are being answered: try again shortly.")
        engine = self._engines[generation.rank]
        if plan.requests[0].has_grammar and self._tokenizer and not engine.has_vocabulary:
            engine.send(self._tokenizer.vocabulary)
            engine.has_vocabulary = True
        if (adapter := plan.requests[0].adapter) and not adapter.was_sent:
            self._hand_over(adapter)
        engine.send(Add.pack(plan.requests, plan.params.n))
        engine.num_choices += len(generation.choices)
        self._running |= {each.request.id: (generation, each) for each in generation.choices}
        return generation

    def abort(self, generation: Generation, failure: Callable[[], Exception] | None = None) -> None:
        """Its reader gets the deltas that have come, and then the end or the failure."""
        if running := [each for each in generation.choices if each.request.id in self._running]:
            self._engines[generation.rank].send(Abort([each.request.id for each in running]))
        for choice in running:
            self._retire(generation, choice, "abort", time.monotonic())
        generation.end(failure)

    @property
    def is_idle(self) -> bool:
        return not self._running

    def cut_short(self) -> None:
        """Ends every choice where it is. Its reader gets a last delta that says "abort"."""
        now = time.monotonic()
        for request_id, (generation, choice) in list(self._running.items()):
            self._engines[generation.rank].send(Abort([request_id]))
            start = None if choice.answer.num_tokens else Start(0, 0.0, None, None)
            generation.deliver(choice.push(Update(request_id, None, "abort", start=start)))
            self._retire(generation, choice, "abort", now)

    def fail_all(self, reason: str) -> None:
        for generation in {generation for generation, _ in self._running.values()}:
            self.abort(generation, partial(EngineDeadError, reason))

    def on_step(self, rank: int, step: Step) -> None:
        now, engine = time.monotonic(), self._engines[rank]
        engine.stats.record_step(step.stats)
        if step.outcome:
            engine.stats.record_outcome(step.outcome)
        while self._dropped_adapters:
            self._send_to_all(DropAdapter(self._dropped_adapters.pop()))
        served: set[Generation] = set()
        for update in step.updates:
            # The engine may have made a few more tokens before it heard of an abort.
            if found := self._running.get(update.request_id):
                generation, choice = found
                served.add(generation)
                try:
                    self._route(engine, generation, choice, update, now)
                except Exception:
                    logger.exception("Request %d failed in the front end", update.request_id)
                    reason = "The answer could not be decoded."
                    self.abort(generation, partial(EngineGenerateError, reason))
        for generation in served:
            if generation.is_backed_up:
                self._pause(generation)

    def adapters_in_use(self) -> tuple[set[str], set[str]]:
        running: set[str] = set()
        waiting: set[str] = set()
        for _, choice in self._running.values():
            if adapter := choice.request.adapter:
                (running if choice.answer.num_tokens else waiting).add(adapter.name)
        return running, waiting

    def _place(self, plan: Plan, rank: int | None) -> int:
        """A plan's requests stay together, so its first prompt speaks for all."""
        count = len(self._engines)
        if rank is not None and rank not in range(count):
            problem = f"data_parallel_rank must be from 0 to {count - 1}, not {rank!r:.40}."
            raise InvalidRequest(problem, "data_parallel_rank")
        if count == 1:
            return 0
        keys = request_keys(plan.requests[0]) if self._caches_prefixes else []
        if rank is None:
            loads = {index: engine.num_choices for index, engine in enumerate(self._engines)}
            rank = self._placement.rank(keys, loads)[0]
        self._placement.record(keys, rank)
        return rank

    def _send_to_all(self, command: Command) -> None:
        for engine in self._engines:
            engine.send(command)

    def _hand_over(self, adapter: Adapter) -> None:
        """Every engine keeps its weights for as long as anything on this side refers to it."""
        self._send_to_all(adapter)
        adapter.modules = []
        weakref.finalize(adapter, self._dropped_adapters.append, adapter.id)

    def _route(
        self, engine: _Engine, generation: Generation, choice: Choice, update: Update, now: float
    ) -> None:
        if update.finish_reason == "error":
            self._retire(generation, choice, "error", now)
            logger.warning("Request %d failed: %r", update.request_id, update.error)
            # A caller may retry the engine's failure, which is futile if its own rules caused it.
            kind = InvalidRequest if generation.may_be_impossible else EngineGenerateError
            self.abort(generation, partial(kind, update.error or "The engine failed."))
            return
        engine.stats.record_update(generation.timelines[choice.index], update, now)
        generation.deliver(choice.push(update))
        if reason := choice.answer.finish_reason:
            if update.finish_reason is None:
                engine.send(Abort([update.request_id]))
            self._retire(generation, choice, reason, now)
            if not generation.num_open:
                longest = max(each.answer.num_tokens for each in generation.choices)
                engine.stats.record_longest_choice(longest)

    def _pause(self, generation: Generation) -> None:
        """Its choices leave the batch to others until its reader has caught up."""
        request_ids = [each.request.id for each in generation.choices]
        send = self._engines[generation.rank].send
        send(Pause(request_ids))
        generation.resume = partial(send, Resume(request_ids))

    def _retire(self, generation: Generation, choice: Choice, reason: str, now: float) -> None:
        del self._running[choice.request.id]
        engine, timeline = self._engines[generation.rank], generation.timelines[choice.index]
        engine.num_choices -= 1
        engine.stats.record_finish(timeline, reason, choice.answer.num_tokens, now)
