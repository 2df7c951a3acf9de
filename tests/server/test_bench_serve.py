"""`octavo bench serve` and `plot`, from the command line to a scripted server."""

import argparse
import asyncio
import base64
import io
import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web
from PIL import Image

from octavo_server.commands.bench import add_parser
from octavo_server.load.results import load_run, save_run
from server.bench_mock import (
    DONE,
    answer,
    event,
    running_server,
    stream,
    token_event,
    usage_event,
    whole_reply,
)

SMALL = "--input-len 8 --output-len 4 --num-warmups 0"


def bench(*words):
    parser = argparse.ArgumentParser()
    add_parser(parser.add_subparsers())
    args = parser.parse_args(["bench", *map(str, words)])
    args.run(args)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with running_server() as server:
        yield server


@pytest.fixture
def serve(server, tmp_path):
    def run(flags, *more):
        path = tmp_path / "run.json"
        bench("serve", "--base-url", server.url, "--result-filename", path, *flags.split(), *more)
        return load_run(path)

    return run


@pytest.mark.parametrize("endpoint", ["/v1/completions", "/v1/chat/completions"])
def test_sweep_counts_tokens_at_each_load(serve, endpoint):
    run = serve(f"{SMALL} --endpoint {endpoint} --num-prompts 6 --max-concurrency 1 3")
    assert (run.version, run.model, run.endpoint) == (1, "mock", endpoint)
    assert [point.load.max_concurrency for point in run.points] == [1, 3]
    for point in run.points:
        assert (point.num_served, point.input_tokens, point.output_tokens) == (6, 48, 24)
        assert point.failures == {}


def test_no_prompt_is_sent_twice_in_a_sweep_or_by_a_second_run(server, serve):
    for _ in range(2):
        serve("--input-len 16 --output-len 1 --num-prompts 3 --max-concurrency 1 2")
    assert len({tuple(body["prompt"]) for body in server.bodies}) == 2 * (1 + 3 + 3)


def test_concurrency_is_reached_and_never_passed(server, serve):
    everyone_here = asyncio.Barrier(3)
    in_flight = []
    peaks = []

    async def answer_in_threes(request, body):
        in_flight.append(body)
        peaks.append(len(in_flight))
        await everyone_here.wait()
        in_flight.remove(body)
        return await answer(request, body)

    server.script = answer_in_threes
    (point,) = serve(f"{SMALL} --num-prompts 9 --max-concurrency 3 --request-timeout 30").points
    assert (point.num_served, max(peaks)) == (9, 3)


def test_arrivals_do_not_wait_for_replies(server, serve):
    everyone_here = asyncio.Barrier(5)

    async def answer_when_all_have_come(request, body):
        await everyone_here.wait()
        return await answer(request, body)

    server.script = answer_when_all_have_come
    (point,) = serve(f"{SMALL} --num-prompts 5 --request-rate 40 --request-timeout 30").points
    assert point.num_served == 5
    assert point.duration_s > 0.09  # four gaps of 25 ms, less the timer's rounding


def test_latency_counts_from_the_planned_arrival(server, serve):
    async def answer_slowly(request, body):
        await asyncio.sleep(0.05)
        return await answer(request, body)

    server.script = answer_slowly
    (point,) = serve(f"{SMALL} --num-prompts 5 --request-rate 10000 --max-concurrency 1").points
    assert point.ttft_ms.max > 240  # the last waited for four others; a slow machine only adds


async def refuse(request, body):
    return web.json_response({"error": {"message": "queue\nfull"}}, status=503)


async def send_error_event(request, body):
    error = event({"error": {"message": "engine died"}})
    return await stream(request, [token_event(body, "a"), error, DONE])


async def stop_early(request, body):
    return await stream(request, whole_reply(body)[:2])


async def drop_connection(request, body):
    response = await stream(request, whole_reply(body)[:2])
    request.transport.close()
    return response


async def forget_to_stream(request, body):
    return web.json_response({"choices": []})


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (refuse, "HTTP 503: queue full"),
        (send_error_event, "error event: engine died"),
        (stop_early, "the stream ended before the reply was finished"),
        (drop_connection, "the server closed the connection before the reply was finished"),
        (forget_to_stream, 'not a stream: {"choices": []}'),
    ],
)
def test_failures_never_count_as_served(server, serve, capsys, script, reason):
    server.script = lambda *request: (script if len(server.bodies) % 2 else answer)(*request)
    (point,) = serve(f"{SMALL} --num-prompts 4 --max-concurrency 1 --goodput e2el:1e9").points
    assert point.failures == {reason: 2}
    assert (point.num_served, point.output_tokens, point.good_share) == (2, 8, 0.5)
    assert f"2 failed: {reason}" in capsys.readouterr().out


def test_the_accepted_length_never_counts_earlier_traffic(server, serve):
    def page(drafts, accepted):
        counts = {"drafts_total": drafts, "accepted_tokens_total": accepted}
        lines = "# TYPE vllm:spec_decode_num_{0} counter\nvllm:spec_decode_num_{0} {1}\n"
        return "".join(lines.format(*each) for each in counts.items())

    server.metrics = [page(100, 100), page(110, 130), None, page(120, 160)]
    points = serve(f"{SMALL} --num-prompts 1 --max-concurrency 1 2").points
    assert [point.accepted_length for point in points] == [4, None]


def test_a_stalled_stream_times_out_and_ends_the_sweep(server, serve, tmp_path):
    async def stall(request, body):
        await stream(request, [token_event(body, "a")])
        await asyncio.Event().wait()

    server.script = stall
    with pytest.raises(SystemExit, match=r"no request was served \(2 clients\)"):
        serve(f"{SMALL} --num-prompts 2 --max-concurrency 2 4 --request-timeout 0.2")
    (point,) = load_run(tmp_path / "run.json").points
    assert (point.failures, point.ttft_ms) == ({"timed out": 2}, None)


def test_short_replies_are_counted_as_they_are_and_reported(server, serve):
    server.script = lambda request, body: stream(
        request, [token_event(body, "a b", "stop"), usage_event(8, 2), DONE]
    )
    (point,) = serve(f"{SMALL} --num-prompts 3").points
    assert point.output_tokens == 6
    assert any("3 of 3 replies were shorter" in warning for warning in point.warnings)


def test_later_turns_carry_the_servers_own_replies(server, serve):
    serve(f"{SMALL} --num-prompts 1 --num-turns 3")
    first, second, third = (body["messages"] for body in server.bodies)
    assert second[:2] == [*first, {"role": "assistant", "content": "a a a z"}]
    assert (third[:3], len(third)) == (second, 5)


def test_a_user_thinks_between_turns(serve):
    (point,) = serve(f"{SMALL} --num-prompts 1 --num-turns 3 --think-time 0.3").points
    # The two pauses last 0.15 s or more each, and are no part of the three replies' latencies.
    assert point.duration_s - 3 * point.e2el_ms.mean / 1000 >= 0.3


def test_turns_after_a_failure_are_failures(server, serve):
    server.script = lambda *request: (refuse if len(server.bodies) == 2 else answer)(*request)
    (point,) = serve(f"{SMALL} --num-prompts 1 --num-turns 4").points
    assert point.failures == {"not sent: an earlier turn failed": 2, "HTTP 503: queue full": 1}


def images_in(message):
    urls = [part["image_url"]["url"] for part in message["content"][1:]]
    files = [base64.b64decode(url.removeprefix("data:image/jpeg;base64,")) for url in urls]
    return [Image.open(io.BytesIO(file), formats=["JPEG"]) for file in files]


@pytest.mark.parametrize("sizes", ["{(30, 50, 1): 1, (9, 9, 16): 0.0}", '{"(30, 50, 1)": 1.0}'])
def test_no_image_is_sent_twice_in_a_sweep_or_by_a_second_run(server, serve, sizes):
    flags = "--output-len 1 --num-prompts 3 --max-concurrency 1 2"
    for _ in range(2):
        run = serve(
            f"{flags} --random-mm-base-items-per-request 2", "--random-mm-bucket-config", sizes
        )
    images = [image for body in server.bodies for image in images_in(*body["messages"])]
    assert {(image.height, image.width) for image in images} == {(30, 50)}
    assert len({image.tobytes() for image in images}) == 2 * 2 * (1 + 3 + 3)
    assert [point.num_served for point in run.points] == [3, 3]
    assert run.prompts["random_mm_bucket_config"] == [{"height": 30, "width": 50, "weight": 1}]


def test_later_turns_keep_their_images_and_add_new_ones(server, serve):
    serve(f"{SMALL} --num-prompts 1 --num-turns 2 --random-mm-base-items-per-request 1")
    (first,), (again, _, second) = (body["messages"] for body in server.bodies)
    assert again == first
    assert len(first["content"][0]["text"].split()) == 8
    (one,), (other,) = images_in(first), images_in(second)
    assert {one.size, other.size} <= {(256, 256), (1280, 720)}
    assert one.tobytes() != other.tobytes()


def test_images_join_the_last_message_of_a_dataset(server, serve, tmp_path):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What?"}]
    path = tmp_path / "data.jsonl"
    path.write_text(json.dumps({"messages": messages}))
    serve("--num-prompts 1 --random-mm-base-items-per-request 2 --dataset-path", path)
    system, question = server.bodies[-1]["messages"]
    assert system["content"].endswith("Be brief.")
    assert question["content"][0] == {"type": "text", "text": "What?"}
    assert len(images_in(question)) == 2


@pytest.mark.parametrize(
    "sizes",
    [
        *["512x512", "512", "{}", "{[8, 8, 1]: 1}", "{(8, 8): 1}", "{(8, 8, 16): 1}"],
        *["{(0, 8, 1): 1}", "{(8, 99999, 1): 1}", "{(8, 8, 1): 0}", "{(8, 8, 1): -1}"],
    ],
)
def test_bad_image_sizes_are_explained(serve, capsys, sizes):
    with pytest.raises(SystemExit):
        serve("--random-mm-bucket-config", sizes)
    assert "expected {(HEIGHT, WIDTH, 1): WEIGHT, ...}" in capsys.readouterr().err


def test_chat_uses_the_words_of_a_word_level_tokenizer(server, serve):
    server.word_level = True
    serve(f"{SMALL} --num-prompts 1 --endpoint /v1/chat/completions")
    words = server.bodies[0]["messages"][0]["content"].split()
    assert [word[1:].isdigit() for word in words] == [True] * 8


def test_workload_is_warmed_up_briefly_then_sent_whole(server, serve):
    serve("--workload single --vocab-size 50")
    assert [(len(b["prompt"]), b["max_tokens"]) for b in server.bodies] == [(128, 16), (128, 256)]
    assert all(b["temperature"] == 0 and b["ignore_eos"] for b in server.bodies)
    assert max(server.bodies[1]["prompt"]) < 50


def test_sampling_settings_reach_the_server(server, serve):
    flags = "--temperature 0.8 --top-p 0.95 --top-k 40 --no-ignore-eos --model other"
    serve(f"{SMALL} --num-prompts 1 {flags}", "--extra-body", '{"min_p": 0.1}')
    (body,) = server.bodies
    expected = {"temperature": 0.8, "top_p": 0.95, "top_k": 40, "min_p": 0.1, "model": "other"}
    assert expected.items() <= body.items()
    assert "ignore_eos" not in body


@pytest.mark.parametrize(
    ("endpoint", "num_turns"), [("/v1/completions", 1), ("/v1/chat/completions", 2)]
)
def test_sharegpt_is_replayed(serve, tmp_path, endpoint, num_turns):
    exchange = [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "x" * 12}]
    path = tmp_path / "sharegpt.json"
    path.write_text(json.dumps([{"conversations": exchange * 2}]))
    (point,) = serve(f"--num-prompts 1 --endpoint {endpoint} --dataset-path", path).points
    assert (point.num_served, point.output_tokens) == (num_turns, 3 * num_turns)


def test_key_is_sent_and_never_saved(server, serve, monkeypatch, tmp_path):
    server.api_key = "sesame"
    with pytest.raises(SystemExit, match="set OPENAI_API_KEY"):
        serve(SMALL)
    monkeypatch.setenv("OPENAI_API_KEY", "sesame")
    assert serve(f"{SMALL} --num-prompts 1 --base-url {server.url}/v1/").points[0].num_served == 1
    assert "sesame" not in (tmp_path / "run.json").read_text()


def test_a_failed_warm_up_stops_the_run(server, serve):
    server.script = refuse
    with pytest.raises(SystemExit, match="the warm-up failed: HTTP 503: queue full"):
        serve("--input-len 8")
    assert len(server.bodies) == 1


def test_unreachable_server_gets_one_line():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        with pytest.raises(SystemExit) as stopped:
            bench("serve", "--base-url", url)
    assert stopped.value.code == f"octavo bench serve: cannot reach {url}: connection refused"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--workload single --input-len 8", "--input-len does not apply to --workload"),
        ("--workload single --endpoint /v1/chat/completions", "sends token ids"),
        ("--num-turns 2 --endpoint /v1/completions", "--num-turns needs"),
        ("--random-mm-base-items-per-request 1 --endpoint /v1/completions", "images need"),
        ("--random-mm-base-items-per-request 1 --workload single", "does not apply to --workload"),
        ("--think-time 1", "needs conversations of several turns"),
        ("--num-prefixes 2", "needs --random-prefix-len"),
        ("--dataset-path missing.jsonl", "cannot read missing.jsonl"),
        ("--result-filename missing/run.json", "cannot write missing/run.json"),
        ("--base-url no-scheme", "should look like http://HOST:PORT"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_sent(server, serve, flags, message):
    with pytest.raises(SystemExit, match=message):
        serve(flags)
    assert server.bodies == []


def test_names_stay_text_in_the_table_and_the_plot(server, serve, tmp_path, capsys):
    server.model = r"[/bold]:smile:$\nope$"
    serve(f"{SMALL} --num-prompts 2 --max-concurrency 1 2 --label", r"_mine $\bad{$")
    assert server.model in capsys.readouterr().out
    bench("plot", tmp_path / "run.json", "--output", tmp_path / "plot.svg")
    drawing = (tmp_path / "plot.svg").read_text()
    assert r"_mine $\bad{$" in drawing
    assert server.model in drawing


def test_a_run_saved_by_the_first_release_opens_whole(tmp_path):
    path = Path(__file__).with_name("bench_run_version_1.json")
    save_run(load_run(path), tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(path.read_text())
    bench("plot", path, "--output", tmp_path / "plot.svg")
    assert "released" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"version": 2}', "format version 2"), ('{"duration": 3}', "is not a run saved by")],
)
def test_plot_refuses_other_files(tmp_path, content, message):
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(SystemExit, match=message):
        bench("plot", tmp_path / "run.json")


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("commands.bench", {"torch", "numpy", "aiohttp", "rich", "matplotlib"}),
        ("load.command", {"torch", "transformers", "matplotlib"}),
    ],
)
def test_imports_stay_light(module, unwanted):
    code = f"import sys, octavo_server.{module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not unwanted.intersection(loaded)
