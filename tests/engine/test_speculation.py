"""With drafts, a request gets exactly the tokens that it gets without."""

import json

import pytest

from driving import run, start_engine
from guessing import guessing, num_accepted, pinned
from octavo import LLM, SamplingParams, StartupError, StructuredOutputsParams
from octavo.frontend.chat import Conversation
from octavo.frontend.frontend import Frontend
from octavo.frontend.job import Job
from octavo.options import EngineOptions, FrontendOptions
from ranks_in_threads import check_alike
from tiny_chat import save_tiny_chat_model
from tiny_models import save_tiny_model

SMALL = {"dtype": "float32", "num_gpu_blocks_override": 64, "max_num_seqs": 8}
CITIES = {"type": "array", "items": {"enum": ["Oslo", "Rome", "Bern"]}, "uniqueItems": True}
SHAPE = StructuredOutputsParams(
    json={
        "properties": {"a": CITIES | {"minItems": 3}, "b": {"type": "string", "maxLength": 9}},
        "required": ["a", "b"],
        "type": "object",
    }
)
# Each is sampling parameters, and further fields of the job.
CASES = {
    "greedy": ({"temperature": 0}, {}),
    "filters": ({"top_k": 20, "top_p": 0.8, "min_p": 0.01}, {}),
    "penalties": (
        {"presence_penalty": -1, "frequency_penalty": 0.4, "repetition_penalty": 1.3}
        | {"logit_bias": {40: 5, 41: 5}},
        {},
    ),
    "bad words": ({"bad_words": ["ab", "ca"], "allowed_token_ids": [*range(65, 75)]}, {}),
    "min tokens": ({"min_tokens": 11, "stop_token_ids": [40], "logit_bias": {40: 30}}, {}),
    "schema": ({"structured_outputs": SHAPE}, {}),
    "thinking, then a schema": ({"structured_outputs": SHAPE}, {"thinking_token_budget": 5}),
    "a dead end": (
        {"structured_outputs": StructuredOutputsParams(regex="a{6}é"), "bad_words": ["é"]},
        {},
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def plain(folder):
    return start_engine(folder)


@pytest.mark.parametrize("case", CASES)
def test_the_same_tokens_and_logprobs(folder, plain, case):
    frontend = Frontend(EngineOptions(model=folder), FrontendOptions(), lambda: plain.info)
    sampling, fields = CASES[case]
    sampling = {"temperature": 1, "seed": 5, "n": 6, "max_tokens": 70, "logprobs": 2} | sampling
    chat = Conversation(messages=[{"role": "user", "content": "Hello"}])
    if fields:  # the think block is opened for it
        messages = [*chat.messages, {"role": "assistant", "content": "<think>"}]
        chat = Conversation(
            messages=messages, add_generation_prompt=False, continue_final_message=True
        )
    specs = frontend.plan(Job(source=chat, sampling=sampling, **fields)).requests
    assert not fields or (specs[0].rules.think_end and specs[0].rules.think_start is None)
    plain.use_vocabulary(frontend.tokenizer.vocabulary)
    expected = run(plain, specs)
    with guessing(specs, expected) as options:
        engine = start_engine(folder, **options)
    engine.use_vocabulary(frontend.tokenizer.vocabulary)
    engine._executor.runs_ahead = True  # as on a GPU
    answers = run(engine, specs)
    assert min(num_accepted(engine)) > 0
    for answer, other in zip(answers.values(), expected.values(), strict=True):
        assert (answer.finish_reason, answer.updates[-1].error) == (
            other.finish_reason,
            other.updates[-1].error,
        )
        for each in (answer, other):
            each.updates = [update for update in each.updates if update.token is not None]
    check_alike(answers, expected)
    assert case != "a dead end" or all(len(each.tokens) < 9 for each in answers.values())


def test_a_stop_string_among_the_accepted_drafts_ends_the_text(folder):
    """A model that drafts for itself with the same noise is always right, even when sampling."""
    params = SamplingParams(seed=1, max_tokens=40, ignore_eos=True)
    plain = LLM(folder, **SMALL)
    text = plain.generate("Hello", params)[0].outputs[0].text
    llm = LLM(folder, **pinned(4, method="draft_model", model=folder), **SMALL)
    for place in range(20, 26):
        params.stop = text[place : place + 2]
        ours, theirs = (each.generate("Hello", params)[0].outputs[0] for each in (llm, plain))
        assert ours == theirs and ours.finish_reason == "stop"
    stats = llm._engine.stats().drafts
    assert sum(stats.num_accepted) == stats.num_drafts > 0


def test_ngrams_are_found_in_a_prompt_even_if_it_is_cached(folder):
    llm = LLM(folder, **pinned(method="ngram"), **SMALL)
    text = "The quick brown fox jumps over the lazy dog, and then it runs far away from home."
    spelled = [llm.get_tokenizer().encode(letter)[-1] for letter in text]
    shape = StructuredOutputsParams(choice=[text])
    forced = SamplingParams(max_tokens=99, structured_outputs=shape, allowed_token_ids=spelled)
    gains = []
    for _ in range(2):
        [output] = llm.generate([spelled + [9] * 50], forced)
        assert output.outputs[0].token_ids == spelled
        gains.append(sum(num_accepted(llm._engine)) - sum(gains))
    assert output.num_cached_tokens >= len(spelled)
    assert gains[0] == gains[1] > 0.65 * len(spelled)


def test_drafts_stop_at_the_end_of_the_context(folder, plain):
    params = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True)
    options = SMALL | {"max_model_len": 48, "block_size": 16, "num_gpu_blocks_override": 3}
    llms = (
        LLM(folder, **options),
        LLM(folder, **pinned(5, method="draft_model", model=folder), **options),
    )
    for prompt in ([7] * 5, [9] * 44, [9] * 47):
        expected, answer = (llm.generate([prompt], params)[0].outputs[0] for llm in llms)
        assert answer == expected and len(answer.token_ids) == 48 - len(prompt)


def test_synthetic_acceptance_has_the_given_rates(tmp_path):
    rates = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": [0.8, 0.5, 0.1]}
    options = pinned(method="ngram", **rates) | {"load_format": "dummy", **SMALL}
    llm = LLM(save_tiny_model("llama", tmp_path), skip_tokenizer_init=True, **options)
    llm.generate([[5]] * 8, SamplingParams(max_tokens=300, ignore_eos=True))
    stats = llm._engine.stats().drafts
    measured = [count / stats.num_verified for count in stats.num_accepted]
    assert measured == pytest.approx([0.8, 0.5, 0.1], abs=0.04)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"method": "suffix"}, "'suffix' is not supported"),
        ({"method": "eagle", "model": "m"}, "'eagle' is not supported"),
        ({"method": "eagle3"}, "needs a model"),
        ({"method": "ngram", "num_speculative_token": 2}, "num_speculative_token"),
        ({"method": "ngram", "num_speculative_tokens": 99}, "<= 31"),
        ({"model": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 2}, "is above"),
        ({"num_speculative_tokens_per_batch_size": [[1, 8, 3], [8, 9, 1]]}, "lie apart"),
        ({"rejection_sample_method": "synthetic"}, "goes with either"),
        ({"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2}, "dummy"),
        (json.dumps({"method": "ngram"}), "--speculative-config cannot be"),
    ],
)
def test_a_bad_configuration_is_refused_before_any_download(config, words):
    with pytest.raises(StartupError, match=words):
        EngineOptions(model="none", speculative_config=config)
