"""The engine's loop under random arrivals, aborts and a tiny pool, on a make-believe device."""

import tracemalloc
from collections import Counter
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from driving import Answer, run
from make_believe import BLOCK_SIZE, POISON, next_token, start
from octavo.kv_cache.layout import CacheLayout
from octavo.lora.adapter import Adapter
from octavo.messages import EngineRequest, token_array


def choices(first_id, n, prompt, max_tokens, **fields):
    """One client's request, as the server sends it."""
    prompt, group = token_array(prompt), first_id if n > 1 else None
    return [
        EngineRequest(first_id + index, prompt, max_tokens, group=group, **fields)
        for index in range(n)
    ]


def one_at_a_time(spec):
    outputs = []
    while True:
        token = next_token([*spec.prompt, *outputs])
        if token is None:
            return outputs, "error"
        if spec.max_tokens == 0:
            return [], "length"
        outputs.append(token)
        if token in spec.stop_token_ids:
            return outputs, "stop"
        if len(outputs) == spec.max_tokens:
            return outputs, "length"


ADAPTERS = [Adapter(index, "", bytes([index]), []) for index in range(3)]
ARRIVALS = st.fixed_dictionaries(
    {
        "at": st.integers(0, 30),
        "abort_after": st.none() | st.integers(0, 12),
        "prefix": st.sampled_from([[], [1] * 16, [1] * 33, [2] * 32, [POISON] * 17]),
        "own": st.lists(st.integers(0, 2), min_size=1, max_size=20),
        "max_tokens": st.integers(0, 27),
        "stop_token_ids": st.sampled_from([frozenset(), frozenset([3])]),
        "priority": st.integers(0, 1),
        "n": st.sampled_from([1, 1, 1, 2, 5]),
        "pause_after": st.none() | st.none() | st.integers(0, 8),
        "pause_for": st.integers(0, 4),
        "prompt_logprobs": st.sampled_from([None, None, None, 0]),
        "adapter": st.none() | st.sampled_from(ADAPTERS),
    }
)


@settings(max_examples=400)
@given(
    arrivals=st.lists(ARRIVALS, min_size=1, max_size=10),
    spare_blocks=st.integers(0, 6),
    windows=st.sampled_from([(0,), (0,), (20,), (0, 1), (0, 0, 17), (0, 5, 33)]),
    num_states=st.sampled_from([0, 0, 2, 3, 9]),
    longrope_threshold=st.sampled_from([0, 0, 32, 41]),
    max_num_seqs=st.integers(1, 6),
    max_num_tokens=st.sampled_from([6, 17, 100]),
    runs_ahead=st.booleans(),
    caching=st.booleans(),
    max_drafts=st.sampled_from([0, 0, 1, 3, 15]),
    max_loras=st.integers(1, 3),
    host_blocks=st.sampled_from([0, 0, 1, 5, 40]),
    reset_at=st.none() | st.integers(0, 40),
)
@patch("octavo.scheduling.policy._PACED_TOKENS", 24)
def test_same_outputs_as_one_at_a_time(arrivals, spare_blocks, reset_at, **limits):
    """No request is longer than 80 tokens. Drafts are right or wrong at random."""
    layout = CacheLayout(
        BLOCK_SIZE, limits["windows"], limits["max_num_tokens"], max_drafts=limits["max_drafts"]
    )
    engine, device = start(layout.most_blocks(80) + spare_blocks, max_model_len=80, **limits)
    specs, plans = [], []
    for each in arrivals:
        fields = {name: each[name] for name in each.keys() & EngineRequest.__struct_fields__}
        specs += choices(len(specs), each["n"], each["prefix"] + each["own"], **fields)
        plans += [each] * each["n"]
    answers, aborted, now = [Answer() for _ in specs], set(), 0
    while now <= 42 or engine.has_work:
        for spec, each in zip(specs, plans, strict=True):
            age = now - each["at"]
            if age == 0:
                engine.add(spec)
            if age == each["pause_after"]:
                engine.pause(spec.id)
            if age - each["pause_for"] == each["pause_after"]:
                engine.resume(spec.id)
            if age == each["abort_after"]:
                engine.abort(spec.id)
                aborted.add(spec.id)
        updates = engine.step()
        if now == reset_at:
            updates += engine.commit()
            assert engine._scheduler.reset_prefix_cache(preempts=True)
            device.slots, device.states, device.host = {}, {}, {}
        for update in updates:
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
            if spec.prompt_logprobs is not None and reason != "error":
                assert answer.start.prompt_logprobs == list(spec.prompt[1:])
    stats = engine.stats()
    assert (stats.num_running, stats.num_waiting, stats.kv_usage) == (0, 0, 0)
    assert not device.cache.states or device.cache.states.pool.num_free == limits["num_states"]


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


def test_an_adapter_without_a_slot_stalls_nobody_else_and_is_not_starved():
    engine, device = start(max_loras=2, runs_ahead=False)
    first, second, third = ADAPTERS
    add_all(engine, choices(0, 1, [1], 3, adapter=first) + choices(1, 2, [1], 9, adapter=second))
    engine.step()
    for index, adapter in enumerate([third, first, second, None], 3):
        engine.add(EngineRequest(index, [1], 9, adapter=adapter))
    step_times(engine, 3)
    running = [sorted(request_id for request_id, _ in step) for step in device.steps[1:]]
    assert running == [[0, 1, 2, 5, 6], [0, 1, 2, 5, 6], [1, 2, 3, 5, 6]]
    assert engine.stats().num_waiting == 1


@pytest.mark.parametrize(("backlog", "priority"), [("one large request", 0), ("many small", -1)])
def test_an_adapter_waits_for_running_requests_but_not_for_a_backlog(backlog, priority):
    engine, device = start(max_loras=1, max_num_seqs=4, runs_ahead=False)
    specs = choices(0, 100, [1], 5, adapter=ADAPTERS[0])
    add_all(engine, [replace(each, group=None) for each in specs] if priority else specs)
    engine.step()
    engine.add(EngineRequest(100, [2], 2, adapter=ADAPTERS[1], priority=priority))
    step_times(engine, 130)
    assert device.steps.index([(100, 1)]) == 5 and not engine.has_work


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


def test_a_request_that_fails_on_a_shared_prefix_is_tried_once_more_alone():
    engine, _ = start()
    answers = run(engine, [EngineRequest(index, [POISON] * 17, 5) for index in range(2)])
    assert [(each.finish_reason, each.tokens) for each in answers.values()] == [("error", [])] * 2
    stats = engine.stats()
    assert (stats.prefix_query_tokens, stats.prefix_hit_tokens, stats.kv_usage) == (3 * 17, 16, 0)


def test_a_long_prompt_stalls_no_stream_and_priority_goes_first():
    engine, device = start(max_num_tokens=20)
    engine.add(EngineRequest(0, [1], 9, priority=1))
    engine.step()
    engine.add(EngineRequest(1, [2] * 5, 1, priority=1))
    engine.add(EngineRequest(2, [3] * 50, 1))
    for _ in range(3):
        engine.step()
    assert device.steps[1:] == [[(0, 1), (2, 19)], [(2, 19), (0, 1)], [(2, 12), (0, 1), (1, 5)]]


@pytest.mark.parametrize(
    ("is_streaming", "lengths", "step_sizes"),
    [
        (True, [700, 700, 700], [1024, 1024, 55]),
        (True, [1500, 10], [1501, 11]),  # a step's first prompt is not cut
        (True, [1400] * 3, [4201]),  # the server is behind
        (False, [700, 700, 700], [2100]),
    ],
)
def test_a_burst_of_prompts_is_spread_out_for_streams(is_streaming, lengths, step_sizes):
    engine, device = start(num_blocks=300, max_num_tokens=8192)
    device.check_blocks = lambda *_: None  # which is slow for long prompts
    engine.add(EngineRequest(9, [1], 1 + is_streaming * len(step_sizes)))
    engine.step()
    for index, length in enumerate(lengths):
        engine.add(EngineRequest(index, [index + 2] * length, 1))
    while engine.has_work:
        engine.step()
    assert [sum(count for _, count in step) for step in device.steps[1:]] == step_sizes


def test_a_short_prompt_overtakes_a_long_one_while_a_stream_runs():
    engine, device = start(num_blocks=400, max_num_tokens=1300)
    device.check_blocks = lambda *_: None
    for index, length in enumerate([1, 2700, 300]):
        engine.add(EngineRequest(index, [index] * length, 9))
        engine.step()
    assert device.steps[2] == [(0, 1), (1, 999), (2, 300)]


def test_the_youngest_is_preempted():
    engine, device = start(num_blocks=2)
    run(engine, [EngineRequest(index, [index] * 15, 5) for index in range(2)])
    assert device.steps[1:6] == [[(0, 1), (1, 1)], [(0, 1)], [(0, 1)], [(0, 1)], [(1, 17)]]
    assert engine.stats().num_preemptions == 1


def test_short_prompts_overtake_a_long_one_and_other_long_ones_wait():
    engine, device = start(max_num_tokens=20, runs_ahead=False)
    prompts = [[1] * 70, [2] * 50, [3] * 4, [4] * 15]
    run(engine, [EngineRequest(index, prompt, 1) for index, prompt in enumerate(prompts)])
    assert device.steps[:4] == [[(0, 20)], [(0, 10), (2, 4), (3, 6)], [(0, 11), (3, 9)], [(0, 20)]]


def test_a_window_gives_back_its_blocks_and_still_hits():
    engine, device = start(num_blocks=24, max_num_tokens=16, windows=(0, 20))
    first = EngineRequest(0, [1] * 10, 300)  # 20 blocks in each table
    answer = run(engine, [first])[0]
    assert engine.stats().num_preemptions == 0
    assert cached_counts(engine, first.prompt + answer.tokens) == [304]
    assert device.layout.longest(24, 1000) == 320


def test_a_next_turn_resumes_from_a_saved_state():
    engine, _ = start(num_states=4)
    first = EngineRequest(0, [1] * 60, 45)
    answer = run(engine, [first])[0]
    assert cached_counts(engine, first.prompt + answer.tokens + [2]) == [96]
    assert cached_counts(engine, first.prompt[:-3] + [2] * 9) == [48]  # the answer was rewritten


def test_a_state_is_saved_where_prompts_part_and_evicted_like_a_block():
    engine, _ = start(num_states=5)
    counts = [cached_counts(engine, [1] * 35 + [own] * 40) for own in (2, 3, 4)]
    assert counts == [[0], [0], [32]]
    for own in range(5, 10):
        cached_counts(engine, [own] * 30)
    assert cached_counts(engine, [1] * 35) == [0]


def test_choices_that_arrive_together_wait_for_one_state():
    engine, _ = start(num_states=8)
    assert cached_counts(engine, *[[1] * 60] * 3) == [0, 48, 48]


def add_all(engine, specs):
    for spec in specs:
        engine.add(spec)


def step_times(engine, count):
    for _ in range(count):
        engine.step()


def run_to_end(engine):
    updates = []
    while engine.has_work:
        updates += engine.step()
    return updates


def steps_until_done(engine, spec):
    engine.add(spec)
    for count in range(1, 1000):
        if any(each.request_id == spec.id and each.finish_reason for each in engine.step()):
            return count
    raise AssertionError("it never finished")


def places_by_request(device):
    """In the last step. A request's ids are within one thousand."""
    return Counter(request_id // 1000 for request_id, _ in device.steps[-1])


@settings(max_examples=60)
@given(
    hogs=st.lists(st.sampled_from([3, 16, 100]), min_size=1, max_size=3),
    hog_prompt=st.sampled_from([1, 40]),
    num_blocks=st.sampled_from([24, 400]),
    num_states=st.sampled_from([0, 8]),
    delay=st.integers(5, 60),
    runs_ahead=st.booleans(),
)
def test_a_brief_request_never_waits_for_large_ones(hogs, hog_prompt, delay, **limits):
    engine, _ = start(max_num_seqs=16, **limits)
    for index, n in enumerate(hogs):
        add_all(engine, choices(1000 * index, n, [index] * hog_prompt, 200))
    step_times(engine, delay)
    assert steps_until_done(engine, EngineRequest(9000, [5] * 20, 1)) <= 4


def test_a_few_choices_that_fill_the_pool_make_room_too():
    engine, _ = start(num_blocks=16, max_num_seqs=64)
    add_all(engine, choices(0, 8, [1], 200))
    step_times(engine, 20)
    assert engine.stats().kv_usage == 1
    assert steps_until_done(engine, EngineRequest(9000, [5] * 20, 1)) == 2


def test_large_requests_share_the_batch_evenly_and_then_preempt_no_more():
    engine, device = start(num_blocks=400, max_num_seqs=12)
    for index, shares in enumerate([[12], [6, 6], [4, 4, 4]]):
        add_all(engine, choices(1000 * index, 40, [index], 30))
        step_times(engine, 3)
        assert list(places_by_request(device).values()) == shares
    run_to_end(engine)
    assert engine.stats().num_preemptions == 6 + 4


def test_a_large_request_keeps_a_place_among_endless_small_ones():
    engine, _ = start(num_blocks=400)
    add_all(engine, choices(0, 20, [1], 3))
    num_finished = 0
    for index in range(100):
        add_all(engine, [EngineRequest(1000 + 8 * index + each, [2], 3) for each in range(8)])
        num_finished += sum(u.request_id < 20 and bool(u.finish_reason) for u in engine.step())
    assert num_finished == 20


def test_modest_requests_run_in_order_of_arrival_without_preemption():
    engine, device = start(num_blocks=400, max_num_seqs=32)
    for index in range(20):
        add_all(engine, choices(1000 * index, 4, [index], 5))
    engine.step()
    assert places_by_request(device) == dict.fromkeys(range(8), 4)
    run_to_end(engine)
    assert engine.stats().num_preemptions == 0


def test_large_requests_with_long_prompts_do_not_fill_the_pool_with_prompts():
    engine, device = start(num_blocks=80, max_num_seqs=16, max_num_tokens=2000)
    device.check_blocks = lambda *_: None
    for index in range(8):
        add_all(engine, choices(1000 * index, 16, [index] * 321, 9))  # a quarter of the pool each
    step_times(engine, 3)
    assert len(device.steps[-1]) == 16


@pytest.mark.parametrize("limits", [{"max_num_seqs": 4}, {"num_blocks": 8}, {"num_states": 4}])
def test_priority_preempts_the_youngest_of_the_least_urgent(limits):
    engine, device = start(**limits)
    for index, priority in enumerate([1000, 1000, 0, 0]):
        engine.add(EngineRequest(index, [index] * 17, 14, priority=priority))
    step_times(engine, 3)
    assert steps_until_done(engine, EngineRequest(9, [9] * 9, 1, priority=-1000)) == 2
    assert [request_id for request_id, _ in device.steps[-1]] == [2, 3, 0]


def test_nothing_is_preempted_for_a_request_that_would_still_not_fit():
    engine, _ = start(num_blocks=8)
    add_all(
        engine, [EngineRequest(0, [1] * 70, 9, priority=-1), EngineRequest(1, [2], 9, priority=1)]
    )
    engine.step()
    engine.add(EngineRequest(2, [3] * 70, 1))
    run_to_end(engine)
    assert engine.stats().num_preemptions == 0


def test_an_urgent_long_prompt_does_not_wait_for_another():
    engine, _ = start(max_num_tokens=20)
    engine.add(EngineRequest(0, [1] * 400, 1))
    engine.step()
    assert steps_until_done(engine, EngineRequest(1, [2] * 45, 1, priority=-1)) == 4


@pytest.mark.parametrize("priority", [0, -1])
def test_a_series_of_brief_requests_preempts_once(priority):
    engine, _ = start(num_blocks=400, caching=False)
    add_all(engine, choices(0, 8, [1], 99))
    engine.step()
    for index in range(12):
        steps_until_done(engine, EngineRequest(1000 + index, [2], 1, priority=priority))
        step_times(engine, 2)
    assert engine.stats().num_preemptions == 1
    step_times(engine, 20)
    assert engine.stats().num_running == 8


def test_a_paused_request_holds_nothing_and_is_no_work():
    engine, _ = start()
    engine.add(spec := EngineRequest(0, [1] * 20, 9))
    updates = engine.step()
    engine.pause(0)
    updates += engine.step()
    assert (engine.has_work, engine.stats().kv_usage, engine.stats().num_waiting) == (False, 0, 1)
    engine.resume(0)
    assert Answer(updates + run_to_end(engine)).tokens == one_at_a_time(spec)[0]


def test_choices_keep_one_copy_of_their_prompt():
    engine, _ = start(num_blocks=8000)
    specs = choices(0, 1024, [1] * 100_000, 1)
    tracemalloc.start()
    add_all(engine, specs)
    num_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert num_bytes < 2 * 2**20  # a copy for each would take 390 MiB
