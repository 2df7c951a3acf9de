"""Decides which tokens each step computes. Plain Python: it knows neither models nor devices.

A step is scheduled before the tokens of the one before it are committed, and never earlier.
The device runs steps in order, so a freed block or row can be handed out again at once.
"""

from bisect import insort
from itertools import count

from octavo.messages import EngineRequest, EngineStats
from octavo.scheduling.block_tables import BlockTables
from octavo.scheduling.request import Admission, Piece, Request, Step, TableWrite


class Scheduler:
    def __init__(self, tables: BlockTables, max_num_seqs: int, max_num_batched_tokens: int) -> None:
        assert max_num_seqs <= max_num_batched_tokens
        self._tables = tables
        self._token_budget = max_num_batched_tokens
        self._free_rows = list(reversed(range(max_num_seqs)))
        self._running: list[Request] = []  # both sorted, most deserving first
        self._waiting: list[Request] = []
        self._arrivals = count()
        self._num_preemptions = self._prefix_query_tokens = self._prefix_hit_tokens = 0

    def add(self, spec: EngineRequest) -> Request:
        request = Request(
            spec,
            order=(spec.priority, next(self._arrivals)),
            tokens=list(spec.prompt),
            compute_limit=len(spec.prompt) + max(spec.max_tokens - 1, 0),
            reads_cache=spec.prompt_logprobs is None,  # cached tokens have no logits
        )
        insort(self._waiting, request)
        return request

    def schedule(self) -> Step:
        step, preemptions_before = Step(), self._num_preemptions
        budget = self._continue_running(step)
        # A request preempted just now may have a token in flight, and memory is short anyway.
        if self._num_preemptions == preemptions_before:
            self._admit_waiting(step, budget)
        return step

    def commit(self, request: Request, token: int) -> None:
        request.tokens.append(token)
        request.num_pending -= 1
        request.reads_cache = True

    def remove(self, request: Request, *, failed: bool = False) -> None:
        if request.row is None:
            self._waiting.remove(request)
        else:
            self._tables.publish(request)
            self._evict(request)
        if failed:
            self._tables.withdraw(request)

    def stats(self) -> EngineStats:
        pool = self._tables.pool
        return EngineStats(
            len(self._running),
            len(self._waiting),
            1 - pool.num_free / pool.num_blocks,
            self._num_preemptions,
            self._prefix_query_tokens,
            self._prefix_hit_tokens,
        )

    def _continue_running(self, step: Step) -> int:
        budget = self._token_budget
        for place, request in enumerate(self._running, 1):  # preemption shortens it from the end
            known = min(len(request.tokens) + request.num_pending, request.compute_limit)
            # Each request behind this one keeps a token, so a long prompt stalls no stream.
            num_tokens = min(known - request.num_computed, budget - (len(self._running) - place))
            if num_tokens == 0:
                continue
            num_held = len(request.blocks)
            while not self._tables.grow(request, request.num_computed + num_tokens):
                if self._preempt_last() is request:
                    return budget
            self._include(step, request, num_tokens, num_held)
            budget -= num_tokens
        return budget

    def _admit_waiting(self, step: Step, budget: int) -> None:
        while (
            budget and self._waiting and self._free_rows and self._tables.attach(self._waiting[0])
        ):
            request = self._waiting.pop(0)
            request.row = self._free_rows.pop()
            insort(self._running, request)
            if request.num_cached is None:
                request.num_cached = request.num_computed
                self._prefix_query_tokens += len(request.tokens)
                self._prefix_hit_tokens += request.num_computed
            outputs = request.tokens[len(request.spec.prompt) :]
            step.admissions.append(Admission(request.spec, request.row, outputs))
            num_tokens = min(len(request.tokens) - request.num_computed, budget)
            self._tables.grow(request, request.num_computed + num_tokens)
            self._include(step, request, num_tokens, num_held=0)
            budget -= num_tokens

    def _include(self, step: Step, request: Request, num_tokens: int, num_held: int) -> None:
        assert request.row is not None
        start = request.num_computed
        request.num_computed = end = start + num_tokens
        samples = end == len(request.tokens) + request.num_pending
        step.pieces.append(
            Piece(request.spec, request.row, start, request.tokens[start:end] or None, samples)
        )
        request.num_pending += samples
        if len(request.blocks) > num_held:
            step.table_writes.append(TableWrite(request.row, num_held, request.blocks[num_held:]))
        self._tables.publish(request)

    def _preempt_last(self) -> Request:
        request = self._running[-1]
        self._evict(request)
        insort(self._waiting, request)
        self._num_preemptions += 1
        return request

    def _evict(self, request: Request) -> None:
        assert request.row is not None
        self._running.remove(request)
        self._tables.release(request)
        self._free_rows.append(request.row)
        request.row = None
