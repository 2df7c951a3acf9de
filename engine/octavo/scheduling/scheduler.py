"""Decides which tokens each step computes. Plain Python: it knows neither models nor devices.

A step is scheduled before the tokens of the one before it are committed, and never earlier.
The device runs steps in order, so a freed block or request index can be handed out again at once.
"""

from array import array
from bisect import insort
from itertools import count

from octavo.kv_cache.manager import KVCacheManager
from octavo.messages import EngineRequest, token_array
from octavo.reports import EngineStats
from octavo.request import Request
from octavo.scheduling.adapters import AdapterSlots
from octavo.scheduling.drafts import DraftPolicy
from octavo.scheduling.images import around_images, longest_image, with_few_images
from octavo.scheduling.output import NewRequest, ScheduledRequest, SchedulerOutput
from octavo.scheduling.policy import Policy
from octavo.scheduling.waiting import WaitingQueue


class Scheduler:
    def __init__(
        self,
        cache: KVCacheManager,
        max_num_seqs: int,
        max_model_len: int,
        drafts: DraftPolicy | None = None,
        keeps_images_whole: bool = False,
        max_loras: int = 0,
    ) -> None:
        self.drafts, self._keeps_images_whole = drafts, keeps_images_whole
        self._num_proposed = 0  # the drafts that the device holds for each decode
        self._cache, self._layout, self._max_model_len = cache, cache.layout, max_model_len
        self._token_budget = cache.layout.max_chunk
        assert max_num_seqs <= self._token_budget
        self._free_indexes = list(reversed(range(max_num_seqs)))
        self._running: list[Request] = []  # sorted by priority and then arrival
        self._waiting = WaitingQueue(max_num_seqs, cache.capacity)
        self._adapters = AdapterSlots(max_loras, self._waiting)
        self._paused: set[Request] = set()
        self._policy = Policy(self._running, self._waiting, cache, max_num_seqs)
        self._arrivals = count()
        self._last_prompt: tuple[object, object, list[bytes]] = None, None, []
        self._scheduled: list[ScheduledRequest] = []  # for the step that is being put together
        self._admitted: list[NewRequest] = []
        self._num_preemptions = self._prefix_query_tokens = self._prefix_hit_tokens = 0

    @property
    def num_paused(self) -> int:
        return len(self._paused)

    def add(self, spec: EngineRequest) -> Request:
        prompt = spec.prompt if isinstance(spec.prompt, array) else token_array(spec.prompt)
        request = Request(spec, (spec.priority, next(self._arrivals)), prompt, [], len(prompt))
        last_prompt, last_root, hashes = self._last_prompt  # a prompt's choices come in a row
        if prompt is last_prompt and request.cache_root == last_root:
            request.prompt_hashes = hashes
        self._last_prompt = prompt, request.cache_root, request.prompt_hashes
        request.scores_prompt = spec.prompt_logprobs is not None
        self._set_limit(request)
        self._waiting.join_group(request)
        self._adapters.enqueue(request)
        return request

    def schedule(self) -> SchedulerOutput:
        """Running requests go first, and waiting ones get what is left of the token budget."""
        self._scheduled, self._admitted = [], []
        self._policy.begin_step()
        if victims := self._policy.displaced(len(self._free_indexes)):
            for victim in victims:
                self._preempt(victim)
            self._policy.note_displaced(victims)
        preemptions_before = self._num_preemptions
        num_drafts = self._num_proposed and self._drafts_that_fit()
        budget = self._schedule_running(1 + num_drafts)
        if self._num_preemptions == preemptions_before:  # if not, memory is short already
            self._schedule_waiting(budget)
        scheduled = SchedulerOutput(self._scheduled, self._admitted, *self._cache.close_step())
        if loads := self._adapters.close_step():
            scheduled = scheduled._replace(adapter_loads=loads)
        if self.drafts and (num_sampling := sum(each.samples for each in self._scheduled)):
            self._num_proposed = self.drafts.choose(num_sampling)
            num_drafts *= any(each.tokens is None for each in self._scheduled)
            return scheduled._replace(num_drafts=num_drafts, num_proposed=self._num_proposed)
        return scheduled

    def settle(self, request: Request, num_drafts: int) -> None:
        """A step that sampled for the request has ended. `commit` then takes its tokens."""
        request.num_pending -= 1
        request.num_unsettled -= num_drafts
        request.scores_prompt = False

    def commit(self, request: Request, token: int) -> bool:
        """Adds an output. Returns False if any further tokens of the same step are void."""
        request.outputs.append(token)
        request.num_tokens += 1
        if request.is_decoding:  # an accepted draft was computed when it was verified
            request.num_computed = request.num_tokens - 1 + request.num_pending
        if request.num_tokens != self._layout.longrope_threshold + 1:
            return True
        if request.req_index is not None:
            self._requeue(request)
        request.prompt_hashes, request.output_hashes = [], []
        self._set_limit(request)
        return False

    def pause(self, request: Request) -> None:
        """Until `resume` it holds neither an index nor blocks, as if it had been preempted."""
        self._take_out(request)
        self._paused.add(request)

    def resume(self, request: Request) -> None:
        if request in self._paused:
            self._paused.remove(request)
            self._adapters.enqueue(request)

    def remove(self, request: Request, *, failed: bool = False) -> None:
        self._take_out(request)
        self._waiting.leave_group(request)
        if failed:
            self._cache.withdraw(request)

    def reset_prefix_cache(self, preempts: bool) -> bool:
        """Running requests hold blocks, so it fails beside them unless it `preempts` them."""
        for request in self._running[::-1] if preempts else ():
            self._preempt(request)
        if not self._running:
            self._cache.clear()
        return not self._running

    def stats(self) -> EngineStats:
        return EngineStats(
            len(self._running),
            len(self._waiting) + len(self._paused) + self._adapters.num_held_back,
            self._cache.usage,
            self._num_preemptions,
            self._prefix_query_tokens,
            self._prefix_hit_tokens,
            self.drafts.stats() if self.drafts else None,
            self._cache.host_stats(),
        )

    def _drafts_that_fit(self) -> int:
        """All decodes verify as many drafts, so the budget and the longest request limit all."""
        lengths = [each.max_computed for each in self._running if each.is_decoding and each.num_due]
        if not lengths or self.drafts is None:
            return 0
        most = min(self._token_budget // len(self._running), self._max_model_len - max(lengths))
        return self.drafts.at_most(min(self._num_proposed, most - 1))

    def _schedule_running(self, tokens_per_decode: int) -> int:
        """Returns what is left of the token budget."""
        budget, last_to_go, is_held_up = self._token_budget, None, False
        for place, request in enumerate(self._running, 1):  # preemption removes only later ones
            if request.is_decoding:
                num_tokens = request.num_due * tokens_per_decode
            else:
                # Each request behind this one keeps its tokens, so a prompt stalls no stream.
                room = budget - (len(self._running) - place) * tokens_per_decode
                num_tokens = self._policy.chunk_size(request, place, room, bool(self._free_indexes))
                num_tokens = self._chunk_size(request, wanted := num_tokens, room)
                is_held_up |= num_tokens == 0 < wanted
            if not num_tokens:
                continue
            num_blocks = len(request.blocks[0])
            while not self._cache.allocate(request, num_tokens):
                victim = last_to_go or self._policy.least_deserving()
                if not request < victim:
                    # The victim may be in this step already, so it is preempted afterwards.
                    last_to_go = victim
                    break
                self._preempt(victim)
            else:
                self._add_to_step(request, num_tokens, num_blocks)
                budget -= num_tokens
        if last_to_go:
            self._preempt(last_to_go)
        return 0 if is_held_up else budget  # Newcomers would keep an image from ever fitting.

    def _schedule_waiting(self, budget: int) -> None:
        if not self._free_indexes or not self._waiting.next_lane():
            return
        self._cache.prefetch(self._waiting)
        num_streams = sum(each.tokens is None for each in self._scheduled)
        reserve = self._policy.paced_reserve(num_streams)
        for request in self._policy.candidates():
            # A step's first prompt is never held back.
            room = budget - reserve if len(self._scheduled) > num_streams else budget
            least = longest_image(request) if self._keeps_images_whole else 0
            if room < max(least, 1) or not self._free_indexes or not self._cache.attach(request):
                return
            self._admit(request)
            num_tokens = self._chunk_size(request, min(request.num_due, room), room)
            self._cache.allocate(request, num_tokens)  # `attach` made sure that they fit
            self._add_to_step(request, num_tokens, num_written=0)
            budget -= num_tokens

    def _chunk_size(self, request: Request, wanted: int, room: int) -> int:
        if not request.spec.images:
            return self._cache.chunk_size(request, wanted)
        num_tokens = self._cache.chunk_size(request, with_few_images(request, wanted))
        return around_images(request, num_tokens, room) if self._keeps_images_whole else num_tokens

    def _admit(self, request: Request) -> None:
        self._waiting.remove(request)
        insort(self._running, request)
        request.req_index = req_index = self._free_indexes.pop()
        if request.group:
            request.group.num_running += 1
        if request.num_cached is None:
            request.num_cached = request.num_computed
            self._prefix_query_tokens += request.num_tokens
            self._prefix_hit_tokens += request.num_computed
        new = request.spec, req_index, request.outputs.tolist(), request.position_shift
        self._admitted.append(NewRequest(*new, self._adapters.admit(request)))

    def _add_to_step(self, request: Request, num_tokens: int, num_written: int) -> None:
        req_index, start, tokens = request.req_index, request.num_computed, None
        assert req_index is not None
        if request.is_decoding:
            request.num_computed += 1
            request.num_unsettled += num_tokens - 1
        else:
            request.num_computed += num_tokens
            tokens = request.tokens_between(start, request.num_computed)
            request.is_decoding = request.num_computed == request.num_tokens
        samples, scores = request.is_decoding, request.scores_prompt and tokens is not None
        request.num_pending += samples
        each = ScheduledRequest(request.spec, req_index, start, num_tokens, tokens, samples, scores)
        self._scheduled.append(self._for_drafter(request, each) if self.drafts else each)
        self._cache.add_to_step(request, start, num_written)
        if request.group and len(request.blocks[0]) > num_written:
            num_new = len(request.blocks[0]) - max(self._layout.blocks_for(start), num_written)
            self._waiting.note_growth(request, num_new * self._layout.block_size)

    def _for_drafter(self, request: Request, scheduled: ScheduledRequest) -> ScheduledRequest:
        if scheduled.samples:
            num_slots = self._cache.allocate_lookahead(request, self._max_model_len)
            return scheduled._replace(num_slots=num_slots)
        [next_token] = request.tokens_between(request.num_computed, request.num_computed + 1)
        return scheduled._replace(next_token=next_token)

    def _set_limit(self, request: Request) -> None:
        """Under LongRoPE a request runs up to the threshold, and then once more from its start."""
        spec, threshold = request.spec, self._layout.longrope_threshold
        request.compute_limit = len(spec.prompt) + max(spec.max_tokens - 1, 0)
        if request.num_tokens > threshold:
            request.position_shift = threshold
        else:
            request.compute_limit = min(request.compute_limit, threshold)

    def _preempt(self, request: Request) -> None:
        self._num_preemptions += 1
        self._requeue(request)

    def _requeue(self, request: Request) -> None:
        self._stop_running(request)
        self._waiting.push(request)

    def _take_out(self, request: Request) -> None:
        if request.req_index is not None:
            self._cache.publish(request)
            self._stop_running(request)
        elif request in self._paused:
            self._paused.remove(request)
        else:
            self._adapters.dequeue(request)
        self._adapters.release(request)

    def _stop_running(self, request: Request) -> None:
        assert request.req_index is not None
        self._running.remove(request)
        self._cache.free(request)
        self._free_indexes.append(request.req_index)
        request.req_index, request.is_decoding = None, False
        if request.group:
            request.group.num_running -= 1
