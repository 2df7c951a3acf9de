"""Every family against transformers, however the engine comes to compute a token."""

import random
from functools import cache, lru_cache

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from driving import run, start_engine
from guessing import guessing, num_accepted
from octavo.messages import EngineRequest, Sampling
from octavo.models import FAMILIES
from ranks_in_threads import check_alike, start_ranks
from tiny_models import logprobs_of, save_tiny_model
from tiny_vision import ONLY_WITH_TOWER, save_tiny_vision_model

NEW_TOKENS = 12
# transformers builds no causal model under these names. test_families.py has their files.
ELSEWHERE = ("kimi_k2", "mllama_text_model")
VARIANTS = {name: (name, {}) for name in FAMILIES if name not in ELSEWHERE} | {
    "llama-biased": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0},
        },
    ),
    "gpt_neox-sequential": ("gpt_neox", {"use_parallel_residual": False, "hidden_act": "gelu_new"}),
    "qwen3_moe-unnormalized": ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": []}),
    "k2_horizon-dense": (
        "k2_horizon",
        {"num_experts": 0, "num_experts_per_tok": 0, "moe_intermediate_size": 0}
        | {"mova_num_experts": 0, "attention_gate_func": None, "layernorm_num_groups": 4},
    ),
    "lfm2_moe-unbiased": (
        "lfm2_moe",
        {"use_expert_bias": False, "norm_topk_prob": False, "conv_L_cache": 4},
    ),
    "nemotron_h-latent": (
        "nemotron_h",
        {"hybrid_override_pattern": "ME*-", "moe_latent_size": 32}
        | {"use_conv_bias": False, "use_bias": True, "mlp_bias": True},
    ),
    "gemma4_text-experts": (
        "gemma4_text",
        {
            "enable_moe_block": True,
            "num_experts": 8,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        }
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "attention_bias": True}
        | {"hidden_size_per_layer_input": 0},
    ),
}
TRAINED = ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-14m", "openai-community/gpt2"]
PROSE = (
    "A printer lays eight pages on each side of a large sheet, then folds it three times. "
    "The folded sheets are gathered in order, sewn through their middles and trimmed, so that the "
    "leaves can be turned. Books made in this way were small enough to carry, and cheap enough for "
    "students, who read them on the road between one town and the next. "
)


@pytest.fixture(
    scope="module",
    params=[*VARIANTS, *(pytest.param(name, marks=pytest.mark.hub) for name in TRAINED)],
)
def model(request, tmp_path_factory):
    if request.param in TRAINED:
        return request.param
    model_type, changes = VARIANTS[request.param]
    if (wrapper := model_type.removesuffix("_text")) in ONLY_WITH_TOWER:
        folder = save_tiny_vision_model(wrapper, tmp_path_factory.mktemp("model"))
        (folder / "preprocessor_config.json").unlink()  # Ranks in threads cannot build towers.
        return str(folder)
    return str(save_tiny_model(model_type, tmp_path_factory.mktemp("model"), **changes))


@cache
def oracle(model):
    dtype = torch.float64 if "pythia" in model else torch.float32
    implementation = "sdpa" if "pythia" in model else "eager"
    has_tower = AutoConfig.from_pretrained(model).model_type in ONLY_WITH_TOWER
    auto_class = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
    return auto_class.from_pretrained(model, dtype=dtype, attn_implementation=implementation).eval()


@lru_cache(4)
def oracle_logprobs(model, prompt, answer):
    return logprobs_of(oracle(model), prompt, answer)


def requests(model, lengths, prefix=(), seed=0, **fields):
    rng = random.Random(seed)
    tokens = rng.choices(range(3, 512), k=200)
    if model in TRAINED:
        tokens = AutoTokenizer.from_pretrained(model).encode(PROSE * 3)
    prompts = [[*prefix, *tokens[rng.randrange(60) :][:length]] for length in lengths]
    return [
        EngineRequest(index, prompt, NEW_TOKENS, Sampling(temperature=0), logprobs=3, **fields)
        for index, prompt in enumerate(prompts)
    ]


def check_against_transformers(model, specs, answers):
    for spec in specs:
        answer = answers[spec.id]
        tokens = torch.tensor(spec.prompt + answer.tokens)
        expected = oracle_logprobs(model, tuple(spec.prompt), tuple(answer.tokens))
        entries = (answer.start.prompt_logprobs or []) + answer.logprobs
        scored_prompt = 0 if spec.prompt_logprobs is None else len(spec.prompt) - 1
        assert len(entries) == NEW_TOKENS + scored_prompt
        rows, tokens = expected[-len(entries) :], tokens[-len(entries) :]
        ours = torch.tensor([[entry.logprob, *entry.top_logprobs] for entry in entries])
        theirs = torch.cat([rows.gather(1, tokens[:, None]), rows.topk(3).values], 1)
        # On Pythia, transformers in fp32 is itself up to 1.1e-3 from its float64 result.
        torch.testing.assert_close(ours, theirs, atol=2e-3 if "pythia" in model else 1e-3, rtol=0)
        assert (ours - theirs).abs().mean() < 2e-4
        assert answer.tokens == [entry.top_ids[0] for entry in answer.logprobs]


def test_alone_batched_on_two_ranks_and_after_a_prefix_hit(model):
    engine = start_engine(model)
    alone = requests(model, [70], prompt_logprobs=3)
    check_against_transformers(model, alone, run(engine, alone))

    batched = requests(model, [1, 5, 64, 140], seed=1)
    answers = run(engine, batched)
    check_against_transformers(model, batched, answers)
    if model not in TRAINED:
        split_answers = run(start_ranks(model, 2), batched)
        check_alike(split_answers, answers)
        check_against_transformers(model, batched, split_answers)

    again = requests(model, [1, 9], prefix=batched[-1].prompt, seed=2)
    answers = run(engine, again)
    check_against_transformers(model, again, answers)
    assert [answer.start.num_cached_tokens for answer in answers.values()] == [128, 128]


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen3_5_text"])
def test_bfloat16_on_a_cpu_is_as_close_to_float32_as_transformers_is(model_type, tmp_path):
    model = str(save_tiny_model(model_type, tmp_path))
    specs = requests(model, [60, 9, 33], prompt_logprobs=0)
    answers = run(start_engine(model, device="cpu", dtype="bfloat16"), specs)
    rounded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).eval()
    ours, theirs = [], []
    for spec, answer in zip(specs, answers.values(), strict=True):
        tokens = torch.tensor(spec.prompt + answer.tokens)[1:, None]
        exact, rough = (
            logprobs_of(each, spec.prompt, answer.tokens).gather(1, tokens)[:, 0]
            for each in (oracle(model), rounded)
        )
        entries = answer.start.prompt_logprobs + answer.logprobs
        ours.append(torch.tensor([entry.logprob for entry in entries]) - exact)
        theirs.append(rough - exact)
    assert torch.cat(ours).abs().mean() < 1.5 * torch.cat(theirs).abs().mean()


def test_speculating_on_two_ranks_after_a_prefix_hit_and_in_a_small_pool(model):
    specs = requests(model, [1, 62, 30, 100], seed=1)
    plain = run(start_engine(model), specs)
    again = requests(model, [2], prefix=specs[-1].prompt + plain[3].tokens, seed=2)
    with guessing(specs, plain) as options:
        engine = start_engine(model, block_size=16, **options)
        check_against_transformers(model, specs, run(engine, specs))
        assert min(num_accepted(engine)) > 0
        check_against_transformers(model, again, answers := run(engine, again))
        assert answers[0].start.num_cached_tokens >= 64
        if model in TRAINED:
            return
        check_alike(run(start_ranks(model, 2, **options), specs), plain)
        small = {"max_num_batched_tokens": 29, "block_size": 16, "num_gpu_blocks_override": 8}
        check_alike(run(start_engine(model, **small, **options), specs), plain)


def test_chunked_and_preempted(model):
    specs = requests(model, [45, 30, 62]) + requests(model, [1, 1, 1, 40], prompt_logprobs=3)[3:]
    for num_blocks in (9, 5, 4, 3):  # windows and larger blocks make a pool go further
        engine = start_engine(
            model, max_num_batched_tokens=29, block_size=16, num_gpu_blocks_override=num_blocks
        )
        answers = run(engine, specs)
        if engine.stats().num_preemptions:
            break
    check_against_transformers(model, specs, answers)
    assert engine.stats().num_preemptions > 0
