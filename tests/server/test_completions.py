"""`/v1/completions` through the official client, against transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from server.described import Description

PROMPT = "The quick brown fox"


@pytest.fixture
def complete(client):
    def call(prompt=PROMPT, extra=None, **fields):
        body = {"ignore_eos": True, "return_token_ids": True, **(extra or {})}
        return client.completions.create(model="tiny", prompt=prompt, extra_body=body, **fields)

    return call


def forced(text):
    """Makes the random model write `text`."""
    return {"guided_choice": [text], "ignore_eos": False}


def test_the_default_is_16_tokens_under_the_models_own_settings(complete, reference):
    prompt = reference.tokenizer.encode(PROMPT)
    expected = reference.greedy(prompt, 16)
    answer = complete()
    (choice,) = answer.choices
    assert (choice.prompt_token_ids, choice.token_ids) == (prompt, expected)
    assert (choice.text, choice.finish_reason) == (reference.text(expected), "length")
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (
        len(prompt),
        len(prompt) + 16,
    )


def test_a_stream_has_one_event_for_each_token_and_then_usage(complete):
    whole = complete(max_tokens=40)
    *chunks, last = complete(max_tokens=40, stream=True, stream_options={"include_usage": True})
    assert [c.choices[0].token_ids for c in chunks] == [[t] for t in whole.choices[0].token_ids]
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 39 + ["length"]
    assert (last.choices, last.usage) == ([], whole.usage)


def test_the_framing_of_a_stream(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": [5], "max_tokens": 3, "ignore_eos": True, "stream": True}
    _, text = server.call(
        "/v1/completions", body | {"stream_options": options}, {"x-request-id": 'a"b'}
    )
    *events, done, rest = text.split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert (done, rest) == ("data: [DONE]", "")
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 3]
    assert {chunk["id"] for chunk in chunks} == {'cmpl-a"b'}


@pytest.mark.parametrize("prompts", [["Hello", "Paris stays"], [[5, 6, 7], [9]]])
def test_choices_are_n_for_each_prompt_in_turn(complete, prompts):
    alone = [complete(prompt, max_tokens=4) for prompt in prompts]
    answer = complete(prompts, max_tokens=4, n=2)
    assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
    assert [c.token_ids for c in answer.choices] == [
        each.choices[0].token_ids for each in alone for _ in range(2)
    ]
    assert answer.usage.prompt_tokens == sum(each.usage.prompt_tokens for each in alone)
    assert answer.usage.completion_tokens == 16


def test_a_seed_repeats_itself_and_its_choices_differ(complete):
    first, second = ([c.text for c in complete(n=3, seed=7, temperature=1).choices] for _ in "12")
    assert first == second
    assert len(set(first)) == 3


def test_concurrent_streams_keep_apart(complete, reference):
    def stream(token):
        return [c.choices[0].token_ids[0] for c in complete([token, 9], max_tokens=6, stream=True)]

    with ThreadPoolExecutor(24) as threads:
        answers = list(threads.map(stream, range(100, 124)))
    assert answers == [reference.greedy([token, 9], 6) for token in range(100, 124)]


@pytest.mark.parametrize("stream", [False, True])
def test_characters_and_stop_strings_span_tokens(complete, stream):
    answer = complete(
        extra=forced("añ🙂 EN ÉN🛑D more"), stop=["never", "ÉN🛑D"], max_tokens=99, stream=stream
    )
    choices = [chunk.choices[0] for chunk in (answer if stream else [answer])]
    assert "".join(choice.text for choice in choices) == "añ🙂 EN "
    assert (choices[-1].finish_reason, choices[-1].stop_reason) == ("stop", "ÉN🛑D")


def test_the_end_token_and_stop_tokens(complete, reference):
    end, letter = reference.tokenizer.eos_token_id, reference.tokenizer.vocab["q"]
    choice = complete(logit_bias={end: 100}, extra={"ignore_eos": False}).choices[0]
    assert (choice.text, choice.finish_reason, choice.token_ids) == ("", "stop", [end])
    choice = complete(logit_bias={end: 100}, extra={"ignore_eos": False, "min_tokens": 3}).choices[
        0
    ]
    assert choice.token_ids.index(end) == 3
    choice = complete(logit_bias={letter: 100}, extra={"stop_token_ids": [letter]}).choices[0]
    assert (choice.text, choice.finish_reason, choice.stop_reason) == ("", "stop", letter)


def test_allowed_tokens_and_bad_words(complete, reference):
    q, z = (reference.tokenizer.vocab[letter] for letter in "qz")
    extra = {"allowed_token_ids": [q, z], "bad_words": ["qq"]}
    assert complete(logit_bias={q: 100}, max_tokens=6, extra=extra).choices[0].text == "qzqzqz"


def test_scoring_as_lm_eval_does_it(complete, reference):
    prompt = [5, 80, 300, 41, 7]
    tokens = prompt + reference.greedy(prompt, 1)
    expected = reference.logprobs(tokens)
    found = complete([prompt], echo=True, logprobs=1, max_tokens=1, seed=1).choices[0].logprobs
    assert found.token_logprobs[0] is found.top_logprobs[0] is None
    assert found.token_logprobs[1:] == pytest.approx(
        [expected[at, token].item() for at, token in enumerate(tokens[1:])], abs=1e-3
    )
    best = [max(top.values()) for top in found.top_logprobs[1:]]
    assert best == pytest.approx(expected[:-1].amax(-1).tolist(), abs=1e-3)
    assert best[-1] == found.token_logprobs[-1]


@pytest.mark.parametrize("stream", [False, True])
def test_offsets_point_into_the_echoed_text(complete, stream):
    answer = complete(echo=True, logprobs=0, extra=forced(" jumps over"), stream=stream)
    choices = [chunk.choices[0] for chunk in (answer if stream else [answer])]
    text = "".join(choice.text for choice in choices)
    assert text == PROMPT + " jumps over"
    pairs = [
        (token, offset)
        for choice in choices
        for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True)
        if not token.startswith("<|")
    ]
    assert "".join(token for token, _ in pairs) == text
    assert all(text.startswith(token, offset) for token, offset in pairs)


def test_a_prompt_can_be_scored_without_generating(complete, reference):
    prompt = [5, 80, 300]
    answer = complete(prompt, max_tokens=0, extra={"prompt_logprobs": 2})
    (choice,) = answer.choices
    assert (choice.text, choice.finish_reason, answer.usage.completion_tokens) == ("", "length", 0)
    expected = reference.logprobs(prompt)[1]
    entry = choice.prompt_logprobs[2]["300"]
    assert entry["logprob"] == pytest.approx(expected[300].item(), abs=1e-3)
    assert entry["rank"] == (expected >= expected[300]).sum()


@pytest.mark.parametrize("stream", [False, True])
def test_choices_share_the_scoring_of_their_prompt(complete, server, stream):
    prompts, fields = [[21] * 1300, [22, 23] * 40], {"echo": True, "logprobs": 0, "max_tokens": 1}
    alone = [choice.logprobs.token_logprobs for choice in complete(prompts, **fields).choices]
    hits = server.metric("prefix_cache_hits_total")
    # The long prompt is cached by now, so its later choices overtake the one that scores it.
    answer = complete(prompts, n=3, stream=stream, **fields)
    choices = [choice for chunk in (answer if stream else [answer]) for choice in chunk.choices]
    assert sorted(choice.index for choice in choices) == list(range(6))
    for choice in choices:
        assert choice.logprobs.token_logprobs == pytest.approx(alone[choice.index // 3], abs=1e-3)
    assert server.metric("prefix_cache_hits_total") - hits == 2 * (1280 + 64)


def test_usage_counts_cached_tokens_within_one_salt(complete):
    def cached(salt):
        answer = complete(list(range(200)), max_tokens=1, extra={"cache_salt": salt})
        return answer.usage.prompt_tokens_details.cached_tokens

    assert [cached("one"), cached("one"), cached("two")] == [0, 192, 0]


def test_null_means_absent(server):
    fields = Description(server).body("/v1/completions")["properties"]
    nulls = dict.fromkeys([*fields, "unknown_field"]) | {"prompt": PROMPT}
    answers = [server.call("/v1/completions", body)[1] for body in (nulls, {"prompt": PROMPT})]
    assert "temperature" in nulls
    assert answers[0]["choices"] == answers[1]["choices"]
