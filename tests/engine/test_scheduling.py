"""The engine's loop under random arrivals, aborts and a tiny pool, on a make-believe device."""

from types import SimpleNamespace
from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

from driving import Answer, run
from octavo.engine import Engine
from octavo.messages import EngineInfo, EngineRequest
from octavo.options import EngineOptions
from octavo.running.sampler import StepResult

BLOCK_SIZE, VOCAB, POISON = 16, 7, 99


def next_token(tokens):
    return None if POISON in tokens else hash(tuple(tokens)) % VOCAB


class Device:
    """A slot holds a token and all before it, so reading any wrong slot changes the output."""

    def __init__(self, max_num_tokens, runs_ahead):
        self.max_num_tokens, self.runs_ahead, self.sampler = max_num_tokens, runs_ahead, self
        self.tables, self.slots, self.drawn, self.steps = {}, {}, {}, []

    def forward(self, step):
        self.steps.append([(piece.spec.id, piece.num_tokens) for piece in step.pieces])
        assert sum(piece.num_tokens for piece in step.pieces) <= self.max_num_tokens
        assert len({piece.row for piece in step.pieces}) == len(step.pieces)
        for row, first_index, blocks in step.table_writes:
            self.tables.setdefault(row, {}).update(enumerate(blocks, first_index))
        for piece in step.pieces:
            context = self.read(piece.row, piece.start)
            for token in piece.tokens or [self.drawn[piece.row]]:
                self.slots[self.slot(piece.row, len(context))] = context = (*context, token)
        return step

    def draw(self, step, masks):
        tokens = []
        for piece in step.pieces:
            if piece.samples:
                token = next_token(self.read(piece.row, piece.start + piece.num_tokens))
                self.drawn[piece.row] = token or 0
                tokens.append((piece.spec.id, token))
        return SimpleNamespace(wait=lambda: StepResult(tokens, {}, []))

    def slot(self, row, position):
        return self.tables[row][position // BLOCK_SIZE], position % BLOCK_SIZE

    def read(self, row, length):
        contents = [self.slots[self.slot(row, position)] for position in range(length)]
        context = tuple(content[-1] for content in contents)
        assert all(content == context[: index + 1] for index, content in enumerate(contents))
        return context


def start(num_blocks=50, max_num_seqs=8, max_num_tokens=100, runs_ahead=True, caching=True):
    device = Device(max_num_tokens, runs_ahead)
    info = EngineInfo(
        "cpu", "float32", 100, num_blocks * BLOCK_SIZE, max_num_seqs, BLOCK_SIZE, num_blocks
    )
    with patch("octavo.engine.start_runner", return_value=(device, info)):
        options = EngineOptions(model="", block_size=BLOCK_SIZE, enable_prefix_caching=caching)
        return Engine(options), device


def one_at_a_time(spec):
    outputs = []
    while True:
        token = next_token(spec.prompt + outputs)
        if token is None:
            return outputs, "error"
        if spec.max_tokens == 0:
            return [], "length"
        outputs.append(token)
        if token in spec.stop_token_ids:
            return outputs, "stop"
        if len(outputs) == spec.max_tokens:
            return outputs, "length"


ARRIVALS = st.fixed_dictionaries(
    {
        "at": st.integers(0, 30),
        "abort_after": st.none() | st.integers(0, 12),
        "prefix": st.sampled_from([[], [1] * 16, [1] * 33, [2] * 32, [POISON] * 17]),
        "own": st.lists(st.integers(0, 2), min_size=1, max_size=20),
        "max_tokens": st.integers(0, 27),
        "stop_token_ids": st.sampled_from([frozenset(), frozenset([3])]),
        "priority": st.integers(0, 1),
    }
)


@settings(max_examples=300)
@given(
    arrivals=st.lists(ARRIVALS, min_size=1, max_size=14),
    num_blocks=st.integers(5, 9),
    max_num_seqs=st.integers(1, 6),
    max_num_tokens=st.sampled_from([6, 17, 100]),
    runs_ahead=st.booleans(),
    caching=st.booleans(),
)
def test_same_outputs_as_one_at_a_time(arrivals, **limits):
    engine, _ = start(**limits)
    specs = [
        EngineRequest(
            index,
            each["prefix"] + each["own"],
            **{name: each[name] for name in ("max_tokens", "stop_token_ids", "priority")},
        )
        for index, each in enumerate(arrivals)
    ]
    answers, aborted, now = [Answer() for _ in specs], set(), 0
    while now <= 42 or engine.has_work:
        for spec, each in zip(specs, arrivals, strict=True):
            if now == each["at"]:
                engine.add(spec)
            if now - each["at"] == each["abort_after"]:
                engine.abort(spec.id)
                aborted.add(spec.id)
        for update in engine.step():
            assert update.request_id not in aborted
            answers[update.request_id].updates.append(update)
        now += 1
        assert now < 2000

    for spec, answer in zip(specs, answers, strict=True):
        tokens, reason = one_at_a_time(spec)
        if spec.id in aborted:
            assert answer.tokens == tokens[: len(answer.tokens)]
        else:
            assert (answer.tokens, answer.finish_reason) == (tokens, reason)
    stats = engine.stats()
    assert (stats.num_running, stats.num_waiting, stats.kv_usage) == (0, 0, 0)


def cached_counts(engine, *prompts, **fields):
    specs = [EngineRequest(index, prompt, 1, **fields) for index, prompt in enumerate(prompts)]
    return [answer.start.num_cached_tokens for answer in run(engine, specs).values()]


def test_requests_that_arrive_together_compute_their_prefix_once():
    engine, device = start()
    assert cached_counts(engine, *([1] * 40 + [last] for last in range(3))) == [0, 32, 32]
    assert device.steps == [[(0, 41), (1, 9), (2, 9)]]


def test_a_next_turn_finds_the_last_answer_cached():
    engine, _ = start()
    first = EngineRequest(0, [1] * 10, 23)
    answer = run(engine, [first])[0]
    assert cached_counts(engine, first.prompt + answer.tokens + [2]) == [32]


def test_a_salt_keeps_caches_apart():
    engine, _ = start()
    counts = [
        cached_counts(engine, [1] * 32, cache_salt=salt) for salt in (None, "a", "None", "a", None)
    ]
    assert counts == [[0], [0], [0], [16], [16]]


def test_the_least_recently_used_blocks_go_first():
    engine, _ = start(num_blocks=5)
    old, recent = [1] * 33, [2] * 33
    for prompt in (old, recent, [3] * 17):
        cached_counts(engine, prompt)
    assert cached_counts(engine, recent) + cached_counts(engine, old) == [32, 16]


def test_a_failed_request_leaves_nothing_in_the_cache():
    engine, _ = start()
    for _ in range(2):
        assert run(engine, [EngineRequest(0, [POISON] * 40, 5)])[0].finish_reason == "error"
    assert engine.stats().prefix_hit_tokens == 0


def test_a_long_prompt_stalls_no_stream_and_priority_goes_first():
    engine, device = start(max_num_tokens=20)
    engine.add(EngineRequest(0, [1], 9, priority=1))
    engine.step()
    engine.add(EngineRequest(1, [2] * 5, 1, priority=1))
    engine.add(EngineRequest(2, [3] * 50, 1))
    for _ in range(3):
        engine.step()
    assert device.steps[1:] == [[(0, 1), (2, 19)], [(2, 19), (0, 1)], [(2, 12), (0, 1), (1, 5)]]


def test_the_youngest_is_preempted():
    engine, device = start(num_blocks=2)
    run(engine, [EngineRequest(index, [index] * 15, 5) for index in range(2)])
    assert device.steps[1:6] == [[(0, 1), (1, 1)], [(0, 1)], [(0, 1)], [(0, 1)], [(1, 17)]]
    assert engine.stats().num_preemptions == 1
