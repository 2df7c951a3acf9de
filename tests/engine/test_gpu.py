"""The fast paths at real widths in bfloat16, and the rules that keep a step fast."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from driving import run, start_engine
from octavo.messages import EngineRequest, Sampling, TokenRules
from octavo.running import arrangement
from tiny_models import save_tiny_model

pytestmark = pytest.mark.gpu

VOCAB = 32000
WIDTHS = {
    "llama": {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32},
    "qwen3": {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16},
}
# Lengths of prompts after a common prefix. Each reaches other kernels or graphs.
BATCHES = {
    "one row": (0, [300]),
    "few rows": (0, [1, 17, 700, 64, 65]),
    "more rows": (0, range(1, 25)),
    "many rows": (0, [*range(1, 50), *range(1, 41)]),
    "chunks past the graphs": (0, [4500, 3]),
    "shared prefix": (1100, range(1, 40, 2)),
}


@pytest.fixture(scope="module", params=WIDTHS)
def model(request, tmp_path_factory):
    sizes = WIDTHS[request.param] | {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": VOCAB}
    sizes |= {"max_position_embeddings": 8192, "initializer_range": sizes["hidden_size"] ** -0.5}
    with torch.device("cuda"):
        return save_tiny_model(request.param, tmp_path_factory.mktemp("wide"), **sizes)


@pytest.fixture(scope="module")
def engine(model):
    limits = {"max_num_seqs": 128, "max_num_batched_tokens": 4096, "num_gpu_blocks_override": 400}
    engine = start_engine(model, dtype="bfloat16", **limits)
    for layer in engine._runner._model.layers:
        layer.attention.pages.k_pool.fill_(torch.nan)
        layer.attention.pages.v_pool.fill_(torch.nan)
    return engine


@pytest.fixture(scope="module")
def oracles(model):
    load = AutoModelForCausalLM.from_pretrained
    return [load(model, dtype=dtype).cuda().eval() for dtype in (torch.float32, torch.bfloat16)]


def prompts(name):
    rng = random.Random(name)
    prefix_length, lengths = BATCHES[name]
    prefix = rng.choices(range(VOCAB), k=prefix_length)
    return [prefix + rng.choices(range(VOCAB), k=length) for length in lengths]


@pytest.mark.parametrize("name", BATCHES)
def test_as_close_to_float32_as_transformers_is(engine, oracles, name, monkeypatch):
    groups = []
    find_groups = arrangement.find_groups
    monkeypatch.setattr(
        arrangement, "find_groups", lambda *args: groups.append(find_groups(*args)) or groups[-1]
    )
    specs = [
        EngineRequest(i, prompt, 24, Sampling(seed=i), logprobs=5)
        for i, prompt in enumerate(prompts(name))
    ]
    answers = run(engine, specs)
    assert any(groups) == (name == "shared prefix")

    our_errors, their_errors = [], []
    for spec in specs:
        answer = answers[spec.id]
        tokens = torch.tensor([spec.prompt + answer.tokens[:-1]], device="cuda")
        top_ids = torch.tensor([entry.top_ids for entry in answer.logprobs], device="cuda")
        with torch.no_grad():
            exact, rounded = (
                oracle(tokens, logits_to_keep=24)
                .logits[0]
                .float()
                .log_softmax(1)
                .gather(1, top_ids)
                .cpu()
                for oracle in oracles
            )
        our_errors.append(torch.tensor([entry.top_logprobs for entry in answer.logprobs]) - exact)
        their_errors.append(rounded - exact)
    ours, theirs = torch.cat(our_errors).abs(), torch.cat(their_errors).abs()
    assert ours.mean() < 1.25 * theirs.mean()
    assert ours.max() < 2 * theirs.max()


def test_nothing_compiles_or_waits_once_ready(engine, monkeypatch):
    import triton

    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda *, repr, **_: compiled.append(repr)
    )
    sampling = Sampling(top_k=9, top_p=0.9, min_p=0.01, presence_penalty=0.5, logit_bias={7: 2.0})
    options = [{}, {"logprobs": 0, "sampling": sampling}, {"prompt_logprobs": 3}]
    options.append({"rules": TokenRules(min_tokens=4), "stop_token_ids": frozenset([5])})
    torch.cuda.set_sync_debug_mode("error")
    try:
        for name in BATCHES:
            specs = [
                EngineRequest(i, prompt, 5 + i, cache_salt="anew", **options[i % 4])
                for i, prompt in enumerate(prompts(name))
            ]
            assert all(answer.finish_reason != "error" for answer in run(engine, specs).values())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compiled == []
