"""The cache's memory: how it is packed and sized, what windows give back, and FP8."""

import random
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from driving import run, start_engine
from octavo.errors import StartupError
from octavo.kv_cache.layout import CacheLayout
from octavo.kv_cache.placement import Need, place_pages
from octavo.kv_cache.storage import CacheConfig, CacheRegistry
from octavo.messages import EngineRequest, Sampling
from octavo.options import EngineOptions
from octavo.startup import memory
from tiny_models import logprobs_of, save_tiny_model

PROMPT = random.Random(0).choices(range(3, 512), k=40)
BLOCK_BYTES, STATE_BYTES = 1024, 4096


@given(st.lists(st.builds(Need, st.integers(1, 300), st.sampled_from([0, 8, 99])), min_size=1))
def test_a_tables_pages_share_a_window_and_no_byte(needs):
    cell_bytes, windows, places = place_pages(needs)
    assert list(windows) == sorted(windows)
    assert {place.table for place in places} == set(range(len(windows)))
    for need, (table, column, offset) in zip(needs, places, strict=True):
        assert windows[table] == need.window
        assert offset % 16 == cell_bytes[column] % 16 == 0
        assert offset + need.page_bytes <= cell_bytes[column]
    for (place, need), (after, _) in pairwise(sorted(zip(places, needs, strict=True))):
        assert place[:2] != after[:2] or place.offset + need.page_bytes <= after.offset


def test_five_local_layers_for_each_global_one_waste_nothing():
    needs = [Need(4096, 1024 if (layer + 1) % 6 else 0) for layer in range(48)]
    cell_bytes, windows, _ = place_pages(needs)
    assert (cell_bytes, windows) == ([4096] * 8, (0, *[1024] * 5))


def size_pools(default, available, windows=(0,), has_states=False, **options):
    """`default` and `available` count blocks, of which a state takes four."""
    registry = CacheRegistry(CacheConfig(torch.float32, torch.device("meta"), 16, 4096, 10))
    for window in windows:
        registry.auxiliary(BLOCK_BYTES // 16, dtype=torch.uint8, window=window)
    if has_states:
        registry.state(STATE_BYTES, dtype=torch.uint8)
    cache = registry.place()
    room = memory.Room(default * BLOCK_BYTES, available * BLOCK_BYTES, "Get more")
    layout = CacheLayout(16, cache.windows, max_chunk=16)
    return memory.size_pools(room, EngineOptions(model="any", **options), cache, layout)


@pytest.mark.parametrize(
    ("room", "settings", "expected"),
    [
        ((100, 500), {}, (100, 0)),
        ((100, 500), {"max_model_len": 3200}, (200, 0)),  # beyond the default, if it must
        ((100, 500), {"max_model_len": 3200, "windows": (0, 32)}, (204, 0)),
        ((100, 500), {"num_gpu_blocks_override": 7, "windows": (0, 32)}, (14, 0)),
        ((1000, 1000), {"has_states": True}, (920, 20)),  # two for each sequence
        ((100, 100), {"has_states": True}, (52, 12)),  # at most half of the pool
        ((100, 100), {"has_states": True, "max_model_len": 1408}, (88, 3)),  # the context first
        ((9, 9), {"has_states": True}, (1, 2)),
    ],
)
def test_the_pool_takes_its_room_and_no_more(room, settings, expected):
    assert size_pools(*room, **settings) == expected


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_model_len": 129}, "129 tokens .* Get more, or lower --max-model-len"),
        ({"num_gpu_blocks_override": 9}, "9 KV blocks .* lower --num-gpu-blocks-override"),
        ({"has_states": True}, "Too little memory"),
    ],
)
def test_a_pool_that_cannot_fit_is_refused(settings, words):
    with pytest.raises(StartupError, match=words):
        size_pools(8, 8, **settings)


def test_windows_give_their_blocks_back(tmp_path):
    """Every layer of this model sees 24 tokens, so 64 tokens' blocks serve 300."""
    save_tiny_model("mistral", tmp_path)
    limits = {"block_size": 16, "num_gpu_blocks_override": 4, "max_num_batched_tokens": 16}
    engine = start_engine(tmp_path, **limits)
    prompt = PROMPT * 7
    answer = run(engine, [EngineRequest(0, prompt, 20, Sampling(temperature=0))])[0]
    expected = logprobs_of(AutoModelForCausalLM.from_pretrained(tmp_path), prompt, answer.tokens)
    assert answer.tokens == expected[-20:].argmax(1).tolist()
    assert (engine.stats().num_preemptions, engine.info.max_model_len) == (0, 512)


def test_fp8_holds_twice_the_tokens_of_16_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "cpu_room", lambda *_: memory.Room(1 << 20, 1 << 20, ""))
    options = {"device": "cpu", "dtype": "bfloat16", "num_gpu_blocks_override": None}
    save_tiny_model("llama", tmp_path)
    engines = [start_engine(tmp_path, kv_cache_dtype=each, **options) for each in ("auto", "fp8")]
    assert [engine.info.num_blocks for engine in engines] == [32, 64]


@pytest.mark.parametrize("spelling", ["{}_scale", "{0}_proj.{0}_scale", "{}_proj.output_scale"])
def test_fp8_rounds_by_the_checkpoints_scales(spelling, tmp_path, monkeypatch):
    """These clip the keys and leave the values few codes, so ignoring or swapping them shows."""
    scales = {"k": 2.0**-9, "v": 2.0**7}
    oracle = AutoModelForCausalLM.from_pretrained(save_tiny_model("llama", tmp_path)).eval()
    tensors = load_file(tmp_path / "model.safetensors") | {
        f"model.layers.{layer}.self_attn.{spelling.format(part)}": torch.tensor(scale)
        for layer in range(2)
        for part, scale in scales.items()
    }
    (scaled := tmp_path / "scaled").mkdir()
    oracle.config.save_pretrained(scaled)
    save_file(tensors, scaled / "model.safetensors")
    spec = EngineRequest(0, PROMPT, 1, prompt_logprobs=0)
    answer = run(start_engine(scaled, kv_cache_dtype="fp8"), [spec])[0]
    ours = torch.tensor([entry.logprob for entry in answer.start.prompt_logprobs])

    def distance():
        theirs = logprobs_of(oracle, PROMPT, [])[:-1].gather(1, torch.tensor(PROMPT[1:])[:, None])
        return (ours - theirs[:, 0]).abs().mean()

    def rounded(x, part):
        return (x / scales[part]).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales[part]

    unrounded, attend = distance(), F.scaled_dot_product_attention
    monkeypatch.setattr(
        F,
        "scaled_dot_product_attention",
        lambda q, k, v, **named: attend(q, rounded(k, "k"), rounded(v, "v"), **named),
    )
    assert distance() < 0.05 * unrounded and unrounded > 0.05
