"""A model's generation config, against what transformers generates from the same folder."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import (
    AutoModelForCausalLM,
    GenerationConfig,
    NoBadWordsLogitsProcessor,
    NoRepeatNGramLogitsProcessor,
)

from driving import SMALL
from octavo import LLM, SamplingParams, StartupError, StructuredOutputsParams
from octavo.bans import Bans, BanTracker
from octavo.frontend.inputs import generation_config
from octavo.loading.checkpoint import Checkpoint
from octavo.messages import token_array
from tiny_chat import save_tiny_chat_model

PROMPT, LENGTH = [5, 6, 7, 8], 24


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_chat_model(tmp_path_factory.mktemp("model"))


def write(folder, **fields):
    (folder / "generation_config.json").write_text(json.dumps(fields))


def read(folder, source="auto", **overrides):
    return generation_config.read_generation_config(Checkpoint.open(str(folder)), source, overrides)


def theirs(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    return model.generate(torch.tensor([PROMPT]), max_new_tokens=LENGTH)[0, len(PROMPT) :].tolist()


def ours(folder):
    llm = LLM(folder, enforce_eager=True, **SMALL)
    params = SamplingParams(temperature=0, max_tokens=LENGTH)
    return list(llm.generate([PROMPT], params, use_tqdm=False)[0].outputs[0].token_ids)


@pytest.fixture(scope="module")
def free(folder):
    write(folder, eos_token_id=2)
    return theirs(folder)


RULES = {
    "suppressed": lambda free: {"suppress_tokens": [free[0], free[3], 9999]},
    "many suppressed": lambda free: {"suppress_tokens": [*range(100, 500), free[0]]},
    "suppressed at first": lambda free: {"begin_suppress_tokens": free[:2]},
    "bad words": lambda free: {"bad_words_ids": [free[2:5], [free[9]], [2]]},
    "a bad word that begins in the prompt": lambda free: {"bad_words_ids": [[7, 8, *free[:2]]]},
    "biases": lambda free: {"sequence_bias": [[[free[1]], -9.0], [[40], 1.5]]},
    "n-grams": lambda free: {"no_repeat_ngram_size": 2, "sequence_bias": [[[6], 9.0]]},
    "least length": lambda free: {"min_length": 9, "sequence_bias": [[[2], 50.0]]},
}


@pytest.mark.parametrize("rule", RULES)
def test_forbidden_tokens_bind_whatever_a_request_sets(folder, free, rule):
    write(folder, eos_token_id=2, **RULES[rule](free))
    expected = theirs(folder)
    assert expected != free
    assert ours(folder) == expected


def test_a_suppressed_token_does_not_come_even_if_no_other_is_allowed(folder):
    write(folder, eos_token_id=2, suppress_tokens=[40])
    llm = LLM(folder, enforce_eager=True, **SMALL)
    only_it = StructuredOutputsParams(choice=[llm.get_tokenizer().decode([40])])
    rules = [{"allowed_token_ids": [40]}, {"structured_outputs": only_it}]
    rules.append({"allowed_token_ids": [40, 41]})
    params = [SamplingParams(max_tokens=2, **each) for each in rules]
    answers = [each.outputs[0] for each in llm.generate([PROMPT] * 3, params, use_tqdm=False)]
    assert [each.finish_reason for each in answers] == ["error", "error", "length"]
    assert [list(each.token_ids) for each in answers] == [[], [], [41, 41]]


TOKENS = st.integers(0, 3)


@given(
    st.lists(TOKENS, min_size=4, max_size=8),
    st.lists(TOKENS, max_size=8),
    st.lists(st.lists(TOKENS, min_size=2, max_size=4), min_size=1, max_size=4),
    st.integers(1, 5),
)
def test_bans_are_those_of_transformers(prompt, answer, words, ngram_size):
    bans = Bans(sequences=tuple(map(tuple, words)), ngram_size=ngram_size)
    tracker, mask = BanTracker(bans, token_array(prompt)), np.array([15], np.uint32)
    for token in answer:
        tracker.advance(token)
    tracker.narrow(mask)
    tokens, scores = torch.tensor([prompt + answer]), torch.zeros(1, 4)
    for processor in NoBadWordsLogitsProcessor(words), NoRepeatNGramLogitsProcessor(ngram_size):
        scores = processor(tokens, scores)
    assert [bool(mask[0] >> token & 1) for token in range(4)] == (scores[0] == 0).tolist()


def test_defaults_yield_to_a_request(tmp_path):
    write(
        tmp_path, do_sample=False, temperature=0.6, top_k=None, max_new_tokens=64,
        min_new_tokens=8, stop_strings=["User:"], skip_special_tokens=False,
    )  # fmt: skip
    shared = {"stop": ["User:"], "skip_special_tokens": False}
    config = read(tmp_path)
    assert config.params({}) == SamplingParams(temperature=0, max_tokens=64, min_tokens=8, **shared)
    asked = {"temperature": 0.3, "max_tokens": 2}
    assert config.params(asked) == SamplingParams(min_tokens=2, **asked, **shared)
    assert read(tmp_path, temperature=0.9).params({}).temperature == 0.9
    assert read(tmp_path, "vllm", top_p=0.5).params({}) == SamplingParams(top_p=0.5)


def test_without_the_file_the_keys_are_read_from_the_models_config(tmp_path):
    (tmp_path / "config.json").write_text('{"suppress_tokens": [7], "model_type": "gpt2"}')
    assert read(tmp_path).suppress_tokens == [7]
    write(tmp_path)
    assert read(tmp_path).suppress_tokens == []


@pytest.mark.parametrize(
    "fields",
    [
        {"num_beams": 4},
        {"forced_eos_token_id": 2},
        {"typical_p": 0.5, "do_sample": True},
        {"penalty_alpha": 0.6},
        {"sequence_bias": [[[1, 2], 3.0]]},
        {"suppress_tokens": "all"},
        {"temperature": 9},
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_until_it_is_dropped(fields, tmp_path):
    write(tmp_path, **fields)
    key = next(iter(fields))
    with pytest.raises(StartupError, match=key):
        read(tmp_path)
    read(tmp_path, **{key: None})


def test_keys_that_ask_for_nothing_pass_and_unknown_overrides_do_not(tmp_path):
    write(tmp_path, num_beams=1, typical_p=0.5, eta_cutoff=0.0, max_length=20, use_cache=False)
    assert read(tmp_path) == generation_config.GenerationConfig()
    with pytest.raises(StartupError, match="beams"):
        read(tmp_path, beams=2)


# These serve beam search, drafting, speed or the form of the result, or are read elsewhere.
HARMLESS = """
early_stopping length_penalty diversity_penalty num_beam_groups low_memory renormalize_logits
use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule speculation_type
assistant_confidence_threshold prompt_lookup_num_tokens max_matching_ngram_size
assistant_early_exit assistant_lookbehind target_lookbehind assistant_ensemble_weight
use_cache cache_implementation cache_config max_cache_len compile_config disable_compile
continuous_batching_config prefill_chunk_size remove_invalid_values
num_return_sequences output_attentions output_hidden_states output_scores output_logits
return_dict_in_generate max_length max_time
pad_token_id bos_token_id eos_token_id decoder_start_token_id transformers_version
"""


def test_each_key_that_transformers_knows_has_a_treatment():
    keys = {key for key in vars(GenerationConfig()) if not key.startswith("_")}
    generation_config.check_overrides(dict.fromkeys(keys - set(HARMLESS.split())))
