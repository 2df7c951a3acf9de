"""An executor without a model, which notices when the scheduler has it read the wrong memory."""

import random
from types import SimpleNamespace

from octavo.engine import Engine
from octavo.kv_cache.block_pool import BlockPool
from octavo.kv_cache.host_tier import HostTier
from octavo.kv_cache.layout import BLOCKS, CacheLayout
from octavo.kv_cache.manager import KVCacheManager
from octavo.kv_cache.tiered_manager import TieredManager
from octavo.runner.output import ModelRunnerOutput
from octavo.scheduling.drafts import DraftPolicy
from octavo.scheduling.scheduler import Scheduler

BLOCK_SIZE, VOCAB, POISON = 16, 7, 99
UNIT_BYTES = 40 << 20  # of a block or a state, so that a step waits for two to be loaded


def identity(spec):
    """What a request's cache depends on beside its tokens."""
    return spec.adapter and spec.adapter.digest


def next_token(tokens):
    return None if POISON in tokens else hash(tuple(tokens)) % VOCAB


class Device:
    """A slot or a state holds a token and all before it, so reading a wrong one is noticed."""

    def __init__(self, cache, runs_ahead, max_model_len):
        self.cache, self.layout, self.runs_ahead = cache, cache.layout, runs_ahead
        self.max_model_len, self.steps, self.luck = max_model_len, [], random.Random(0)
        self.tables, self.slots, self.states, self.shifts = {}, {}, {}, {}
        self.adapters, self.lora_slots = {}, {}  # by slot; by request index
        self.sequences = {}  # by request index: its tokens, of which a decode computes the last
        self.host, self.loaded_bytes, self.arrived_bytes = {}, 0, 0

    def forward(self, scheduled):
        requests = scheduled.requests
        self.steps.append([(each.spec.id, each.num_tokens) for each in requests])
        assert sum(each.num_tokens for each in requests) <= self.layout.max_chunk
        assert len({each.req_index for each in requests}) == len(requests)
        self.arrived_bytes = min(self.arrived_bytes + 2 * UNIT_BYTES, self.loaded_bytes)
        if scheduled.copies:
            self.copy(*scheduled.copies[:2])
        self.adapters |= {slot: adapter.digest for slot, adapter in scheduled.adapter_loads}
        for new in scheduled.new_requests:
            self.lora_slots[new.req_index] = new.lora_slot
            self.shifts[new.req_index] = new.position_shift
            self.sequences[new.req_index] = (*new.spec.prompt, *new.outputs)
        for table, req_index, first_column, blocks in scheduled.table_writes:
            self.tables.setdefault((table, req_index), {}).update(enumerate(blocks, first_column))
        for each in requests:
            assert self.adapters.get(self.lora_slots[each.req_index]) == identity(each.spec)
        self.scheduled = scheduled
        self.spans = [self.span_of(each) for each in requests]
        for table in range(len(self.layout.windows)):
            for each, start, context in self.spans:
                for position in range(start, len(context)):
                    content = self.content(table, each, context[: position + 1])
                    self.slots[self.slot(table, each.req_index, position)] = content
        for table, window in enumerate(self.layout.windows):
            for span in self.spans:
                self.check_blocks(table, window, *span)

    def copy(self, stores, loads):
        for kind, block, place in stores:
            memory, keys = self.memory_of(kind, block)
            self.host[kind, place] = [memory[key] for key in keys]
        for kind, block, place in loads:
            memory, keys = self.memory_of(kind, block)
            memory.update(zip(keys, self.host[kind, place], strict=True))
            self.loaded_bytes += UNIT_BYTES

    def memory_of(self, kind, index):
        if kind == BLOCKS:
            return self.slots, [(index, offset) for offset in range(BLOCK_SIZE)]
        return self.states, [index]

    def span_of(self, each):
        """The request, the true position of its first token, and all tokens up to its last."""
        context, start = self.sequences[each.req_index], each.start
        if each.tokens is None:
            assert each.num_drafts == self.scheduled.num_drafts and start < len(context)
            start = len(context) - 1
            for _ in range(each.num_drafts):
                is_right = self.luck.random() < 0.7
                context += ((next_token(context) or 0) if is_right else VOCAB,)
        else:
            context = (*context[:start], *each.tokens)
        assert len(context) == start + each.num_tokens <= self.max_model_len
        return each, start, context

    def sample(self, masks):
        sampled, scored = [], []
        for each, start, context in self.spans:
            if each.scores_prompt:  # a token stands for its own logprob
                scored.append((each.spec.id, start, each.spec.prompt[start + 1 : len(context) + 1]))
            first = end = len(context) - each.num_drafts
            while end < len(context) and context[end] == next_token(context[:end]):
                end += 1
            if self.cache.states:
                self.move_state(each, context[:start], context[:end])
            if each.samples:
                is_long = 0 < self.layout.longrope_threshold < first
                assert bool(self.shifts[each.req_index]) == is_long
                token = next_token(context[:end])
                self.sequences[each.req_index] = (*context[:end], token or 0)
                tokens = [] if token is None else [*context[first:end], token]
                self.spoil_lookahead(each, end)
                sampled.append((each.spec.id, tokens, each.num_drafts))
        if self.scheduled.copies:
            self.copy(self.scheduled.copies.stores_after, [])
        return lambda: ModelRunnerOutput(sampled, {}, scored)

    def spoil_lookahead(self, each, first):
        """A drafter writes after the computed tokens, which must harm no other request."""
        for position in range(first, min(first + self.layout.lookahead, each.num_slots)):
            for table in range(len(self.layout.windows)):
                self.slots[self.slot(table, each.req_index, position)] = None

    def content(self, table, each, tokens):
        return table, self.shifts[each.req_index], identity(each.spec), tokens

    def slot(self, table, req_index, position):
        block = self.tables[table, req_index][position // BLOCK_SIZE]
        assert block >= 0
        return block, position % BLOCK_SIZE

    def check_blocks(self, table, window, each, start, context):
        for position in range(max(start + 1 - window, 0) if window else 0, len(context)):
            content = self.content(table, each, context[: position + 1])
            assert self.slots[self.slot(table, each.req_index, position)] == content

    def move_state(self, each, before, after):
        moves = self.scheduled.state_moves
        source, target, defers, num_records = moves[each.req_index]
        assert sum(target in move.indexes for move in moves.values()) == 1  # they all run at once
        state, records = ((), ()) if source < 0 else self.states[source]
        assert state + records[:num_records] == before
        if defers:
            assert source == target and len(after) == len(before) + 1
            assert num_records < self.layout.max_deferred
        self.states[target] = (state, after[len(state) :]) if defers else (after, ())


class RandomDrafts(DraftPolicy):
    def __init__(self, *limits):
        super().__init__(*limits)
        self.luck = random.Random(0)

    def choose(self, num_requests):
        return self.luck.choice([*self.choices, self.choices[-1]])


def start(
    num_blocks=50,
    max_num_seqs=8,
    max_num_tokens=100,
    runs_ahead=True,
    caching=True,
    windows=(0,),
    num_states=0,
    longrope_threshold=0,
    max_drafts=0,
    max_model_len=10**6,
    keeps_images_whole=False,
    max_loras=0,
    host_blocks=0,
):
    layout = CacheLayout(
        BLOCK_SIZE, windows, max_num_tokens, longrope_threshold,
        max_drafts, lookahead=max_drafts, max_deferred=0 if max_drafts else 3,
    )  # fmt: skip
    if host_blocks and caching:
        sizes = host_blocks, num_states and max(host_blocks // 4, 1)
        host = HostTier(sizes, [UNIT_BYTES] * 2, lambda: device.arrived_bytes)
        cache = TieredManager(layout, num_blocks, num_states, host, min(max_model_len, 64))
    else:
        cache = KVCacheManager(layout, BlockPool(num_blocks), BlockPool(num_states), caching)
    device = Device(cache, runs_ahead, max_model_len)
    drafts = RandomDrafts(max_drafts, max_num_seqs) if max_drafts else None
    scheduler = Scheduler(cache, max_num_seqs, max_model_len, drafts, keeps_images_whole, max_loras)
    return Engine(scheduler, device, SimpleNamespace(vocab_size=100)), device
