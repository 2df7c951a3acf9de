"""The fixed workloads, random prompts and the reading of datasets."""

import base64
import io
import json
from collections import Counter
from dataclasses import replace

import pytest
from PIL import Image

from octavo.bench import BenchError
from octavo.bench.workloads import make_requests
from octavo_server.load.conversation import Turn
from octavo_server.load.dataset import read_dataset
from octavo_server.load.flags import ImageBucket
from octavo_server.load.images import WithImages
from octavo_server.load.prompts import (
    COMMON_WORDS,
    DatasetPrompts,
    RandomPrompts,
    WithPauses,
)

RANDOM = RandomPrompts(
    input_len=20,
    output_len=10,
    range_ratio=0.0,
    prefix_len=0,
    num_prefixes=1,
    num_turns=1,
    vocab_size=1000,
    words=None,
    seed=0,
)


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture
def read(tmp_path):
    def read(content, output_len=None, max_turns=None):
        path = tmp_path / "data"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_dataset(path, output_len, max_turns)

    return read


@pytest.mark.parametrize(
    ("name", "num_requests", "input_tokens", "output_tokens"),
    [
        ("single", 1, 128, 256),
        ("batch32", 32, 32 * 1024, 32 * 256),
        ("throughput", 256, 144_386, 147_267),
        ("prefill", 1, 8192, 1),
        ("shared-prefix", 128, 128 * 4160, 128 * 128),
    ],
)
def test_workloads_keep_their_sizes(name, num_requests, input_tokens, output_tokens):
    requests = make_requests(name, vocab_size=1000, seed=3)
    assert len(requests) == num_requests
    assert sum(len(request.prompt) for request in requests) == input_tokens
    assert sum(request.output_len for request in requests) == output_tokens


def test_later_turns_have_varied_pauses_that_the_seed_fixes():
    def pauses_s(content_seed):
        source = WithPauses(replace(RANDOM, num_turns=2), think_time_s=2, seed=0)
        return [[turn.pause_s for turn in each] for each in source.conversations(100, content_seed)]

    first, second = zip(*pauses_s(0), strict=True)
    assert set(first) == {0}
    assert 1 <= min(second) < 1.2
    assert 2.8 < max(second) <= 3
    assert pauses_s(0) == pauses_s(1)


def test_the_seed_fixes_the_images_sizes_but_not_their_content():
    def size(url):
        return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).size

    buckets = [ImageBucket(4, 6, weight=3), ImageBucket(20, 10, weight=1)]
    source = WithImages(RANDOM, num_images=3, range_ratio=0.5, buckets=buckets, seed=0)
    first, again, second = (
        [turn.image_urls for (turn,) in source.conversations(100, seed)] for seed in (1, 1, 2)
    )
    assert first == again
    assert {len(urls) for urls in first} == {1, 2, 3, 4, 5}
    assert [[*map(size, urls)] for urls in first] == [[*map(size, urls)] for urls in second]
    every_url = [url for urls in first + second for url in urls]
    assert len(set(every_url)) == len(every_url)
    counts = Counter(map(size, every_url))
    assert 2 < counts[6, 4] / counts[10, 20] < 4


def test_a_prefix_is_shared_within_a_pass_but_not_between_passes():
    first, again, second = (make_requests("shared-prefix", 1000, seed) for seed in (0, 0, 1))
    assert first == again
    assert len({tuple(request.prompt[:4096]) for request in first + second}) == 2
    assert len({tuple(request.prompt[4096:]) for request in first}) == 128


def test_random_lengths_fill_their_range_and_repeat_with_new_tokens():
    source = replace(RANDOM, range_ratio=0.2)
    first, second = ([turn for (turn,) in source.conversations(200, seed)] for seed in (1, 2))
    assert {len(turn.token_ids) for turn in first} == set(range(16, 25))
    assert {turn.output_len for turn in first} == set(range(8, 13))
    for one, other in zip(first, second, strict=True):
        assert (len(one.token_ids), one.output_len) == (len(other.token_ids), other.output_len)
        assert one.token_ids != other.token_ids


def test_prefixes_open_the_first_turn_only():
    source = replace(RANDOM, prefix_len=30, num_prefixes=3, num_turns=2, words=COMMON_WORDS)
    conversations = [
        [turn.messages[0]["content"].split() for turn in conversation]
        for conversation in source.conversations(9, content_seed=1)
    ]
    assert {(len(first), len(second)) for first, second in conversations} == {(50, 20)}
    assert len({tuple(first[:30]) for first, _ in conversations}) == 3


def test_each_lap_of_a_dataset_opens_differently():
    source = DatasetPrompts([[Turn(1, (user(text),))] for text in "ab"], COMMON_WORDS, seed=0)
    conversations = source.conversations(4, content_seed=1) + source.conversations(2, 2)
    tags, texts = zip(
        *(t.messages[0]["content"].split("\n") for (t,) in conversations), strict=True
    )
    assert sorted(texts) == list("aaabbb")
    assert tags[::2] == tags[1::2]
    assert len(set(tags)) == 3


def test_json_lines_as_windows_saves_them(read):
    lines = [
        '\ufeff{"prompt": "one\u2028line", "output_tokens": 7}',
        "",
        '{"messages": [{"role": "user", "content": [{"type": "text", "text": "two"}]}]}',
        '{"prompt": "three", "max_tokens": "9", "id": 3}',
    ]
    assert read("\r\n".join(lines)) == [
        [Turn(7, (user("one\u2028line"),))],
        [Turn(128, (user("two"),))],
        [Turn(9, (user("three"),))],
    ]


def test_messages_are_one_request_sized_by_a_final_reply(read):
    history = [user("a"), {"role": "assistant", "content": "b"}, user("c")]
    record = {"messages": [*history, {"role": "assistant", "content": "x" * 20}]}
    assert read(json.dumps(record)) == [[Turn(5, tuple(history))]]


def test_sharegpt_has_a_turn_for_each_reply(read):
    said = [("gpt", "stray"), ("system", "s"), ("human", "a"), ("gpt", "x" * 8), ("human", "b")]
    items = [{"from": speaker, "value": text} for speaker, text in said]
    content = json.dumps([{"conversations": []}, {"conversations": items}], indent=2)
    opening = ({"role": "system", "content": "s"}, user("a"))
    assert read(content) == [[Turn(2, opening), Turn(128, (user("b"),))]]
    assert read(content, output_len=6, max_turns=1) == [[Turn(6, opening)]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "holds no prompts"),
        ('{"prompt": "a"}\n{"prompt": ', "line 2: .*one object a line"),
        ('{"text": "a"}', 'line 1: expected "prompt", "messages" or "conversations"'),
        ('[{"prompt": "a"}, {"prompt": "b", "max_tokens": 0}]', "item 2: .*max_tokens"),
        ('[{"prompt": "a"}', "truncated"),
        ('{"conversations": [{"from": "me", "value": "a"}]}', "human, gpt or system, not 'me'"),
        ('{"prompt": "a"}'.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_bad_dataset_is_explained(read, content, message):
    with pytest.raises(BenchError, match=message):
        read(content)
