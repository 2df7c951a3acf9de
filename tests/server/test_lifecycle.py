"""Servers with settings of their own: guards, overload, signals and deaths."""

import json
import os
import shutil
import signal

import openai
import pytest
from tokenizers import Tokenizer, models

from server.serving import PATIENCE_S, SMALL, Server, has_ended, wait_for
from tiny_chat import CONTEXT

ENDLESS = {"prompt": [7], "max_tokens": CONTEXT - 1, "ignore_eos": True}


def test_a_guarded_server_under_overload_drains_on_sigterm(model_folder):
    flags = ["--max-num-queued-reqs=2", "--shutdown-timeout=600", "--api-key", "k3y-one", "k3y-two"]
    with Server(model_folder, *SMALL, *flags, key="k3y-one") as server:
        server.ready()
        for headers, status in (
            ({}, 401),
            ({"authorization": "Bearer k3y"}, 401),
            ({"x-api-key": "é"}, 401),
            ({"authorization": "bearer k3y-two"}, 200),
            ({"x-api-key": "k3y-one", "authorization": "Bearer other"}, 200),
        ):
            assert server.call("/v1/models", headers=headers)[0] == status
        assert server.call("/tokenize", {"prompt": "a"}, {})[0] == 401
        assert [server.call(path, headers={})[0] for path in ("/health", "/metrics")] == [200, 200]
        assert server.call("/v1/completions", {"prompt": "s3cret", "n": 3})[0] == 400
        assert server.call("/v1/completions", {"prompt": "s3cret"})[0] == 200

        # While the engine is paused, requests stay open for as long as the test needs.
        engine = server.engine
        engine.suspend()
        body = ENDLESS | {"max_tokens": 20, "n": 2, "stream": True}
        stream = server.send("/v1/completions", body).getresponse()
        refusal = server.send("/v1/completions", {"prompt": "a"}).getresponse()
        assert (refusal.status, refusal.getheader("retry-after")) == (503, "1")

        for process in (server.process, engine):
            process.terminate()
        wait_for(lambda: server.call("/health")[0] == 503)
        assert "shutting down" in server.call("/v1/completions", ENDLESS)[1]["error"]["message"]
        engine.resume()
        assert stream.read().count(b'"finish_reason":"length"') == 2
        assert server.process.wait(PATIENCE_S) == 0
        assert has_ended(engine)
        assert not any(word in server.log for word in ("k3y", "s3cret", "Traceback"))


def test_after_one_ctrl_c_the_shutdown_timeout_ends_what_is_still_open(model_folder):
    with Server(model_folder, *SMALL, "--skip-tokenizer-init", "--shutdown-timeout=0.2") as server:
        engine = server.ready().engine
        engine.suspend()
        stream = server.send("/v1/completions", ENDLESS | {"stream": True}).getresponse()
        server.process.send_signal(signal.SIGINT)
        assert b"shutting down" in stream.read()
        assert server.process.wait(PATIENCE_S) == 0
        assert has_ended(engine)


def test_when_the_engine_dies_open_requests_fail_and_the_server_exits(model_folder):
    with Server(model_folder, *SMALL, "--skip-tokenizer-init") as server:
        server.ready()
        assert server.call("/v1/completions", {"prompt": "text"})[1]["error"]["param"] == "prompt"
        whole = server.send("/v1/completions", ENDLESS)
        stream = server.client.completions.create(
            model="", prompt="", extra_body=ENDLESS, stream=True
        )
        wait_for(lambda: server.metric("num_requests_running") == 2)
        server.engine.kill()
        with pytest.raises(openai.APIError, match="engine was killed"):
            list(stream)
        assert whole.getresponse().status == 503
        assert server.process.wait(PATIENCE_S) == 1
        assert "Traceback" not in server.log


def test_dummy_weights_with_a_word_level_tokenizer_then_two_ctrl_cs(model_folder, tmp_path):
    shape, words = tmp_path / "shape", tmp_path / "words"
    shape.mkdir()
    words.mkdir()
    shutil.copy(model_folder / "config.json", shape)
    vocabulary = {f"t{token}": token for token in range(512)}
    Tokenizer(models.WordLevel(vocabulary, unk_token="t0")).save(str(words / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (words / "tokenizer_config.json").write_text(json.dumps(config))

    with Server(shape, *SMALL, "--load-format=dummy", f"--tokenizer={words}") as server:
        body = ENDLESS | {"max_tokens": 4, "return_token_ids": True}
        (choice,) = server.ready().call("/v1/completions", body)[1]["choices"]
        assert choice["text"] == "".join(f" t{token}" for token in choice["token_ids"])
        chat = server.call("/v1/chat/completions", {"messages": [{"role": "user", "content": ""}]})
        assert "--chat-template" in chat[1]["error"]["message"]

        engine = server.engine
        engine.suspend()
        stream = server.send("/v1/completions", ENDLESS | {"stream": True}).getresponse()
        on_trial, trial = server.hold_a_trial()
        server.process.send_signal(signal.SIGINT)
        assert on_trial.getresponse().status == server.call("/health")[0] == 503
        server.process.send_signal(signal.SIGINT)
        assert b"shutting down" in stream.read()
        assert server.process.wait(PATIENCE_S) == 0
        assert has_ended(engine) and has_ended(trial)
        assert "Traceback" not in server.log


def test_flags_that_shape_requests_and_the_log_then_sigkill(model_folder, tmp_path, monkeypatch):
    template = tmp_path / "template.jinja"
    prying = "{{ greeting.__class__.__mro__ if pries }}"
    text = "{{ greeting }}\r\né {{ messages[0].content }}" + prying + "\r\n"
    template.write_bytes(text.encode("utf-8-sig"))
    config = tmp_path / "config.yaml"
    config.write_text(
        f"""
        model: {model_folder}
        chat-template: {template}
        default-chat-template-kwargs: {{greeting: Hail}}
        override-generation-config: {{max_new_tokens: 3}}
        allowed-origins: [https://app.example]
        enable-log-requests: true
        """
    )
    monkeypatch.setenv("VLLM_API_KEY", "k3y")
    with Server("--config", config, *SMALL, key="k3y") as server:
        assert server.ready().call("/v1/models", headers={})[0] == 401
        messages = [{"role": "user", "content": "two\nlines"}]
        body = {"messages": messages, "ignore_eos": True, "return_token_ids": True}
        answer = server.call("/v1/chat/completions", body)[1]
        prompt = server.call("/detokenize", {"tokens": answer["prompt_token_ids"]})[1]["prompt"]
        assert (prompt, answer["usage"]["completion_tokens"]) == ("Hail\né two\nlines", 3)
        assert server.call("/v1/completions", ENDLESS)[1]["usage"]["completion_tokens"] == 3
        assert r"two\nlines" in server.log
        refusal = server.call("/tokenize", body | {"chat_template_kwargs": {"pries": True}})[1]
        assert "unsafe" in refusal["error"]["message"]
        for origin, is_allowed in (("https://app.example", True), ("https://other.example", False)):
            response = server.send("/health", headers={"origin": origin}).getresponse()
            assert (response.getheader("access-control-allow-origin") == origin) == is_allowed
        wait_for(lambda: "tokens/s out" in server.log)
        assert "k3y" not in server.log

        # Stopped processes cannot notice that their parent is gone.
        engine, (_, trial) = server.engine, server.hold_a_trial()
        folder = engine.cmdline()[-2]
        engine.suspend()
        server.process.kill()
        wait_for(lambda: has_ended(engine) and has_ended(trial))
        assert "octavo-" in folder and not os.path.exists(folder)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_engine_does_not_outlive_a_server_that_is_still_loading(model_folder, number):
    with Server(model_folder, *SMALL) as server:
        engine = server.engine
        server.process.send_signal(number)
        wait_for(lambda: has_ended(engine))
        assert "Traceback" not in server.log


def test_the_engines_refusal_to_start_is_one_line(model_folder, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with Server(folder, *SMALL, "--skip-tokenizer-init") as server:
        assert server.process.wait(PATIENCE_S) == 1
        assert "Traceback" not in server.log
        last_line = server.log.splitlines()[-1]
        assert last_line.startswith("octavo: ")
        assert "model.safetensors" in last_line


@pytest.mark.hub
def test_a_trained_model_streams_an_answer():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with Server(name, "--num-gpu-blocks-override=32") as server:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        stream = server.ready().client.chat.completions.create(
            model=name, messages=messages, temperature=0, max_tokens=16, stream=True
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in stream)
