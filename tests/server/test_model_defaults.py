"""A model's generation config reaches the answers of a real server."""

import json

import pytest

from server.serving import SMALL, Server
from tiny_chat import BOS, Reference, save_tiny_chat_model

PROMPT = [5, 6, 7, 8]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = save_tiny_chat_model(tmp_path_factory.mktemp("model"))
    [likeliest] = Reference(folder).greedy(PROMPT, 1)
    fields = {"suppress_tokens": [likeliest], "stop_strings": ["!"], "skip_special_tokens": False}
    (folder / "generation_config.json").write_text(json.dumps(fields), "utf-8-sig")
    with Server(folder, *SMALL) as server:
        server.ready()
        yield server, Reference(folder).tokenizer, likeliest


def complete(server, token, **fields):
    """Two tokens, each of which is `token` unless that is forbidden."""
    answer = server.client.completions.create(
        model="", prompt=PROMPT, max_tokens=2, temperature=0, logit_bias={token: 100},
        extra_body={"return_token_ids": True, **fields},
    )  # fmt: skip
    return answer.choices[0]


def test_a_suppressed_token_never_comes(served):
    server, _, suppressed = served
    assert suppressed not in complete(server, suppressed).token_ids


def test_stop_strings_and_special_tokens_follow_the_model_unless_a_request_says(served):
    server, tokenizer, _ = served
    mark, special = tokenizer.convert_tokens_to_ids(["!", BOS])
    assert complete(server, mark).text == ""
    assert complete(server, mark, stop="?").text == "!!"
    assert complete(server, special).text == BOS * 2
    assert complete(server, special, skip_special_tokens=True).text == ""
