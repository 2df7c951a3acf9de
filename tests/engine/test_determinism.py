"""`--deterministic`: the same bits however a request is scheduled, or a refusal."""

import random

import pytest

from driving import Answer, run, start_engine
from guessing import guessing, num_accepted
from octavo.errors import StartupError
from octavo.messages import EngineRequest, Sampling
from tiny_models import save_tiny_model
from wide_models import CASES, VOCAB, save_wide_model

NUM_REQUESTS = 200


def requests():
    rng = random.Random(0)
    prefixes = [rng.choices(range(VOCAB), k=length) for length in (0, 0, 70, 700, 1300)]
    for index in range(NUM_REQUESTS):
        length = 4500 if index == 7 else rng.choice([1, 2, 63, 64, 65, rng.randrange(1, 600)])
        sampling = rng.choice(
            [
                Sampling(temperature=0),
                Sampling(seed=index),
                Sampling(seed=index, top_p=0.9, top_k=50, presence_penalty=0.5),
            ]
        )
        prompt = rng.choice(prefixes) + rng.choices(range(VOCAB), k=length)
        yield EngineRequest(
            index, prompt, rng.randrange(1, 90), sampling,
            logprobs=3, prompt_logprobs=1 if index % 20 == 0 else None,
        )  # fmt: skip


def run_shuffled(engine, specs, seed):
    """Requests arrive in a random order, a few between steps."""
    rng, answers = random.Random(seed), {spec.id: Answer() for spec in specs}
    waiting = rng.sample(specs, len(specs))
    while waiting or engine.has_work:
        for _ in range(min(rng.choice([0, 0, 1, 2, 30]), len(waiting))):
            engine.add(waiting.pop())
        for update in engine.step():
            answers[update.request_id].updates.append(update)
    return answers


def bits(answer):
    return answer.tokens, answer.logprobs, answer.start.prompt_logprobs


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "qwen3", "bloom", "gemma2", "gemma4_small"])
def test_every_schedule_gives_the_same_bits(name, tmp_path):
    model, specs = save_wide_model(CASES[name], tmp_path), list(requests())
    options = {"dtype": "bfloat16", "deterministic": True, "max_model_len": 6144}
    options |= {"max_num_seqs": 256}
    roomy = {"num_gpu_blocks_override": 3000, "max_num_batched_tokens": 8192}
    alone = start_engine(model, **options, **roomy, enable_prefix_caching=False)
    expected = {spec.id: bits(run(alone, [spec])[spec.id]) for spec in specs}
    assert all(len(expected[spec.id][0]) == spec.max_tokens for spec in specs)

    tight = {"num_gpu_blocks_override": 100, "max_num_batched_tokens": 333}
    for limits in (roomy, tight):
        engine = start_engine(model, **options, **limits)
        for seed in range(2):
            answers = run_shuffled(engine, specs, seed)
            assert [spec.id for spec in specs if bits(answers[spec.id]) != expected[spec.id]] == []
        assert engine.stats().prefix_hit_tokens > 0
    assert engine.stats().num_preemptions > 0

    with guessing(specs, answers) as drafts:
        engine = start_engine(model, **options, **tight, **drafts)
    answers = run_shuffled(engine, specs, 2)
    assert [spec.id for spec in specs if bits(answers[spec.id]) != expected[spec.id]] == []
    assert min(num_accepted(engine)) > 500


@pytest.mark.parametrize(
    ("model_type", "options", "cause"),
    [
        ("mixtral", {}, "mixtral is a mixture of experts"),
        ("qwen3_5_text", {}, "qwen3_5_text keeps latent, compressed or recurrent state"),
        ("llama", {"quantization": "fp8"}, "these weights are quantized"),
        ("llama", {"kv_cache_dtype": "fp8"}, "this KV cache is FP8"),
        ("llama", {"dtype": "bfloat16", "device": "cpu"}, "this is bfloat16 on cpu"),
        ("gemma4_text", {"dtype": "float32"}, "this is float32"),
    ],
)
def test_what_cannot_repeat_itself_is_refused(model_type, options, cause, tmp_path):
    with pytest.raises(StartupError, match=f"--deterministic.*{cause}"):
        start_engine(save_tiny_model(model_type, tmp_path), deterministic=True, **options)
