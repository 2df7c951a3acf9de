"""What the shared model test leaves out: more ranks, number formats, refusals and lost ranks."""

import random
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from driving import run, start_engine
from octavo.distributed.shard import Shard
from octavo.errors import StartupError
from octavo.loading.checkpoint import Checkpoint
from octavo.loading.parameter import cut, split_channels
from octavo.messages import EngineRequest, Sampling, TokenRules
from octavo.models import read_family
from octavo.options import EngineOptions
from octavo.startup import memory
from octavo.workers.pool import WorkerPool
from octavo_kernels import Format, Quantized
from quantized_files import (
    hold_as_codes,
    publish_gpt_oss,
    publish_scaled,
    publish_v3,
    publish_v4,
    published_copy,
)
from ranks_in_threads import check_alike, start_ranks
from server.serving import has_ended, wait_for
from tiny_models import logprobs_of, save_tiny_model, tiny_config

SHAPES = Path(__file__).parents[2] / "configs" / "shapes"
PROMPT = random.Random(0).choices(range(3, 500), k=30)
SCORED = [EngineRequest(0, PROMPT, 3, Sampling(temperature=0), logprobs=2, prompt_logprobs=2)]
FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
BY_CHANNEL = {
    "quant_method": "compressed-tensors",
    "config_groups": {"all": {"weights": {"type": "float", "strategy": "channel"}}},
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture
def as_codes(monkeypatch):
    hold_as_codes(monkeypatch)


def check_against_transformers(folder, answer):
    oracle = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()
    tokens = torch.tensor(PROMPT[1:] + answer.tokens)
    expected = logprobs_of(oracle, PROMPT, answer.tokens).gather(1, tokens[:, None])[:, 0]
    ours = [entry.logprob for entry in answer.start.prompt_logprobs + answer.logprobs]
    torch.testing.assert_close(torch.tensor(ours), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
        ("phi3", {}),
        (
            "qwen3_5_text",
            {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
        ),
    ],
)
def test_four_ranks_with_two_key_heads_and_awkward_widths(model_type, changes, tmp_path):
    save_tiny_model(model_type, tmp_path, vocab_size=509, intermediate_size=170, **changes)
    check_against_transformers(tmp_path, run(start_ranks(tmp_path, 4), SCORED)[0])


def test_followers_go_on_from_the_tokens_that_rank_0_draws(llama):
    """They know nothing of settings and masks. The pool is small enough to preempt."""
    sampling = Sampling(seed=1, top_k=20, repetition_penalty=1.5, logit_bias={7: 3.0})
    rules = [None, TokenRules(allowed_token_ids=list(range(100, 140)))]
    specs = [
        EngineRequest(i, PROMPT[i:], 20, sampling, rules=rules[i % 2], logprobs=1) for i in range(4)
    ]
    limits = {"block_size": 16, "num_gpu_blocks_override": 8, "max_num_batched_tokens": 19}
    one, two = (start_ranks(llama, size, **limits) for size in (1, 2))
    two._executor.runs_ahead = True  # as on a GPU, so that a step carries no drawn token
    check_alike(run(two, specs), run(one, specs))
    assert two.stats().num_preemptions > 0


# The model, the number of ranks, config.json's word for the format, and what writes it.
PUBLISHED = {
    "fp8 by tensor": (
        "llama",
        {},
        2,
        {"quant_method": "fp8"},
        partial(publish_scaled, by_channel=False),
    ),
    "fp8 by channel": ("phi3", {}, 2, BY_CHANNEL, partial(publish_scaled, by_channel=True)),
    # Three blocks for four ranks: two hold one each, and two share the third.
    "fp8 blocks": (
        "qwen3_moe",
        {"head_dim": 64, "moe_intermediate_size": 384, "intermediate_size": 600},
        4,
        FP8_BLOCKS,
        publish_v3,
    ),
    "fp8 blocks, latent": (
        "deepseek_v3",
        {"v_head_dim": 64, "moe_intermediate_size": 256},
        2,
        FP8_BLOCKS,
        publish_v3,
    ),
    "mxfp4": ("gpt_oss", {}, 2, {"quant_method": "mxfp4"}, publish_gpt_oss),
    "mxfp4 and fp8 blocks": (
        "deepseek_v4",
        {"moe_intermediate_size": 160, "o_lora_rank": 128},
        2,
        FP8_BLOCKS | {"expert_dtype": "fp4"},
        publish_v4,
    ),
}


@pytest.mark.parametrize("case", PUBLISHED)
def test_a_quantized_checkpoint_is_split_with_its_scales(case, as_codes, tmp_path):
    model_type, changes, num_ranks, stated, publish_tensor = PUBLISHED[case]
    plain = save_tiny_model(model_type, tmp_path / "plain", **changes)
    published = published_copy(plain, stated, publish_tensor)
    for size in (1, num_ranks):
        check_against_transformers(plain, run(start_ranks(published, size), SCORED)[0])


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_oss", "qwen3_5_moe_text"])
def test_quantizing_at_load_rounds_as_on_one_rank(model_type, as_codes, tmp_path):
    save_tiny_model(model_type, tmp_path)
    one, two = (run(start_ranks(tmp_path, size, quantization="fp8"), SCORED) for size in (1, 2))
    check_alike(two, one)


FORMATS = [
    *(Format.FP8_ROWS, Format.FP8_BLOCKS, Format.MXFP4, Format.NVFP4),
    *(Format("int4", 128, "float16", has_zeros=True), Format("int8", has_zeros=True)),
]


def test_any_width_is_dealt_out_once_and_with_the_right_scales():
    rng = random.Random(0)
    for _ in range(200):
        format, num_ranks = rng.choice(FORMATS), rng.randint(1, 8)
        width = 32 * rng.randint(8, 40) if format.codes_per_byte == 2 else rng.randint(8, 1300)
        matrix = Quantized.empty(format, (2, width), torch.device("cpu"))
        for part in matrix.parts.values():
            (part.view(torch.uint8) if part.itemsize == 1 else part).random_(100, 127)
        splits = [split_channels(Shard(i, num_ranks), width, format) for i in range(num_ranks)]
        parts = [cut(matrix, (2, split)).dequantize(torch.float32) for split in splits]
        assert torch.equal(torch.cat(parts, 1), matrix.dequantize(torch.float32))
        assert splits[0].held == max(split.held for split in splits) and splits[-1].held > 0


def test_a_rank_holds_only_its_part():
    family = read_family(Checkpoint.open(str(SHAPES / "llama-3.1-8b")))
    (whole, whole_cache), (part, cache) = (
        family.build_on_meta(torch.bfloat16, None, Shard(0, n)) for n in (1, 8)
    )
    on_every_rank = 2 * 4096 * (128256 + 2 * 32 + 1)  # the embedding and the norms
    assert 8 * (part.num_bytes - on_every_rank) == whole.num_bytes - on_every_rank
    assert 8 * cache.block_bytes == whole_cache.block_bytes


@pytest.mark.parametrize(
    ("model_type", "changes", "num_ranks", "words"),
    [
        ("llama", {}, 3, "4 attention heads do not divide evenly: choose from 1, 2, 4[.]"),
        ("qwen2", {}, 3, "2 key heads .*: choose from 1, 2, 6[.]"),
        ("deepseek_v4", {}, 4, "2 groups of heads .*: choose from 1, 2[.]"),
        ("qwen3_5_moe_text", {}, 4, "6 linear attention heads .*: choose from 1, 2[.]"),
        ("gpt_oss", {"quantization_config": {"quant_method": "mxfp4"}}, 4, "too few: .* 1, 2[.]"),
        (
            "llama",
            {"quantization_config": FP8_BLOCKS, "head_dim": 192},
            4,
            "o_proj.* groups of 128 weights: .* 1, 2[.]",
        ),
    ],
)
def test_an_impossible_split_names_the_sizes_that_work(
    model_type, changes, num_ranks, words, tmp_path
):
    tiny_config(model_type, **changes).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=f"^--tensor-parallel-size {num_ranks} .*{words}$"):
        start_ranks(tmp_path, num_ranks)


def test_a_refusal_is_rank_0s_own_even_if_a_follower_came_to_it_first(tmp_path, monkeypatch):
    start = WorkerPool.__init__

    def start_and_lose_them(workers, options):
        start(workers, options)
        workers._ending.result(60)

    monkeypatch.setattr(WorkerPool, "__init__", start_and_lose_them)
    tiny_config("llama").save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=r"^--tensor-parallel-size 3 cannot split"):
        start_ranks(tmp_path, 3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tensor_parallel_size": 0}, "at least 1"),
        ({"tensor_parallel_size": 1000}, "at most 16"),
        ({"tensor_parallel_size": 2, "deterministic": True}, "--deterministic needs"),
    ],
)
def test_impossible_options_start_no_process(options, words):
    with pytest.raises(StartupError, match=words):
        EngineOptions(model="any", **options)


def test_a_rank_that_cannot_be_started_is_not_waited_for(llama):
    with pytest.raises(StartupError, match=r"^Rank 1 could not be started"):
        start_engine(llama, tensor_parallel_size=2, device="cpu", tokenizer="not UTF-8: \udcff")


def test_the_rank_with_the_least_memory_decides(llama, monkeypatch):
    def room(options, weights):
        size = spare_bytes if weights.shard.rank else 1 << 24
        return memory.Room(size, size, "Free some")

    monkeypatch.setattr(memory, "cpu_room", room)
    spare_bytes = 5 * 64 * 2 * 2 * 32 * 4  # five blocks of two layers' keys and values of one head
    assert start_ranks(llama, 2, num_gpu_blocks_override=None).info.num_blocks == 5
    spare_bytes = 0
    with pytest.raises(StartupError, match=r"^Rank 1 failed: Too little memory"):
        start_ranks(llama, 2)


# No guard for __main__. The first engine outlives the thread that starts it.
SCRIPT = """
import os, sys, threading, psutil
from concurrent.futures import ThreadPoolExecutor
from octavo import LLM, SamplingParams

def start(size):
    return LLM(sys.argv[1], tensor_parallel_size=size, skip_tokenizer_init=True, device="cpu")

def answer(llm):
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    return llm.generate([5, 6, 7], params, use_tqdm=False)[0].outputs[0].token_ids

expected = answer(start(1))
assert not [name for name in sys.modules if name.startswith("octavo.workers")]
with ThreadPoolExecutor(1) as pool:
    doomed = pool.submit(start, 2).result()
[worker] = psutil.Process().children()
assert answer(doomed) == expected
sockets = worker.net_connections() + psutil.Process().net_connections()
assert sockets and {each.laddr.ip for each in sockets} == {"127.0.0.1"}, sockets
assert not [name for name in os.listdir(os.environ["TMPDIR"]) if name.startswith("octavo")]

survivor = start(2)
forward = doomed._engine._executor.runner.forward
doomed._engine._executor.runner.forward = lambda step: worker.kill() or forward(step)
for _ in range(2):
    try:
        answer(doomed)
    except RuntimeError as error:
        print(error)
assert answer(survivor) == expected
print(*(child.pid for child in psutil.Process().children()), flush=True)
input()
"""


def test_a_script_is_told_of_a_lost_rank_and_leaves_none_behind(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (script := tmp_path / "script.py").write_text(SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, script, llama], **pipes) as process:
        for _ in range(2):
            assert process.stdout.readline().startswith("Rank 1 was killed")
        worker = psutil.Process(int(process.stdout.readline()))
        assert wait_for(lambda: worker.cpu_percent(0.2) == 0)
        worker.suspend()  # so it cannot notice that its channel has closed
        process.kill()
    wait_for(lambda: has_ended(worker))
