"""Decides which tokens each step computes. Plain Python: it knows neither models nor devices.

A step is scheduled before the tokens of the one before it are committed, and never earlier.
The device runs steps in order, so a freed block or row can be handed out again at once.
"""

from array import array
from bisect import insort
from collections.abc import Iterator
from itertools import count

from octavo.kv_cache.block_tables import BlockTables
from octavo.kv_cache.states import States
from octavo.messages import EngineRequest, EngineStats, token_array
from octavo.scheduling.policy import Policy
from octavo.scheduling.request import Admission, Piece, Request, Step, TableWrite
from octavo.scheduling.waiting import WaitingQueue

# Cached blocks cost a step no tokens, but each takes the host about two microseconds.
_MAX_ADMITTED_BLOCKS = 32_768


class Scheduler:
    def __init__(self, tables: BlockTables, states: States | None, max_num_seqs: int) -> None:
        self._tables, self._states, self._layout = tables, states, tables.layout
        self._token_budget = tables.layout.max_chunk
        assert max_num_seqs <= self._token_budget
        num_blocks = tables.pool.num_blocks
        pool_tokens = self._layout.longest(num_blocks, num_blocks * self._layout.block_size)
        self._free_rows = list(reversed(range(max_num_seqs)))
        self._running: list[Request] = []  # sorted by priority and then arrival
        self._waiting = WaitingQueue(max_num_seqs, pool_tokens)
        self._paused: set[Request] = set()
        self._policy = Policy(self._running, self._waiting, max_num_seqs, self._token_budget)
        self._arrivals = count()
        self._last_prompt: tuple[object, str | None, list[bytes]] = None, None, []
        self._num_preemptions = self._prefix_query_tokens = self._prefix_hit_tokens = 0

    @property
    def num_paused(self) -> int:
        return len(self._paused)

    def add(self, spec: EngineRequest) -> Request:
        prompt = spec.prompt if isinstance(spec.prompt, array) else token_array(spec.prompt)
        last_prompt, last_salt, hashes = self._last_prompt
        if prompt is not last_prompt or spec.cache_salt != last_salt:
            self._last_prompt = prompt, spec.cache_salt, (hashes := [])
        request = Request(spec, (spec.priority, next(self._arrivals)), prompt, hashes, len(prompt))
        request.scores_prompt = spec.prompt_logprobs is not None
        self._set_limit(request)
        self._waiting.join_group(request)
        self._waiting.push(request)
        return request

    def schedule(self) -> Step:
        self._policy.begin_step()
        if claimants := self._policy.claimants():
            self._make_room(claimants)
        step, preemptions_before = Step(), self._num_preemptions
        budget, overtakers = self._continue_running(step)
        if self._num_preemptions == preemptions_before:  # or else memory is short already
            self._admit_waiting(step, budget, overtakers)
        if self._states:
            self._states.close_step()
        return step

    def commit(self, request: Request, token: int) -> None:
        request.outputs.append(token)
        request.num_tokens += 1
        request.num_pending -= 1
        request.scores_prompt = False
        if request.num_tokens == self._layout.recompute_past + 1:
            if request.row is not None:
                self._requeue(request)
            request.prompt_hashes, request.output_hashes = [], []
            self._set_limit(request)

    def pause(self, request: Request) -> None:
        """Until `resume` it holds neither a row nor blocks, as if it had been preempted."""
        self._take_out(request)
        self._paused.add(request)

    def resume(self, request: Request) -> None:
        if request in self._paused:
            self._paused.remove(request)
            self._waiting.push(request)

    def remove(self, request: Request, *, failed: bool = False) -> None:
        self._take_out(request)
        self._waiting.leave_group(request)
        if failed:
            self._tables.withdraw(request)
            if self._states:
                self._states.withdraw(request)

    def stats(self) -> EngineStats:
        pool = self._tables.pool
        return EngineStats(
            len(self._running),
            len(self._waiting) + len(self._paused),
            1 - pool.num_free / pool.num_blocks,
            self._num_preemptions,
            self._prefix_query_tokens,
            self._prefix_hit_tokens,
        )

    def _set_limit(self, request: Request) -> None:
        """A request runs up to `recompute_past`, and then once more with shifted positions."""
        spec, turning_point = request.spec, self._layout.recompute_past
        request.compute_limit = len(spec.prompt) + max(spec.max_tokens - 1, 0)
        if request.num_tokens > turning_point:
            request.position_shift = turning_point
        else:
            request.compute_limit = min(request.compute_limit, turning_point)

    def _make_room(self, claimants: list[Request]) -> None:
        """Preempts for rows for all the claimants and for blocks for the first, if that will do."""
        first, num_free = claimants[0], len(self._free_rows)
        prefix, _ = self._find_prefix(first)
        if self._states:  # a sequence needs a slot too, and another for a state that it resumes
            num_free = min(num_free, self._states.pool.num_free - bool(prefix))
        if num_free >= len(claimants) and self._tables.num_to_evict(first, prefix, []) == 0:
            return
        victims, num_for_rows = self._policy.victims(claimants, num_free)
        num_for_blocks = self._tables.num_to_evict(first, prefix, victims)
        if num_for_blocks is not None and (victims := victims[: max(num_for_rows, num_for_blocks)]):
            for victim in victims:
                self._preempt(victim)
            self._policy.note_displaced(victims)

    def _continue_running(self, step: Step) -> tuple[int, list[Request] | None]:
        """What is left of the budget. Beside a long prompt, also the only ones that may have it."""
        budget, overtakers, last_to_go = self._token_budget, None, None
        for place, request in enumerate(self._running, 1):  # preemption removes only later ones
            if (num_tokens := request.num_due) > 1:
                is_long = num_tokens > self._token_budget
                # Each request behind this one keeps a token, so a prompt stalls no stream.
                num_tokens = min(num_tokens, budget - (len(self._running) - place))
                if is_long:
                    overtakers, num_wanted = self._find_overtakers(request, place)
                    num_tokens -= min(num_tokens // 2, num_wanted)
                if self._states:
                    num_tokens = self._states.cut(request, num_tokens)
            if num_tokens:
                num_held = len(request.blocks[0])
                while not self._tables.grow(request, num_tokens):
                    victim = last_to_go or self._policy.least_deserving()
                    if not request < victim:
                        # This step may use the victim's blocks, so the request sits it out.
                        last_to_go = victim
                        break
                    self._preempt(victim)
                else:
                    self._include(step, request, num_tokens, num_held)
                    budget -= num_tokens
        if last_to_go:
            self._preempt(last_to_go)
        return budget, overtakers

    def _admit_waiting(self, step: Step, budget: int, overtakers: list[Request] | None) -> None:
        if not self._free_rows or not self._waiting.next_lane():
            return
        num_streams = sum(piece.num_tokens == 1 for piece in step.pieces)
        # Overtakers were given their part of the budget by the long prompt, so none is held back.
        reserve = self._policy.paced_reserve(num_streams) if overtakers is None else 0
        num_blocks = 0
        for request in self._queue_heads() if overtakers is None else overtakers:
            # A step's first prompt is never held back.
            room = budget - reserve if len(step.pieces) > num_streams else budget
            if room <= 0 or not self._free_rows or num_blocks > _MAX_ADMITTED_BLOCKS:
                return
            if not self._policy.may_admit(request) or not self._attach(request):
                return
            self._waiting.remove(request)
            budget -= self._admit(step, request, room)
            num_blocks += len(request.blocks) * len(request.blocks[0])

    def _queue_heads(self) -> Iterator[Request]:
        while lane := self._waiting.next_lane():
            yield lane[0]

    def _find_overtakers(self, long: Request, place: int) -> tuple[list[Request], int]:
        """The waiting ones, and the tokens that they and the running prompts behind are due."""
        peers = (each for each in self._running[place:] if each.spec.priority == long.spec.priority)
        num_wanted = sum(max(request.num_due - 1, 0) for request in peers)
        if not self._free_rows:
            return [], num_wanted
        overtakers, num_due = self._policy.overtakers(long, self._num_uncached)
        return overtakers, num_wanted + num_due

    def _num_uncached(self, request: Request) -> int:
        return request.num_tokens - self._find_prefix(request)[0] * self._layout.block_size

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
        if request.group:
            request.group.num_running += 1
        if request.num_cached is None:
            request.num_cached = request.num_computed
            self._prefix_query_tokens += request.num_tokens
            self._prefix_hit_tokens += request.num_computed
        outputs = request.outputs.tolist()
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
        samples = end == request.num_tokens + request.num_pending
        tokens = request.tokens_between(start, end) if start < request.num_tokens else None
        step.pieces.append(
            Piece(request.spec, row, start, num_tokens, tokens, samples, request.scores_prompt)
        )
        request.num_pending += samples
        if len(request.blocks[0]) > num_held:
            for table, blocks in enumerate(request.blocks):
                step.table_writes.append(TableWrite(table, row, num_held, blocks[num_held:]))
            num_new = len(request.blocks[0]) - self._layout.blocks_for(start)
            self._waiting.note_growth(request, num_new * self._layout.block_size)
        if self._states:
            step.state_moves[row] = self._states.move(request, start, end)
        self._tables.publish(request)

    def _preempt(self, request: Request) -> None:
        self._num_preemptions += 1
        self._requeue(request)

    def _requeue(self, request: Request) -> None:
        self._evict(request)
        self._waiting.push(request)

    def _take_out(self, request: Request) -> None:
        if request.row is not None:
            self._tables.publish(request)
            self._evict(request)
        elif request in self._paused:
            self._paused.remove(request)
        else:
            self._waiting.remove(request)

    def _evict(self, request: Request) -> None:
        assert request.row is not None
        self._running.remove(request)
        self._tables.release(request)
        if self._states:
            self._states.release(request)
        self._free_rows.append(request.row)
        request.row = None
        if request.group:
            request.group.num_running -= 1
