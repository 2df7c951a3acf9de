"""Decides which tokens each step computes. Plain Python: it knows neither models nor devices.

A step is scheduled before the tokens of the one before it are committed, and never earlier.
The device runs steps in order, so a freed block or row can be handed out again at once.
"""

from bisect import insort
from itertools import accumulate, count, takewhile

from octavo.messages import EngineRequest, EngineStats, token_array
from octavo.scheduling.block_tables import BlockTables
from octavo.scheduling.request import Admission, Piece, Request, Step, TableWrite
from octavo.scheduling.states import States

_MAX_OVERTAKERS = 64  # places in the queue that are searched for short prompts
# A step of this many tokens already keeps a GPU's matmuls busy. A longer one mostly stalls streams.
_PACED_TOKENS = 1024
_MAX_PACED_BACKLOG = 4 * _PACED_TOKENS  # with more waiting, catching up matters most


class Scheduler:
    def __init__(self, tables: BlockTables, states: States | None, max_num_seqs: int) -> None:
        self._tables, self._states, self._layout = tables, states, tables.layout
        self._token_budget = tables.layout.max_chunk
        assert max_num_seqs <= self._token_budget
        self._free_rows = list(reversed(range(max_num_seqs)))
        self._running: list[Request] = []  # both sorted, most deserving first
        self._waiting: list[Request] = []
        self._arrivals = count()
        self._num_preemptions = self._prefix_query_tokens = self._prefix_hit_tokens = 0

    def add(self, spec: EngineRequest) -> Request:
        order = spec.priority, next(self._arrivals)
        request = Request(spec, order, token_array(spec.prompt))
        request.scores_prompt = spec.prompt_logprobs is not None
        self._set_limit(request)
        insort(self._waiting, request)
        return request

    def schedule(self) -> Step:
        step, preemptions_before = Step(), self._num_preemptions
        budget, candidates = self._continue_running(step)
        # A request preempted just now may have a token in flight, and memory is short anyway.
        if self._num_preemptions == preemptions_before:
            self._admit_waiting(step, budget, candidates)
        if self._states:
            self._states.close_step()
        return step

    def commit(self, request: Request, token: int) -> None:
        request.tokens.append(token)
        request.num_pending -= 1
        request.scores_prompt = False
        if len(request.tokens) == self._layout.recompute_past + 1:
            if request.row is not None:
                self._requeue(request)
            self._set_limit(request)

    def remove(self, request: Request, *, failed: bool = False) -> None:
        if request.row is None:
            self._waiting.remove(request)
        else:
            self._tables.publish(request)
            self._evict(request)
        if failed:
            self._tables.withdraw(request)
            if self._states:
                self._states.withdraw(request)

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

    def _set_limit(self, request: Request) -> None:
        """A request runs up to `recompute_past`, and then once more with shifted positions."""
        spec, turning_point = request.spec, self._layout.recompute_past
        request.compute_limit = len(spec.prompt) + max(spec.max_tokens - 1, 0)
        if len(request.tokens) > turning_point:
            request.position_shift, request.block_hashes = turning_point, []
        else:
            request.compute_limit = min(request.compute_limit, turning_point)

    def _continue_running(self, step: Step) -> tuple[int, list[Request]]:
        """What is left of the budget, and the waiting requests that may have it."""
        budget, candidates = self._token_budget, self._waiting
        for place, request in enumerate(self._running, 1):  # preemption shortens it from the end
            if (num_tokens := request.num_due) > 1:
                is_long = num_tokens > self._token_budget
                # Each request behind this one keeps a token, so a prompt stalls no stream.
                num_tokens = min(num_tokens, budget - (len(self._running) - place))
                if is_long:
                    candidates, num_wanted = self._find_overtakers(request, place)
                    num_tokens -= min(num_tokens // 2, num_wanted)
                if self._states:
                    num_tokens = self._states.cut(request, num_tokens)
            if num_tokens:
                num_held = len(request.blocks[0])
                while not self._tables.grow(request, num_tokens):
                    self._num_preemptions += 1
                    self._requeue(last := self._running[-1])
                    if last is request:
                        return 0, []
                self._include(step, request, num_tokens, num_held)
                budget -= num_tokens
        return budget, candidates

    def _admit_waiting(self, step: Step, budget: int, candidates: list[Request]) -> None:
        """While streams run, a few prompts that came together are spread over a few steps."""
        if not candidates:
            return
        num_streams = sum(piece.num_tokens == 1 for piece in step.pieces)
        backlog = accumulate(len(request.tokens) for request in self._waiting)
        reserve = 0
        # Overtakers have their share of the step already, and many streams make any step long.
        may_pace = candidates is self._waiting and 0 < num_streams <= _PACED_TOKENS // 2
        if may_pace and all(total <= _MAX_PACED_BACKLOG for total in backlog):
            reserve = max(self._token_budget - _PACED_TOKENS, 0)
        while candidates and self._free_rows:
            # A step's first prompt is never held back.
            room = budget - reserve if len(step.pieces) > num_streams else budget
            if room <= 0 or not self._attach(candidates[0]):
                return
            request = candidates.pop(0)
            if candidates is not self._waiting:
                self._waiting.remove(request)
            budget -= self._admit(step, request, room)

    def _find_overtakers(self, long: Request, place: int) -> tuple[list[Request], int]:
        """A prompt of several steps shares them with prompts that need less than one.

        Returns those that are waiting, and the tokens that they and the running ones are due.
        """
        overtakers: list[Request] = []
        num_wanted = sum(max(request.num_due - 1, 0) for request in self._running[place:])
        queue = self._waiting[:_MAX_OVERTAKERS] if self._free_rows else []
        for request in takewhile(lambda each: each.spec.priority <= long.spec.priority, queue):
            num_due = len(request.tokens) - self._find_prefix(request)[0] * self._layout.block_size
            if num_due <= self._token_budget:
                overtakers.append(request)
                num_wanted += num_due
        return overtakers, num_wanted

    def _find_prefix(self, request: Request) -> tuple[int, int]:
        """In blocks: the longest prefix that it can resume from, and the longest that matches."""
        prefix = matched = self._tables.match(request)
        while prefix and not (
            (not self._states or self._states.is_saved(request, prefix))
            and self._tables.has_windows_at(request, prefix)
        ):
            prefix -= 1
        return prefix, matched

    def _attach(self, request: Request) -> bool:
        prefix, matched = self._find_prefix(request)
        if self._states and not self._states.can_attach(request, prefix, matched):
            return False
        if not self._tables.attach(request, prefix):
            return False
        if self._states:
            self._states.attach(request, prefix, matched)
        return True

    def _admit(self, step: Step, request: Request, budget: int) -> int:
        request.row = self._free_rows.pop()
        insort(self._running, request)
        if request.num_cached is None:
            request.num_cached = request.num_computed
            self._prefix_query_tokens += len(request.tokens)
            self._prefix_hit_tokens += request.num_computed
        outputs = request.tokens[len(request.spec.prompt) :].tolist()
        step.admissions.append(
            Admission(request.spec, request.row, outputs, request.position_shift)
        )
        num_tokens = min(request.num_due, budget)
        if self._states:
            num_tokens = self._states.cut(request, num_tokens)
        self._tables.grow(request, num_tokens)
        self._include(step, request, num_tokens, num_held=0)
        return num_tokens

    def _include(self, step: Step, request: Request, num_tokens: int, num_held: int) -> None:
        row, start = request.row, request.num_computed
        assert row is not None
        request.num_computed = end = start + num_tokens
        samples = end == len(request.tokens) + request.num_pending
        tokens = request.tokens[start:end] if start < len(request.tokens) else None
        step.pieces.append(
            Piece(request.spec, row, start, num_tokens, tokens, samples, request.scores_prompt)
        )
        request.num_pending += samples
        if len(request.blocks[0]) > num_held:
            for table, blocks in enumerate(request.blocks):
                step.table_writes.append(TableWrite(table, row, num_held, blocks[num_held:]))
        if self._states:
            step.state_moves[row] = self._states.move(request, start, end)
        self._tables.publish(request)

    def _requeue(self, request: Request) -> None:
        self._evict(request)
        insort(self._waiting, request)

    def _evict(self, request: Request) -> None:
        assert request.row is not None
        self._running.remove(request)
        self._tables.release(request)
        if self._states:
            self._states.release(request)
        self._free_rows.append(request.row)
        request.row = None
