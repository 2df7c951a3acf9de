"""`octavo bench serve` with lines that were written for `vllm bench serve`."""

import json
import shlex
import statistics
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo_server.cli import parse_args
from octavo_server.load.results import load_run
from octavo_server.load.traffic import poisson_offsets
from octavo_server.load.vllm_line import translate
from server.bench_mock import running_server

SHAREGPT = [{"from": who, "value": f"Said by {who}."} for who in ("human", "gpt") * 2]


def parsed(line):
    return parse_args(["bench", "serve", *shlex.split(line)])


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chats.json").write_text(json.dumps([{"conversations": SHAREGPT}]))
    (tmp_path / "own.jsonl").write_text('{"prompt": "Name a river.", "output_tokens": 3}')
    with running_server() as server:
        yield server


@pytest.fixture
def send(server):
    def send(line):
        port = server.url.rpartition(":")[2]
        args = parsed(f"--host 127.0.0.1 --port {port} --num-warmups 0 --num-prompt 4 {line}")
        args.run(args)
        return server.bodies

    return send


def test_a_recipes_line_is_run_and_saved(send, tmp_path, capsys):
    bodies = send(
        "--backend vllm --model org/Big-8B --served-model-name mock --endpoint /v1/completions "
        "--dataset-name random --random-input 8 --random_output_len 3 --request-rate inf "
        "--trust-remote-code --percentile-metrics ttft,tpot --metadata a=1 b=2 --min-p 0.1 "
        "--burstiness inf --dataset-path unused.json --save-result --result-dir out/deep"
    )
    sent = [(body["model"], len(body["prompt"]), body["max_tokens"]) for body in bodies]
    assert sent == [("mock", 8, 3)] * 4 and bodies[0]["min_p"] == 0.1
    (path,) = (tmp_path / "out/deep").glob("vllm-mock-*.json")
    run = load_run(path)
    assert (run.version, run.points[0].num_served, run.prompts["burstiness"]) == (1, 4, "inf")
    notices = capsys.readouterr().err
    for name in ("--trust-remote-code", "--percentile-metrics", "--metadata", "--dataset-path"):
        assert f"{name} is ignored: " in notices
    assert path.name in notices


@pytest.mark.parametrize(
    ("line", "field", "max_tokens"),
    [
        ("sharegpt --dataset-path chats.json --sharegpt-output-len 5", "prompt", 5),
        ("sharegpt --dataset-path chats.json --backend openai-chat --input-len 9", "messages", 3),
        ("custom --dataset-path own.jsonl", "messages", 256),
        (
            "custom --dataset-path own.jsonl --custom-output-len -1 --skip-chat-template",
            "prompt",
            3,
        ),
    ],
)
def test_a_file_gives_one_request_for_each_prompt(send, line, field, max_tokens):
    bodies = send(f"--dataset-name {line}")
    assert len(bodies) == 4 and all(field in body for body in bodies)
    assert bodies[0]["max_tokens"] == max_tokens


def test_prefix_repetition(send):
    lengths = "--prefix-repetition-prefix-len 6 --prefix-repetition-suffix-len 2 --output-len 2"
    bodies = send(f"--dataset-name prefix_repetition {lengths} --prefix-repetition-num-prefixes 1")
    assert {len(body["prompt"]) for body in bodies} == {8}
    assert len({tuple(body["prompt"][:6]) for body in bodies}) == 1


def test_random_mm_sends_an_image(send):
    bodies = send(
        "--dataset-name random-mm --input-len 4 --output-len 2 --random-mm-bucket-config "
        """'{(8, 8, 1): 1}' --random-mm-limit-mm-per-prompt '{"image": 1, "video": 0}'"""
    )
    assert [part["type"] for part in bodies[0]["messages"][0]["content"]] == ["text", "image_url"]


def test_a_limit_on_images_that_is_just_enough_is_taken():
    line = "--random-mm-base-items-per-request 50 --random-mm-num-mm-items-range-ratio 0.1"
    assert translate(parsed(f"""{line} --random-mm-limit-mm-per-prompt '{{"image": 55}}'""")) == []


def test_a_header_is_sent_and_may_replace_the_key(send, server, monkeypatch):
    server.api_key = "right"
    monkeypatch.setenv("OPENAI_API_KEY", "wrong")
    assert len(send("--input-len 4 --output-len 2 --header 'Authorization=Bearer right'")) == 4


def test_repeated_headers_and_limits_add_up():
    args = parsed("--header a=1 b=2 --header c=3 --goodput ttft:5 --goodput tpot:6")
    assert args.header == [("a", "1"), ("b", "2"), ("c", "3")]
    assert args.goodput == [("ttft", 5), ("tpot", 6)]


@pytest.mark.parametrize(
    ("line", "url"),
    [
        ("", "http://127.0.0.1:8000"),
        ("--host ::1 --port 81", "http://[::1]:81"),
        ("--port 81 --base-url http://localhost:82", "http://localhost:82"),
    ],
)
def test_the_address(line, url):
    assert translate(args := parsed(line)) == []
    assert args.base_url == url


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--backend vllm-rerank --endpoint /v1/completions", "choose from vllm, openai"),
        ("--backend openai-chat --endpoint /v1/completions", "needs --endpoint /v1/chat"),
        ("--dataset-name hf --dataset-path org/set --hf-split test", "can be run as custom"),
        ("--dataset-name sharegpt", "needs --dataset-path"),
        ("--ramp-up-strategy linear --append-result", "(?s)to sweep.*another file"),
        ("--backend openai-chat --logprobs 2", "needs --endpoint /v1/completions"),
        ("""--dataset-name random-mm --random-mm-limit-mm-per-prompt '{"image": 0}'""", "fewer"),
        ("--save-result --result-dir own.jsonl/out", "cannot make"),
    ],
)
def test_a_refusal_says_what_to_do(send, server, line, message):
    with pytest.raises(SystemExit, match=message):
        send(line)
    assert not server.bodies


@settings(max_examples=15, derandomize=True, database=None, deadline=None)
@given(st.floats(0.25, 50) | st.just(float("inf")), st.integers(0, 99))
def test_burstiness_sets_the_spread_of_gaps_and_keeps_the_rate(shape, seed):
    offsets = poisson_offsets(4001, 10.0, seed, shape)
    assert offsets[-1] == pytest.approx(400)
    spread = statistics.pstdev(later - earlier for earlier, later in pairwise(offsets))
    assert spread == pytest.approx(0.1 / shape**0.5, rel=0.15, abs=1e-5)
