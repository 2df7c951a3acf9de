"""What the front end keeps of an answer, and how it writes one, without a model."""

import asyncio
import json
import random
import tracemalloc
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo import InvalidRequest, SamplingParams
from octavo.dispatch.dispatcher import Dispatcher
from octavo.dispatch.generation import MAX_BACKLOG
from octavo.frontend.frontend import Plan
from octavo.frontend.job import Job
from octavo.frontend.output.delta import Delta
from octavo.frontend.parsing import Arguments, CallStart, Content, Reasoning
from octavo.messages import EngineRequest, Start, TokenLogprobs, Update
from octavo.process.wire import Add, Pause, Resume, Step
from octavo.reports import EngineStats
from octavo_server import budget
from octavo_server.api.delta_log import ChoiceLog, DeltaLog
from octavo_server.api.lazy_json import LazyList, json_pieces

CONTEXT = 131_072
VALUES = st.recursive(
    st.none() | st.integers(0, 9) | st.text('a\0"é', max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text("k\0"), inner, max_size=3),
)


@given(VALUES, st.randoms())
def test_lazy_lists_are_written_as_plain_ones(value, rng):
    def lazily(value):
        if isinstance(value, dict):
            return {key: lazily(each) for key, each in value.items()}
        if not isinstance(value, list):
            return value
        items = list(map(lazily, value))
        return rng.choice([items, LazyList(lambda: items, rng.randint(1, 3))])

    assert json.loads(b"".join(json_pieces(lazily(value)))) == value


TEXTS = st.sampled_from(["a", " é"])
DELTAS = st.builds(
    Delta,
    index=st.just(3),
    token=st.none() | st.integers(0, 200_000),
    text=TEXTS | st.just(""),
    events=st.lists(
        st.builds(Content, TEXTS)
        | st.builds(Reasoning, TEXTS)
        | st.builds(Arguments, st.just(0), TEXTS)
        | st.just(CallStart(0, "id", "name")),
        min_size=1,
        max_size=2,
    )
    | st.just(()),
    offset=st.integers(0, 10**6),
    logprobs=st.sampled_from([None, TokenLogprobs(float("-inf"), 7, b"abcd", b"efgh")]),
    start=st.sampled_from([None, Start(64, 0.5, None)]),
    finish_reason=st.sampled_from([None, "stop"]),
    stop_reason=st.sampled_from([None, 5, "x"]),
)


@given(st.lists(DELTAS, min_size=1, max_size=12), st.integers(1, 5))
def test_a_log_gives_back_what_it_was_given(deltas, chunk_size):
    log = ChoiceLog(chunk_size)
    for delta in deltas:
        log.append(delta)
    assert list(log) == list(log) == deltas
    assert (log.first, log.last) == (deltas[0], deltas[-1])


def prose(count, num_alternatives):
    """Tokens as frequent as Zipf's law has them, with texts of random letters."""
    rng, offset = random.Random(0), 0
    for _ in range(count):
        token = int(150_000 ** rng.random())
        text = " " + "".join(random.Random(token).choices("etaoinshrdlu", k=1 + token % 6))
        logprobs = None
        if num_alternatives is not None:
            ids = array("i", (rng.randrange(150_000) for _ in range(num_alternatives)))
            values = array("f", (-9 * rng.random() for _ in range(num_alternatives + 1)))
            logprobs = TokenLogprobs(values[0], 1, ids.tobytes(), values[1:].tobytes())
        yield Delta(0, token, text, [Content(text)], offset, logprobs, None, None, None)
        offset += len(text)


@pytest.mark.parametrize(("num_alternatives", "num_bytes"), [(None, 12), (0, 24), (20, 184)])
def test_a_token_takes_no_more_than_the_budget_assumes(num_alternatives, num_bytes):
    count = 64 * 64 + 1
    log, deltas = DeltaLog(1024), list(prose(count, num_alternatives))
    tracemalloc.start()
    log.extend(deltas)
    taken, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert taken / count <= num_bytes


def plan_of(lengths, max_tokens, **options):
    params = SamplingParams(max_tokens=max_tokens, **options)
    requests = [
        EngineRequest(index * params.n + choice, range(length), max_tokens or CONTEXT - length)
        for index, length in enumerate(lengths)
        for choice in range(params.n)
    ]
    return Plan(requests, params), Job(source=[], sampling={"max_tokens": max_tokens})


@pytest.mark.parametrize(
    ("lengths", "max_tokens", "options"),
    [
        ([1000], None, {"n": 128}),
        ([1000], 32_768, {"n": 128, "logprobs": 1}),
        ([1000], 8192, {"n": 128, "logprobs": 20}),
        ([1000], None, {"logprobs": 20}),
        ([4096] * 256, 1, {"logprobs": 10, "prompt_logprobs": 10}),
        ([CONTEXT - 1], 1, {"prompt_logprobs": 20}),
    ],
)
def test_real_use_is_within_the_budget(lengths, max_tokens, options):
    plan, job = plan_of(lengths, max_tokens, **options)
    assert budget.fit_to_budget(plan, job, is_streamed=False) is plan


def test_what_is_over_the_budget_is_refused_streamed_or_given_a_limit():
    plan, job = plan_of([10], 100_000, n=1024)
    assert budget.fit_to_budget(plan, job, is_streamed=True) is plan
    with pytest.raises(InvalidRequest, match="102,400,000 tokens"):
        budget.fit_to_budget(plan, job, is_streamed=False)
    fitted = budget.fit_to_budget(*plan_of([10], None, n=1024), is_streamed=False)
    assert {each.max_tokens for each in fitted.requests} == {16_383}
    with pytest.raises(InvalidRequest, match="max_tokens"):
        budget.fit_to_budget(*plan_of([10], None, n=1024, min_tokens=20_000), is_streamed=False)
    with pytest.raises(InvalidRequest, match="send fewer at once"):
        budget.fit_to_budget(*plan_of([16_000] * 1024, 1), is_streamed=True)


def test_a_stream_is_paused_while_its_reader_is_behind():
    plan, _ = plan_of([10], 100_000, n=2)

    async def read_late():
        sent = []
        dispatcher = Dispatcher([sent.append], None)
        generation = dispatcher.start(plan, arrived_at=0)
        dispatcher.on_step(0, Step([Update(0, 5)] * MAX_BACKLOG, EngineStats()))
        assert list(map(type, sent)) == [Add]
        dispatcher.on_step(0, Step([Update(1, 5)], EngineStats()))
        assert sent[1:] == [Pause([0, 1])]
        assert len(await generation.take()) == MAX_BACKLOG + 1
        assert sent[2:] == [Resume([0, 1])]

    asyncio.run(read_late())
