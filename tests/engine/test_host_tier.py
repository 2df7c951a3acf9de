"""The host tier: its accounts on a make-believe device, and its copies on real models."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from driving import nothing_compiled_or_awaited, run, start_engine
from make_believe import POISON, UNIT_BYTES, start
from octavo.errors import StartupError
from octavo.kv_cache.events import AllBlocksCleared, BlockStored, CacheEvents
from octavo.messages import EngineRequest, Sampling
from ranks_in_threads import logprobs_in, start_ranks
from tiny_models import VOCAB_SIZE, save_tiny_model
from wide_models import CASES, VOCAB, save_wide_model


def cached_count(engine, prompt):
    return run(engine, [EngineRequest(0, prompt, 1)])[0].start.num_cached_tokens


class Router:
    """Learns what is cached from the events alone."""

    def __init__(self, cache):
        self.prefixes, self.held = {None: ()}, {"GPU": set(), "CPU": set()}
        cache.tables.events = CacheEvents(self.hear, 16, cache.tables.pool, cache.host.pools[0])

    def hear(self, events):
        for event in events:
            if isinstance(event, AllBlocksCleared):
                self.held = {"GPU": set(), "CPU": set()}
            elif isinstance(event, BlockStored):
                assert self.held[event.medium].isdisjoint(event.block_hashes)
                self.held[event.medium].update(event.block_hashes)
                for count, each in enumerate(event.block_hashes if event.token_ids else (), 1):
                    tokens = self.prefixes[event.parent_block_hash], event.token_ids[: 16 * count]
                    self.prefixes[each] = (*tokens[0], *tokens[1])
            else:
                assert self.held[event.medium].issuperset(event.block_hashes)
                self.held[event.medium].difference_update(event.block_hashes)

    def num_cached(self, prompt):
        known = {self.prefixes[each] for hashes in self.held.values() for each in hashes}
        ends = range(16, len(prompt), 16)
        return next((end - 16 for end in ends if tuple(prompt[:end]) not in known), ends[-1])


@settings(max_examples=120)
@given(
    rounds=st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=4), min_size=4, max_size=10),
    windows=st.sampled_from([(0,), (0,), (20,), (0, 17)]),
    num_states=st.sampled_from([0, 0, 2, 5]),
    host_blocks=st.sampled_from([1, 3, 9, 200]),
    max_num_tokens=st.sampled_from([17, 100]),
    max_drafts=st.sampled_from([0, 0, 3]),
    runs_ahead=st.booleans(),
)
def test_conversations_take_turns_in_a_small_pool(rounds, **limits):
    """The device checks every slot and state that a step reads."""
    engine, device = start(11 * len(limits["windows"]), max_model_len=176, **limits)
    router, is_plain = Router(device.cache), limits["windows"] == (0,) and not limits["num_states"]
    histories = [[index // 2] * 20 + [index] * 25 for index in range(6)]
    for speakers in rounds:
        specs = [EngineRequest(index, histories[index], 9) for index in set(speakers)]
        for index, answer in run(engine, specs).items():
            histories[index] = histories[index] + answer.tokens + [index] * 3
    for history in histories:
        expected, found = router.num_cached(history), cached_count(engine, history)
        assert found == expected if is_plain else found <= expected or limits["windows"] == (20,)
    stats, host = engine.stats(), device.cache.host
    assert stats.kv_usage == 0 and stats.host.loaded_bytes == device.loaded_bytes
    assert all(pool.num_free == pool.num_blocks for pool in host.pools)


@pytest.mark.parametrize("limits", [{}, {"windows": (0, 20), "num_blocks": 14}, {"num_states": 2}])
def test_an_evicted_history_comes_back(limits):
    engine, _ = start(**{"num_blocks": 7, "host_blocks": 100} | limits)
    assert [cached_count(engine, [own] * 105) for own in (1, 2, 3, 1, 2)] == [0, 0, 0, 96, 96]
    stats = engine.stats()
    assert stats.prefix_hit_tokens == 192 and 160 <= stats.host.hit_tokens <= 192


def test_the_two_tiers_hold_more_than_either():
    engine, _ = start(num_blocks=41, host_blocks=40, max_num_tokens=16)
    prompts = [[own] * 65 for own in range(16)]  # four blocks each
    for prompt in prompts:
        cached_count(engine, prompt)
    assert cached_count(engine, prompts[0]) == 64


def test_nothing_is_copied_while_the_pool_has_room():
    engine, _ = start(num_blocks=100, host_blocks=100)
    for own in range(10):
        cached_count(engine, [own] * 65)
    assert engine.stats().host.stored_bytes == 0


def test_no_step_has_to_wait_for_a_store():
    engine, device = start(num_blocks=20, host_blocks=100, max_num_tokens=32)
    forward = device.forward

    def checked(scheduled):
        assert not (scheduled.copies and scheduled.copies.stores)
        forward(scheduled)

    device.forward = checked
    for own in range(12):
        cached_count(engine, [own] * 65)
    assert cached_count(engine, [0] * 65) == 64
    assert engine.stats().host.stored_bytes > 20 * UNIT_BYTES


def test_streams_go_on_while_a_history_is_loaded():
    engine, device = start(num_blocks=12, host_blocks=100)
    for own in (1, 2, 3):
        cached_count(engine, [own] * 161)
    engine.add(EngineRequest(1, [4], 12))
    engine.step()
    device.steps.clear()
    engine.add(EngineRequest(2, [1] * 161, 1))
    while engine.has_work:
        engine.step()
    assert device.steps[:6] == [[(1, 1)]] * 5 + [[(1, 1), (2, 1)]]


def test_a_reset_beside_listed_copies_lowers_no_counter():
    engine, device = start(num_blocks=7, host_blocks=100)
    for own in (1, 2, 3):
        cached_count(engine, [own] * 105)
    engine.add(EngineRequest(1, [1] * 105, 5))
    device.cache.prefetch(engine._scheduler._waiting)  # as in a step that turns out empty
    before = engine.stats().host
    assert before.loaded_bytes and engine._scheduler.reset_prefix_cache(False)
    after = engine.stats().host
    assert (after.stored_bytes, after.loaded_bytes) == (before.stored_bytes, before.loaded_bytes)
    engine.abort(1)
    assert [cached_count(engine, [own] * 105) for own in (1, 2, 3, 1)] == [0, 0, 0, 96]
    assert all(pool.num_free == pool.num_blocks for pool in device.cache.host.pools)


def test_a_failed_request_leaves_nothing_on_the_host():
    engine, _ = start(num_blocks=4, host_blocks=100, max_num_tokens=16, windows=(17,))
    for _ in range(2):
        assert run(engine, [EngineRequest(0, [POISON] * 200, 5)])[0].finish_reason == "error"
    stats = engine.stats()
    assert stats.host.stored_bytes and stats.prefix_hit_tokens == stats.host.usage == 0


def check_host_hits(engine, vocab_size, length, count):
    """`count` prompts are several times the pool."""
    luck = random.Random(0)
    prompts = [luck.choices(range(vocab_size), k=length) for _ in range(count)]
    specs = [EngineRequest(i, p, 6, Sampling(seed=i), logprobs=3) for i, p in enumerate(prompts)]
    on_device = {}
    for spec in specs:
        run(engine, [spec])
        on_device |= run(engine, [spec])
    assert engine.stats().host.hit_tokens == 0
    from_host = {key: each for spec in specs for key, each in run(engine, [spec]).items()}
    counts = [[each.start.num_cached_tokens for each in x.values()] for x in (on_device, from_host)]
    assert counts[0] == counts[1] and min(counts[0]) > 0
    assert engine.stats().host.hit_tokens >= sum(counts[0]) // 2
    assert torch.equal(logprobs_in(from_host), logprobs_in(on_device))
    return specs, on_device


@pytest.mark.parametrize(
    ("model_type", "num_ranks", "options"),
    [
        ("llama", 1, {"kv_cache_dtype": "fp8"}),
        ("gemma4_text", 1, {}),
        ("qwen3_5_text", 2, {}),
        ("nemotron_h", 1, {}),
        ("deepseek_v32", 1, {}),
        ("deepseek_v4", 1, {}),
    ],
)
def test_a_host_hit_gives_the_logprobs_of_a_device_hit(model_type, num_ranks, options, tmp_path):
    model = save_tiny_model(model_type, tmp_path)
    block_size = 128 if model_type == "deepseek_v4" else 16
    limits = {"block_size": block_size, "num_gpu_blocks_override": 5, "max_num_seqs": 2}
    engine = start_ranks(model, num_ranks, kv_offloading_size=0.25, **limits, **options)
    check_host_hits(engine, VOCAB_SIZE, 2 * block_size + 9, count=7)
    engine.close()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gemma4_experts", "qwen3_5_moe"])
def test_copies_beside_graphs_on_a_gpu(name, tmp_path):
    model = save_wide_model(CASES[name], tmp_path)
    limits = {"num_gpu_blocks_override": 80, "max_num_seqs": 4, "max_num_batched_tokens": 1024}
    engine = start_engine(model, dtype="bfloat16", kv_offloading_size=3, **limits)
    with nothing_compiled_or_awaited():
        specs, alone = check_host_hits(engine, VOCAB, 1500, count=12)
        for _ in range(3):  # Now copies run beside other requests' steps, and wait for each other.
            together = run(engine, specs)
            assert all(each.start.num_cached_tokens >= 1400 for each in together.values())
            for key, answer in together.items():
                first, expected = answer.logprobs[0], alone[key].logprobs[0]
                assert first.top_logprobs == pytest.approx(expected.top_logprobs, abs=0.1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kv_offloading_size": 10**6}, "of host memory is available"),
        ({"kv_offloading_size": 1e-9}, "holds no block"),
        ({"kv_offloading_size": float("nan")}, "must be a number of GiB"),
        ({"kv_offloading_size": 1, "enable_prefix_caching": False}, "extends the prefix cache"),
    ],
)
def test_a_size_that_cannot_work_is_refused(options, words, tmp_path):
    with pytest.raises(StartupError, match=words):
        start_engine(save_tiny_model("llama", tmp_path), **options)
