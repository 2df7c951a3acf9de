"""Sampling settings as they reach the sampler from requests, whatever else is in the batch."""

import pytest
import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM

from driving import run, start_engine
from octavo.messages import EngineRequest, Sampling, TokenRules
from tiny_models import save_tiny_model

PENALTIES = {"presence_penalty": 0.6, "frequency_penalty": -0.9, "repetition_penalty": 1.2}
SETTINGS = [
    Sampling(seed=1),
    Sampling(seed=-(2**63), temperature=0.7, top_k=30, top_p=0.9, min_p=0.02),
    Sampling(seed=3, logit_bias={9: 4.0}, **PENALTIES),
    Sampling(temperature=0, logit_bias={5: 1.5, 6: -100.0}, **PENALTIES),
]
SPECS = [
    EngineRequest(i, [10 + i] * 5 + [7, 8], 40, each, logprobs=0) for i, each in enumerate(SETTINGS)
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model("llama", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def engine(model):
    return start_engine(model, block_size=16, num_gpu_blocks_override=6)


def test_seeds_and_penalties_survive_batching_and_preemption(engine):
    alone = [run(engine, [spec])[spec.id].tokens for spec in SPECS]
    assert [answer.tokens for answer in run(engine, SPECS).values()] == alone
    assert engine.stats().num_preemptions > 0


def test_bias_and_penalties_choose_the_token_but_leave_its_logprob(engine, model):
    spec = SPECS[3]
    answer = run(engine, [spec])[3]
    with torch.no_grad():
        tokens = torch.tensor([spec.prompt + answer.tokens[:-1]])
        all_logits = AutoModelForCausalLM.from_pretrained(model)(tokens).logits[0, -40:]
    counts, in_prompt = torch.zeros(512), torch.tensor(spec.prompt).bincount(minlength=512) > 0
    for logits, token, entry in zip(all_logits, answer.tokens, answer.logprobs, strict=True):
        assert entry.logprob == pytest.approx(logits.log_softmax(0)[token].item(), abs=1e-4)
        logits[5] += 1.5
        logits[6] -= 100
        factor = torch.where(in_prompt | (counts > 0), 1.2, 1.0)
        logits = torch.minimum(logits * factor, logits / factor) + 0.9 * counts - 0.6 * (counts > 0)
        assert token == logits.argmax()
        counts[token] += 1
    assert counts.max() > 1


def test_the_engines_seed_serves_requests_without_one(model):
    def two_answers(seed):
        specs = [EngineRequest(index, [3], 20) for index in range(2)]
        return [each.tokens for each in run(start_engine(model, seed=seed), specs).values()]

    first, second = two_answers(7)
    assert first != second
    assert two_answers(7) == [first, second] != two_answers(8)


def test_nan_ends_only_its_own_request(model):
    engine = start_engine(model, block_size=16, num_gpu_blocks_override=6)
    healthy = EngineRequest(0, [3] * 20, 30, Sampling(temperature=0, logit_bias={500: -100.0}))
    expected = run(engine, [replace(healthy, cache_salt="apart")])[0].tokens
    engine._executor.model.embedding[500] = torch.nan
    # The healthy one shares the first block, which is computed in one chunk with the NaN.
    answers = run(engine, [EngineRequest(1, [3] * 16 + [500] * 24, 5), healthy])
    assert (answers[1].finish_reason, answers[1].tokens) == ("error", [])
    assert answers[0].tokens == expected


def test_a_batch_larger_than_the_logits_made_at_once(model):
    limits = {"max_num_seqs": 300, "max_num_batched_tokens": 600, "num_gpu_blocks_override": 300}
    engine = start_engine(model, block_size=16, **limits)
    specs = [
        EngineRequest(
            i, [3], 2, Sampling(logit_bias={i: 100.0}), logprobs=0 if i % 7 else None,
            rules=TokenRules(allowed_token_ids=[i + 1]) if i % 5 == 0 else None,
        )
        for i in range(300)
    ]  # fmt: skip
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(model)(torch.tensor([[3]])).logits[0, 0]
    for i, answer in run(engine, specs).items():
        token = i + (i % 5 == 0)
        assert answer.tokens == [token, token]
        if i % 7:
            assert abs(answer.logprobs[0].logprob - logits.log_softmax(0)[token]) < 1e-4


def test_nan_is_retried_once_even_if_every_start_counts_as_cached(tmp_path):
    engine = start_engine(save_tiny_model("mistral", tmp_path, sliding_window=1), block_size=16)
    engine._executor.model.embedding[500] = torch.nan
    engine.add(EngineRequest(0, [500] * 40, 5))
    assert [update.finish_reason for _ in range(6) for update in engine.step()] == ["error"]
