"""One server, to which things go wrong: in a request, in a client, and at last in the engine."""

import http.client
import os
import shutil
import signal
import socket

import pytest
from safetensors.numpy import load_file, save_file

from octavo.process.watchdog import Watchdog
from server.serving import (
    FAULTS,
    PATIENCE_S,
    SMALL,
    Server,
    bulky,
    has_ended,
    is_readable,
    wait_for,
)

COMPLETIONS = "/v1/completions"
POISON = 505  # a token whose embedding is NaN
POOL_TOKENS = 640
HEALTHY = {"prompt": [9] * 70, "logit_bias": {POISON: -100}, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def troubled(model_folder, tmp_path_factory):
    folder = shutil.copytree(model_folder, tmp_path_factory.mktemp("troubled") / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][POISON] = float("nan")
    save_file(weights, folder / "model.safetensors")
    flags = [f"--num-gpu-blocks-override={POOL_TOKENS // 64}", "--max-num-queued-reqs=8"]
    with Server(folder, *SMALL, *flags, "--engine-timeout=2", env=FAULTS) as server:
        yield server.ready()
        assert "Traceback" not in server.log


def test_what_the_pool_cannot_hold_is_refused_and_all_else_finishes(troubled):
    body = HEALTHY | {"prompt": [7] * (POOL_TOKENS - 70), "max_tokens": 70}
    status, answer = troubled.call(COMPLETIONS, body | {"max_tokens": 71})
    assert (status, answer["error"]["param"]) == (400, "max_tokens")
    assert f"{POOL_TOKENS} tokens" in answer["error"]["message"]
    assert troubled.call(COMPLETIONS, body | {"n": 2})[1]["usage"]["completion_tokens"] == 140
    assert troubled.metric("num_preemptions_total") > 0


def test_nan_and_a_grammars_dead_end_fail_only_their_own_requests(troubled):
    def logprobs(response):
        return troubled.read(response)["choices"][0]["logprobs"]["token_logprobs"]

    body = HEALTHY | {"max_tokens": 100}
    expected = logprobs(troubled.send(COMPLETIONS, body | {"cache_salt": "alone"}).getresponse())
    (a,) = troubled.call("/tokenize", {"prompt": "a", "add_special_tokens": False})[1]["tokens"]
    poisoned = {"prompt": [9] * 64 + [POISON] * 70}
    dead_end = {"prompt": [9], "guided_regex": "aab", "allowed_token_ids": [a]}
    # They meet in one step, where the healthy one shares a block that the NaN has reached.
    troubled.engine.suspend()
    connections = [troubled.send(COMPLETIONS, each) for each in (poisoned, body, dead_end)]
    troubled.call("/health")
    troubled.engine.resume()
    failed, beside, stuck = (connection.getresponse() for connection in connections)
    assert (failed.status, stuck.status) == (500, 400)
    assert "NaN" in troubled.read(failed)["error"]["message"]
    assert logprobs(beside) == pytest.approx(expected, abs=1e-3)

    # The block that holds NaN is not offered again, and the others are still good.
    hits = troubled.metric("prefix_cache_hits_total")
    assert troubled.call(COMPLETIONS, poisoned)[0] == 500
    assert troubled.metric("prefix_cache_hits_total") - hits <= 64
    after = troubled.send(COMPLETIONS, body).getresponse()
    assert logprobs(after) == pytest.approx(expected, abs=1e-3)
    assert troubled.metric("kv_cache_usage_perc") == 0


def test_clients_that_stall_are_dropped(troubled):
    mute = [socket.create_connection(("127.0.0.1", troubled.port), PATIENCE_S) for _ in range(3)]
    mute[1].sendall(b"GET /health HT")
    mute[2].sendall(b"POST /tokenize HTTP/1.1\r\ncontent-length: 9\r\n\r\n{")
    deaf = troubled.send(COMPLETIONS, bulky(n=8))
    wait_for(lambda: is_readable(deaf))
    wait_for(lambda: troubled.call(COMPLETIONS, HEALTHY | {"max_tokens": 1})[0] == 200)
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        deaf.getresponse().read()
    for connection in mute:
        with connection:
            assert connection.recv(1) == b""


def test_the_watchdog_spares_a_slow_step_and_a_slow_grammar(troubled):
    slow = troubled.send(COMPLETIONS, {"prompt": [9], "guided_choice": ["slow"]})
    assert troubled.read(slow.getresponse())["choices"][0]["text"] == "slow"
    troubled.engine.send_signal(signal.SIGUSR1)
    wait_for(lambda: "dawdling" in troubled.log)
    assert troubled.call(COMPLETIONS, HEALTHY)[0] == 200


def test_health_fails_while_a_busy_engine_is_past_its_timeout(troubled):
    assert troubled.call("/health")[0] == 200
    troubled.engine.send_signal(signal.SIGPROF)
    wait_for(lambda: troubled.call("/health")[0] == 503)
    assert "no step for 2 s" in troubled.call("/health")[1]["error"]["message"]
    waiting = troubled.send(COMPLETIONS, HEALTHY)
    troubled.engine.send_signal(signal.SIGPROF)
    assert waiting.getresponse().status == troubled.call("/health")[0] == 200


def test_at_last_the_engine_wedges_and_the_server_exits(troubled):
    engine = troubled.engine
    engine.send_signal(signal.SIGUSR2)
    wait_for(lambda: "wedged" in troubled.log)
    connections = [troubled.send(COMPLETIONS, HEALTHY | {"stream": each}) for each in (False, True)]
    whole, stream = (connection.getresponse() for connection in connections)
    assert (whole.status, stream.status) == (503, 200)
    assert all(b"made no step" in response.read() for response in (whole, stream))
    assert troubled.process.wait(PATIENCE_S) == 1
    assert has_ended(engine)
    assert "--engine-timeout" in troubled.log.splitlines()[-1]


def test_an_engine_that_listens_but_makes_no_progress_is_ended_too(model_folder):
    flags = ["--skip-tokenizer-init", "--engine-timeout=2"]
    with Server(model_folder, *SMALL, *flags, env=FAULTS) as server:
        server.ready().engine.send_signal(signal.SIGALRM)
        wait_for(lambda: "lost" in server.log)
        status, answer = server.call(COMPLETIONS, {"prompt": [9]})
        assert status == 503 and "made no step" in answer["error"]["message"]
        assert server.process.wait(PATIENCE_S) == 1


@pytest.mark.parametrize(
    ("device", "cpu_share", "silence_s"),
    [("cpu", 0.005, 30), ("cuda", 0.005, 30), ("cuda", 1, 120), ("cpu", 1, 1800)],
)
def test_an_engine_that_spins_is_given_longer(monkeypatch, device, cpu_share, silence_s):
    watchdog, clock = Watchdog(os.getpid(), 30, device), iter(range(10_000))
    step_s = cpu_share * watchdog.interval_s
    monkeypatch.setattr("psutil.Process.cpu_times", lambda _: (next(clock) * step_s, 0))
    assert not any(watchdog.note_silence() for _ in range(10))
    watchdog.reset()
    num_looks = next(look for look in range(1000) if watchdog.note_silence())
    assert num_looks * watchdog.interval_s == silence_s


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_engine_is_overdue_after_one_timeout_on_any_device(device):
    watchdog, silence_s = Watchdog(os.getpid(), 30, device), 0
    while not watchdog.is_overdue:
        watchdog.note_silence()
        silence_s += watchdog.interval_s
    assert silence_s == 30
